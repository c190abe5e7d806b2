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
    use sealstore_proto::{
        framing::{Deframer, content_head},
        v1::Content,
    };

    use super::*;

    #[test]
    fn a_head_and_its_content_are_a_message() {
        for length in [1, 127, 128, 70_000] {
            let Content { content } = Content { content: vec![7; length].into() };
            let mut deframer = Deframer::default();
            for head in [chunks_head(vec![5, 0], true, length), content_head(length)] {
                deframer.push(&[&head[..], &content].concat()).unwrap();
            }
            let lengths = vec![5, 0];
            let chunks = v1::Chunks { content: content.clone(), lengths, lz4: true, locks: None };
            let request: v1::Request = deframer.pop().unwrap().unwrap();
            assert_eq!(request.kind, Some(v1::request::Kind::Chunks(chunks)));
            let reply: v1::Reply = deframer.pop().unwrap().unwrap();
            assert_eq!(reply.kind, Some(v1::reply::Kind::Content(Content { content })));
        }
    }
}
