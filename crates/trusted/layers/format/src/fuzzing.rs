//! This layer's parsers, for the fuzz targets.
//!
//! Each function that takes bytes panics if a rule is broken, and returns whether they were valid.

#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::vec::Vec;

use crate::{
    codec::{Codec, Codecs},
    places::Places,
    recipe::{Link, MAX_CHILDREN, MAX_LEAF_CHUNKS, MAX_LEVEL, Node},
    wire::{Parser, WireWriter},
};

/// A frame that should hold `length` bytes.
pub fn frame(codec: u8, packed: &[u8], length: u16) -> bool {
    static CODECS: spin::Once<Codecs> = spin::Once::new();
    let (codecs, length) = (CODECS.call_once(Codecs::default), usize::from(length));
    let Ok(codec) = Codec::from_number(codec) else { return false };
    let Ok(plain) = codecs.decompress(Vec::new(), codec, packed.to_vec().into(), length) else {
        return false;
    };
    assert_eq!(plain.len(), length);
    let (codec, packed) = codecs.compress(codec, 1, plain.clone()).unwrap();
    assert_eq!(codecs.decompress(Vec::new(), codec, packed, length), Ok(plain));
    true
}

/// A node of a recipe.
pub fn node(level: u8, bytes: &[u8]) -> bool {
    let level = level.min(MAX_LEVEL);
    let Ok(node) = Node::decode(level, bytes) else { return false };
    assert_eq!(Node::decode(level, &node.encode()).as_ref(), Ok(&node));
    match node {
        Node::Leaf { runs, lengths, .. } => {
            assert_eq!(runs.len(), lengths.len());
            assert!(runs.iter().map(|run| run.count).sum::<u32>() <= MAX_LEAF_CHUNKS);
        }
        Node::Inner { children } => {
            assert!(children.len() <= MAX_CHILDREN);
            assert!(children.into_iter().all(|link| Link::decode(&link.encode()) == Ok(link)));
        }
    }
    true
}

/// A segment record, after the segment's id.
pub fn segment_record(bytes: &[u8]) -> bool {
    Places::parse(&mut Parser::new(bytes)).map(|places| written(&places)).is_ok()
}

/// Encodes `places`, which must read back.
pub fn written(places: &Places) -> Vec<u8> {
    let mut out = WireWriter::default();
    places.write(&mut out);
    let bytes = out.finish();
    assert_eq!(Places::parse(&mut Parser::new(&bytes)).as_ref(), Ok(places));
    bytes
}
