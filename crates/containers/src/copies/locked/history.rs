//! Which version of a name is the object.

use std::{
    collections::{BTreeMap, VecDeque},
    io, mem,
    num::NonZeroUsize,
    ops::ControlFlow,
    sync::{Arc, Once},
};

use jiff::Timestamp;
use lru::LruCache;
use parking_lot::Mutex;

pub(super) use crate::storage::s3::keys::key;
use crate::{
    Error, MAX_FILE_BYTES, ObjectId, ObjectKind, ObjectName, Restored, Storage,
    environment::{Environment, RealEnvironment},
    storage::{
        S3Storage,
        s3::{
            PAGE_KEYS, keys,
            versions::{Listing, Position, Version},
        },
    },
};

/// Only so many of a name's oldest versions are looked at, however many a thief adds.
const VERSIONS_KEPT: usize = 16;
const CHOICES_CACHED: NonZeroUsize = NonZeroUsize::new(16 << 10).unwrap();
/// A first page has room for this many versions beyond one of each key that is wanted.
const SPARE_KEYS: usize = 16;

/// One command may open a copy several times, and should warn only once.
static WARNING: Once = Once::new();

/// The versions that may be a name's object, oldest first. There is at least one.
pub(super) struct History {
    pub(super) versions: Vec<Version>,
    /// Whether it was deleted while the copy was locked, which replication never does that way.
    was_deleted: bool,
}

impl History {
    pub(super) fn first_time(&self) -> Timestamp {
        self.versions[0].time
    }

    /// Versions with one size and one tag may still differ, since rot changes neither.
    pub(super) fn is_undisputed(&self) -> bool {
        self.versions.len() == 1
    }

    /// Whether a further version might be left out.
    pub(super) fn is_full(&self) -> bool {
        self.versions.len() >= VERSIONS_KEPT
    }
}

/// What a listing has shown of one key so far.
#[derive(Default)]
struct Seen {
    /// The last version or delete marker from before the copy was locked.
    before: Option<Version>,
    since: VecDeque<Version>,
    was_deleted: bool,
}

impl Seen {
    fn into_history(self) -> Option<History> {
        let before = self.before.filter(|version| version.size.is_some());
        let versions = Vec::from_iter(before.into_iter().chain(self.since));
        (!versions.is_empty()).then_some(History { versions, was_deleted: self.was_deleted })
    }
}

/// The versions in a bucket.
pub(super) struct Histories {
    bucket: Arc<S3Storage>,
    /// Whatever is later than this is left out.
    at: Option<Timestamp>,
    /// When the copy was locked. Until then, overwriting and deleting meant what they say.
    locked_since: Mutex<Timestamp>,
    chosen: Mutex<LruCache<ObjectName, Version>>,
}

impl Histories {
    pub(super) fn new(bucket: Arc<S3Storage>, at: Option<Timestamp>) -> Self {
        let (locked_since, chosen) = (Timestamp::MAX.into(), LruCache::new(CHOICES_CACHED).into());
        Self { bucket, at, locked_since, chosen }
    }

    pub(super) fn at(&self) -> Option<Timestamp> {
        self.at
    }

    pub(super) fn set_locked_since(&self, time: Timestamp) {
        *self.locked_since.lock() = time;
        self.chosen.lock().clear();
    }

    pub(super) fn forget(&self, name: ObjectName) {
        self.chosen.lock().pop(&name);
    }

    /// Maps `items`, with as many requests under way as suits the bucket.
    pub(super) fn each<T: Sync, U: Send>(
        &self,
        items: &[T],
        each: impl Fn(&T) -> Result<U, Error> + Sync,
    ) -> Result<Vec<U>, Error> {
        (&RealEnvironment as &dyn Environment).try_map(self.bucket.width(), items, each)
    }

    pub(super) fn of(&self, name: ObjectName) -> Result<Option<History>, Error> {
        let mut found = None;
        self.scan_keys(name.kind, &key(name), None, 1, |_, history| {
            found = Some(history);
            Ok(ControlFlow::Break(()))
        })?;
        Ok(found)
    }

    /// Visits the ids of a kind, greatest first, of which about `wanted` will be needed.
    pub(super) fn scan(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        wanted: usize,
        visit: impl FnMut(ObjectId, History) -> Result<ControlFlow<()>, Error>,
    ) -> Result<(), Error> {
        self.scan_keys(kind, keys::layout(kind).0, below, wanted, visit)
    }

    fn scan_keys(
        &self,
        kind: ObjectKind,
        start: &str,
        below: Option<ObjectId>,
        wanted: usize,
        mut visit: impl FnMut(ObjectId, History) -> Result<ControlFlow<()>, Error>,
    ) -> Result<(), Error> {
        let mut after: Option<Position> = below.map(|id| (key(ObjectName { kind, id }), None));
        let mut limit = wanted.saturating_add(SPARE_KEYS).min(PAGE_KEYS);
        let mut seen = BTreeMap::<ObjectId, Seen>::new();
        loop {
            let (versions, next) = match self.bucket.versions(start, after.as_ref(), limit)? {
                Listing::Page(versions, next) => (versions, next),
                Listing::Denied(error) => return Err(error),
                Listing::Unsupported => Err(io::Error::other("the server keeps no versions"))?,
            };
            for version in versions {
                if let Some(id) = keys::parse(kind, &version.key)
                    && below.is_none_or(|below| id < below)
                {
                    self.add(kind, seen.entry(id).or_default(), version);
                }
            }
            // The key at which a page ends may have more versions on the next.
            let open =
                next.as_ref().and_then(|(key, _)| seen.remove_entry(&keys::parse(kind, key)?));
            for (id, seen) in mem::replace(&mut seen, open.into_iter().collect()).into_iter().rev()
            {
                let Some(history) = seen.into_history() else { continue };
                if history.is_undisputed() {
                    self.choose(ObjectName { kind, id }, &history)?;
                }
                if visit(id, history)?.is_break() {
                    return Ok(());
                }
            }
            if next.is_none() {
                return Ok(());
            }
            (after, limit) = (next, PAGE_KEYS);
        }
    }

    /// Takes in a version that is older than those of its kind so far.
    fn add(&self, kind: ObjectKind, seen: &mut Seen, version: Version) {
        // Recovery adds sealed keys, and has to find them again whatever time it reads.
        let is_late = self.at.is_some_and(|at| version.time > at);
        if is_late && kind.original() != ObjectKind::SealedKeys {
            return;
        }
        if !is_late && version.time < *self.locked_since.lock() {
            if seen.before.as_ref().is_none_or(|before| before.time < version.time) {
                seen.before = Some(version);
            }
        } else if version.size.is_some() {
            // Amazon dates an upload in parts by when it began, so one can slip in before the real
            // object. Its tag ends in the number of parts, and replication never uploads that way.
            let end = version.tag.trim_end_matches('"').rsplit_once('-').map(|(_, end)| end);
            if end.is_some_and(|parts| parts.len() <= 5 && parts.parse::<u16>().is_ok()) {
                return;
            }
            seen.since.push_front(version);
            seen.since.truncate(VERSIONS_KEPT);
        } else {
            seen.was_deleted |= kind == ObjectKind::Container || kind == ObjectKind::KeyHeader;
        }
    }

    /// The version that is read for a name.
    pub(super) fn chosen(&self, name: ObjectName) -> Result<Option<Version>, Error> {
        if let Some(version) = self.chosen.lock().get(&name) {
            return Ok(Some(version.clone()));
        }
        self.of(name)?.map(|history| self.choose(name, &history)).transpose()
    }

    /// The oldest whole version is the object. If that one has had to be healed, a later version
    /// with just the bytes that it was created with is taken instead.
    pub(super) fn choose(&self, name: ObjectName, history: &History) -> Result<Version, Error> {
        let (mut chosen, mut created) = (&history.versions[0], None);
        let disputed = if history.is_undisputed() { &[][..] } else { &history.versions };
        for version in disputed {
            let file = self.read(version)?;
            if created.is_none()
                && let Some(object) = whole(name, &file)
            {
                (chosen, created) = (version, Some(object.encode()?));
            }
            if created.as_ref() == Some(&file) {
                chosen = version;
                break;
            }
        }
        let is_overwritten = history.versions.last().is_some_and(|last| last.tag != chosen.tag);
        if history.was_deleted || (is_overwritten && name.kind != ObjectKind::Replica) {
            WARNING.call_once(|| {
                tracing::warn!(
                    "someone has deleted or overwritten objects of the locked copy, so their \
                     locked versions are read; replace the bucket's credentials"
                );
            });
        }
        self.chosen.lock().put(name, chosen.clone());
        Ok(chosen.clone())
    }

    pub(super) fn read(&self, version: &Version) -> Result<Vec<u8>, Error> {
        if version.size.is_some_and(|size| size > MAX_FILE_BYTES as u64) {
            return Ok(Vec::new());
        }
        match self.bucket.read_version(version, 0, MAX_FILE_BYTES) {
            Err(Error::NotFound) => Ok(Vec::new()),
            read => read,
        }
    }

    /// The object in one file, if that is whole.
    pub(super) fn load(&self, file: ObjectName) -> Result<Option<Restored>, Error> {
        let Some(version) = self.chosen(file)? else { return Ok(None) };
        Ok(whole(file, &self.read(&version)?))
    }
}

fn whole(file: ObjectName, bytes: &[u8]) -> Option<Restored> {
    let name = ObjectName { kind: file.kind.original(), ..file };
    Restored::from_file(name, bytes).ok().filter(Restored::is_whole)
}
