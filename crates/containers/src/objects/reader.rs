//! Reads only the sectors asked for, and owns every cache of objects. Any damage is an error here.

use std::{num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;

use super::{
    direct::DirectReader,
    remote::{self, FrameCache, RemoteCache},
};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Part, Span, Storage,
    envelope::{self, HEADER_BYTES, Header, Restored, SECTOR_BYTES},
    environment::Environment,
};

/// The memory that one cached header takes.
const CACHED_HEADER_BYTES: usize = 192;
/// The memory for containers that reads have healed, or tried to.
const HEALED_BYTES: usize = 32 << 20;
const MAX_HEALED: usize = 64;

pub(crate) struct Reader {
    direct: DirectReader,
    headers: Mutex<LruCache<ObjectName, Header>>,
    /// The containers that were healed most recently, so that each range need not heal them again.
    healed: Mutex<Vec<Restored>>,
    remote: Option<RemoteCache>,
}

impl Reader {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
        frames: Option<FrameCache>,
        header_memory: usize,
    ) -> Self {
        let first_read_bytes =
            if frames.is_some() { remote::FIRST_READ_BYTES } else { SECTOR_BYTES };
        let direct = DirectReader { environment, storage, first_read_bytes };
        let capacity = NonZeroUsize::new(header_memory / CACHED_HEADER_BYTES);
        // Unlike `LruCache::new`, this allocates nothing in advance.
        let mut headers = LruCache::unbounded();
        headers.resize(capacity.unwrap_or(NonZeroUsize::MIN));
        let remote = frames.map(|frames| RemoteCache::new(direct.clone(), frames));
        Self { direct, headers: Mutex::new(headers), healed: Mutex::default(), remote }
    }

    /// The caches of a remote storage. A local one has none.
    pub(crate) fn remote(&self) -> Option<&RemoteCache> {
        self.remote.as_ref()
    }

    pub(super) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        match &self.remote {
            Some(remote) => remote.list(kind, below, limit),
            None => self.direct.list(kind, below, limit),
        }
    }

    pub(super) fn read(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        let read = match (span, &self.remote) {
            (Span::Whole, Some(remote)) => remote.read_whole(name),
            (Span::Whole, None) => self.direct.read_whole(name),
            (_, Some(remote)) if name.kind == ObjectKind::Container => {
                remote.read_container(name.id, span)
            }
            _ => self.read_part(name, span),
        };
        if read.as_ref().is_err_and(Error::is_loss) {
            self.headers.lock().pop(&name);
        }
        read
    }

    /// Lets the disk start on a part of an object, if the object's header is cached.
    pub(crate) fn will_read(&self, name: ObjectName, span: Span) {
        let header = self.headers.lock().get(&name).copied();
        if let Some(header) = header
            && let Ok(wanted) = header.locate(span)
        {
            let sectors = header.bytes_holding(&wanted);
            self.direct.storage.will_read(name, sectors.start as u64, sectors.len());
        }
    }

    /// Drops all that is cached of an object.
    pub(crate) fn forget(&self, name: ObjectName) {
        self.headers.lock().pop(&name);
        self.healed.lock().retain(|healed| healed.name() != name);
        if let Some(remote) = &self.remote {
            remote.forget(name);
        }
    }

    pub(super) fn healed(&self, name: ObjectName) -> Option<Restored> {
        self.healed.lock().iter().find(|healed| healed.name() == name).cloned()
    }

    pub(super) fn keep_healed(&self, object: &Restored) {
        // Other kinds are read once and whole, so keeping them would save nothing.
        if object.name().kind == ObjectKind::Container {
            let (mut healed, mut bytes) = (self.healed.lock(), 0);
            healed.insert(0, object.clone());
            healed.truncate(MAX_HEALED);
            healed.retain(|object| {
                bytes += object.payload.len();
                bytes <= HEALED_BYTES
            });
        }
    }

    fn read_part(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        let storage = &self.direct.storage;
        let cached = self.headers.lock().get(&name).copied();
        let header = match cached {
            Some(header) => header,
            None => Header::parse(name, &storage.read(name, 0, HEADER_BYTES)?)?,
        };
        if cached.is_none() {
            self.headers.lock().put(name, header);
        }
        let wanted = header.locate(span)?;
        let sectors = header.bytes_holding(&wanted);
        envelope::extract(
            &header,
            &wanted,
            storage.read(name, sectors.start as u64, sectors.len())?,
        )
    }
}
