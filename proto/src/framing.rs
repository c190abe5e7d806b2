//! The messages of a session: each a 4-byte big-endian length and then its bytes.

use alloc::{collections::VecDeque, vec::Vec};
use core::{fmt, mem};

use prost::{
    Message,
    bytes::{Buf, Bytes},
};

use crate::{
    Rope, field_head,
    limits::{MAX_MESSAGE_BYTES, MAX_WAITING_MESSAGES},
    v1,
};

/// A message up to this long is gathered in one piece of memory from its first byte.
const SMALL_MESSAGE_BYTES: usize = 96 << 10;

/// A shorter piece is cheaper to copy than to keep apart.
const MIN_SHARED_BYTES: usize = 16 << 10;
const MAX_PADDING_BYTES: usize = 1 << 10;

// Field numbers.
const REPLY_CONTENT: u32 = 4;
const CONTENT: u32 = 1;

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

/// Frames `reply` as a head and the content that follows it, so that content need not be copied.
pub fn frame_reply(reply: v1::Reply) -> (Vec<u8>, Bytes) {
    match reply.kind {
        Some(v1::reply::Kind::Content(mut others)) if reply.witness.is_empty() => {
            let content = mem::take(&mut others.content);
            (head(REPLY_CONTENT, &others, content.len()), content)
        }
        _ => (frame(&reply), Bytes::new()),
    }
}

/// What goes before `length` bytes to frame a message whose `field` has them first, beside `others`.
pub fn head(field: u32, others: &impl Message, length: usize) -> Vec<u8> {
    let (mut inner, mut outer) = (others.encode_to_vec(), Vec::new());
    field_head(CONTENT, length, &mut inner);
    field_head(field, inner.len() + length, &mut outer);
    let total = u32::try_from(outer.len() + inner.len() + length).unwrap_or(u32::MAX);
    [&total.to_be_bytes()[..], &outer, &inner].concat()
}

/// Finds the messages in a stream that arrives in pieces.
pub struct Deframer {
    /// How many bytes before a message state its length.
    prefix_bytes: usize,
    max_bytes: usize,
    partial: Vec<u8>,
    /// The length of the partial message; `None` while `partial` gathers that length.
    expected: Option<usize>,
    whole: VecDeque<Rope>,
}

impl Default for Deframer {
    fn default() -> Self {
        Self {
            prefix_bytes: 4,
            max_bytes: MAX_MESSAGE_BYTES,
            partial: Vec::new(),
            expected: None,
            whole: VecDeque::new(),
        }
    }
}

impl Deframer {
    /// Finds the messages of a gRPC stream instead. A byte before their length says whether they are
    /// compressed, and is read as a part of it. So a compressed message is refused as too long.
    pub fn for_grpc() -> Self {
        Self { prefix_bytes: 5, ..Self::default() }
    }

    /// Refuses messages longer than this from now on.
    pub fn set_limit(&mut self, bytes: usize) {
        self.max_bytes = bytes;
    }

    /// Takes the next bytes of the stream.
    pub fn push(&mut self, mut bytes: &[u8]) -> Result<(), Malformed> {
        loop {
            let missing = self.missing();
            let (taken, rest) = bytes.split_at(missing.min(bytes.len()));
            // A length alone must not make it set much memory aside.
            let room = SMALL_MESSAGE_BYTES.checked_sub(self.partial.len());
            let room = room.filter(|&room| taken.len() <= room).unwrap_or(missing);
            self.partial.reserve_exact(missing.min(room));
            self.partial.extend_from_slice(taken);
            bytes = rest;
            if taken.len() < missing {
                return Ok(());
            }
            let gathered = mem::take(&mut self.partial);
            if self.expected.take().is_some() {
                self.whole.push_back(gathered.into());
            } else {
                let length = gathered.iter().fold(0, |length, &byte| length << 8 | u64::from(byte));
                if length > self.max_bytes as u64 || self.whole.len() >= MAX_WAITING_MESSAGES {
                    return Err(Malformed);
                }
                self.expected = Some(length as usize);
            }
        }
    }

    /// Like [`Deframer::push`], but keeps `piece` itself if it is all of a message but its head.
    /// So `piece` must not hold much more memory than its length.
    pub fn push_shared(&mut self, piece: Bytes) -> Result<(), Malformed> {
        // A field that has begun in `partial` would have to be joined after all.
        let follows_a_head =
            self.partial.len() < MIN_SHARED_BYTES && piece.len() >= MIN_SHARED_BYTES;
        if !follows_a_head || self.expected != Some(self.partial.len() + piece.len()) {
            return self.push(&piece);
        }
        let mut head = mem::take(&mut self.partial);
        head.shrink_to_fit();
        let mut message = Rope::from(head);
        message.push(piece);
        self.whole.push_back(message);
        self.expected = None;
        Ok(())
    }

    /// How many bytes complete the present length or message.
    pub fn missing(&self) -> usize {
        self.expected.unwrap_or(self.prefix_bytes) - self.partial.len()
    }

    /// Whether a message has begun and not ended.
    pub fn is_inside_a_message(&self) -> bool {
        self.expected.is_some() || !self.partial.is_empty()
    }

    /// Whether a whole message waits.
    pub fn has_message(&self) -> bool {
        !self.whole.is_empty()
    }

    /// The bytes that have come and were not popped yet.
    pub fn bytes(&self) -> usize {
        self.partial.len()
            + self
                .whole
                .iter()
                .map(|message| self.prefix_bytes + message.remaining())
                .sum::<usize>()
    }

    /// Decodes the oldest whole message.
    pub fn pop<M: Message + Default>(&mut self) -> Result<Option<M>, Malformed> {
        let Some(bytes) = self.whole.pop_front() else { return Ok(None) };
        let (length, mut message) = (bytes.remaining(), M::decode(bytes).map_err(|_| Malformed)?);
        // Its fields keep all of `bytes` alive, and padding must not make a small one large.
        if message.encoded_len() + MAX_PADDING_BYTES < length {
            message = M::decode(Bytes::from(message.encode_to_vec())).map_err(|_| Malformed)?;
        }
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::v1::Content;

    #[test]
    fn messages_do_not_depend_on_how_the_stream_is_cut() {
        let messages = [1, 300, 70_000]
            .map(|length| Content { content: alloc::vec![7; length].into(), repeats: Vec::new() });
        let stream: Vec<u8> = messages.iter().flat_map(frame).collect();
        for piece in [1, 3, 4, 5, 4096, stream.len()] {
            let mut deframer = Deframer::default();
            stream.chunks(piece).for_each(|bytes| deframer.push(bytes).unwrap());
            let found: Vec<Content> = core::iter::from_fn(|| deframer.pop().unwrap()).collect();
            assert_eq!(found, messages);
        }
    }

    #[test]
    fn content_that_comes_as_a_piece_of_its_own_is_not_copied() {
        let repeats = alloc::vec![v1::Repeat { offset: 3, length: 9, pattern: "ab".into() }];
        let sent = Content { content: alloc::vec![7; MIN_SHARED_BYTES].into(), repeats };
        let kind = Some(v1::reply::Kind::Content(sent.clone()));
        let reply = v1::Reply { kind, witness: Bytes::new() };
        let mut deframer = Deframer::default();
        for _ in 0..2 {
            let (head, content) = frame_reply(reply.clone());
            deframer.push_shared(head.into()).and_then(|()| deframer.push_shared(content)).unwrap();
            let Some(v1::reply::Kind::Content(received)) =
                deframer.pop::<v1::Reply>().unwrap().unwrap().kind
            else {
                unreachable!("content was sent")
            };
            assert_eq!(received.content.as_ptr(), sent.content.as_ptr());
            assert_eq!(received, sent);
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
