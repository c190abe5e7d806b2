//! Frames the requests that carry chunks, without copying the chunks.

use sealstore_proto::{framing::head, v1};

/// The number of the field `chunks` in a `Request`.
const REQUEST_CHUNKS: u32 = 2;

/// What goes before `length` bytes of content to frame a `Request` of these chunks, so that the
/// content need not be copied into it.
pub fn chunks_head(lengths: Vec<u32>, lz4: bool, length: usize) -> Vec<u8> {
    head(REQUEST_CHUNKS, &v1::Chunks { lengths, lz4, ..Default::default() }, length)
}

/// What goes before `length` bytes of ciphertext to frame a `Request` of encrypted chunks.
pub fn encrypted_chunks_head(lengths: Vec<u32>, locks: v1::Locks, length: usize) -> Vec<u8> {
    head(REQUEST_CHUNKS, &v1::Chunks { lengths, locks: Some(locks), ..Default::default() }, length)
}

#[cfg(test)]
mod tests {
    use sealstore_proto::framing::Deframer;

    use super::*;

    #[test]
    fn a_head_and_its_content_are_a_message() {
        for length in [1, 127, 128, 70_000] {
            let (content, lengths) = (vec![7; length], vec![5, 0]);
            let mut deframer = Deframer::default();
            deframer
                .push(&[chunks_head(lengths.clone(), true, length), content.clone()].concat())
                .unwrap();
            let chunks = v1::Chunks { content: content.into(), lengths, lz4: true, locks: None };
            let request: v1::Request = deframer.pop().unwrap().unwrap();
            assert_eq!(request.kind, Some(v1::request::Kind::Chunks(chunks)));
        }
    }
}
