//! Makes sense of recipe nodes without the links or the ids that once went with them.

use alloc::{collections::BTreeMap, vec, vec::Vec};

use super::{Link, MAX_LEVEL, Node, NodeSink, total_surplus};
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
    let surplus = if let Node::Inner { children } = &node { total_surplus(children) } else { 0 };
    for level in 0..=MAX_LEVEL {
        let Node::Inner { children } = node else {
            return Ok(Link {
                id,
                fingerprint,
                length: length.ok_or(ErrorCode::Damaged)?,
                level,
                surplus,
            });
        };
        let first = children.first().ok_or(ErrorCode::Damaged)?;
        node = decode_either(&reader.verified(&*reader.record(first.id)?)?)?;
    }
    Err(ErrorCode::Damaged)
}

/// Puts nodes with a single child above `link` until it has `level`, as the end of a recipe has them.
pub(crate) fn raise(mut link: Link, level: u8, sink: &mut impl NodeSink) -> Result<Link> {
    while link.level < level {
        let bytes = Node::Inner { children: vec![link] }.encode();
        link.fingerprint = Fingerprint::of(&bytes);
        (link.id, link.level) = (sink.store_node(&bytes, link.fingerprint)?, link.level + 1);
    }
    Ok(link)
}

/// The other ids that some chunks had.
#[derive(Default)]
pub(crate) struct Renumbering {
    pub(crate) ids: BTreeMap<ChunkId, ChunkId>,
}

impl Renumbering {
    /// The bytes that a `leaf` would have with those.
    pub(crate) fn apply(&self, reader: Reader<'_>, leaf: &Node) -> Result<Vec<u8>> {
        let mut leaf = leaf.clone();
        let Node::Leaf { runs, lengths, .. } = &mut leaf else { return Err(ErrorCode::Internal) };
        let mut joined: Vec<(Run, u64)> = Vec::new();
        for (&run, &length) in runs.iter().zip(&*lengths) {
            joined.extend((run.count == 0).then_some((run, length)));
            for record in reader.records(&[run])? {
                let (id, length) = (record.row.id, u64::from(record.row.length));
                let id = self.ids.get(&id).copied().unwrap_or(id);
                match joined.last_mut() {
                    Some((last, bytes)) if last.count > 0 && last.end() == id => {
                        (last.count, *bytes) = (last.count + 1, *bytes + length)
                    }
                    _ => joined.push((id.into(), length)),
                }
            }
        }
        (*runs, *lengths) = joined.into_iter().unzip();
        Ok(leaf.encode())
    }
}
