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
use sealstore_format::{
    Codec, Codecs, ErrorCode, FrameClass, FrameRows, Generation, Label, ObjectId, Result, Row,
    TAG_BYTES,
};
use sealstore_log::Suspicion;
use spin::{Mutex, MutexGuard};

/// Tells the frames in memory apart, for the cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrameSerial(u64);

/// Where a frame lies in a container, and what it takes to decrypt and decompress it.
#[derive(Clone, Copy)]
pub struct FrameLocation {
    /// The container.
    pub container: ObjectId,
    /// The generation of the container's key.
    pub generation: Generation,
    /// The frame's length in the container.
    pub stored_length: u32,
    /// The frame's length once it is decompressed.
    pub length: u32,
    /// What compressed the frame.
    pub codec: Codec,
    pub(crate) salt: [u8; 32],
    pub(crate) part: u32,
    pub(crate) offset: u64,
    /// How many of its bytes, once decrypted, are only there to hide its length.
    pub padding: u32,
}

/// The location of each of the `frames` that a container's table lists.
pub fn locate_frames(
    container: ObjectId,
    generation: Generation,
    salt: [u8; 32],
    frames: &[FrameRows],
) -> Vec<FrameLocation> {
    let (mut locations, mut offset) = (Vec::new(), 0);
    for (part, &FrameRows { codec, stored_length, padding, ref rows, .. }) in (0..).zip(frames) {
        let length = rows.iter().map(|row| row.encoded_length).sum();
        locations.push(FrameLocation {
            container,
            generation,
            stored_length,
            length,
            salt,
            part,
            offset,
            padding,
            codec,
        });
        offset += u64::from(stored_length);
    }
    locations
}

/// The stages of a frame, in order. Each can be read, so a new chunk can serve as a base at once.
#[derive(Clone)]
pub enum Body {
    /// Chunks are still being added.
    Filling(Vec<u8>),
    /// It is closed, and waits to be compressed.
    Full(Bytes),
    /// It is compressed, and waits for its container.
    Packed {
        /// What compressed it.
        codec: Codec,
        /// The compressed bytes.
        packed: Bytes,
        /// Its length before compression.
        length: u32,
        /// How many zeros will be added to hide its length.
        padding: u32,
    },
    /// It lies in a container.
    Stored(FrameLocation),
}

/// A frame at any stage, shared by the records of its chunks.
pub struct Frame {
    /// Its key in the cache.
    pub serial: FrameSerial,
    /// What all its chunks have in common.
    pub class: FrameClass,
    /// This is held while the frame is decompressed, so that no other thread does the same.
    pub(crate) decoding: Mutex<()>,
    /// Its stored bytes, for as long as a reader that fetched them ahead keeps them.
    pub(crate) fetched: Mutex<Weak<Bytes>>,
    /// The lengths of its chunks until it is packed, if each is to be compressed by itself.
    lengths: Mutex<Vec<usize>>,
    body: Mutex<Body>,
}

impl Frame {
    /// A frame with a serial of its own.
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

    /// Locks its stage. Hold the lock only for a moment, since other threads spin meanwhile.
    pub fn body(&self) -> MutexGuard<'_, Body> {
        self.body.lock()
    }

    /// Where it lies, once it is stored.
    pub fn place(&self) -> Option<FrameLocation> {
        if let Body::Stored(place) = *self.body() { Some(place) } else { None }
    }

    /// Lets the frame be read from `stored` for as long as the caller keeps the result.
    pub(crate) fn lend(&self, stored: Bytes) -> Arc<Bytes> {
        let stored = Arc::new(stored);
        *self.fetched.lock() = Arc::downgrade(&stored);
        stored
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

    /// Ends the filling.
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
    /// What the container's table says of it.
    pub row: Row,
    /// The frame that holds it.
    pub frame: Arc<Frame>,
    /// Where it starts in the decompressed frame.
    pub offset: u32,
}

impl Record {
    /// What another chunk must match to be its duplicate.
    pub fn label(&self) -> Label {
        let Row { fingerprint, copy, .. } = self.row;
        Label { fingerprint, tags: self.frame.class.tags, copy }
    }

    /// Whether it lies in a container that is suspected of damage.
    pub fn is_in(&self, suspicion: &Suspicion) -> bool {
        self.frame.place().is_some_and(|place| suspicion.covers(place.container))
    }
}
