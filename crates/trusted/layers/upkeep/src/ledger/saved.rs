//! Keeps a ledger from one run to the next, and sums it up for the full pass that checks it.
//!
//! The host may hand back any root that was ever saved. That does no harm: each says which entry of
//! the log it stands at, and a run believes it only if the entries from there lead to the head.

use alloc::{collections::BTreeSet, sync::Arc, vec::Vec};

use bytes::Bytes;
use sealstore_authority::Digest;
use sealstore_format::{ObjectId, Parser, Result, WireWriter};
use sealstore_keys::Token;
use sealstore_log::{Log, Position};

use super::{
    Key, Ledger, Sizes,
    page_file::{PageFile, read_ledger},
    paged::{Paged, Value},
};
use crate::log_usage::LogUsage;

/// A full pass that has yet to count all that the log had when it began.
#[derive(Clone, Copy)]
pub(crate) struct FullPass {
    /// The head of the log then.
    pub(crate) target: Position,
    /// What the ledger that it replaces summed up to at that entry.
    pub(crate) expected_sum: Option<u128>,
}

/// How far upkeep has come, besides its place in the log.
#[derive(Default)]
pub(crate) struct Bookmark {
    pub(crate) full_pass: Option<FullPass>,
    /// The store's time when the last full pass began.
    pub(crate) full_pass_time: i64,
    /// The entry with which `gc` itself last began to shorten the log.
    pub(crate) shortening: Option<Position>,
    /// The roots that are no snapshot's: versions of volumes, and what uploads have pinned.
    pub(crate) loose_roots: BTreeSet<Key>,
    /// Containers that the log has retired, and that a run which was stopped may not have deleted.
    pub(crate) undeleted: Vec<ObjectId>,
    /// The most that the ledger's pages have taken since the last full pass ended.
    pub(crate) most_bytes: u64,
    /// Where the search for orphans goes on.
    pub(crate) listed_below: Option<ObjectId>,
    /// That search has gone through all containers since the last full pass.
    pub(crate) has_listed_all: bool,
}

impl Bookmark {
    fn write(&self, out: &mut WireWriter) {
        out.number(self.full_pass.is_some());
        if let Some(FullPass { target, expected_sum }) = self.full_pass {
            write_position(target, out);
            write_optional(expected_sum.map(u128::to_le_bytes), out);
        }
        out.bytes(&self.full_pass_time.to_le_bytes());
        out.number(self.shortening.is_some());
        self.shortening.into_iter().for_each(|base| write_position(base, out));
        out.count(self.loose_roots.len());
        self.loose_roots.iter().for_each(|key| out.bytes(key));
        out.count(self.undeleted.len());
        self.undeleted.iter().for_each(|id| out.bytes(&id.0));
        out.number(self.most_bytes);
        write_optional(self.listed_below.map(|id| id.0), out);
        out.number(self.has_listed_all);
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let mut full_pass = None;
        if parser.flag()? {
            let target = parse_position(parser)?;
            let expected_sum = parse_optional(parser)?.map(u128::from_le_bytes);
            full_pass = Some(FullPass { target, expected_sum });
        }
        Ok(Self {
            full_pass,
            full_pass_time: i64::from_le_bytes(parser.bytes()?),
            shortening: parser.flag()?.then(|| parse_position(parser)).transpose()?,
            loose_roots: (0..parser.number(u32::MAX)?)
                .map(|_| parser.bytes())
                .collect::<Result<_>>()?,
            undeleted: (0..parser.number(u32::MAX)?)
                .map(|_| parser.bytes().map(ObjectId))
                .collect::<Result<_>>()?,
            most_bytes: parser.number(u64::MAX)?,
            listed_below: parse_optional(parser)?.map(ObjectId),
            has_listed_all: parser.flag()?,
        })
    }
}

/// A ledger as an earlier run has left it.
pub(crate) struct Saved {
    pub(crate) ledger: Ledger,
    pub(crate) position: Position,
    pub(crate) log_usage: LogUsage,
    pub(crate) bookmark: Bookmark,
}

impl Ledger {
    /// An empty ledger that takes the place of the saved one, if the host lets it.
    pub(crate) fn replacing_saved(log: &Arc<Log>, sizes: Sizes, budget: usize) -> Self {
        let keeps = log.host.save_ledger(Bytes::new()).is_ok() && !log.host.is_disk_full();
        Self::in_file(PageFile::new(log, keeps), sizes, budget)
    }

    /// The ledger that was saved, if the host has an authentic one. Unless it `keeps` its changes,
    /// they last for this run only.
    pub(crate) fn load(log: &Arc<Log>, budget: usize, keeps: bool) -> Result<Saved> {
        let root = log.keys().decrypt_token(Token::LedgerRoot, &read_ledger(log, None)?)?;
        let parser = &mut Parser::new(&root);
        let (position, log_usage) = (parse_position(parser)?, LogUsage::parse(parser)?);
        let bookmark = Bookmark::parse(parser)?;
        let file = PageFile::new(log, keeps);
        file.restore(parser)?;
        let mut ledger = Self::in_file(file, Sizes::default(), budget);
        ledger.queues.restore(parser)?;
        let tally = ledger.tally.get_mut();
        for count in tally.heights.iter_mut().chain([&mut tally.lost_chunks, &mut tally.segments]) {
            *count = parser.number(u64::MAX)?;
        }
        ledger.segments.get_mut().restore(parser)?;
        ledger.containers.get_mut().restore(parser)?;
        ledger.roots.map.get_mut().restore(parser)?;
        ledger.tenants.get_mut().restore(parser)?;
        Ok(Saved { ledger, position, log_usage, bookmark })
    }

    /// Has the host keep the ledger as it is now, which is up to the entry at `position`.
    pub(crate) fn save(&self, position: Position, usage: &LogUsage, mark: &Bookmark) -> Result<()> {
        let mut maps = WireWriter::default();
        self.segments.lock().keep(&mut maps)?;
        self.containers.lock().keep(&mut maps)?;
        self.roots.map.lock().keep(&mut maps)?;
        self.tenants.lock().keep(&mut maps)?;

        let mut root = WireWriter::default();
        write_position(position, &mut root);
        usage.write(&mut root);
        mark.write(&mut root);
        self.file.describe(&mut root);
        self.queues.write(&mut root);
        let tally = self.tally.lock();
        tally
            .heights
            .iter()
            .chain([&tally.lost_chunks, &tally.segments])
            .for_each(|&count| root.number(count));
        root.bytes(&maps.finish());
        self.file.save(&root.finish())
    }

    /// What its pages took at the last save.
    pub(crate) fn bytes(&self) -> u64 {
        self.file.used()
    }

    /// Whether it can be saved.
    pub(crate) fn is_kept(&self) -> bool {
        self.file.keeps()
    }

    /// Lets it last for this run only.
    pub(crate) fn stop_keeping(&self) {
        self.file.stop_keeping();
    }

    /// The most pages that a save has to write.
    pub(crate) fn resident_pages(&self) -> usize {
        self.segments.lock().resident_pages()
            + self.containers.lock().resident_pages()
            + self.roots.map.lock().resident_pages()
    }

    /// A checksum of all that decides what is deleted on the pages with this number, unless there
    /// are none. Those of all pages add up to the same, however a ledger is laid out.
    pub(crate) fn sum_of_page(&self, page: u32) -> Result<Option<u128>> {
        let sums = [
            sum_of(&mut self.segments.lock(), page, |it, out| it.write_counts(out))?,
            sum_of(&mut self.containers.lock(), page, |it, out| out.number(it.sound))?,
            sum_of(&mut self.roots.map.lock(), page, |it, out| out.chunk_id(it.link.id))?,
        ];
        Ok(sums.into_iter().flatten().reduce(u128::wrapping_add))
    }
}

fn sum_of<V: Value>(
    map: &mut Paged<V>,
    page: u32,
    write: impl Fn(&V, &mut WireWriter),
) -> Result<Option<u128>> {
    if page >= map.pages() {
        return Ok(None);
    }
    let hash = |(key, value): (&Key, &V)| {
        let mut out = WireWriter::default();
        write(value, &mut out);
        u128::from_le_bytes(Digest::of(&[key, &out.finish()]).prefix())
    };
    Ok(Some(map.page(page)?.iter().map(hash).fold(0, u128::wrapping_add)))
}

fn write_position(position: Position, out: &mut WireWriter) {
    out.number(position.sequence);
    out.bytes(position.digest.as_bytes());
}

fn parse_position(parser: &mut Parser<'_>) -> Result<Position> {
    Ok(Position { sequence: parser.number(u64::MAX)?, digest: parser.bytes::<32>()?.into() })
}

fn write_optional(bytes: Option<[u8; 16]>, out: &mut WireWriter) {
    out.number(bytes.is_some());
    bytes.iter().for_each(|bytes| out.bytes(bytes));
}

fn parse_optional(parser: &mut Parser<'_>) -> Result<Option<[u8; 16]>> {
    parser.flag()?.then(|| parser.bytes()).transpose()
}
