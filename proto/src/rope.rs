//! Bytes in pieces, so that a large payload can travel in a message without being copied into it.

use alloc::{collections::VecDeque, vec::Vec};

use prost::{
    Message,
    bytes::{Buf, BufMut, Bytes},
    encoding::{WireType, encode_key, encode_varint},
};

/// Appends what goes before the `length` bytes of a protobuf field with this `number`.
pub fn field_head(number: u32, length: usize, out: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

/// A string of bytes that is kept in pieces.
///
/// As a [`Buf`] it can be decoded like any other. A field that is a whole piece, or lies in one,
/// then shares that piece's memory.
#[derive(Clone, Debug, Default)]
pub struct Rope {
    /// None of them is empty.
    pieces: VecDeque<Bytes>,
    length: usize,
}

impl Rope {
    /// Encodes `message` as one piece.
    pub fn encode(message: &impl Message) -> Self {
        message.encode_to_vec().into()
    }

    /// Appends a protobuf field of this `number`, whose value is bytes or an encoded message.
    #[must_use]
    pub fn with_field(mut self, number: u32, value: impl Into<Self>) -> Self {
        let (value, mut head) = (value.into(), Vec::new());
        field_head(number, value.length, &mut head);
        self.push(head.into());
        value.into_pieces().for_each(|piece| self.push(piece));
        self
    }

    /// Appends a piece.
    pub fn push(&mut self, piece: Bytes) {
        self.length += piece.len();
        self.pieces.extend((!piece.is_empty()).then_some(piece));
    }

    /// The pieces, in order.
    pub fn into_pieces(self) -> impl Iterator<Item = Bytes> {
        self.pieces.into_iter()
    }

    /// Joins the pieces.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.copy_to_bytes(self.length).into()
    }
}

impl From<Bytes> for Rope {
    fn from(piece: Bytes) -> Self {
        let mut rope = Self::default();
        rope.push(piece);
        rope
    }
}

impl From<Vec<u8>> for Rope {
    fn from(piece: Vec<u8>) -> Self {
        Bytes::from(piece).into()
    }
}

impl Buf for Rope {
    fn remaining(&self) -> usize {
        self.length
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], Bytes::as_ref)
    }

    fn advance(&mut self, mut count: usize) {
        self.length -= count;
        while let Some(passed) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= passed.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(count);
        }
    }

    fn copy_to_bytes(&mut self, length: usize) -> Bytes {
        if let Some(piece) = self.pieces.front().filter(|piece| length <= piece.len()) {
            let shared = piece.slice(..length);
            self.advance(length);
            return shared;
        }
        let mut joined = Vec::with_capacity(length);
        joined.put(self.take(length));
        joined.into()
    }
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use super::*;
    use crate::v1::Chunks;

    #[test]
    fn a_message_does_not_depend_on_how_it_is_cut() {
        let content = (0..=255).collect();
        let message = Chunks { content, lengths: vec![300, 1 << 30], ..Default::default() };
        let encoded = message.encode_to_vec();
        for size in 1..=encoded.len() {
            let mut rope = Rope::default();
            for piece in encoded.chunks(size).flat_map(|piece| [piece, &[]]) {
                rope.push(Bytes::copy_from_slice(piece));
            }
            assert_eq!(rope.clone().into_vec(), encoded);
            assert_eq!(Chunks::decode(rope).as_ref(), Ok(&message));
        }
    }

    #[test]
    fn a_field_that_is_one_piece_is_not_copied() {
        let content = Bytes::from(vec![7; 1000]);
        let decoded = Chunks::decode(Rope::default().with_field(1, content.clone())).unwrap();
        assert_eq!(decoded.content.as_ptr_range(), content.as_ptr_range());
    }
}
