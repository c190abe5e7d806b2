//! Fetches, decrypts and decompresses frames.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use hashbrown::HashSet;
use sealstore_boundary::object_name;
use sealstore_format::{ErrorCode, ObjectId, Result, require};
use sealstore_proto::internal::{ObjectKind, ObjectRead, PayloadRange};

use super::Reader;
use crate::frame::{Body, Frame, Place, Record};

const MAX_FETCH_BYTES: usize = 5 << 20;

/// Keeps frames that were fetched ahead. They are not in the cache, where other readers could
/// push them out before their turn.
#[must_use]
pub struct ReadAhead {
    _frames: Vec<Arc<Bytes>>,
}

impl ReadAhead {
    /// Lends the frames of `records` their bytes from `payload`, which is all of their container.
    pub fn within(payload: &Bytes, records: &[Record]) -> Self {
        let lend = |same: &[Record]| {
            let frame = &same.first()?.frame;
            let (start, length) = frame.place().map(|it| (it.offset as usize, it.stored_length))?;
            let sealed = Arc::new(payload.slice_ref(payload.get(start..start + length as usize)?));
            *frame.fetched.lock() = Arc::downgrade(&sealed);
            Some(sealed)
        };
        let frames = records.chunk_by(|a, b| a.frame.serial == b.frame.serial);
        Self { _frames: frames.filter_map(lend).collect() }
    }
}

impl Reader<'_> {
    /// The frames of `records` that are not in the cache, each once, as they are first needed.
    fn missing(self, records: &[Arc<Record>]) -> Vec<(&Frame, Place)> {
        let (cache, mut seen) = (self.cache, HashSet::new());
        let frames = records.iter().map(|record| &*record.frame);
        frames
            .filter(|frame| seen.insert(frame.serial))
            .filter(|frame| cache.frames.get(&frame.serial).is_none())
            .filter_map(|frame| Some((frame, frame.place()?)))
            .collect()
    }

    pub fn is_cached(self, records: &[Arc<Record>]) -> bool {
        self.missing(records).is_empty()
    }

    /// The containers that reading `records` would have to go to, and that no read went to lately.
    pub fn cold_containers(self, records: &[Arc<Record>]) -> HashSet<ObjectId> {
        let containers = self.missing(records).into_iter().map(|(_, place)| place.container);
        containers.filter(|id| self.cache.containers.get(id).is_none()).collect()
    }

    /// Fetches the frames of `records` with one call, the first first as far as there is room. They
    /// are read in container order, and neighbours as one.
    pub fn fetch_ahead(self, records: &[Arc<Record>]) -> Result<ReadAhead> {
        let (mut frames, mut wanted, mut room) = (Vec::new(), Vec::new(), MAX_FETCH_BYTES);
        for (frame, place) in self.missing(records) {
            let Some(left) = room.checked_sub(place.stored_length as usize) else { break };
            room = left;
            match frame.fetched.lock().upgrade() {
                Some(sealed) => frames.push(sealed),
                None => wanted.push((frame, place)),
            }
        }
        wanted.sort_unstable_by_key(|(_, place)| (place.container, place.offset));
        let places: Vec<_> = wanted.iter().map(|(_, place)| *place).collect();
        let fetched = self.fetch(&places).inspect_err(|&error| {
            // The host does not say which of them has failed, so each frame is read by itself.
            let frames = records.chunk_by(|a, b| a.frame.serial == b.frame.serial);
            let firsts = frames.filter_map(<[_]>::first).filter(|_| error == ErrorCode::Damaged);
            _ = firsts.map(|record| self.encoded(record)).find(Result::is_err);
        });
        for ((frame, _), sealed) in wanted.into_iter().zip(fetched?) {
            let sealed = Arc::new(sealed);
            *frame.fetched.lock() = Arc::downgrade(&sealed);
            frames.push(sealed);
        }
        Ok(ReadAhead { _frames: frames })
    }

    /// Brings the frames of `records` into the cache, decoded, as far as there is room.
    pub fn prefetch(self, records: &[Arc<Record>]) -> Result<()> {
        let mut room = self.cache.frames.budget() / 4;
        let mut wanted = self.missing(records).into_iter().take_while(|(_, place)| {
            room.checked_sub(place.length as usize).map(|left| room = left).is_some()
        });
        let _read_ahead = self.fetch_ahead(records)?;
        wanted.try_for_each(|(frame, _)| self.plain(frame).map(drop))
    }

    /// A chunk as it lies in its frame.
    pub fn encoded(self, record: &Record) -> Result<Bytes> {
        let start = record.offset as usize;
        let range = start..start + record.row.encoded_length as usize;
        if let Body::Filling(bytes) = &*record.frame.body() {
            return bytes.get(range).map(Bytes::copy_from_slice).ok_or(ErrorCode::Internal);
        }
        let chunk = self.plain(&record.frame).and_then(|plain| {
            plain.get(range).map(|chunk| plain.slice_ref(chunk)).ok_or(ErrorCode::Damaged)
        });
        chunk.inspect_err(|&error| self.blame_record(record, error))
    }

    fn plain(self, frame: &Frame) -> Result<Bytes> {
        let (chunks, cache) = (self.chunks, self.cache);
        if let Some(plain) = cache.frames.get(&frame.serial) {
            return Ok(plain);
        }
        let _decoding = chunks.log.host.wait_for(&frame.decoding);
        let body = frame.body().clone();
        let (codec, packed, length) = match (body, cache.frames.get(&frame.serial)) {
            (Body::Full(plain), _) | (_, Some(plain)) => return Ok(plain),
            (Body::Filling(_), None) => return Err(ErrorCode::Internal),
            (Body::Packed { codec, packed, length, .. }, None) => (codec, packed, length),
            (Body::Stored(place), None) => {
                let fetched = frame.fetched.lock().upgrade();
                let sealed = match fetched {
                    Some(sealed) => Bytes::clone(&sealed),
                    None => self.fetch(&[place])?.pop().ok_or(ErrorCode::Damaged)?,
                };
                let Place { container, generation, salt, .. } = place;
                let cipher = chunks.log.keys().cipher(
                    ObjectKind::Container,
                    container,
                    generation,
                    &salt,
                )?;
                let mut packed = cipher.decrypt(place.part, &sealed)?;
                packed.truncate(packed.len().saturating_sub(place.padding as usize));
                (place.codec, packed, place.length)
            }
        };
        let plain = chunks.codecs.decompress(codec, packed, length as usize)?;
        Ok(cache.frames.insert(frame.serial, plain, length as usize))
    }

    /// The stored bytes at each place.
    fn fetch(self, places: &[Place]) -> Result<Vec<Bytes>> {
        let end = |place: &Place| place.offset + u64::from(place.stored_length);
        let stretches = || places.chunk_by(|a, b| a.container == b.container && end(a) == b.offset);
        let read = |stretch: &[Place]| {
            let (first, last) = stretch.first().zip(stretch.last())?;
            self.cache.containers.insert(first.container, (), 0);
            Some(ObjectRead {
                name: Some(object_name(ObjectKind::Container, first.container)),
                range: Some(PayloadRange {
                    offset: first.offset,
                    length: end(last) - first.offset,
                }),
            })
        };
        let reads: Vec<_> = stretches().filter_map(read).collect();
        let parts = if reads.is_empty() { Vec::new() } else { self.chunks.log.host.read(reads)? };
        let mut frames = Vec::new();
        for (stretch, mut part) in stretches().zip(parts) {
            for length in stretch.iter().map(|place| place.stored_length as usize) {
                require(length <= part.payload.len(), ErrorCode::Damaged)?;
                frames.push(part.payload.split_to(length));
            }
        }
        Ok(frames)
    }
}
