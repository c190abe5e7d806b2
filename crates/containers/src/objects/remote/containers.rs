//! Reads a bucket's containers through the local cache.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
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
/// A new index needs each container's table, and the backup that waits for it then needs many of
/// their frames. So of the first few containers this much is fetched, which is all of most small
/// ones. That saves up to three requests for each, and can waste no more than 64 MiB.
const INDEXING_FIRST_FETCH_BYTES: usize = 2 << 20;
const INDEXING_LONG_FETCHES: usize = 32;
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
    pub(super) frames: Arc<FrameCache>,
    /// Keeps two readers from fetching the same container.
    fetching: NameLocks,
    prefetching: Mutex<Vec<(ObjectId, Span)>>,
    /// When a reader last showed that it wants all of a container.
    last_whole: Mutex<Option<Instant>>,
    /// How many more tables are fetched with [`INDEXING_FIRST_FETCH_BYTES`].
    long_fetches_left: AtomicUsize,
}

impl ContainerFetcher {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
        frames: Arc<FrameCache>,
    ) -> Self {
        let (fetching, prefetching, last_whole, long_fetches_left) = Default::default();
        Self { environment, storage, frames, fetching, prefetching, last_whole, long_fetches_left }
    }

    /// Says that the deduplication index is about to be built from nothing.
    pub(super) fn expect_indexing(&self) {
        if self.frames.budget >= MIN_PREFETCH_BUDGET {
            self.long_fetches_left.store(INDEXING_LONG_FETCHES, Relaxed);
        }
    }

    fn first_fetch_bytes(&self, span: Span) -> usize {
        let take_one = |left: usize| left.checked_sub(1).filter(|_| span == Span::Tail);
        if self.long_fetches_left.fetch_update(Relaxed, Relaxed, take_one).is_ok() {
            INDEXING_FIRST_FETCH_BYTES
        } else if self.is_streaming() {
            STREAMING_FIRST_FETCH_BYTES
        } else {
            FIRST_FETCH_BYTES
        }
    }

    fn is_streaming(&self) -> bool {
        self.last_whole.lock().is_some_and(|at| self.environment.since(at) < STREAMING_TIME)
    }

    pub(super) fn read(&self, id: ObjectId, span: Span) -> Result<Part, Error> {
        let (name, frames) = (ObjectName::container(id), &self.frames);
        let _fetching = self.fetching.lock(name);
        let header = match self.cached_header(name) {
            Some(header) => header,
            None => Header::parse(name, &self.fetch(name, 0..self.first_fetch_bytes(span))?)?,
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
