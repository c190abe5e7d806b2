//! Recipes: copy-on-write trees, by byte offset, of the chunks of a snapshot.
//!
//! Nodes are stored as chunks and end where their contents say, so equal parts of two
//! snapshots share their subtrees by ordinary deduplication.

pub(crate) mod builder;
pub(crate) mod lock;

use alloc::vec::Vec;

use ring::digest;
use sealstore_proto::limits::MAX_CHUNK_BYTES;

use self::lock::Lock;
use crate::{
    Result,
    ids::{ChunkId, Fingerprint, Run, SegmentId},
    wire::{Parser, WireWriter},
};

/// The longest snapshot. Copying ranges could otherwise double a length until it overflows.
pub(crate) const MAX_LENGTH: u64 = 1 << 60;
/// The most levels above the leaves of a recipe.
pub const MAX_LEVEL: u8 = 32;
pub(crate) const MAX_LEAF_CHUNKS: u32 = 1024;
pub(crate) const MAX_CHILDREN: usize = 256;
const HOLE: Run = Run { first: ChunkId { segment: SegmentId([0; 16]), ordinal: 0 }, count: 0 };

/// Leads to a node, and authenticates it and so all beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The chunk that holds the node.
    pub id: ChunkId,
    /// The hash of the node's bytes.
    pub fingerprint: Fingerprint,
    /// The bytes of the snapshot beneath it.
    pub length: u64,
    /// 0 for a leaf.
    pub level: u8,
    /// The bytes that encrypted chunks beneath it hold beyond the parts that the snapshot has of them.
    /// It is written only where it is not 0.
    pub surplus: u64,
}

impl Link {
    /// The stored form of a link to a root.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = WireWriter::default();
        self.write_with_level(&mut out);
        write_surpluses(core::slice::from_ref(self), &mut out);
        out.finish()
    }

    /// Reads that stored form.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut parser = Parser::new(bytes);
        let mut link = Self::parse_with_level(&mut parser)?;
        parse_surpluses(core::slice::from_mut(&mut link), &mut parser)?;
        parser.finish().map(|()| link)
    }

    /// Appends all that it takes to read the node, which leaves out the surplus.
    pub fn write_with_level(&self, out: &mut WireWriter) {
        out.number(self.level);
        self.write(out);
    }

    /// Reads that.
    pub fn parse_with_level(parser: &mut Parser<'_>) -> Result<Self> {
        Self::parse(parser.number(MAX_LEVEL)?, parser)
    }

    fn write(&self, out: &mut WireWriter) {
        out.chunk_id(self.id);
        out.number(self.length);
        out.bytes(&self.fingerprint.0);
    }

    fn parse(level: u8, parser: &mut Parser<'_>) -> Result<Self> {
        let (id, length) = (parser.chunk_id()?, parser.number(MAX_LENGTH)?);
        Ok(Self { id, length, fingerprint: Fingerprint(parser.bytes()?), level, surplus: 0 })
    }
}

fn write_surpluses(links: &[Link], out: &mut WireWriter) {
    if links.iter().any(|link| link.surplus > 0) {
        links.iter().for_each(|link| out.number(link.surplus));
    }
}

fn parse_surpluses(links: &mut [Link], parser: &mut Parser<'_>) -> Result<()> {
    if !parser.is_at_end() {
        for link in links {
            link.surplus = parser.number(u64::MAX)?;
        }
    }
    Ok(())
}

/// The `children` of a node that ends at `end`, each after its offset, the last one first.
pub fn last_first(children: &[Link], mut end: u64) -> impl Iterator<Item = (u64, Link)> {
    children.iter().rev().map(move |&child| {
        end = end.saturating_sub(child.length);
        (end, child)
    })
}

/// The sum of the surpluses of `links`.
pub fn total_surplus(links: &[Link]) -> u64 {
    links.iter().map(|link| link.surplus).fold(0, u64::saturating_add)
}

/// A node of a recipe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    /// Lists chunks and holes.
    Leaf {
        /// The chunks in order. A run with no chunks is a hole.
        runs: Vec<Run>,
        /// The bytes of each run, by which the others are found when a table is lost.
        lengths: Vec<u64>,
        /// It covers the chunks' fingerprints, so that no table can put other content under an id.
        digest: [u8; 32],
        /// One for each chunk in a client-encrypted store, and none in another.
        locks: Vec<Lock>,
    },
    /// Lists nodes of the level below.
    Inner {
        /// The links to them, in order.
        children: Vec<Link>,
    },
}

impl Node {
    /// The bytes that are stored as a chunk.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = WireWriter::default();
        match self {
            Self::Leaf { runs, lengths, digest, locks } => {
                out.count(runs.len());
                runs.iter().for_each(|&run| out.run(run));
                lengths.iter().for_each(|&length| out.number(length));
                out.bytes(digest);
                lock::write(locks, &mut out);
            }
            Self::Inner { children } => {
                out.count(children.len());
                children.iter().for_each(|child| child.write(&mut out));
                write_surpluses(children, &mut out);
            }
        }
        out.finish()
    }

    /// Reads a node of this level, within the limits that a builder keeps.
    pub fn decode(level: u8, bytes: &[u8]) -> Result<Self> {
        let mut parser = Parser::new(bytes);
        let node = if let Some(below) = level.checked_sub(1) {
            let children =
                (0..parser.number(MAX_CHILDREN)?).map(|_| Link::parse(below, &mut parser));
            let mut children = children.collect::<Result<Vec<_>>>()?;
            parse_surpluses(&mut children, &mut parser)?;
            Self::Inner { children }
        } else {
            let mut room = MAX_LEAF_CHUNKS;
            let runs = (0..parser.number(2 * room + 1)?).map(|_| {
                let run = Run { first: parser.chunk_id()?, count: parser.number(room)? };
                room -= run.count;
                Ok(run)
            });
            let runs: Vec<_> = runs.collect::<Result<_>>()?;
            let lengths = runs.iter().map(|run| match u64::from(run.count) {
                0 => parser.number(MAX_LENGTH),
                count => parser.number(count * MAX_CHUNK_BYTES as u64),
            });
            let (lengths, digest) = (lengths.collect::<Result<_>>()?, parser.bytes()?);
            let count = if parser.is_at_end() { 0 } else { MAX_LEAF_CHUNKS - room };
            Self::Leaf { runs, lengths, digest, locks: lock::parse(count, &mut parser)? }
        };
        parser.finish().map(|()| node)
    }
}

/// The digest of a leaf whose chunks have these fingerprints.
pub fn leaf_digest<'a>(fingerprints: impl Iterator<Item = &'a Fingerprint>) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    fingerprints.for_each(|fingerprint| context.update(&fingerprint.0));
    context.finish().as_ref().try_into().unwrap_or_default()
}

/// Reads a node of an unknown level. The bytes of a leaf never parse as an inner node, or the reverse.
pub fn decode_either(bytes: &[u8]) -> Result<Node> {
    Node::decode(0, bytes).or_else(|_| Node::decode(1, bytes))
}

/// The nodes that these bytes of a node lead to.
pub fn children_of(node: &[u8]) -> Vec<ChunkId> {
    match decode_either(node) {
        Ok(Node::Inner { children }) => children.iter().map(|child| child.id).collect(),
        Ok(Node::Leaf { .. }) | Err(_) => Vec::new(),
    }
}
