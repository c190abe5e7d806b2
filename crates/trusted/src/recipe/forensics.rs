//! Makes sense of recipe nodes without the links or the ids that once went with them.

use alloc::{collections::BTreeMap, vec::Vec};

use super::{Link, MAX_LEVEL, Node};
use crate::{
    ErrorCode, Result,
    container::Record,
    ids::{ChunkId, Fingerprint, Run},
    read::Reader,
};

/// A node does not hold its level, but the bytes of one kind never parse as the other.
fn decode_either(bytes: &[u8]) -> Result<Node> {
    Node::decode(0, bytes).or_else(|_| Node::decode(1, bytes))
}

/// The nodes that these bytes of a node lead to.
pub(crate) fn children_of(node: &[u8]) -> Vec<ChunkId> {
    match decode_either(node) {
        Ok(Node::Inner { children }) => children.iter().map(|child| child.id).collect(),
        Ok(Node::Leaf { .. }) | Err(_) => Vec::new(),
    }
}

/// The link that leads to a node.
pub(crate) fn link_to(reader: Reader<'_>, record: &Record) -> Result<Link> {
    let mut node = decode_either(&reader.verified(record)?)?;
    let length = match &node {
        Node::Leaf { lengths, .. } => lengths.iter().copied().try_fold(0, u64::checked_add),
        Node::Inner { children } => {
            children.iter().map(|it| it.length).try_fold(0, u64::checked_add)
        }
    };
    let (id, fingerprint) = (record.row.id, record.row.fingerprint);
    for level in 0..=MAX_LEVEL {
        let Node::Inner { children } = node else {
            return Ok(Link { id, fingerprint, length: length.ok_or(ErrorCode::Damaged)?, level });
        };
        let first = children.first().ok_or(ErrorCode::Damaged)?;
        node = decode_either(&reader.verified(&*reader.record(first.id)?)?)?;
    }
    Err(ErrorCode::Damaged)
}

/// What some chunks and nodes would be under other ids.
#[derive(Default)]
pub(crate) struct Renumbering {
    pub(crate) ids: BTreeMap<ChunkId, ChunkId>,
    /// By their present ids. A node's bytes hold ids, so its fingerprint changes with them.
    pub(crate) fingerprints: BTreeMap<ChunkId, Fingerprint>,
}

impl Renumbering {
    /// The bytes that `node` would have.
    pub(crate) fn apply(&self, reader: Reader<'_>, node: &Node) -> Result<Vec<u8>> {
        let renumbered = |id| self.ids.get(&id).copied().unwrap_or(id);
        let mut node = node.clone();
        match &mut node {
            Node::Inner { children } => {
                for child in children {
                    let fingerprint = self.fingerprints.get(&child.id).copied();
                    child.fingerprint = fingerprint.unwrap_or(child.fingerprint);
                    child.id = renumbered(child.id);
                }
            }
            Node::Leaf { runs, lengths, .. } => {
                let mut joined: Vec<(Run, u64)> = Vec::new();
                for (&run, &length) in runs.iter().zip(&*lengths) {
                    joined.extend((run.count == 0).then_some((run, length)));
                    for record in reader.records(&[run])? {
                        let (id, length) =
                            (renumbered(record.row.id), u64::from(record.row.length));
                        match joined.last_mut() {
                            Some((last, bytes)) if last.count > 0 && last.end() == id => {
                                (last.count, *bytes) = (last.count + 1, *bytes + length)
                            }
                            _ => joined.push((id.into(), length)),
                        }
                    }
                }
                (*runs, *lengths) = joined.into_iter().unzip();
            }
        }
        Ok(node.encode())
    }
}
