//! Gathers what a download has rebuilt into replies. The host sees each reply's length, so a reply
//! has as many chunks as it can.

use alloc::vec::Vec;
use core::mem;

use bytes::Bytes;
use sealstore_format::Lock;
use sealstore_proto::v1::{self, reply};

#[derive(Default)]
pub(crate) struct Replies {
    replies: Vec<reply::Kind>,
    content: Vec<u8>,
    repeats: Vec<v1::Repeat>,
    /// A client-encrypted store gathers these in place of `content`.
    encrypted: Option<Vec<v1::SealedPart>>,
}

impl Replies {
    /// Replies that will have up to `length` bytes of content.
    pub(crate) fn new(length: usize, is_encrypted: bool) -> Self {
        match is_encrypted {
            true => Self { encrypted: Some(Vec::new()), ..Default::default() },
            false => Self { content: Vec::with_capacity(length), ..Default::default() },
        }
    }

    pub(crate) fn finish(mut self) -> Vec<reply::Kind> {
        self.end_content();
        self.replies
    }

    /// The content of the present reply, to be appended to.
    pub(crate) fn content(&mut self) -> &mut Vec<u8> {
        &mut self.content
    }

    pub(crate) fn push_encrypted(&mut self, ciphertext: &Bytes, lock: &Lock) {
        // A slice would keep all of its frame alive.
        self.encrypted
            .get_or_insert_default()
            .push(lock.to_wire(Bytes::copy_from_slice(ciphertext)));
    }

    pub(crate) fn push_zeros(&mut self, length: usize) {
        match &mut self.encrypted {
            Some(parts) => {
                parts.push(v1::SealedPart { length: length as u32, ..Default::default() })
            }
            None => self.content.resize(self.content.len() + length, 0),
        }
    }

    /// Adds `length` bytes that are `pattern` again and again, or zeros if it is empty.
    pub(crate) fn push_repeat(&mut self, pattern: &[u8], length: u64) {
        let is_zeros = pattern.iter().fold(0, |bits, byte| bits | byte) == 0;
        let pattern = if is_zeros { Bytes::new() } else { Bytes::copy_from_slice(pattern) };
        self.repeats.push(v1::Repeat { offset: self.content.len() as u32, length, pattern });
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
        if !self.content.is_empty() || !self.repeats.is_empty() {
            let (mut content, repeats) =
                (mem::take(&mut self.content), mem::take(&mut self.repeats));
            // The host counts a reply that waits for a slow client by its length.
            content.shrink_to_fit();
            self.replies
                .push(reply::Kind::Content(v1::Content { content: content.into(), repeats }));
        }
    }
}
