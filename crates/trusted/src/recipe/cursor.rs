//! Finds what lies at an offset of a snapshot.

use alloc::{collections::VecDeque, sync::Arc, vec::Vec};
use core::ops::Range;

use sealstore_proto::{limits::MAX_LIST_ITEMS, v1};

use super::{Link, Node, leaf_digest};
use crate::{ErrorCode, Result, container::Record, directory::Version, read::Reader, require};

/// A chunk with the offset at which it starts.
pub(crate) type Placed = (u64, Arc<Record>);

/// Keeps the path to the last leaf that it visited, so that nearby offsets cost little.
pub(crate) struct Cursor {
    root: Link,
    path: Vec<(Range<u64>, Vec<Link>)>,
    leaf: (Range<u64>, Vec<Placed>),
    /// When the leaf was read. Upkeep may have moved its chunks since.
    version: Option<Version>,
}

impl Cursor {
    pub(crate) fn new(root: Link) -> Self {
        Self { root, path: Vec::new(), leaf: Default::default(), version: None }
    }

    pub(crate) fn root(&self) -> Link {
        self.root
    }

    /// The chunks that overlap `range`, up to the end of the leaf that holds its start.
    pub(crate) fn chunks(&mut self, reader: Reader<'_>, range: &Range<u64>) -> Result<&[Placed]> {
        let version = Some(reader.version());
        if !self.leaf.0.contains(&range.start) || self.version != version {
            let (start, link) = self.descend(reader, range.start, |_, _| false)?;
            self.leaf = (start..start + link.length, read_leaf(reader, start, &link)?);
            self.version = version;
        }
        let chunks = &self.leaf.1;
        let first = chunks.partition_point(|(start, _)| *start <= range.start).saturating_sub(1);
        chunks
            .get(first..chunks.partition_point(|(start, _)| *start < range.end))
            .ok_or(ErrorCode::Internal)
    }

    /// The largest subtree of an accepted level that starts with `range` and lies inside it.
    ///
    /// The last node of a level is cut short, so it is never offered: sharing it would let a
    /// snapshot that is appended to again and again grow a level each time.
    pub(crate) fn subtree(
        &mut self,
        reader: Reader<'_>,
        range: &Range<u64>,
        accepts: impl Fn(u8) -> bool,
    ) -> Result<Option<Link>> {
        let limit = range.end.min(self.root.length.saturating_sub(1));
        let fits = |start, link: &Link| {
            start == range.start && start + link.length <= limit && accepts(link.level)
        };
        let (start, link) = self.descend(reader, range.start, fits)?;
        Ok(fits(start, &link).then_some(link))
    }

    /// Follows the links that cover `offset`, down to a leaf or to one that `stop` picks.
    fn descend(
        &mut self,
        reader: Reader<'_>,
        offset: u64,
        stop: impl Fn(u64, &Link) -> bool,
    ) -> Result<(u64, Link)> {
        require(offset < self.root.length, ErrorCode::OutOfRange)?;
        let (mut start, mut link, mut depth) = (0, self.root, 0);
        while link.level > 0 && !stop(start, &link) {
            let span = start..start + link.length;
            if self.path.get(depth).is_none_or(|(known, _)| *known != span) {
                self.path.truncate(depth);
                self.path.push((span, read_children(reader, &link)?));
            }
            let mut children = self.path.get(depth).into_iter().flat_map(|(_, children)| children);
            link = *children
                .find(|child| {
                    let covers = offset < start + child.length;
                    start += if covers { 0 } else { child.length };
                    covers
                })
                .ok_or(ErrorCode::Damaged)?;
            depth += 1;
        }
        Ok((start, link))
    }
}

pub(crate) fn read_node(reader: Reader<'_>, link: &Link) -> Result<Node> {
    let record = reader.record(link.id)?;
    require(record.row.fingerprint == link.fingerprint, ErrorCode::Damaged)?;
    Node::decode(link.level, &reader.verified(&record)?)
}

fn read_children(reader: Reader<'_>, link: &Link) -> Result<Vec<Link>> {
    let Node::Inner { children } = read_node(reader, link)? else { return Err(ErrorCode::Damaged) };
    let length = children.iter().try_fold(0u64, |sum, child| sum.checked_add(child.length));
    require(length == Some(link.length), ErrorCode::Damaged)?;
    Ok(children)
}

fn read_leaf(reader: Reader<'_>, start: u64, link: &Link) -> Result<Vec<Placed>> {
    let Node::Leaf { runs, digest } = read_node(reader, link)? else {
        return Err(ErrorCode::Damaged);
    };
    let records = reader.records(&runs)?;
    require(
        leaf_digest(records.iter().map(|record| &record.row.fingerprint)) == digest,
        ErrorCode::Damaged,
    )?;
    let mut end = start;
    let place = |record: Arc<Record>| {
        end += u64::from(record.row.length);
        (end - u64::from(record.row.length), record)
    };
    let chunks = records.into_iter().map(place).collect();
    require(end - start == link.length, ErrorCode::Damaged)?;
    Ok(chunks)
}

/// The part of a chunk that starts at `start` which lies in `range`, as offsets into the chunk.
pub(crate) fn overlap(start: u64, record: &Record, range: &Range<u64>) -> Range<usize> {
    let within = |offset: u64| offset.saturating_sub(start).min(record.row.length.into()) as usize;
    within(range.start)..within(range.end)
}

/// The ranges of a request, less the empty ones.
pub(crate) fn parse_ranges(ranges: &[v1::Range]) -> Result<VecDeque<Range<u64>>> {
    require(ranges.len() <= MAX_LIST_ITEMS, ErrorCode::BadRequest)?;
    let parse = |range: &v1::Range| {
        Ok(range.offset..range.offset.checked_add(range.length).ok_or(ErrorCode::OutOfRange)?)
    };
    ranges.iter().filter(|range| range.length > 0).map(parse).collect()
}
