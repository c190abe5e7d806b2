//! Fetches, decrypts and decompresses frames.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use hashbrown::HashSet;
use sealstore_boundary::object_name;
use sealstore_format::{Codec, ErrorCode, ObjectId, Result, require};
use sealstore_proto::internal::{ObjectKind, ObjectRead, PayloadRange};

use super::Reader;
use crate::frame::{Body, Frame, FrameLocation, Record};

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
            Some(frame.lend(payload.slice_ref(payload.get(start..start + length as usize)?)))
        };
        let frames = records.chunk_by(|a, b| a.frame.serial == b.frame.serial);
        Self { _frames: frames.filter_map(lend).collect() }
    }
}

impl Reader<'_> {
    /// The frames of `records` that are not in the cache, each once, as they are first needed.
    fn missing(self, records: &[Arc<Record>]) -> Vec<(&Frame, FrameLocation)> {
        let (cache, mut seen) = (self.cache, HashSet::new());
        let frames = records.iter().map(|record| &*record.frame);
        frames
            .filter(|frame| seen.insert(frame.serial))
            .filter(|frame| cache.frames.get(&frame.serial).is_none())
            .filter_map(|frame| Some((frame, frame.place()?)))
            .collect()
    }

    /// Whether `records` can be read without asking the host.
    pub fn is_cached(self, records: &[Arc<Record>]) -> bool {
        self.missing(records).is_empty()
    }

    /// The containers that reading `records` would have to go to, and that no read went to lately.
    pub fn cold_containers(self, records: &[Arc<Record>]) -> HashSet<ObjectId> {
        let containers = self.missing(records).into_iter().map(|(_, place)| place.container);
        containers.filter(|id| self.cache.containers.get(id).is_none()).collect()
    }

    /// Fetches the frames of `records` with one call, as many from the start as there is room for.
    /// They are read in container order, and neighbours as one.
    pub fn fetch_ahead(self, records: &[Arc<Record>]) -> Result<ReadAhead> {
        let (mut frames, mut wanted, mut room) = (Vec::new(), Vec::new(), MAX_FETCH_BYTES);
        for (frame, place) in self.missing(records) {
            let Some(left) = room.checked_sub(place.stored_length as usize) else { break };
            room = left;
            match frame.fetched.lock().upgrade() {
                Some(stored) => frames.push(stored),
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
        frames.extend(wanted.iter().zip(fetched?).map(|((frame, _), stored)| frame.lend(stored)));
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
        if let Err(error) = chunk
            && let Some(place) = record.frame.place()
        {
            self.blame(record.row.id, place.container, error);
        }
        chunk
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
                let stored = match fetched {
                    Some(stored) => Bytes::clone(&stored),
                    None => self.fetch(&[place])?.pop().ok_or(ErrorCode::Damaged)?,
                };
                let FrameLocation { container, generation, salt, .. } = place;
                let keys = chunks.log.keys();
                let cipher = keys.cipher(ObjectKind::Container, container, generation, &salt)?;
                let mut packed = cipher.decrypt(place.part, &stored)?;
                packed.truncate(packed.len().saturating_sub(place.padding as usize));
                (place.codec, packed, place.length)
            }
        };
        let length = length as usize;
        let buffer = if codec == Codec::None { Vec::new() } else { cache.frame_buffer(length) };
        let bytes = buffer.capacity().max(length);
        let plain = chunks.codecs.decompress(buffer, codec, packed, length)?;
        Ok(cache.frames.insert(frame.serial, plain, bytes))
    }

    /// The stored bytes at each place.
    fn fetch(self, places: &[FrameLocation]) -> Result<Vec<Bytes>> {
        let end = |place: &FrameLocation| place.offset + u64::from(place.stored_length);
        let groups = || places.chunk_by(|a, b| a.container == b.container && end(a) == b.offset);
        let read = |group: &[FrameLocation]| {
            let (first, last) = group.first().zip(group.last())?;
            self.cache.containers.insert(first.container, (), 0);
            let name = object_name(ObjectKind::Container, first.container);
            let range = PayloadRange { offset: first.offset, length: end(last) - first.offset };
            Some(ObjectRead { name: Some(name), range: Some(range) })
        };
        let reads: Vec<_> = groups().filter_map(read).collect();
        let parts = if reads.is_empty() { Vec::new() } else { self.chunks.log.host.read(reads)? };
        let mut frames = Vec::new();
        for (group, mut part) in groups().zip(parts) {
            for length in group.iter().map(|place| place.stored_length as usize) {
                require(length <= part.payload.len(), ErrorCode::Damaged)?;
                frames.push(part.payload.split_to(length));
            }
        }
        Ok(frames)
    }
}
