//! Makes sense of recipe nodes without the links or the ids that once went with them.

use alloc::{collections::BTreeMap, vec::Vec};

use sealstore_format::{
    ChunkId, ErrorCode, Link, MAX_LEVEL, Node, Result, Run, decode_either, total_surplus,
};

use crate::{frame::Record, reader::Reader};

/// The link that leads to a node.
pub fn link_to(reader: Reader<'_>, record: &Record) -> Result<Link> {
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

/// The other ids that some chunks had.
#[derive(Default)]
pub struct Renumbering {
    pub ids: BTreeMap<ChunkId, ChunkId>,
}

impl Renumbering {
    /// The bytes that a `leaf` would have with those.
    pub fn apply(&self, reader: Reader<'_>, leaf: &Node) -> Result<Vec<u8>> {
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
