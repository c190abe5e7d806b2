//! Tells a host with remote storage which containers a download will soon need.

use alloc::{
    collections::{BTreeMap, VecDeque},
    vec::Vec,
};
use core::ops::Range;

use sealstore_format::{Link, MAX_DELTA_DEPTH, Node, ObjectId, Result, Run};

use crate::{
    reader::Reader,
    recipe::{cursor::Cursor, nodes::read_node},
};

/// How far ahead the container of a recipe's leaf is announced.
const LEAF_HORIZON: u64 = 64 << 20;
/// How far ahead a leaf is read and its chunks are announced. The leaf has arrived by then.
const CHUNK_HORIZON: u64 = 44 << 20;
/// How far ahead the chunks' tables are searched for bases. The tables have arrived by then.
const BASE_HORIZON: u64 = 20 << 20;
const MAX_LEAVES: usize = 64;
const MAX_BASES: usize = 4096;
/// A shorter download is not worth looking ahead for.
const MIN_LENGTH: u64 = 8 << 20;
/// Looking ahead stops at a longer gap between two ranges.
const MAX_GAP: u64 = 256 << 10;
/// If fewer chunks of a container are wanted, only its table is announced.
const MIN_CHUNKS: u32 = 16;

pub(crate) struct Prefetcher {
    cursor: Cursor,
    /// The part of the snapshot whose leaves have been announced.
    seen: Range<u64>,
    /// The announced leaves that have not been read, with their starts.
    leaves: VecDeque<(u64, Link)>,
    /// The chunks of the leaves that have been read, whose bases have not been announced.
    chunks: VecDeque<(u64, Vec<Run>)>,
}

impl Prefetcher {
    pub(crate) fn new(root: Link) -> Self {
        Self {
            cursor: Cursor::new(root),
            seen: 0..0,
            leaves: VecDeque::new(),
            chunks: VecDeque::new(),
        }
    }

    /// Announces what reading `ranges` will need. A failure only costs time.
    pub(crate) fn look_ahead(
        &mut self,
        reader: Reader<'_>,
        ranges: &VecDeque<Range<u64>>,
    ) -> Result<()> {
        let Some(&Range { start, mut end }) = ranges.front() else { return Ok(()) };
        for range in ranges.iter().skip(1) {
            if end - start >= LEAF_HORIZON || !(end..=end + MAX_GAP).contains(&range.start) {
                break;
            }
            end = range.end;
        }
        if end - start < MIN_LENGTH || !reader.chunks.tables.is_remote {
            return Ok(());
        }
        if !self.seen.contains(&start) {
            *self = Self { seen: start..start, ..Self::new(self.cursor.root()) };
        }
        let (host, mut homes) = (&reader.chunks.log.host, Vec::new());
        while self.seen.end < end.min(start + LEAF_HORIZON)
            && self.leaves.len() + self.chunks.len() < MAX_LEAVES
        {
            let (at, leaf) = self.cursor.leaf_at(reader, self.seen.end)?;
            homes.extend(reader.home(leaf.id)?.map(|home| home.container));
            self.seen.end = at + leaf.length;
            self.leaves.push_back((at, leaf));
        }
        host.prefetch(&homes, &[])?;
        let mut runs = Vec::new();
        while let Some((at, leaf)) = self.leaves.pop_front_if(|(at, _)| *at < start + CHUNK_HORIZON)
        {
            let Node::Leaf { runs: own, .. } = read_node(reader, &leaf)? else { continue };
            runs.extend_from_slice(&own);
            self.chunks.push_back((at, own));
        }
        announce(reader, &runs)?;
        let near = || self.chunks.pop_front_if(|(at, _)| *at < start + BASE_HORIZON);
        announce_bases(reader, core::iter::from_fn(near).flat_map(|(_, runs)| runs).collect())
    }
}

/// Announces bases a level at a time, since only a chunk's table says what it builds on.
fn announce_bases(reader: Reader<'_>, mut runs: Vec<Run>) -> Result<()> {
    for _ in 0..MAX_DELTA_DEPTH {
        let records = reader.find_all(&runs)?.into_iter().flatten();
        runs = records.filter_map(|record| record.row.encoding.base()).collect();
        runs.sort_unstable_by_key(|run| run.first);
        runs.dedup_by_key(|run| run.first);
        runs.truncate(MAX_BASES);
        announce(reader, &runs)?;
    }
    Ok(())
}

fn announce(reader: Reader<'_>, runs: &[Run]) -> Result<()> {
    let mut counts = BTreeMap::<ObjectId, u32>::new();
    for id in runs.iter().flat_map(|run| run.ids()) {
        if let Some(home) = reader.home(id)? {
            *counts.entry(home.container).or_default() += 1;
        }
    }
    let (whole, tables): (Vec<_>, Vec<_>) =
        counts.keys().partition(|id| counts.get(id) >= Some(&MIN_CHUNKS));
    reader.chunks.log.host.prefetch(&whole, &tables)
}
