//! A frame: many chunks of one tenant, compressed and encrypted as one.

use alloc::{
    sync::{Arc, Weak},
    vec::Vec,
};
use core::{
    mem,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use spin::{Mutex, MutexGuard};

use super::Codec;
use crate::{
    ErrorCode, Result,
    ids::{DomainId, ObjectId},
    keys::{Generation, TAG_BYTES},
    privacy::TagDomain,
    store::Store,
};

/// Tells the frames in memory apart, for the cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FrameSerial(u64);

/// Who laid a frame out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Tier {
    /// An upload.
    Fresh = 0,
    /// Upkeep, in the order of a newest snapshot.
    Newest = 1,
    /// Upkeep, for older snapshots.
    Older = 2,
    /// A volume, in frames so small that one block is quick to read. Upkeep keeps them so.
    Blocks = 3,
}

/// What all chunks of a frame have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Lane {
    pub(crate) tier: Tier,
    pub(crate) domain: DomainId,
    pub(crate) tags: TagDomain,
    /// The key generation under which they were first stored. Moving them under a later one does
    /// not undo an exposure.
    pub(crate) origin: Generation,
}

/// Where a frame lies in a container, and what opens it.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) container: ObjectId,
    pub(crate) generation: Generation,
    pub(crate) salt: [u8; 32],
    pub(crate) part: u32,
    pub(crate) offset: u64,
    pub(crate) stored_length: u32,
    /// How many of its bytes, once decrypted, are only there to hide its length.
    pub(crate) padding: u32,
    pub(crate) codec: Codec,
    pub(crate) length: u32,
}

/// A frame passes through these in order, and can be read in each. So a new chunk can serve as a
/// base at once.
#[derive(Clone)]
pub(crate) enum Body {
    Filling(Vec<u8>),
    Full(Bytes),
    Packed { codec: Codec, packed: Bytes, length: u32, padding: u32 },
    Stored(Place),
}

pub(crate) struct Frame {
    pub(crate) serial: FrameSerial,
    pub(crate) lane: Lane,
    /// Held while the frame is decompressed, so that no other thread does the same.
    pub(crate) decoding: Mutex<()>,
    /// Its stored bytes, for as long as a reader that fetched them ahead keeps them.
    pub(crate) fetched: Mutex<Weak<Bytes>>,
    /// The lengths of its chunks until it is packed, if each is to be compressed by itself.
    lengths: Mutex<Vec<usize>>,
    body: Mutex<Body>,
}

impl Frame {
    pub(crate) fn new(lane: Lane, body: Body) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = FrameSerial(SERIALS.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self {
            serial,
            lane,
            decoding: Mutex::new(()),
            fetched: Mutex::default(),
            lengths: Mutex::default(),
            body: Mutex::new(body),
        })
    }

    /// Hold it only for a moment: other threads spin meanwhile.
    pub(crate) fn body(&self) -> MutexGuard<'_, Body> {
        self.body.lock()
    }

    pub(crate) fn place(&self) -> Option<Place> {
        if let Body::Stored(place) = *self.body() { Some(place) } else { None }
    }

    /// Adds to a frame that is filling, and returns the offset at which `bytes` now lie.
    pub(crate) fn append(&self, bytes: &[u8]) -> Result<usize> {
        let Body::Filling(filling) = &mut *self.body() else { return Err(ErrorCode::Internal) };
        filling.extend_from_slice(bytes);
        if self.lane.tags.hides_twins() {
            self.lengths.lock().push(bytes.len());
        }
        Ok(filling.len() - bytes.len())
    }

    pub(crate) fn close(&self) {
        let mut body = self.body();
        if let Body::Filling(bytes) = &mut *body {
            *body = Body::Full(mem::take(bytes).into());
        }
    }

    /// Compresses a closed frame in place, and returns its new length with its padding.
    pub(crate) fn pack(&self, store: &Store, level: i32) -> Result<usize> {
        let Body::Full(plain) = self.body().clone() else { return Err(ErrorCode::Internal) };
        let (length, codec) = (plain.len() as u32, store.settings.codec);
        let lengths = mem::take(&mut *self.lengths.lock());
        let (codec, packed) = match self.lane.tags.hides_twins() {
            true => store.codecs.compress_apart(codec, level, plain, &lengths)?,
            false => store.codecs.compress(codec, level, plain)?,
        };
        let step = store.log.policy().privacy.frame_padding.map_or(1, |step| step.get() as usize);
        let padded_length = (packed.len() + TAG_BYTES).next_multiple_of(step) - TAG_BYTES;
        let padding = (padded_length - packed.len()) as u32;
        let _freed_after_the_lock =
            mem::replace(&mut *self.body(), Body::Packed { codec, packed, length, padding });
        Ok(padded_length)
    }
}
