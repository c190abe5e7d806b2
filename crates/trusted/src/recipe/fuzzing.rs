//! See [`crate::fuzzing`].
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use alloc::{vec, vec::Vec};

use prost::Message;
use sealstore_proto::internal::ShelfChange;

use super::{Link, MAX_CHILDREN, MAX_LEAF_CHUNKS, MAX_LEVEL, Node, read_node};
use crate::{fuzzing::Opened, read::Reader};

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

impl Opened {
    /// Valid nodes, each with its level.
    pub fn nodes(&self) -> Vec<Vec<Vec<u8>>> {
        let added = |record: Vec<u8>| ShelfChange::decode(&record[..]).unwrap().added;
        let added = self.shelf_records().into_iter().filter_map(added);
        let children: Vec<_> = added.map(|added| Link::decode(&added.root).unwrap()).collect();
        let root = children.last().unwrap();
        let leaf = vec![read_node(Reader::new(&self.0), root).unwrap().encode(), vec![root.level]];
        vec![leaf, vec![Node::Inner { children }.encode(), vec![1]]]
    }
}
