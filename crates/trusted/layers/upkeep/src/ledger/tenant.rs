//! What the ledger knows of one tenant's snapshot list, so that a run need not read a list that
//! has not changed.

use alloc::{collections::BTreeMap, vec::Vec};

use sealstore_format::{ChunkId, Link, Parser, Result, WireWriter};

use super::paged::{Key, Value};

/// Recipes by the id of their top node.
pub(crate) type Links = BTreeMap<ChunkId, Link>;

/// What some snapshots add up to.
#[derive(Clone, Copy, Default)]
pub(crate) struct ListTotals {
    /// The bytes that clients sent for them.
    pub(crate) received_bytes: u64,
    /// Roughly what restating them would take.
    pub(crate) restated_bytes: u64,
    /// Those that are forgotten or partial, and so are purged in time.
    pub(crate) unlisted: u64,
    pub(crate) forgotten_snapshots: u64,
    pub(crate) forgotten_journals: u64,
    pub(crate) damaged: u64,
}

impl ListTotals {
    pub(crate) fn add(&mut self, mut other: Self) {
        for (sum, part) in self.all().into_iter().zip(other.all()) {
            *sum = sum.saturating_add(*part);
        }
    }

    fn all(&mut self) -> [&mut u64; 6] {
        [
            &mut self.received_bytes,
            &mut self.restated_bytes,
            &mut self.unlisted,
            &mut self.forgotten_snapshots,
            &mut self.forgotten_journals,
            &mut self.damaged,
        ]
    }
}

/// The latest listed snapshot of one name.
#[derive(Clone, Copy)]
pub(crate) struct Series {
    pub(crate) root: Option<Link>,
    /// The name has been used more than once.
    pub(crate) recurs: bool,
}

/// The retention rules have found nothing to forget in a list.
#[derive(Clone, Copy, Default)]
pub(crate) struct Judgement {
    /// The list's length then, and a digest of the tenant's entry in the policy.
    pub(crate) records: u64,
    pub(crate) rules: u64,
    /// The latest time on any of its snapshots. From then on, time makes no difference to a rule.
    pub(crate) latest_time: u64,
}

#[derive(Clone, Default)]
pub(crate) struct TenantState {
    /// The list's head had so many records and edits when the next two fields were worked out.
    pub(crate) records: u64,
    pub(crate) edits: u64,
    pub(crate) totals: ListTotals,
    /// By the digest of their names, the snapshots that count as newest.
    pub(crate) series: BTreeMap<Key, Series>,
    /// The recipes of those and of the volumes, whose references are counted as newest.
    pub(crate) newest: Links,
    /// What `records` and `newest` were when `optimize` last came to its end.
    pub(crate) optimized_records: u64,
    pub(crate) optimized_newest: Links,
    pub(crate) judgement: Judgement,
}

impl Value for TenantState {
    fn bytes(&self) -> usize {
        let links = self.series.len() + self.newest.len() + self.optimized_newest.len();
        size_of::<Self>() + 2 * size_of::<Link>() * links
    }

    fn write(&self, out: &mut WireWriter) {
        let Judgement { records, rules, latest_time } = self.judgement;
        let own = [self.records, self.edits, self.optimized_records];
        let totals = { self.totals }.all().map(|number| *number);
        let numbers = own.into_iter().chain([records, rules, latest_time]).chain(totals);
        numbers.for_each(|number| out.number(number));
        out.count(self.series.len());
        for (name, Series { root, recurs }) in &self.series {
            out.bytes(name);
            out.number(*recurs);
            write_links(root.iter(), out);
        }
        write_links(self.newest.values(), out);
        write_links(self.optimized_newest.values(), out);
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let mut state = Self::default();
        let Judgement { records, rules, latest_time } = &mut state.judgement;
        let own = [&mut state.records, &mut state.edits, &mut state.optimized_records];
        let numbers = own.into_iter().chain([records, rules, latest_time]);
        for number in numbers.chain(state.totals.all()) {
            *number = parser.number(u64::MAX)?;
        }
        for _ in 0..parser.number(u32::MAX)? {
            let (name, recurs) = (parser.bytes()?, parser.flag()?);
            state.series.insert(name, Series { recurs, root: parse_links(parser)?.pop() });
        }
        for links in [&mut state.newest, &mut state.optimized_newest] {
            links.extend(parse_links(parser)?.into_iter().map(|link| (link.id, link)));
        }
        Ok(state)
    }
}

fn write_links<'a>(links: impl ExactSizeIterator<Item = &'a Link>, out: &mut WireWriter) {
    out.count(links.len());
    links.for_each(|link| link.write_with_level(out));
}

fn parse_links(parser: &mut Parser<'_>) -> Result<Vec<Link>> {
    (0..parser.number(u32::MAX)?).map(|_| Link::parse_with_level(parser)).collect()
}
