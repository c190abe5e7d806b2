//! Fetches, decrypts and decompresses frames.

use alloc::{sync::Arc, vec::Vec};

use bytes::Bytes;
use sealstore_proto::internal::{ObjectKind, ObjectRead, Part, PayloadRange};

use super::Reader;
use crate::{
    ErrorCode, Result,
    container::{Body, Frame, Place, Record},
    host::object_name,
};

const MAX_PREFETCH_BYTES: usize = 8 << 20;

impl Reader<'_> {
    /// Brings the frames of `records` into the cache with one call, as far as there is room.
    pub(crate) fn prefetch(self, records: &[Arc<Record>]) -> Result<()> {
        let cache = &self.store.cache.frames;
        let mut frames: Vec<&Frame> = records.iter().map(|record| &*record.frame).collect();
        frames.sort_unstable_by_key(|frame| frame.serial);
        frames.dedup_by_key(|frame| frame.serial);
        let missing = frames.into_iter().filter(|frame| cache.get(&frame.serial).is_none());
        let mut room = MAX_PREFETCH_BYTES.min(cache.budget() / 4);
        let wanted: Vec<_> = missing
            .filter_map(|frame| Some((frame, frame.place()?)))
            .take_while(|(_, place)| {
                room.checked_sub(place.length as usize).map(|left| room = left).is_some()
            })
            .collect();
        self.fetch(&wanted).map(drop)
    }

    /// A chunk as it lies in its frame.
    pub(super) fn encoded(self, record: &Record) -> Result<Bytes> {
        let start = record.offset as usize;
        let range = start..start + record.row.encoded_length as usize;
        let (frame, cache) = (&*record.frame, &self.store.cache.frames);
        let body = match &*frame.body() {
            Body::Filling(bytes) => {
                return bytes.get(range).map(Bytes::copy_from_slice).ok_or(ErrorCode::Internal);
            }
            settled => settled.clone(),
        };
        let plain = match (body, cache.get(&frame.serial)) {
            (Body::Full(plain), _) | (_, Some(plain)) => plain,
            (Body::Packed { codec, packed, length }, None) => {
                let plain = self.store.codecs.decompress(codec, packed, length as usize)?;
                cache.insert(frame.serial, plain, length as usize)
            }
            (Body::Stored(place), None) => {
                self.fetch(&[(frame, place)])?.pop().ok_or(ErrorCode::Damaged)?
            }
            (Body::Filling(_), None) => return Err(ErrorCode::Internal),
        };
        plain.get(range).map(|chunk| plain.slice_ref(chunk)).ok_or(ErrorCode::Damaged)
    }

    fn fetch(self, frames: &[(&Frame, Place)]) -> Result<Vec<Bytes>> {
        if frames.is_empty() {
            return Ok(Vec::new());
        }
        let read = |(_, place): &(_, Place)| ObjectRead {
            name: Some(object_name(ObjectKind::Container, place.container)),
            range: Some(PayloadRange { offset: place.offset, length: place.stored_length.into() }),
        };
        let parts = self.store.host.read(frames.iter().map(read).collect())?;
        let (keys, cache) = (self.store.keys(), &self.store.cache.frames);
        let open = |(&(frame, place), part): (&(&Frame, Place), Part)| {
            // Another thread may have decoded it while this one was busy with the frame before.
            if let Some(plain) = cache.get(&frame.serial) {
                return Ok(plain);
            }
            let cipher =
                keys.cipher(ObjectKind::Container, place.container, frame.generation, &place.salt)?;
            let packed = cipher.open(place.part, &part.payload)?;
            let plain = self.store.codecs.decompress(place.codec, packed, place.length as usize)?;
            Ok(cache.insert(frame.serial, plain, place.length as usize))
        };
        frames.iter().zip(parts).map(open).collect()
    }
}
