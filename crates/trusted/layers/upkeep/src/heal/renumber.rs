//! Works out which old ids the chunks of a later subtree had, if that is a lost one stored again.
//!
//! Where a table survives, a chunk's fingerprint says so. The rest is a guess from their order:
//! each upload numbers its new chunks as it meets them, and stores a node after all beneath it. A
//! wrong guess does no harm, since it cannot give the fingerprint of the lost node.

use alloc::{collections::BTreeMap, vec, vec::Vec};
use core::{iter, ops::Range};

use hashbrown::{HashMap, HashSet};
use sealstore_format::{
    ChunkId, ErrorCode, Fingerprint, Label, Link, Node, NodeSink, RecipeBuilder, Result,
    last_first, raise, require, unless_damaged,
};
use sealstore_read::{Record, read_node, renumbered};

use super::adopt::{adopt, is_unhealed, is_unidentified};
use crate::{
    ledger::{Ledger, Scan},
    run::{RunState, records_of},
};

/// This many chunks are about 2 GB of data, and take some tens of MB of memory.
const MAX_CHUNKS: usize = 1 << 17;
const MAX_GUESSES: usize = 32;

/// Sorts chunks as they were stored: by their container, and then by their ordinal.
type Order = ((u64, u32), u32);

/// What is known of the ids in the containers that have lost chunks.
#[derive(Default)]
pub(crate) struct KnownIds {
    named: HashMap<Fingerprint, ChunkId>,
    /// Those whose table is lost, in order.
    unidentified: Vec<(Order, ChunkId)>,
}

/// A leaf of the later snapshot.
struct Leaf {
    link: Link,
    /// Present if it was stored after the lost node, with those of its chunks that were too.
    new: Option<(Node, Vec<(ChunkId, Fingerprint)>)>,
}

/// A lost id, the chunk whose copy it is, and for a node the bytes that it had instead.
type Match = (ChunkId, ChunkId, Option<Vec<u8>>);

/// One attempt at numbering.
struct Guess<'a> {
    run: &'a RunState,
    known_ids: &'a KnownIds,
    /// What has no known id gets these in turn.
    unidentified: &'a [ChunkId],
    /// The entry that added the lost node.
    since: u64,
    /// Any node of the later snapshot, for the label and the class that nodes have.
    model: &'a Record,
    matches: Vec<Match>,
}

impl Guess<'_> {
    fn take_unidentified(&mut self) -> Result<ChunkId> {
        self.unidentified.split_off_first().copied().ok_or(ErrorCode::Damaged)
    }

    /// Builds the old subtree over `leaves` again. Inner nodes end where their children's
    /// fingerprints say, so the later snapshot's own may end elsewhere.
    fn rebuild(&mut self, leaves: &[Leaf], level: u8) -> Result<Link> {
        let (mut builder, mut old_ids) = (RecipeBuilder::default(), BTreeMap::new());
        for Leaf { link, new } in leaves {
            let mut link = *link;
            if let Some((node, chunks)) = new {
                for &(id, fingerprint) in chunks {
                    let named = old_id(&self.run.ledger, self.known_ids, fingerprint, self.since);
                    let old = named.map_or_else(|| self.take_unidentified(), Ok)?;
                    old_ids.insert(id, old);
                    self.matches.push((old, id, None));
                }
                let bytes = renumbered(self.run.reader(), node, &old_ids)?;
                link.fingerprint = Fingerprint::of(&bytes);
                link.id = self.store_node(&bytes, link.fingerprint)?;
            }
            builder.push_subtree(link, self)?;
        }
        raise(builder.finish(self)?.ok_or(ErrorCode::Damaged)?, level, self)
    }
}

impl NodeSink for Guess<'_> {
    fn store_node(&mut self, node: &[u8], fingerprint: Fingerprint) -> Result<ChunkId> {
        let (run, label) = (self.run, Label { fingerprint, ..self.model.label() });
        let survivor = || {
            let found = run.cx.chunks.find_stored(&[label]).remove(&label)?;
            (run.ledger.is_later(found, self.since) == Ok(false)).then_some(found)
        };
        let known = old_id(&run.ledger, self.known_ids, fingerprint, self.since).or_else(survivor);
        let id = known.map_or_else(|| self.take_unidentified(), Ok)?;
        self.matches.push((id, self.model.row.id, Some(node.into())));
        Ok(id)
    }
}

pub(crate) fn gather_known_ids(run: &RunState) -> Result<KnownIds> {
    let (mut known_ids, mut scan) = (KnownIds::default(), Scan::default());
    while let Some((id, _)) = run.ledger.next_container(&mut scan, |each| each.lost > 0)? {
        for record in records_of(&run.readable_table(id)?) {
            if known_ids.named.len() < MAX_CHUNKS && run.ledger.home(record.row.id)?.is_some() {
                known_ids.named.entry(record.row.fingerprint).or_insert(record.row.id);
            }
        }
    }
    for page in 0..run.ledger.pages() {
        for id in run.ledger.chunks(page, |_, home| home.is_lost)? {
            if known_ids.unidentified.len() < MAX_CHUNKS && is_unidentified(run, id)? {
                known_ids.unidentified.push((order_of(&run.ledger, id)?, id));
            }
        }
    }
    known_ids.unidentified.sort_unstable();
    Ok(known_ids)
}

/// The id that a table gives to this content, unless it came after the entry `since`. The later
/// snapshot may be damaged too, and then its own chunks are among the known ids.
fn old_id(ledger: &Ledger, known: &KnownIds, content: Fingerprint, since: u64) -> Option<ChunkId> {
    known.named.get(&content).copied().filter(|&id| ledger.is_later(id, since) == Ok(false))
}

fn order_of(ledger: &Ledger, id: ChunkId) -> Result<Order> {
    let home = ledger.home(id)?.ok_or(ErrorCode::Damaged)?;
    Ok((ledger.container(home.container)?.ok_or(ErrorCode::Damaged)?.order(), id.ordinal))
}

/// Heals `lost`, and what was lost with it, if the bytes from `offset` on beneath `later` are the
/// same ones stored again.
pub(crate) fn put_ids_back(
    run: &mut RunState,
    known_ids: &mut KnownIds,
    lost: Link,
    later: Link,
    offset: u64,
) -> Result<()> {
    let order @ ((since, _), _) = order_of(&run.ledger, lost.id)?;
    let leaves = list_leaves(run, later, offset..offset.saturating_add(lost.length), since)?;
    let new = || leaves.iter().flat_map(|leaf| &leaf.new);
    let is_unnamed = |(_, it): &&_| old_id(&run.ledger, known_ids, *it, since).is_none();
    let chunks = new().flat_map(|(_, chunks)| chunks).filter(is_unnamed).count();
    let nodes = new().count() + usize::from(lost.level);

    // They took the unidentified ids just before the lost node's. How many of those went to nodes
    // is not quite known, unless all were lost.
    let end = known_ids.unidentified.partition_point(|(each, _)| *each <= order);
    let earlier = known_ids.unidentified.iter().take(end).rev().map(|(_, id)| *id);
    let earlier = earlier.filter(|&id| is_unidentified(run, id) == Ok(true));
    let mut ids: Vec<_> = earlier.take(chunks + nodes + leaves.len() / 2).collect();
    ids.reverse();
    let counts = (0..=nodes + MAX_GUESSES / 4).rev().take(MAX_GUESSES);
    let starts = counts.filter_map(|nodes| ids.len().checked_sub(chunks + nodes));
    let model = run.reader().record(later.id)?;
    for start in iter::once(0).chain(starts.filter(|&start| start > 0)) {
        let (unidentified, model) = (ids.get(start..).unwrap_or_default(), &*model);
        let mut guess = Guess { run, known_ids, unidentified, since, model, matches: Vec::new() };
        // The link's fingerprint vouches for every id and every byte beneath it.
        if unless_damaged(guess.rebuild(&leaves, lost.level))? != Some(lost) {
            continue;
        }
        for (id, duplicate, node) in guess.matches {
            if is_unidentified(run, id)? || (node.is_some() && is_unhealed(run, id)?) {
                // Stopping at a duplicate that is lost too would leave the nodes out, and no later
                // guess would fit the ids that remain. Once its leaf is back, the leaf's digest
                // finds a chunk without any guess.
                unless_damaged(adopt(run, id, duplicate, node.map(Into::into)))?;
                // The next lost node may have the same chunk.
                let healed = run.rewriter.record(id).filter(|_| known_ids.named.len() < MAX_CHUNKS);
                known_ids.named.extend(healed.map(|record| (record.row.fingerprint, id)));
            }
        }
        return Ok(());
    }
    Err(ErrorCode::Damaged)
}

/// The leaves beneath `root` that make up exactly `range`. Those after the entry `since` are new.
fn list_leaves(run: &RunState, root: Link, range: Range<u64>, since: u64) -> Result<Vec<Leaf>> {
    let (mut leaves, mut seen) = (Vec::new(), HashSet::new());
    let is_new = |id| run.ledger.is_later(id, since);
    require(range.end <= root.length, ErrorCode::Damaged)?;
    let mut pending = vec![(0, root)];
    while let Some((start, link)) = pending.pop() {
        let end = start + link.length;
        if end <= range.start || start >= range.end {
            continue;
        }
        let fits = link.level > 0 || (range.start <= start && end <= range.end);
        require(fits && seen.len().max(leaves.len()) < MAX_CHUNKS, ErrorCode::Damaged)?;
        if link.level == 0 && !is_new(link.id)? {
            leaves.push(Leaf { link, new: None });
            continue;
        }
        // Asking the storage for a missing file again and again would be slow.
        require(!is_unidentified(run, link.id)?, ErrorCode::Damaged)?;
        match read_node(run.reader(), &link)? {
            Node::Inner { children } => pending.extend(last_first(&children, end)),
            ref node @ Node::Leaf { ref runs, .. } => {
                let mut chunks = Vec::new();
                for id in runs.iter().flat_map(|run| run.ids()) {
                    require(!is_unidentified(run, id)?, ErrorCode::Damaged)?;
                    if is_new(id)? && seen.insert(id) {
                        chunks.push((id, run.reader().record(id)?.row.fingerprint));
                    }
                }
                leaves.push(Leaf { link, new: Some((node.clone(), chunks)) });
            }
        }
    }
    Ok(leaves)
}
