//! Reads a bucket's containers through the local cache.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::frames::FrameCache;
use crate::{
    Error, ObjectId, ObjectName, Part, Span, Storage,
    envelope::{self, HEADER_BYTES, Header, MAX_FILE_BYTES},
    environment::Environment,
    objects::locks::NameLocks,
};

/// This many bytes are fetched with a container's header. That is all of a small container.
const FIRST_FETCH_BYTES: usize = 128 << 10;
/// While whole containers are being read, this many are fetched, since a round trip costs more.
const STREAMING_FIRST_FETCH_BYTES: usize = 1 << 20;
const STREAMING_TIME: Duration = Duration::from_secs(1);
/// Shorter reads are of a volume's blocks or of a recipe, and do not predict the next read.
const MIN_STREAMING_READ_BYTES: usize = 44 << 10;
/// Each prefetch takes a thread, and holds a container in memory.
const MAX_PREFETCHES: usize = 32;
/// A smaller cache would push out what was fetched ahead before it is read.
const MIN_PREFETCH_BUDGET: u64 = 256 << 20;

pub(super) struct ContainerFetcher {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    pub(super) frames: FrameCache,
    /// Keeps two readers from fetching the same container.
    fetching: NameLocks,
    prefetching: Mutex<Vec<(ObjectId, Span)>>,
    /// When a reader last showed that it wants all of a container.
    last_whole: Mutex<Option<Instant>>,
}

impl ContainerFetcher {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
        frames: FrameCache,
    ) -> Self {
        let (fetching, prefetching, last_whole) = Default::default();
        Self { environment, storage, frames, fetching, prefetching, last_whole }
    }

    fn is_streaming(&self) -> bool {
        self.last_whole.lock().is_some_and(|at| self.environment.since(at) < STREAMING_TIME)
    }

    pub(super) fn read(&self, id: ObjectId, span: Span) -> Result<Part, Error> {
        let (name, frames) = (ObjectName::container(id), &self.frames);
        let _fetching = self.fetching.lock(name);
        let header = match self.cached_header(name) {
            Some(header) => header,
            None => {
                let bytes = if self.is_streaming() {
                    STREAMING_FIRST_FETCH_BYTES
                } else {
                    FIRST_FETCH_BYTES
                };
                Header::parse(name, &self.fetch(name, 0..bytes)?)?
            }
        };
        let wanted = header.locate(span)?;
        let sectors = header.bytes_holding(&wanted);
        let part = |read| envelope::extract(&header, &wanted, read);
        if let Some(Ok(part)) = frames.read(id, &sectors).map(part) {
            return Ok(part);
        }
        if span != Span::Tail && header.file_length() as u64 <= frames.budget / 4 {
            // A reader that comes back for more frames probably wants all of this container, and
            // of the next ones too.
            let is_back = frames.note_miss(id);
            let is_long = sectors.len() >= MIN_STREAMING_READ_BYTES;
            if is_back && is_long {
                *self.last_whole.lock() = Some(self.environment.now());
            }
            if is_back || (is_long && self.is_streaming()) {
                return part(self.fetch_whole(name)?.get(sectors).unwrap_or_default().to_vec());
            }
        }
        part(self.fetch(name, sectors)?)
    }

    /// Starts to fetch in the background, unless too many fetches are under way. A failure is
    /// ignored, since the read that follows will meet it again.
    pub(super) fn prefetch(self: &Arc<Self>, id: ObjectId, span: Span) {
        let mut prefetching = self.prefetching.lock();
        let is_needless = self.frames.is_whole(id) || prefetching.contains(&(id, span));
        if is_needless
            || prefetching.len() >= MAX_PREFETCHES
            || self.frames.budget < MIN_PREFETCH_BUDGET
        {
            return;
        }
        if span == Span::Whole {
            *self.last_whole.lock() = Some(self.environment.now());
        }
        let fetcher = self.clone();
        let step = move || {
            match span {
                Span::Whole => fetcher.complete(ObjectName::container(id)),
                _ => drop(fetcher.read(id, span)),
            }
            fetcher.prefetching.lock().retain(|other| *other != (id, span));
            None
        };
        let started = self.environment.spawn("sealstore-prefetch", Duration::ZERO, Box::new(step));
        prefetching.extend(started.map(|_| (id, span)));
    }

    fn complete(&self, name: ObjectName) {
        let _fetching = self.fetching.lock(name);
        // An earlier process may have left all of it in the cache.
        let is_cached = self.cached_header(name).is_some_and(|header| {
            let all = 0..header.payload_length;
            let read = self.frames.read(name.id, &header.bytes_holding(&all));
            read.is_some_and(|read| envelope::extract(&header, &all, read).is_ok())
        });
        if is_cached { self.frames.note_whole(name.id) } else { drop(self.fetch_whole(name)) }
    }

    fn cached_header(&self, name: ObjectName) -> Option<Header> {
        Header::parse(name, &self.frames.read(name.id, &(0..HEADER_BYTES))?).ok()
    }

    fn fetch(&self, name: ObjectName, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let read = self.storage.read(name, range.start as u64, range.len());
        read.inspect(|bytes| self.frames.write(name.id, range.start, bytes))
    }

    fn fetch_whole(&self, name: ObjectName) -> Result<Vec<u8>, Error> {
        self.fetch(name, 0..MAX_FILE_BYTES).inspect(|_| self.frames.note_whole(name.id))
    }
}
