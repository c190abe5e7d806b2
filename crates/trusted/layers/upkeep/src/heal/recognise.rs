//! Heals what no duplicate can: chunks whose table is lost, and with it their fingerprints; and
//! recipe nodes, whose later versions name other chunks.
//!
//! The recipes still vouch for both. A leaf holds a digest of its chunks' fingerprints, so a later
//! leaf with the same digest has the same chunks in the same order. And a link holds the
//! fingerprint of its node, so a later node that has it, once the ids beneath are put back, is that
//! node.
//!
//! The later snapshot may itself be marked as damaged. It may be so in another place, or it may
//! have been healed a moment ago.

use alloc::{collections::BTreeMap, vec::Vec};

use sealstore_format::{ChunkId, Link, Node, Result, Run, last_first, unless_damaged};
use sealstore_proto::internal::ListHead;
use sealstore_read::read_node;

use super::{
    adopt::{adopt, is_unhealed, is_unidentified},
    renumber::{KnownIds, gather_known_ids, put_ids_back},
};
use crate::{ledger::Flag, progress::READ_EFFORT, run::RunState, walk::SnapshotWalk};

/// A run looks for so many nodes, and leaves the rest to the next.
const MAX_WANTED: usize = 1 << 14;
const LATEST_TRIED: usize = 32;

/// The parts of one tenant's damaged snapshots that a later one could make up for.
#[derive(Default)]
struct Wanted {
    /// The chunks of leaves, by their digests.
    leaves: BTreeMap<[u8; 32], Vec<Vec<Run>>>,
    /// The links to nodes that cannot be read, by level and length.
    nodes: BTreeMap<(u8, u64), Vec<Link>>,
    /// Those of them that are no leaves, each with its offset in its snapshot.
    inner: Vec<(u64, Link)>,
    count: usize,
    /// It is gathered only once a node is found that may be one of `nodes`.
    known_ids: Option<KnownIds>,
}

/// Returns whether it has healed any. A node that is back may lead to more.
pub(crate) async fn heal_by_recipes(run: &mut RunState) -> Result<bool> {
    let lists = run.cx.log.totals_and_lists().2;
    run.catch_up().await?;
    let mut has_healed = false;
    // Each tenant is searched by itself, so that the host sees no likeness between two.
    for list in lists {
        let mut wanted = Wanted::default();
        walk(run, &list, true, |run, at, link, node| wanted.add(run, at, link, node)).await?;
        if wanted.count > 0 {
            walk(run, &list, false, |run, _, link, node| {
                let Some(node) = node else { return Ok(()) };
                wanted.offer(run, link, node).map(|healed| has_healed |= healed)
            })
            .await?;
            has_healed |= wanted.offer_ranges(run, &list).await?;
            run.commit().await?;
        }
    }
    Ok(has_healed)
}

/// Calls `visit` with the offset, the link and, if it can be read, the content of each node.
async fn walk(
    run: &mut RunState,
    list: &ListHead,
    only_damaged: bool,
    mut visit: impl FnMut(&mut RunState, u64, Link, Option<&Node>) -> Result<()>,
) -> Result<()> {
    let (mut snapshots, mut has_flags) = (SnapshotWalk::new(core::slice::from_ref(list)), false);
    while let Some((_, info)) = snapshots.next(&run.cx.log)? {
        let is_meant = info.snapshot.damaged || !only_damaged;
        let mut unread = Vec::from_iter(info.root.filter(|_| is_meant).map(|root| (0, root)));
        while let Some((offset, link)) = unread.pop() {
            if run.ledger.try_set(link.id, Flag::Searched)? {
                has_flags = true;
                let node = unless_damaged(read_node(run.reader(), &link))?;
                if let Some(Node::Inner { children }) = &node {
                    unread.extend(last_first(children, offset + link.length));
                }
                visit(run, offset, link, node.as_ref())?;
                run.commit_if_full().await?;
                run.progress.spend(READ_EFFORT).await;
            }
        }
    }
    if has_flags {
        run.change_all_marks(|mark| _ = mark.clear(Flag::Searched)).await?;
    }
    Ok(())
}

impl Wanted {
    /// Notes a node of a damaged snapshot, if it is lost or has unidentified chunks.
    fn add(&mut self, run: &RunState, offset: u64, link: Link, node: Option<&Node>) -> Result<()> {
        match node {
            _ if self.count >= MAX_WANTED => return Ok(()),
            None if is_unhealed(run, link.id)? => {
                self.inner.extend((link.level > 0).then_some((offset, link)));
                self.nodes.entry((link.level, link.length)).or_default().push(link)
            }
            Some(Node::Leaf { runs, digest, .. })
                if ids(runs).any(|id| is_unidentified(run, id) == Ok(true)) =>
            {
                self.leaves.entry(*digest).or_default().push(runs.clone())
            }
            _ => return Ok(()),
        }
        self.count += 1;
        Ok(())
    }

    /// Heals what a readable node can make up for. Returns whether that was anything.
    fn offer(&mut self, run: &mut RunState, link: Link, node: &Node) -> Result<bool> {
        let mut has_healed = false;
        if let Node::Leaf { runs, digest, .. } = node {
            for old in self.leaves.get(digest).into_iter().flatten() {
                for (lost, duplicate) in ids(old).zip(ids(runs)) {
                    if is_unidentified(run, lost)? && !is_unidentified(run, duplicate)? {
                        has_healed |= unless_damaged(adopt(run, lost, duplicate, None))?.is_some();
                    }
                }
            }
        }
        for &lost in self.nodes.get(&(link.level, link.length)).into_iter().flatten() {
            has_healed |= try_node(run, &mut self.known_ids, lost, link, 0)?;
        }
        Ok(has_healed)
    }

    /// Looks for each lost inner node at its own offset in the latest snapshots.
    async fn offer_ranges(&mut self, run: &mut RunState, list: &ListHead) -> Result<bool> {
        let mut snapshots = SnapshotWalk::new(core::slice::from_ref(list));
        // They are counted apart, so that many damaged ones do not hide a sound one behind them.
        let (mut sound, mut damaged, mut has_healed) = (0, 0, false);
        while sound < LATEST_TRIED
            && !self.inner.is_empty()
            && let Some((_, info)) = snapshots.next(&run.cx.log)?
        {
            let tried = if info.snapshot.damaged { &mut damaged } else { &mut sound };
            let Some(root) = info.root.filter(|_| *tried < LATEST_TRIED) else { continue };
            *tried += 1;
            for &(offset, lost) in &self.inner {
                has_healed |= try_node(run, &mut self.known_ids, lost, root, offset)?;
                run.commit_if_full().await?;
                run.progress.spend(READ_EFFORT).await;
            }
        }
        Ok(has_healed)
    }
}

fn try_node(
    run: &mut RunState,
    known_ids: &mut Option<KnownIds>,
    lost: Link,
    later: Link,
    offset: u64,
) -> Result<bool> {
    if !is_unhealed(run, lost.id)? {
        return Ok(false);
    }
    let known_ids = match known_ids {
        Some(known_ids) => known_ids,
        none => none.insert(gather_known_ids(run)?),
    };
    Ok(unless_damaged(put_ids_back(run, known_ids, lost, later, offset))?.is_some())
}

fn ids(runs: &[Run]) -> impl Iterator<Item = ChunkId> {
    runs.iter().flat_map(|run| run.ids())
}
