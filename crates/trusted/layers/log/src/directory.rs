//! The directory: where each chunk lies. The log defines it, and the host's catalog caches it.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use sealstore_boundary::Host;
use sealstore_format::{
    ErrorCode, LruBudget, Parser, Places, Result, SegmentId, WireWriter, for_each_move, require,
};
use sealstore_keys::{Keys, Token};
use sealstore_proto::internal::SegmentRecord;
use spin::Mutex;

use crate::entry::{Entry, Position};

const SEGMENTS_PER_CALL: usize = 256;

/// The keys in force, which the log's writer replaces when they are rotated.
pub(crate) type SharedKeys = Arc<Mutex<Arc<Keys>>>;

/// How far a cache has followed the log, and from which base.
#[derive(Clone, Copy)]
pub(crate) struct CacheCursor {
    pub(crate) position: Position,
    pub(crate) base: u64,
}

impl CacheCursor {
    pub(crate) fn encode(&self) -> Vec<u8> {
        [self.base.to_be_bytes().as_slice(), &self.position.encode()].concat()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (base, position) = bytes.split_first_chunk()?;
        Some(Self { base: u64::from_be_bytes(*base), position: Position::decode(position)? })
    }
}

/// Stays the same until a chunk moves, is encoded anew or is dropped, or the catalog is rebuilt.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Version(u64);

/// Looks up where chunks lie, and tracks how far the host's catalog can be believed.
pub struct Directory {
    host: Host,
    keys: SharedKeys,
    pub(crate) caches_lag: AtomicBool,
    version: AtomicU64,
    /// The number of a log entry after which no chunk has moved.
    moved_at: AtomicU64,
    /// The last log entry that the catalog is known to have. A volume's commit shows in the log's
    /// state before its chunks show in the catalog.
    followed: AtomicU64,
    is_rebuilt: AtomicBool,
    cache: LruBudget<SegmentId, Arc<Places>>,
    /// This lock keeps what was read under one version from being cached under the next.
    changing: Mutex<()>,
}

impl Directory {
    pub(crate) fn new(host: &Host, keys: &SharedKeys, sequence: u64, cache_bytes: usize) -> Self {
        let (host, keys, cache) = (host.clone(), keys.clone(), LruBudget::new(cache_bytes));
        let (caches_lag, version, followed, is_rebuilt, changing) = Default::default();
        let moved_at = AtomicU64::new(sequence);
        Self { host, keys, caches_lag, version, moved_at, followed, is_rebuilt, cache, changing }
    }

    /// The present version.
    pub fn version(&self) -> Version {
        Version(self.version.load(Ordering::SeqCst))
    }

    /// The last log entry that the catalog is known to have.
    pub fn followed(&self) -> u64 {
        self.followed.load(Ordering::SeqCst)
    }

    /// Whether the catalog is this core's own work, so that a chunk which it lacks does not exist.
    pub fn is_rebuilt(&self) -> bool {
        self.is_rebuilt.load(Ordering::SeqCst)
    }

    pub(crate) fn set_followed(&self, sequence: u64, is_rebuilt: bool) {
        self.followed.store(sequence, Ordering::SeqCst);
        self.is_rebuilt.fetch_or(is_rebuilt, Ordering::SeqCst);
    }

    /// Starts a new version, because the log entry of this number has moved chunks.
    pub(crate) fn advance(&self, sequence: u64) {
        let _changing = self.changing.lock();
        self.cache.clear();
        self.moved_at.store(sequence, Ordering::SeqCst);
        self.version.fetch_add(1, Ordering::SeqCst);
    }

    /// Where the chunks of a segment lie, if that is in the cache.
    pub fn cached(&self, id: SegmentId) -> Option<Arc<Places>> {
        self.cache.get(&id)
    }

    /// The memory that the cache takes.
    pub fn bytes(&self) -> usize {
        self.cache.bytes()
    }

    /// Asks the host where the chunks of these segments lie, and passes each known one to `visit`.
    pub fn load(
        &self,
        ids: &[SegmentId],
        mut visit: impl FnMut(SegmentId, Arc<Places>),
    ) -> Result<()> {
        for batch in ids.chunks(SEGMENTS_PER_CALL) {
            let (version, keys) = (self.version(), self.keys.lock().clone());
            let moved_at = self.moved_at.load(Ordering::SeqCst);
            let found = self.host.read_directory(batch).inspect_err(|_| self.suspect_caches())?;
            // A catalog that lags would offer an upload chunks that are gone.
            let cursor =
                CacheCursor::decode(&found.cursor).map_or(0, |cursor| cursor.position.sequence);
            require(cursor >= moved_at, ErrorCode::StaleCatalog)?;
            for (&id, record) in batch.iter().zip(found.records) {
                if record.is_empty() {
                    continue;
                }
                let places = Arc::new(decrypt_record(&keys, id, &record)?);
                let changing = self.changing.lock();
                if self.version() == version {
                    self.cache.insert(id, places.clone(), places.bytes());
                }
                drop(changing);
                visit(id, places);
            }
        }
        Ok(())
    }

    /// The records that `entry` changes, for a catalog that has followed the log from `base` to it.
    pub(crate) fn records_after(&self, entry: &Entry, base: u64) -> Result<Vec<SegmentRecord>> {
        let (keys, mut changed) = (self.keys.lock().clone(), BTreeMap::new());
        let known = entry.body.moved.iter().chain(entry.restated(base));
        for chunks in known.flat_map(|placement| &placement.chunks) {
            changed.insert(SegmentId::try_from(&chunks.segment)?, Places::default());
        }
        let ids: Vec<_> = changed.keys().copied().collect();
        for batch in ids.chunks(SEGMENTS_PER_CALL) {
            for (&id, record) in batch.iter().zip(self.host.read_directory(batch)?.records) {
                if !record.is_empty() || !entry.body.moved.is_empty() {
                    changed.insert(id, decrypt_record(&keys, id, &record)?);
                }
            }
        }
        for_each_move(entry.placements(base), |segment, home, spans| {
            changed.entry(segment).or_default().apply(home, spans).map(drop)
        })?;
        let encrypt = |(id, places): (SegmentId, Places)| {
            let mut out = WireWriter::default();
            out.bytes(&id.0);
            places.write(&mut out);
            let record = match places.span() {
                0 => Bytes::new(),
                _ => keys.encrypt_token(&self.host, Token::SegmentRecord, &out.finish())?,
            };
            Ok(SegmentRecord { segment: id.into(), record })
        };
        changed.into_iter().map(encrypt).collect()
    }

    /// Has the host's caches checked against the log when the next session starts.
    pub(crate) fn suspect_caches(&self) {
        self.caches_lag.store(true, Ordering::Relaxed);
    }

    /// Whether the host's catalog or index may be behind the log.
    pub fn caches_lag(&self) -> bool {
        self.caches_lag.load(Ordering::Relaxed)
    }
}

fn decrypt_record(keys: &Keys, id: SegmentId, record: &[u8]) -> Result<Places> {
    let plaintext = keys.decrypt_token(Token::SegmentRecord, record).ok();
    let places = plaintext.as_ref().and_then(|plaintext| plaintext.strip_prefix(&id.0));
    Places::parse(&mut Parser::new(places.ok_or(ErrorCode::StaleCatalog)?))
}
