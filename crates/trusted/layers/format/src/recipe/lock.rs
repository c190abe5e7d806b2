//! The key recipe of a client-encrypted store: what each leaf holds for each of its chunks. The
//! core cannot open any of it.

use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use sealstore_proto::{
    limits::{ENVELOPE_BYTES, MAX_CHUNK_BYTES, WRAPPED_KEY_BYTES},
    v1::SealedPart,
};

use crate::{
    ErrorCode, Result, require,
    wire::{Parser, WireWriter},
};

/// The encrypted key of one client-encrypted chunk, and which part of that chunk is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lock {
    /// A wrapping key, encrypted to the tenant's read key. Many chunks share one.
    pub envelope: Arc<[u8; ENVELOPE_BYTES]>,
    /// The chunk's key, encrypted under that wrapping key.
    pub key: [u8; WRAPPED_KEY_BYTES],
    /// Where in the chunk's plaintext the snapshot's part begins.
    pub offset: u32,
    /// The length of that part.
    pub length: u32,
}

impl Lock {
    /// The core cannot cut a chunk, so a copy of `part` of it refers to the whole.
    pub fn narrowed(&self, part: &Range<u64>) -> Self {
        let (offset, length) = (self.offset + part.start as u32, (part.end - part.start) as u32);
        Self { offset, length, ..self.clone() }
    }

    /// What a client needs to decrypt this part of `ciphertext`.
    pub fn to_wire(&self, ciphertext: Bytes) -> SealedPart {
        SealedPart {
            ciphertext,
            envelope: Bytes::copy_from_slice(&*self.envelope),
            key: Bytes::copy_from_slice(&self.key),
            offset: self.offset,
            length: self.length,
        }
    }

    /// The most that it takes in a leaf, after `previous`.
    pub(crate) fn encoded_bytes(&self, previous: Option<&Self>) -> usize {
        7 + WRAPPED_KEY_BYTES + if self.shares_envelope(previous) { 0 } else { ENVELOPE_BYTES }
    }

    fn shares_envelope(&self, previous: Option<&Self>) -> bool {
        previous.is_some_and(|previous| previous.envelope == self.envelope)
    }
}

pub(crate) fn write(locks: &[Lock], out: &mut WireWriter) {
    let mut previous = None;
    for lock in locks {
        let is_new = !lock.shares_envelope(previous.replace(lock));
        out.number(is_new);
        if is_new {
            out.bytes(&*lock.envelope);
        }
        out.bytes(&lock.key);
        out.number(lock.offset);
        out.number(lock.length);
    }
}

pub(crate) fn parse(count: u32, parser: &mut Parser<'_>) -> Result<Vec<Lock>> {
    let mut locks = Vec::<Lock>::new();
    for _ in 0..count {
        let envelope = match parser.number(1u8)? {
            0 => locks.last().ok_or(ErrorCode::Damaged)?.envelope.clone(),
            _ => Arc::new(parser.bytes()?),
        };
        let (key, offset) = (parser.bytes()?, parser.number(MAX_CHUNK_BYTES as u32)?);
        let length = parser.number(MAX_CHUNK_BYTES as u32 - offset)?;
        require(length > 0, ErrorCode::Damaged)?;
        locks.push(Lock { envelope, key, offset, length });
    }
    Ok(locks)
}
