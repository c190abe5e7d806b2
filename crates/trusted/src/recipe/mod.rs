//! Recipes: copy-on-write trees, by byte offset, of the chunks of a snapshot.
//!
//! Nodes are stored as chunks and end where their contents say, so equal stretches of two
//! snapshots share their subtrees by ordinary deduplication.

mod audit;
mod builder;
mod cursor;
mod forensics;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod hash_tree;
mod lock;
mod nodes;
mod scout;
mod seek;

use alloc::vec::Vec;

use ring::digest;
use sealstore_proto::limits::MAX_CHUNK_BYTES;

pub(crate) use self::{
    audit::{Audit, Auditor, Knowledge, Sample},
    builder::{NodeSink, RecipeBuilder},
    cursor::{Cursor, parse_ranges},
    forensics::{Renumbering, children_of, link_to, raise},
    hash_tree::{Gathered, HashTree},
    lock::Lock,
    nodes::{Stretch, read_node},
    scout::Scout,
};
use crate::{
    Result,
    ids::{ChunkId, Fingerprint, Run, SegmentId},
    wire::{Parser, Writer},
};

/// The longest snapshot. Copying ranges could otherwise double a length until it overflows.
pub(crate) const MAX_LENGTH: u64 = 1 << 60;
const MAX_LEVEL: u8 = 32;
const MAX_LEAF_CHUNKS: u32 = 1024;
const MAX_CHILDREN: usize = 256;
const HOLE: Run = Run { first: ChunkId { segment: SegmentId([0; 16]), ordinal: 0 }, count: 0 };

/// Leads to a node, and authenticates it and so all beneath it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link {
    pub(crate) id: ChunkId,
    pub(crate) fingerprint: Fingerprint,
    /// The bytes of the snapshot beneath it.
    pub(crate) length: u64,
    /// 0 for a leaf.
    pub(crate) level: u8,
    /// The bytes that encrypted chunks beneath it hold beyond the parts that the snapshot has of them.
    /// It is written only where it is not 0.
    pub(crate) surplus: u64,
}

impl Link {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
        out.number(self.level);
        self.write(&mut out);
        write_surpluses(core::slice::from_ref(self), &mut out);
        out.finish()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut parser = Parser::new(bytes);
        let mut link = Self::parse(parser.number(MAX_LEVEL)?, &mut parser)?;
        parse_surpluses(core::slice::from_mut(&mut link), &mut parser)?;
        parser.finish().map(|()| link)
    }

    fn write(&self, out: &mut Writer) {
        out.chunk_id(self.id);
        out.number(self.length);
        out.bytes(&self.fingerprint.0);
    }

    fn parse(level: u8, parser: &mut Parser<'_>) -> Result<Self> {
        let (id, length) = (parser.chunk_id()?, parser.number(MAX_LENGTH)?);
        Ok(Self { id, length, fingerprint: Fingerprint(parser.bytes()?), level, surplus: 0 })
    }
}

fn write_surpluses(links: &[Link], out: &mut Writer) {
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

fn total_surplus(links: &[Link]) -> u64 {
    links.iter().map(|link| link.surplus).fold(0, u64::saturating_add)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    /// `digest` covers the chunks' fingerprints, so no table can put other content under an id.
    Leaf {
        /// One with no chunks is a hole.
        runs: Vec<Run>,
        /// The bytes of each run, by which the others are found when a table is lost.
        lengths: Vec<u64>,
        digest: [u8; 32],
        /// One for each chunk in a client-encrypted store, and none in another.
        locks: Vec<Lock>,
    },
    Inner {
        children: Vec<Link>,
    },
}

impl Node {
    fn encode(&self) -> Vec<u8> {
        let mut out = Writer::default();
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

    fn decode(level: u8, bytes: &[u8]) -> Result<Self> {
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

fn leaf_digest<'a>(fingerprints: impl Iterator<Item = &'a Fingerprint>) -> [u8; 32] {
    let mut context = digest::Context::new(&digest::SHA256);
    fingerprints.for_each(|fingerprint| context.update(&fingerprint.0));
    context.finish().as_ref().try_into().unwrap_or_default()
}
