//! A frame: many chunks of one tenant, compressed and encrypted as one.

use alloc::{
    sync::{Arc, Weak},
    vec::Vec,
};
use core::{
    hash::Hash,
    mem,
    sync::atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use sealstore_format::{
    Codec, Codecs, ErrorCode, FrameClass, Generation, Label, ObjectId, Result, Row, TAG_BYTES,
};
use sealstore_log::Suspicion;
use spin::{Mutex, MutexGuard};

/// Tells the frames in memory apart, for the cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameSerial(u64);

/// Where a frame lies in a container, and what opens it.
#[derive(Clone, Copy)]
pub struct Place {
    pub container: ObjectId,
    pub generation: Generation,
    pub salt: [u8; 32],
    pub part: u32,
    pub offset: u64,
    pub stored_length: u32,
    /// How many of its bytes, once decrypted, are only there to hide its length.
    pub padding: u32,
    pub codec: Codec,
    pub length: u32,
}

/// A frame passes through these in order, and can be read in each. So a new chunk can serve as a
/// base at once.
#[derive(Clone)]
pub enum Body {
    Filling(Vec<u8>),
    Full(Bytes),
    Packed { codec: Codec, packed: Bytes, length: u32, padding: u32 },
    Stored(Place),
}

pub struct Frame {
    pub serial: FrameSerial,
    pub class: FrameClass,
    /// PinList while the frame is decompressed, so that no other thread does the same.
    pub(crate) decoding: Mutex<()>,
    /// Its stored bytes, for as long as a reader that fetched them ahead keeps them.
    pub(crate) fetched: Mutex<Weak<Bytes>>,
    /// The lengths of its chunks until it is packed, if each is to be compressed by itself.
    lengths: Mutex<Vec<usize>>,
    body: Mutex<Body>,
}

impl Frame {
    pub fn new(class: FrameClass, body: Body) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = FrameSerial(SERIALS.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self {
            serial,
            class,
            decoding: Mutex::new(()),
            fetched: Mutex::default(),
            lengths: Mutex::default(),
            body: Mutex::new(body),
        })
    }

    /// Pin it only for a moment: other threads spin meanwhile.
    pub fn body(&self) -> MutexGuard<'_, Body> {
        self.body.lock()
    }

    pub fn place(&self) -> Option<Place> {
        if let Body::Stored(place) = *self.body() { Some(place) } else { None }
    }

    /// Adds to a frame that is filling, and returns the offset at which `bytes` now lie.
    pub fn append(&self, bytes: &[u8]) -> Result<usize> {
        let Body::Filling(filling) = &mut *self.body() else { return Err(ErrorCode::Internal) };
        filling.extend_from_slice(bytes);
        if self.class.tags.hides_duplicates() {
            self.lengths.lock().push(bytes.len());
        }
        Ok(filling.len() - bytes.len())
    }

    pub fn close(&self) {
        let mut body = self.body();
        if let Body::Filling(bytes) = &mut *body {
            *body = Body::Full(mem::take(bytes).into());
        }
    }

    /// Compresses a closed frame in place. Returns its new length, padded so that it is stored as a
    /// multiple of `step`.
    pub fn pack(&self, codecs: &Codecs, codec: Codec, level: i32, step: usize) -> Result<usize> {
        let Body::Full(plain) = self.body().clone() else { return Err(ErrorCode::Internal) };
        let (length, lengths) = (plain.len() as u32, mem::take(&mut *self.lengths.lock()));
        let (codec, packed) = match self.class.tags.hides_duplicates() {
            true => codecs.compress_apart(codec, level, plain, &lengths)?,
            false => codecs.compress(codec, level, plain)?,
        };

        let padded_length = (packed.len() + TAG_BYTES).next_multiple_of(step) - TAG_BYTES;
        let padding = (padded_length - packed.len()) as u32;
        let _freed_after_the_lock =
            mem::replace(&mut *self.body(), Body::Packed { codec, packed, length, padding });
        Ok(padded_length)
    }
}

/// A chunk, and where to find it.
#[derive(Clone)]
pub struct Record {
    pub row: Row,
    pub frame: Arc<Frame>,
    pub offset: u32,
}

impl Record {
    pub fn label(&self) -> Label {
        Label {
            fingerprint: self.row.fingerprint,
            tags: self.frame.class.tags,
            copy: self.row.copy,
        }
    }

    /// Whether it lies in a container that is suspected of damage.
    pub fn is_in(&self, suspicion: &Suspicion) -> bool {
        self.frame.place().is_some_and(|place| suspicion.covers(place.container))
    }
}
