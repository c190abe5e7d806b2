//! Helps a repair to make sense of recipe nodes whose links or chunk ids are lost.

use alloc::{collections::BTreeMap, vec::Vec};

use sealstore_format::{
    ChunkId, ErrorCode, Link, MAX_LEVEL, Node, Result, Run, decode_either, total_surplus,
};

use crate::{frame::Record, reader::Reader};

/// Works out the link that leads to the node in `record`.
pub fn link_to(reader: Reader<'_>, record: &Record) -> Result<Link> {
    let mut node = decode_either(&reader.verified(record)?)?;
    let (lengths, surplus) = match &node {
        Node::Leaf { lengths, .. } => (lengths.clone(), 0),
        Node::Inner { children } => {
            (children.iter().map(|it| it.length).collect(), total_surplus(children))
        }
    };
    let length = lengths.into_iter().try_fold(0, u64::checked_add);
    let (id, fingerprint) = (record.row.id, record.row.fingerprint);
    for level in 0..=MAX_LEVEL {
        let Node::Inner { children } = node else {
            let length = length.ok_or(ErrorCode::Damaged)?;
            return Ok(Link { id, fingerprint, length, level, surplus });
        };
        let first = children.first().ok_or(ErrorCode::Damaged)?;
        node = decode_either(&reader.verified(&*reader.record(first.id)?)?)?;
    }
    Err(ErrorCode::Damaged)
}

/// The bytes that `leaf` would have if its chunks had their `earlier` ids.
pub fn renumbered(
    reader: Reader<'_>,
    leaf: &Node,
    earlier: &BTreeMap<ChunkId, ChunkId>,
) -> Result<Vec<u8>> {
    let mut leaf = leaf.clone();
    let Node::Leaf { runs, lengths, .. } = &mut leaf else { return Err(ErrorCode::Internal) };
    let mut joined: Vec<(Run, u64)> = Vec::new();
    for (&run, &length) in runs.iter().zip(&*lengths) {
        joined.extend((run.count == 0).then_some((run, length)));
        for record in reader.records(&[run])? {
            let (id, length) = (record.row.id, u64::from(record.row.length));
            let id = earlier.get(&id).copied().unwrap_or(id);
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
