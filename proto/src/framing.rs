//! The messages of an inner session: each a 4-byte big-endian length and then its bytes.

use alloc::{collections::VecDeque, vec::Vec};
use core::{fmt, mem};

use prost::{Message, bytes::Bytes};

use crate::limits::{MAX_MESSAGE_BYTES, MAX_WAITING_MESSAGES};

const UNRESERVED_BYTES: usize = 96 << 10;

/// A message is too long or does not decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a malformed message")
    }
}

/// Encodes `message` behind its length.
pub fn frame(message: &impl Message) -> Vec<u8> {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(4 + length);
    framed.extend(u32::try_from(length).unwrap_or(u32::MAX).to_be_bytes());
    // A vector grows, so encoding into one cannot fail.
    message.encode(&mut framed).ok();
    framed
}

/// Finds the messages in a stream that arrives in pieces.
pub struct Deframer {
    max_bytes: usize,
    partial: Vec<u8>,
    /// The length of the partial message; `None` while `partial` gathers that length.
    expected: Option<usize>,
    whole: VecDeque<Bytes>,
}

impl Default for Deframer {
    fn default() -> Self {
        Self {
            max_bytes: MAX_MESSAGE_BYTES,
            partial: Vec::new(),
            expected: None,
            whole: VecDeque::new(),
        }
    }
}

impl Deframer {
    /// Refuses messages longer than this from now on.
    pub fn set_limit(&mut self, bytes: usize) {
        self.max_bytes = bytes;
    }

    /// Takes the next bytes of the stream.
    pub fn push(&mut self, mut bytes: &[u8]) -> Result<(), Malformed> {
        loop {
            let missing = self.expected.unwrap_or(4) - self.partial.len();
            let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
            // A length alone must not make it set much memory aside.
            if self.partial.len() + taken.len() > UNRESERVED_BYTES {
                self.partial.reserve_exact(missing);
            }
            self.partial.extend_from_slice(taken);
            bytes = rest;
            if taken.len() < missing {
                return Ok(());
            }
            let gathered = mem::take(&mut self.partial);
            if self.expected.take().is_some() {
                self.whole.push_back(gathered.into());
            } else {
                let length =
                    gathered.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
                if length > self.max_bytes || self.whole.len() >= MAX_WAITING_MESSAGES {
                    return Err(Malformed);
                }
                self.expected = Some(length);
            }
        }
    }

    /// Whether a whole message waits.
    pub fn has_message(&self) -> bool {
        !self.whole.is_empty()
    }

    /// The bytes that have come and were not popped yet.
    pub fn bytes(&self) -> usize {
        self.partial.len() + self.whole.iter().map(|message| 4 + message.len()).sum::<usize>()
    }

    /// Decodes the oldest whole message.
    pub fn pop<M: Message + Default>(&mut self) -> Result<Option<M>, Malformed> {
        self.whole.pop_front().map(M::decode).transpose().map_err(|_| Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::Content;

    #[test]
    fn messages_do_not_depend_on_how_the_stream_is_cut() {
        let messages =
            [1, 300, 70_000].map(|length| Content { content: alloc::vec![7; length].into() });
        let stream: Vec<u8> = messages.iter().flat_map(frame).collect();
        for piece in [1, 3, 4, 5, 4096, stream.len()] {
            let mut deframer = Deframer::default();
            stream.chunks(piece).for_each(|bytes| deframer.push(bytes).unwrap());
            let found: Vec<Content> = core::iter::from_fn(|| deframer.pop().unwrap()).collect();
            assert_eq!(found, messages);
        }
    }

    #[test]
    fn oversized_messages_and_floods_of_tiny_ones_are_refused() {
        let flood = alloc::vec![0; 4 * (MAX_WAITING_MESSAGES + 1)];
        assert_eq!(Deframer::default().push(&flood), Err(Malformed));
        for length in [MAX_MESSAGE_BYTES as u32 + 1, u32::MAX] {
            assert_eq!(Deframer::default().push(&length.to_be_bytes()), Err(Malformed));
        }
    }
}
