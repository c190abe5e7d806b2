//! The directory: where each chunk lies. The log defines it, and the host's catalog caches it.

mod places;

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use sealstore_proto::internal::{Placement, SegmentRecord};
use spin::Mutex;

pub(crate) use self::places::{Home, Places, count, placement};
use crate::{
    ErrorCode, Result,
    ids::SegmentId,
    keys::{Keys, Token},
    log::{Cursor, Entry},
    read::Budgeted,
    require,
    store::Store,
    wire::{Parser, Writer},
};

const SEGMENTS_PER_CALL: usize = 256;

/// Stays the same until a chunk moves, is encoded anew or is dropped, or the catalog is rebuilt.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Version(u64);

pub(crate) struct Directory {
    version: AtomicU64,
    /// The number of a log entry after which no chunk has moved.
    moved_at: AtomicU64,
    /// The last log entry that the catalog is known to have. A volume's commit shows in the log's
    /// state before its chunks show in the catalog.
    followed: AtomicU64,
    /// This core has filled the catalog itself, so what that lacks does not exist.
    pub(crate) is_rebuilt: AtomicBool,
    cache: Budgeted<SegmentId, Arc<Places>>,
    /// Keeps what was read under one version from being cached under the next.
    changing: Mutex<()>,
}

impl Directory {
    pub(crate) fn new(sequence: u64, cache_bytes: usize) -> Self {
        let cache = Budgeted::new(cache_bytes);
        let (version, followed, is_rebuilt, changing) = Default::default();
        Self { version, moved_at: AtomicU64::new(sequence), followed, is_rebuilt, cache, changing }
    }

    pub(crate) fn version(&self) -> Version {
        Version(self.version.load(Ordering::SeqCst))
    }

    pub(crate) fn followed(&self) -> u64 {
        self.followed.load(Ordering::SeqCst)
    }

    pub(crate) fn set_followed(&self, sequence: u64) {
        self.followed.store(sequence, Ordering::SeqCst);
    }

    /// The log entry of this number has moved chunks.
    pub(crate) fn advance(&self, sequence: u64) {
        let _changing = self.changing.lock();
        self.cache.clear();
        self.moved_at.store(sequence, Ordering::SeqCst);
        self.version.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn cached(&self, id: SegmentId) -> Option<Arc<Places>> {
        self.cache.get(&id)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.cache.bytes()
    }
}

impl Store {
    /// Asks the host where the chunks of these segments lie, and passes each known one to `visit`.
    pub(crate) fn load_places(
        &self,
        ids: &[SegmentId],
        mut visit: impl FnMut(SegmentId, Arc<Places>),
    ) -> Result<()> {
        for batch in ids.chunks(SEGMENTS_PER_CALL) {
            let (version, keys) = (self.directory.version(), self.keys());
            let moved_at = self.directory.moved_at.load(Ordering::SeqCst);
            let found =
                self.host.read_directory(batch).inspect_err(|_| self.log.suspect_caches())?;
            // A catalog that lags would offer an upload chunks that are gone.
            let cursor = Cursor::decode(&found.cursor).map_or(0, |cursor| cursor.position.sequence);
            require(cursor >= moved_at, ErrorCode::StaleCatalog)?;
            for (&id, record) in batch.iter().zip(found.records) {
                if record.is_empty() {
                    continue;
                }
                let places = Arc::new(open_record(&keys, id, &record)?);
                let changing = self.directory.changing.lock();
                if self.directory.version() == version {
                    self.directory.cache.insert(id, places.clone(), places.bytes());
                }
                drop(changing);
                visit(id, places);
            }
        }
        Ok(())
    }

    /// The records that `entry` changes, for a catalog that has followed the log from `base` to it.
    pub(crate) fn directory_update(&self, entry: &Entry, base: u64) -> Result<Vec<SegmentRecord>> {
        let (keys, mut changed) = (self.keys(), BTreeMap::new());
        let known = entry.body.moved.iter().chain(entry.restated(base));
        for chunks in known.flat_map(|placement| &placement.chunks) {
            changed.insert(SegmentId::try_from(&chunks.segment)?, Places::default());
        }
        let ids: Vec<_> = changed.keys().copied().collect();
        for batch in ids.chunks(SEGMENTS_PER_CALL) {
            for (&id, record) in batch.iter().zip(self.host.read_directory(batch)?.records) {
                if !record.is_empty() || !entry.body.moved.is_empty() {
                    changed.insert(id, open_record(&keys, id, &record)?);
                }
            }
        }
        for_each_move(entry.placements(base), |segment, home, spans| {
            changed.entry(segment).or_default().apply(home, spans).map(drop)
        })?;
        let seal = |(id, places): (SegmentId, Places)| {
            let mut out = Writer::default();
            out.bytes(&id.0);
            places.write(&mut out);
            let record = match places.span() {
                0 => Bytes::new(),
                _ => keys.seal_token(&self.host, Token::SegmentRecord, &out.finish())?,
            };
            Ok(SegmentRecord { segment: id.into(), record })
        };
        changed.into_iter().map(seal).collect()
    }

    /// Runs `read`, which upkeep may upset by moving what it reads. If so it runs once more, with
    /// the log held still, and if the catalog is still wrong then, after rebuilding that.
    pub(crate) fn steadily<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        if self.is_follower
            && let Some(found) = self.behind_writer(&mut read)?
        {
            return Ok(found);
        }
        let version = self.directory.version();
        match read() {
            Err(error)
                if error == ErrorCode::StaleCatalog || version != self.directory.version() =>
            {
                let writer = self.writer();
                writer.follow()?;
                match read() {
                    Err(ErrorCode::StaleCatalog) => writer.rebuild_catalog().and_then(|()| read()),
                    outcome => outcome,
                }
            }
            outcome => outcome,
        }
    }

    /// Likewise for a read that goes on past damage, so that a chunk is not taken for lost that
    /// has only moved, or slipped out of the catalog, or is yet to reach it.
    pub(crate) fn steadily_past_damage<T>(
        &self,
        mut read: impl FnMut() -> Result<T>,
        has_gaps: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let whole = || {
            read().and_then(|found| require(!has_gaps(&found), ErrorCode::Damaged).map(|()| found))
        };
        if self.is_follower
            && let Some(found) = self.behind_writer(whole)?
        {
            return Ok(found);
        }
        self.steadily(|| {
            let (version, followed) = (self.directory.version(), self.directory.followed());
            let found = read()?;
            if has_gaps(&found) {
                require(version == self.directory.version(), ErrorCode::Damaged)?;
                let is_whole = self.directory.is_rebuilt.load(Ordering::SeqCst)
                    && followed == self.log.head().sequence;
                require(is_whole, ErrorCode::StaleCatalog)?;
            }
            Ok(found)
        })
    }
}

/// Calls `visit` with each segment of `placements`, the home that its spans go to, and those.
pub(crate) fn for_each_move<'a>(
    placements: impl Iterator<Item = &'a Placement>,
    mut visit: impl FnMut(SegmentId, Option<Home>, &[u32]) -> Result<()>,
) -> Result<()> {
    for placement in placements {
        let container =
            placement.container.as_ref().map(|name| (&name.id).try_into()).transpose()?;
        let home = container.map(|container| Home { container, is_lost: placement.is_lost });
        for chunks in &placement.chunks {
            visit(SegmentId::try_from(&chunks.segment)?, home, &chunks.spans)?;
        }
    }
    Ok(())
}

fn open_record(keys: &Keys, id: SegmentId, record: &[u8]) -> Result<Places> {
    let opened = keys.open_token(Token::SegmentRecord, record).ok();
    let places = opened.as_ref().and_then(|opened| opened.strip_prefix(&id.0));
    Places::parse(&mut Parser::new(places.ok_or(ErrorCode::StaleCatalog)?))
}
