//! Looks into a recipe at one place, without the records of a whole leaf.

use alloc::{sync::Arc, vec::Vec};
use core::ops::Range;

use sealstore_format::{ErrorCode, Node, Result, Run, require, unless_damaged};
use sealstore_proto::v1::Span;

use super::{
    cursor::Cursor,
    nodes::{Extent, read_node},
};
use crate::reader::Reader;

const MAX_MAPPED_LEAVES: usize = 256;
const MAX_SPANS: usize = 4096;

impl Cursor {
    /// Like [`Cursor::extents`], for a short range that is far from the last.
    pub(crate) fn seek(&mut self, reader: Reader<'_>, range: &Range<u64>) -> Result<Vec<Extent>> {
        let mut unchecked = || {
            let mut found = Vec::new();
            for (run, place) in self.runs_at(reader, range.start)? {
                match run.count {
                    _ if place.end <= range.start || range.end <= place.start => {}
                    0 => found.push(Extent::hole(place)),
                    _ => seek_in_run(reader, run, place, range, &mut found)?,
                }
            }
            Ok(found)
        };
        match unless_damaged(unchecked())? {
            Some(found) => Ok(found),
            None => self.extents(reader, range).map(<[_]>::to_vec),
        }
    }

    /// Where the holes are, from the start of `range` on. What cannot be read counts as data.
    pub fn map(&mut self, reader: Reader<'_>, mut range: Range<u64>) -> Result<Vec<Span>> {
        let mut spans = Vec::<Span>::new();
        for _ in 0..MAX_MAPPED_LEAVES {
            if range.is_empty() || spans.len() >= MAX_SPANS {
                break;
            }
            let Some(runs) = unless_damaged(self.runs_at(reader, range.start))? else {
                spans.push(Span { length: range.end - range.start, is_hole: false });
                break;
            };
            for (run, place) in runs {
                let length = place.end.min(range.end).saturating_sub(range.start);
                let is_hole = run.count == 0;
                range.start += length;
                match spans.last_mut() {
                    Some(last) if last.is_hole == is_hole => last.length += length,
                    _ => spans.extend((length > 0).then_some(Span { length, is_hole })),
                }
            }
        }
        Ok(spans)
    }

    /// The runs of the leaf that covers `offset`, each with its place in the snapshot.
    fn runs_at(&mut self, reader: Reader<'_>, offset: u64) -> Result<Vec<(Run, Range<u64>)>> {
        let (start, link) = self.leaf_at(reader, offset)?;
        let Node::Leaf { runs, lengths, .. } = read_node(reader, &link)? else {
            return Err(ErrorCode::Damaged);
        };
        let mut end = start;
        let place = |length| {
            let start = end;
            end = end.saturating_add(length);
            start..end
        };
        let placed = runs.into_iter().zip(lengths.into_iter().map(place)).collect();
        require(end - start == link.length, ErrorCode::Damaged).map(|()| placed)
    }
}

/// Adds the chunks of `run` that overlap `range` to `found`. The leaf's digest goes unchecked, so
/// this fails at any table that somebody could have forged.
fn seek_in_run(
    reader: Reader<'_>,
    run: Run,
    mut place: Range<u64>,
    range: &Range<u64>,
    found: &mut Vec<Extent>,
) -> Result<()> {
    let (keys, mut id, end) = (reader.chunks.log.keys(), run.first, place.end.min(range.end));
    while place.start < end {
        let container = reader.home(id)?.ok_or(ErrorCode::Damaged)?.container;
        let (table, first) = (reader.table(container)?, id);
        // A row that is dead here still has its chunk's length.
        for row in table.starting_at(id) {
            if row.row.id != id || id == run.end() || place.start >= end {
                break;
            }
            let own = place.start..place.start + u64::from(row.row.length);
            let is_sound =
                own.end <= place.end && !keys.is_exposed_and_replaced(row.frame.class.origin);
            require(is_sound, ErrorCode::Damaged)?;
            if own.end > range.start {
                let is_here = reader.home(id)?.is_some_and(|home| home.container == container);
                let record = if is_here { Arc::new(row.clone()) } else { reader.again(row)? };
                found.push(Extent::of(own.clone(), Some(record)));
            }
            (place.start, id) = (own.end, id.next());
        }
        require(id != first, ErrorCode::Damaged)?;
    }
    Ok(())
}
