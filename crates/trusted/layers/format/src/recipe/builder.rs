//! Builds a recipe from left to right, holding one open node a level.

use alloc::{vec, vec::Vec};
use core::mem;

use sealstore_proto::limits::ENCRYPTION_BYTES;

use super::{
    HOLE, Link, MAX_CHILDREN, MAX_LEAF_CHUNKS, MAX_LENGTH, Node, leaf_digest, lock::Lock,
    total_surplus,
};
use crate::{
    ErrorCode, Result,
    ids::{ChunkId, Fingerprint, Run},
};

// A node ends after an entry whose fingerprint is a multiple of the step, once it has the minimum.
const MIN_LEAF_CHUNKS: usize = 64;
const LEAF_STEP: u32 = 256;
const MIN_CHILDREN: usize = 4;
const INNER_STEP: u32 = 32;
/// A leaf with locks also ends at this size, so that it fits in a chunk.
const MAX_LOCKED_LEAF_BYTES: usize = 60 << 10;
const MAX_RUN_BYTES: usize = 32;

/// Stores a finished node as a chunk, or finds it stored.
pub trait NodeSink {
    /// Returns the id of the chunk that holds `node`.
    fn store_node(&mut self, node: &[u8], fingerprint: Fingerprint) -> Result<ChunkId>;
}

/// A recipe under construction. Finished nodes go to a [`NodeSink`] at once.
#[derive(Clone, Default)]
pub struct RecipeBuilder {
    runs: Vec<Run>,
    fingerprints: Vec<Fingerprint>,
    /// The bytes of each run.
    lengths: Vec<u64>,
    locks: Vec<Lock>,
    lock_bytes: usize,
    leaf_surplus: u64,
    /// The links to finished nodes of each level that have no parent yet.
    levels: Vec<Vec<Link>>,
    length: u64,
}

impl RecipeBuilder {
    /// The bytes of the snapshot so far.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// The [`Link::surplus`] of all that was appended.
    pub fn surplus(&self) -> u64 {
        let closed = self.levels.iter().map(|links| total_surplus(links));
        closed.fold(self.leaf_surplus, u64::saturating_add)
    }

    /// Appends a chunk of `length` bytes.
    pub fn push_chunk(
        &mut self,
        id: ChunkId,
        fingerprint: Fingerprint,
        length: u32,
        sink: &mut impl NodeSink,
    ) -> Result<()> {
        self.grow(length.into())?;
        self.fingerprints.push(fingerprint);
        match self.runs.last_mut().zip(self.lengths.last_mut()) {
            Some((run, bytes)) if run.count > 0 && run.end() == id => {
                (run.count, *bytes) = (run.count + 1, *bytes + u64::from(length))
            }
            _ => {
                self.runs.push(id.into());
                self.lengths.push(length.into());
            }
        }
        let count = self.fingerprints.len();
        let bytes = self.lock_bytes + self.runs.len() * MAX_RUN_BYTES;
        if count == MAX_LEAF_CHUNKS as usize
            || (self.lock_bytes > 0 && bytes >= MAX_LOCKED_LEAF_BYTES)
            || (count >= MIN_LEAF_CHUNKS && is_boundary(&fingerprint, LEAF_STEP))
        {
            self.close_leaf(sink)?;
        }
        Ok(())
    }

    /// Appends the part of a client-encrypted chunk that `lock` names. `stored_length` is that of the
    /// whole encrypted chunk.
    pub fn push_locked(
        &mut self,
        id: ChunkId,
        fingerprint: Fingerprint,
        stored_length: u32,
        lock: Lock,
        sink: &mut impl NodeSink,
    ) -> Result<()> {
        let length = lock.length;
        self.leaf_surplus +=
            u64::from(stored_length.saturating_sub(length + ENCRYPTION_BYTES as u32));
        self.lock_bytes += lock.encoded_bytes(self.locks.last());
        self.locks.push(lock);
        self.push_chunk(id, fingerprint, length, sink)
    }

    /// Appends a hole.
    pub fn push_zeros(&mut self, length: u64) -> Result<()> {
        self.grow(length)?;
        match self.runs.last().zip(self.lengths.last_mut()) {
            Some((&HOLE, bytes)) => *bytes += length,
            _ if length == 0 => {}
            _ => {
                self.runs.push(HOLE);
                self.lengths.push(length);
            }
        }
        Ok(())
    }

    /// The chunks and the subtrees that no finished node refers to yet.
    pub fn loose_ends(&self) -> (&[Run], impl Iterator<Item = &Link>) {
        (&self.runs, self.levels.iter().flatten())
    }

    /// Whether a whole subtree of this level can come next.
    pub fn accepts(&self, level: u8) -> bool {
        self.runs.is_empty() && self.levels.iter().take(level.into()).all(Vec::is_empty)
    }

    /// Whether one can come next if the open nodes below it end early, though none too short.
    ///
    /// A long run of equal chunks has no boundary of its own, so after an edit all of it would
    /// otherwise be cut anew.
    pub fn can_make_way(&self, level: u8) -> bool {
        let mut is_open = !self.runs.is_empty();
        let is_leaf_long = !is_open || self.fingerprints.len() >= MIN_LEAF_CHUNKS;
        let open = |level| self.levels.get(level).map_or(0, Vec::len);
        is_leaf_long
            && (0..level.into()).all(|level| {
                let links = open(level) + usize::from(is_open);
                is_open = links > 0;
                !is_open || links >= MIN_CHILDREN
            })
    }

    /// Appends a stored subtree whole, after ending the open nodes below its level.
    pub fn push_subtree(&mut self, link: Link, sink: &mut impl NodeSink) -> Result<()> {
        self.grow(link.length)?;
        if !self.runs.is_empty() {
            self.close_leaf(sink)?;
        }
        for level in 0..link.level {
            if self.levels.get(usize::from(level)).is_some_and(|links| !links.is_empty()) {
                self.close_level(level, sink)?;
            }
        }
        self.push_link(link, sink)
    }

    /// Returns the root; none for an empty snapshot.
    pub fn finish(mut self, sink: &mut impl NodeSink) -> Result<Option<Link>> {
        if !self.runs.is_empty() {
            self.close_leaf(sink)?;
        }
        let mut level = 0;
        while let Some(links) = self.levels.get(usize::from(level)) {
            match links.as_slice() {
                [] => {}
                [root] if root.length == self.length => return Ok(Some(*root)),
                _ => self.close_level(level, sink)?,
            }
            level += 1;
        }
        Ok(None)
    }

    fn grow(&mut self, bytes: u64) -> Result<()> {
        let length = self.length.checked_add(bytes).filter(|&length| length <= MAX_LENGTH);
        self.length = length.ok_or(ErrorCode::OutOfRange)?;
        Ok(())
    }

    fn close_leaf(&mut self, sink: &mut impl NodeSink) -> Result<()> {
        let digest = leaf_digest(mem::take(&mut self.fingerprints).iter());
        let (runs, lengths) = (mem::take(&mut self.runs), mem::take(&mut self.lengths));
        let (length, locks) = (lengths.iter().sum(), mem::take(&mut self.locks));
        self.lock_bytes = 0;
        self.store(&Node::Leaf { runs, lengths, digest, locks }, 0, length, sink)
    }

    fn close_level(&mut self, level: u8, sink: &mut impl NodeSink) -> Result<()> {
        let children = self.levels.get_mut(usize::from(level)).map(mem::take).unwrap_or_default();
        let length = children.iter().map(|child| child.length).sum();
        self.store(&Node::Inner { children }, level + 1, length, sink)
    }

    fn store(
        &mut self,
        node: &Node,
        level: u8,
        length: u64,
        sink: &mut impl NodeSink,
    ) -> Result<()> {
        let bytes = node.encode();
        let fingerprint = Fingerprint::of(&bytes);
        let id = sink.store_node(&bytes, fingerprint)?;
        let surplus = match node {
            Node::Leaf { .. } => mem::take(&mut self.leaf_surplus),
            Node::Inner { children } => total_surplus(children),
        };
        self.push_link(Link { id, fingerprint, length, level, surplus }, sink)
    }

    fn push_link(&mut self, link: Link, sink: &mut impl NodeSink) -> Result<()> {
        let level = usize::from(link.level);
        self.levels.resize_with(self.levels.len().max(level + 1), Vec::new);
        let links = self.levels.get_mut(level).ok_or(ErrorCode::Internal)?;
        links.push(link);
        if links.len() == MAX_CHILDREN
            || (links.len() >= MIN_CHILDREN && is_boundary(&link.fingerprint, INNER_STEP))
        {
            self.close_level(link.level, sink)?;
        }
        Ok(())
    }
}

fn is_boundary(fingerprint: &Fingerprint, step: u32) -> bool {
    fingerprint.words().last().is_some_and(|word| word % step == 0)
}

/// Puts nodes with a single child above `link` until it has `level`, as the end of a recipe has them.
pub fn raise(mut link: Link, level: u8, sink: &mut impl NodeSink) -> Result<Link> {
    while link.level < level {
        let bytes = Node::Inner { children: vec![link] }.encode();
        link.fingerprint = Fingerprint::of(&bytes);
        (link.id, link.level) = (sink.store_node(&bytes, link.fingerprint)?, link.level + 1);
    }
    Ok(link)
}

#[cfg(test)]
mod tests {
    use hashbrown::HashMap;

    use super::*;
    use crate::ids::SegmentId;

    #[derive(Default)]
    struct Nodes(HashMap<Fingerprint, Vec<u8>>);

    impl NodeSink for Nodes {
        fn store_node(&mut self, node: &[u8], fingerprint: Fingerprint) -> Result<ChunkId> {
            assert!(node.len() <= sealstore_proto::limits::MAX_CHUNK_BYTES);
            self.0.insert(fingerprint, node.into());
            Ok(ChunkId { segment: SegmentId(*fingerprint.0.first_chunk().unwrap()), ordinal: 0 })
        }
    }

    impl Nodes {
        fn build(&mut self, chunks: impl Iterator<Item = u32>) -> Option<Link> {
            let mut builder = RecipeBuilder::default();
            for chunk in chunks {
                builder
                    .push_chunk(id(chunk), Fingerprint::of(&chunk.to_le_bytes()), 10, self)
                    .unwrap();
            }
            builder.finish(self).unwrap()
        }

        fn ids(&self, link: &Link) -> Vec<ChunkId> {
            let ids: Vec<_> = match Node::decode(link.level, &self.0[&link.fingerprint]).unwrap() {
                Node::Leaf { runs, .. } => runs.iter().flat_map(|run| run.ids()).collect(),
                Node::Inner { children } => {
                    children.iter().flat_map(|child| self.ids(child)).collect()
                }
            };
            assert_eq!(link.length, 10 * ids.len() as u64);
            ids
        }
    }

    fn id(chunk: u32) -> ChunkId {
        ChunkId { segment: SegmentId(u128::from(chunk / 700).to_le_bytes()), ordinal: chunk % 700 }
    }

    #[test]
    fn a_recipe_lists_its_chunks_in_order() {
        assert_eq!(Nodes::default().build(0..0), None);
        for count in [1, 63, 64, 1025, 100_000] {
            let mut nodes = Nodes::default();
            let root = nodes.build(0..count).unwrap();
            assert_eq!(Link::decode(&root.encode()), Ok(root));
            assert!(nodes.ids(&root).into_iter().eq((0..count).map(id)));
        }
    }

    #[test]
    fn an_insertion_rewrites_only_the_nodes_above_it() {
        let mut nodes = Nodes::default();
        nodes.build(0..100_000);
        let before = nodes.0.len();
        let root = nodes.build((0..50_000).chain([777_777]).chain(50_000..100_000)).unwrap();
        assert!(before > 250 && nodes.0.len() - before <= 2 * usize::from(root.level + 1));
    }

    #[test]
    fn leaves_with_an_envelope_for_each_chunk_fit_too() {
        let (mut nodes, mut builder) = (Nodes::default(), RecipeBuilder::default());
        let lock = |n: u32| Lock {
            envelope: [n as u8; _].into(),
            key: [7; _],
            offset: 1 << 15,
            length: 1 << 15,
        };
        for n in 0..2000 {
            builder.push_zeros(1 << 48).unwrap();
            builder
                .push_locked(id(n * 700), Fingerprint([1; 32]), 1 << 16, lock(n), &mut nodes)
                .unwrap();
        }
        let root = builder.finish(&mut nodes).unwrap().unwrap();
        assert_eq!(root.surplus, 2000 * ((1 << 15) - ENCRYPTION_BYTES as u64));
        assert_eq!(Link::decode(&root.encode()), Ok(root));
        let node = |link: &Link| Node::decode(link.level, &nodes.0[&link.fingerprint]).unwrap();
        let Node::Inner { children } = node(&root) else { unreachable!() };
        let locks = children.iter().flat_map(|leaf| match node(leaf) {
            Node::Leaf { locks, .. } => locks,
            Node::Inner { .. } => Vec::new(),
        });
        assert!(locks.eq((0..2000).map(lock)));
    }

    #[test]
    fn a_leaf_of_chunks_from_all_over_still_fits_in_a_chunk() {
        let scattered = (0..)
            .map(|n: u32| n * 700)
            .filter(|n| !is_boundary(&Fingerprint::of(&n.to_le_bytes()), LEAF_STEP));
        let (mut nodes, mut builder) = (Nodes::default(), RecipeBuilder::default());
        for chunk in scattered.take(1024) {
            builder.push_zeros(1 << 49).unwrap();
            let fingerprint = Fingerprint::of(&chunk.to_le_bytes());
            builder.push_chunk(id(chunk), fingerprint, 1 << 16, &mut nodes).unwrap();
        }
        let root = builder.finish(&mut nodes).unwrap().unwrap();
        assert!(root.level == 0 && Node::decode(0, &nodes.0[&root.fingerprint]).is_ok());
    }
}
