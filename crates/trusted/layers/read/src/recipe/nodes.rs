//! Reads the nodes of a recipe, and says what damage leaves of them.

use alloc::{sync::Arc, vec, vec::Vec};
use core::ops::Range;

use sealstore_format::{ErrorCode, Link, Lock, Node, Result, leaf_digest, require, unless_damaged};

use crate::{frame::Record, reader::Reader};

/// A part of a snapshot: one chunk, a hole of zeros, or a gap where the recipe or a table is lost.
#[derive(Clone)]
pub struct Extent {
    /// Where it lies in the snapshot.
    pub range: Range<u64>,
    /// Its chunk, unless it is a hole or a gap.
    pub chunk: Option<Arc<Record>>,
    /// What the client needs to decrypt the chunk, in a client-encrypted store.
    pub lock: Option<Arc<Lock>>,
    /// Whether it is all zeros.
    pub is_hole: bool,
}

impl Extent {
    pub(crate) fn hole(range: Range<u64>) -> Self {
        Self { is_hole: true, ..Self::of(range, None) }
    }

    pub(crate) fn of(range: Range<u64>, chunk: Option<Arc<Record>>) -> Self {
        Self { range, chunk, lock: None, is_hole: false }
    }

    /// Whether its bytes are lost.
    pub fn is_gap(&self) -> bool {
        self.chunk.is_none() && !self.is_hole
    }

    /// The part of it that lies in `range`, counted from its own start.
    pub fn overlap(&self, range: &Range<u64>) -> Range<u64> {
        let Range { start, end } = self.range;
        range.start.clamp(start, end) - start..range.end.clamp(start, end) - start
    }
}

/// The node that `link` leads to, checked against the link's fingerprint.
pub fn read_node(reader: Reader<'_>, link: &Link) -> Result<Node> {
    let record = reader.record(link.id)?;
    require(record.row.fingerprint == link.fingerprint, ErrorCode::Damaged)?;
    Node::decode(link.level, &reader.verified(&record)?)
}

pub(crate) fn read_children(reader: Reader<'_>, link: &Link) -> Result<Vec<Link>> {
    let Node::Inner { children } = read_node(reader, link)? else { return Err(ErrorCode::Damaged) };
    let length = children.iter().try_fold(0u64, |sum, child| sum.checked_add(child.length));
    require(length == Some(link.length), ErrorCode::Damaged)?;
    Ok(children)
}

/// What lies beneath a leaf that starts at `start`. Any other node is one gap.
pub(crate) fn read_extents(reader: Reader<'_>, start: u64, link: &Link) -> Result<Vec<Extent>> {
    let read = if link.level == 0 { unless_damaged(read_leaf(reader, start, link))? } else { None };
    Ok(read.unwrap_or_else(|| vec![Extent::of(start..start + link.length, None)]))
}

fn read_leaf(reader: Reader<'_>, start: u64, link: &Link) -> Result<Vec<Extent>> {
    let Node::Leaf { runs, lengths, digest, locks } = read_node(reader, link)? else {
        return Err(ErrorCode::Damaged);
    };
    let (is_locked, mut locks) = (!locks.is_empty(), locks.into_iter());
    let mut records = reader.find_all(&runs)?;
    if records.iter().all(Option::is_some) {
        let fingerprints = records.iter().flatten().map(|record| &record.row.fingerprint);
        require(leaf_digest(fingerprints) == digest, ErrorCode::Damaged)?;
    } else {
        // The digest cannot be checked, so only a table that nobody can have forged is believed.
        let keys = reader.chunks.log.keys();
        for record in &mut records {
            record.take_if(|record| keys.is_exposed_and_replaced(record.frame.class.origin));
        }
    }
    let (mut extents, mut end, mut rest) = (Vec::new(), start, records.as_slice());
    for (run, length) in runs.iter().zip(lengths) {
        require(length <= start + link.length - end, ErrorCode::Damaged)?;
        if run.count == 0 {
            extents.push(Extent::hole(end..end + length));
            end += length;
            continue;
        }
        let records = rest.split_off(..run.count as usize).ok_or(ErrorCode::Internal)?;
        let mut push = |length: u32, chunk, lock| {
            extents.push(Extent { lock, ..Extent::of(end..end + u64::from(length), chunk) });
            end += u64::from(length);
        };
        if is_locked {
            for (chunk, lock) in records.iter().zip(&mut locks) {
                push(lock.length, chunk.clone(), Some(Arc::new(lock)));
            }
            require(end <= start + link.length, ErrorCode::Damaged)?;
        } else {
            lay_out(records, length as u32)?.for_each(|(length, chunk)| push(length, chunk, None));
        }
    }
    require(end - start == link.length, ErrorCode::Damaged)?;
    Ok(extents)
}

/// The chunks of a run of `length` bytes. Those between two that are missing have no known offset,
/// and are part of the gap.
fn lay_out(
    records: &[Option<Arc<Record>>],
    length: u32,
) -> Result<impl Iterator<Item = (u32, Option<Arc<Record>>)>> {
    let mut known = records.split(Option::is_none);
    let (before, after) = (known.next().unwrap_or_default(), known.next_back().unwrap_or_default());
    let sized = |record: &Arc<Record>| (record.row.length, Some(record.clone()));
    let bytes = before.iter().chain(after).flatten().map(|record| record.row.length).sum();
    let gap = length.checked_sub(bytes).ok_or(ErrorCode::Damaged)?;
    let [before, after] = [before, after].map(|side| side.iter().flatten().map(sized));
    Ok(before.chain((gap > 0).then_some((gap, None))).chain(after))
}
