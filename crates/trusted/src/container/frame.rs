//! A frame: many chunks of one tenant, compressed and encrypted as one.

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use spin::{Mutex, MutexGuard};

use super::Codec;
use crate::{
    ids::{DomainId, ObjectId},
    keys::Generation,
};

/// Tells the frames in memory apart, for the cache.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct FrameSerial(u64);

/// Where a frame lies in a container, and what opens it.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) container: ObjectId,
    pub(crate) salt: [u8; 32],
    pub(crate) part: u32,
    pub(crate) offset: u64,
    pub(crate) stored_length: u32,
    pub(crate) codec: Codec,
    pub(crate) length: u32,
}

/// A frame passes through these in order, and can be read in each. So a new chunk can serve as a
/// base at once.
#[derive(Clone)]
pub(crate) enum Body {
    Filling(Vec<u8>),
    Full(Bytes),
    Packed { codec: Codec, packed: Bytes, length: u32 },
    Stored(Place),
}

pub(crate) struct Frame {
    pub(crate) serial: FrameSerial,
    pub(crate) domain: DomainId,
    pub(crate) generation: Generation,
    body: Mutex<Body>,
}

impl Frame {
    pub(crate) fn new(domain: DomainId, generation: Generation, body: Body) -> Arc<Self> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let serial = FrameSerial(SERIALS.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { serial, domain, generation, body: Mutex::new(body) })
    }

    /// Hold it only for a moment: other threads spin meanwhile.
    pub(crate) fn body(&self) -> MutexGuard<'_, Body> {
        self.body.lock()
    }

    pub(crate) fn place(&self) -> Option<Place> {
        if let Body::Stored(place) = *self.body() { Some(place) } else { None }
    }
}
