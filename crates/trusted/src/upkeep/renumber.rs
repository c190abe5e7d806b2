//! Works out which old ids the chunks of a later subtree had, if that is a lost one stored again.
//!
//! Where a table survives, a chunk's fingerprint says so. The rest is a guess from their order: each
//! upload numbers its new chunks as it meets them, and stores a node after all beneath it. A wrong
//! guess does no harm, since it cannot give the fingerprint of the lost node.

use alloc::{vec, vec::Vec};

use hashbrown::{HashMap, HashSet};

use super::{
    keeper::Keeper,
    ledger::{Flag, Scan},
};
use crate::{
    ErrorCode, Result,
    ids::{ChunkId, Fingerprint, Run},
    privacy::Label,
    read::unless_damaged,
    recipe::{Link, Node, Renumbering, read_node},
    require,
};

/// About 2 GB of data, and some tens of MB of memory.
const MAX_CHUNKS: usize = 1 << 17;
const MAX_GUESSES: usize = 16;

/// Sorts chunks as they were stored: by their container, and then by their ordinal.
type Order = ((u64, u32), u32);

/// What is known of the ids in the containers that have lost chunks.
#[derive(Default)]
pub(super) struct Clues {
    named: HashMap<Fingerprint, ChunkId>,
    /// Those whose table is lost, in order.
    nameless: Vec<(Order, ChunkId)>,
}

/// A chunk that was stored after the lost node, and that the later subtree has.
struct Brought {
    id: ChunkId,
    label: Label,
    node: Option<Node>,
}

/// A chunk of the later subtree, the id that it had, and for a node the bytes that it had.
type Match = (ChunkId, ChunkId, Option<Vec<u8>>);

impl Keeper {
    pub(super) fn gather_clues(&self) -> Result<Clues> {
        let (mut clues, mut scan) = (Clues::default(), Scan::default());
        while let Some(containers) = self.ledger.containers(&mut scan, |each| each.lost > 0)? {
            for (id, _) in containers {
                let table = unless_damaged(self.reader().table(id))?;
                for record in table.iter().flat_map(|table| table.records()) {
                    if clues.named.len() < MAX_CHUNKS && self.ledger.home(record.row.id)?.is_some()
                    {
                        clues.named.entry(record.row.fingerprint).or_insert(record.row.id);
                    }
                }
            }
        }
        for page in 0..self.ledger.pages() {
            for id in self.ledger.chunks(page, |_, home| home.is_lost)? {
                if clues.nameless.len() < MAX_CHUNKS && self.is_nameless(id)? {
                    clues.nameless.push((self.order_of(id)?, id));
                }
            }
        }
        clues.nameless.sort_unstable();
        Ok(clues)
    }

    fn order_of(&self, id: ChunkId) -> Result<Order> {
        let home = self.ledger.home(id)?.ok_or(ErrorCode::Damaged)?;
        Ok((self.ledger.container(home.container)?.ok_or(ErrorCode::Damaged)?.order(), id.ordinal))
    }

    /// Heals `lost`, and what was lost with it, if `later` is the same subtree stored again.
    pub(super) fn put_ids_back(
        &mut self,
        clues: &mut Clues,
        lost: Link,
        later: Link,
    ) -> Result<()> {
        let order @ ((since, _), _) = self.order_of(lost.id)?;
        let brought = self.list_brought(later, since)?;
        let nodes = brought.iter().filter(|it| it.node.is_some()).count();
        let is_unnamed = |it: &&Brought| !clues.named.contains_key(&it.label.fingerprint);
        let chunks = brought.iter().filter(|it| it.node.is_none()).filter(is_unnamed).count();

        // They took the nameless ids just before the lost node's. But some nodes may have survived.
        let end = clues.nameless.partition_point(|(each, _)| *each <= order);
        let earlier = clues.nameless.iter().take(end).rev().map(|(_, id)| *id);
        let mut ids: Vec<_> =
            earlier.filter(|&id| self.is_nameless(id) == Ok(true)).take(chunks + nodes).collect();
        ids.reverse();
        for skipped in (0..=ids.len().saturating_sub(chunks)).take(MAX_GUESSES) {
            let ids = ids.get(skipped..).unwrap_or_default();
            let Some(matches) = self.guess(clues, &brought, ids, lost)? else { continue };
            for ((twin, id, node), Brought { label, .. }) in matches.into_iter().zip(&brought) {
                if self.is_nameless(id)? || (node.is_some() && self.is_unhealed(id)?) {
                    if node.is_none() {
                        clues.named.insert(label.fingerprint, id);
                    }
                    self.adopt(id, twin, node.map(Into::into))?;
                }
            }
            return Ok(());
        }
        Err(ErrorCode::Damaged)
    }

    /// Gives `nameless` ids in turn to all of `brought` that has no known one. Returns the result if
    /// that makes the last of it the node `lost`, whose fingerprint vouches for all beneath it.
    fn guess(
        &self,
        clues: &Clues,
        brought: &[Brought],
        nameless: &[ChunkId],
        lost: Link,
    ) -> Result<Option<Vec<Match>>> {
        let (mut renumbering, mut nameless) = (Renumbering::default(), nameless.iter().copied());
        let (mut matches, mut last) = (Vec::new(), None);
        for Brought { id, label, node } in brought {
            let bytes = node.as_ref().map(|it| renumbering.apply(self.reader(), it)).transpose()?;
            let fingerprint = bytes.as_ref().map_or(label.fingerprint, |it| Fingerprint::of(it));
            let survivor = || {
                let label = Some(Label { fingerprint, ..*label }).filter(|it| it != label)?;
                let found = self.store.find_stored(&[label]).remove(&label)?;
                (self.reader().is_sound(found) == Ok(true)).then_some(found)
            };
            let known = clues.named.get(&fingerprint).copied().or_else(survivor);
            let Some(old) = known.or_else(|| nameless.next()) else { return Ok(None) };
            renumbering.ids.insert(*id, old);
            renumbering.fingerprints.insert(*id, fingerprint);
            matches.push((*id, old, bytes));
            last = Some((old, fingerprint));
        }
        Ok((last == Some((lost.id, lost.fingerprint))).then_some(matches))
    }

    /// What lies beneath `root` and came after the entry `since`, in the order of its storing.
    fn list_brought(&self, root: Link, since: u64) -> Result<Vec<Brought>> {
        let (mut brought, mut seen) = (Vec::new(), HashSet::new());
        let mut is_new = |id: ChunkId| -> Result<bool> {
            require(seen.len() < MAX_CHUNKS, ErrorCode::Damaged)?;
            // What was healed a moment ago lies in a new container too, but under its old id.
            let is_healed = self.ledger.mark(id)?.has(Flag::Healed);
            Ok(self.order_of(id)?.0.0 > since && !is_healed && seen.insert(id))
        };
        let describe = |id, node| {
            Ok::<_, ErrorCode>(Brought { id, label: self.reader().record(id)?.label(), node })
        };
        // A link comes back with its node once all beneath it is listed.
        let mut pending = vec![(root, None)];
        while let Some((link, node)) = pending.pop() {
            if node.is_some() {
                brought.push(describe(link.id, node)?);
            } else if is_new(link.id)? {
                let node = read_node(self.reader(), &link)?;
                pending.push((link, Some(node.clone())));
                match node {
                    Node::Inner { children } => {
                        pending.extend(children.into_iter().rev().map(|child| (child, None)))
                    }
                    Node::Leaf { runs, .. } => {
                        for id in runs.into_iter().flat_map(Run::ids) {
                            if is_new(id)? {
                                brought.push(describe(id, None)?);
                            }
                        }
                    }
                }
            }
        }
        Ok(brought)
    }
}
