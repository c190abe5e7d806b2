//! Gathers what a download has rebuilt into replies. The host sees each reply's length, so replies
//! must not end where chunks do.

use alloc::vec::Vec;
use core::mem;

use bytes::Bytes;
use sealstore_format::Lock;
use sealstore_proto::{
    framing::SMALL_MESSAGE_BYTES,
    v1::{self, reply},
};

static ZEROS: [u8; 4096] = [0; 4096];
/// Small replies stay in the CPU's cache from copy to copy, in the client too.
const REPLY_BYTES: usize = SMALL_MESSAGE_BYTES - 16;

#[derive(Default)]
pub(crate) struct Replies {
    replies: Vec<reply::Kind>,
    content: Vec<u8>,
    /// The most content that is still to come.
    left: usize,
    /// A client-encrypted store gathers these in place of `content`.
    encrypted: Option<Vec<v1::SealedPart>>,
}

impl Replies {
    pub(crate) fn new(length: usize, is_encrypted: bool) -> Self {
        Self { left: length, encrypted: is_encrypted.then(Vec::new), ..Default::default() }
    }

    pub(crate) fn finish(mut self) -> Vec<reply::Kind> {
        self.end_content();
        self.replies
    }

    pub(crate) fn push_encrypted(&mut self, ciphertext: &Bytes, lock: &Lock) {
        // A slice would keep all of its frame alive.
        self.encrypted
            .get_or_insert_default()
            .push(lock.to_wire(Bytes::copy_from_slice(ciphertext)));
    }

    pub(crate) fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            if self.content.is_empty() {
                self.content.reserve_exact(self.left.min(REPLY_BYTES));
            }
            let fitting;
            (fitting, bytes) = bytes.split_at(bytes.len().min(REPLY_BYTES - self.content.len()));
            self.content.extend_from_slice(fitting);
            self.left = self.left.saturating_sub(fitting.len());
            if self.content.len() == REPLY_BYTES {
                self.end_content();
            }
        }
    }

    pub(crate) fn push_zeros(&mut self, length: usize) {
        if let Some(parts) = &mut self.encrypted {
            return parts.push(v1::SealedPart { length: length as u32, ..Default::default() });
        }
        for done in (0..length).step_by(ZEROS.len()) {
            self.push(ZEROS.get(..length - done).unwrap_or(&ZEROS));
        }
    }

    pub(crate) fn push_lost(&mut self, length: u64) {
        self.end_content();
        match self.replies.last_mut() {
            Some(reply::Kind::Lost(bytes)) if bytes.checked_add(length).is_some() => {
                *bytes += length
            }
            _ => self.replies.push(reply::Kind::Lost(length)),
        }
    }

    fn end_content(&mut self) {
        if let Some(parts) = self.encrypted.as_mut().filter(|parts| !parts.is_empty()) {
            self.replies.push(reply::Kind::Sealed(v1::SealedContent { parts: mem::take(parts) }));
        }
        if !self.content.is_empty() {
            let content = mem::take(&mut self.content).into();
            self.replies.push(reply::Kind::Content(v1::Content { content }));
        }
    }
}
