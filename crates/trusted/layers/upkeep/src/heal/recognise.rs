//! Heals what no twin can: chunks whose table is lost, and with it their fingerprints; and recipe
//! nodes, whose later versions name other chunks.
//!
//! The recipes still vouch for both. A leaf holds a digest of its chunks' fingerprints, so a later
//! leaf with the same digest has the same chunks in the same order. And a link holds the fingerprint
//! of its node, so a later node that has it, once the ids beneath are put back, is that node.
//!
//! The later snapshot may itself be marked as damaged. It may be so in another place, or it may have
//! been healed a moment ago.

use alloc::{collections::BTreeMap, vec::Vec};

use sealstore_format::{ChunkId, Link, Node, Result, Run, unless_damaged};
use sealstore_proto::internal::ListHead;
use sealstore_read::read_node;

use super::{
    adopt::{adopt, is_nameless, is_unhealed},
    renumber::{KnownIds, gather_known_ids, put_ids_back},
};
use crate::{ledger::Flag, pace::READ_EFFORT, run::UpkeepRun, walk::Snapshots};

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
    /// Read once a node is found that may be one of `nodes`.
    known_ids: Option<KnownIds>,
}

/// Returns whether it has healed any. A node that is back may lead to more.
pub(crate) async fn heal_by_recipes(run: &mut UpkeepRun) -> Result<bool> {
    let lists = run.cx.log.totals_and_lists().2;
    run.catch_up().await?;
    let mut has_healed = false;
    // Each tenant by itself, so that this shows the host no likeness between two.
    for list in lists {
        let mut wanted = Wanted::default();
        walk(run, &list, true, |run, offset, link, node| {
            want(run, &mut wanted, offset, link, node)
        })
        .await?;
        if wanted.count > 0 {
            walk(run, &list, false, |run, _, link, node| {
                let Some(node) = node else { return Ok(()) };
                offer(run, &mut wanted, link, node).map(|healed| has_healed |= healed)
            })
            .await?;
            has_healed |= offer_ranges(run, &list, &mut wanted).await?;
            run.commit().await?;
        }
    }
    Ok(has_healed)
}

/// Shows `visit` each node, after its offset, of all snapshots or of only those marked as damaged.
async fn walk(
    run: &mut UpkeepRun,
    list: &ListHead,
    only_damaged: bool,
    mut visit: impl FnMut(&mut UpkeepRun, u64, Link, Option<&Node>) -> Result<()>,
) -> Result<()> {
    let (mut snapshots, mut has_flags) = (Snapshots::new(core::slice::from_ref(list)), false);
    while let Some((_, info)) = snapshots.next(&run.cx.log)? {
        let is_meant = info.snapshot.damaged || !only_damaged;
        let mut unread = Vec::from_iter(info.root.filter(|_| is_meant).map(|root| (0, root)));
        while let Some((offset, link)) = unread.pop() {
            if run.ledger.with(link.id, |mark| mark.set(Flag::Searched))? == Some(true) {
                has_flags = true;
                let node = unless_damaged(read_node(run.reader(), &link))?;
                if let Some(Node::Inner { children }) = &node {
                    let mut end = offset + link.length;
                    unread.extend(children.iter().rev().map(|&child| {
                        end -= child.length;
                        (end, child)
                    }));
                }
                visit(run, offset, link, node.as_ref())?;
                run.commit_if_full().await?;
                run.pace.spend(READ_EFFORT).await;
            }
        }
    }
    for page in (0..run.ledger.pages()).filter(|_| has_flags) {
        run.ledger.change_marks(page, |mark| mark.clear(Flag::Searched))?;
        run.pace.spend(READ_EFFORT / 8).await;
    }
    Ok(())
}

fn want(
    run: &UpkeepRun,
    wanted: &mut Wanted,
    offset: u64,
    link: Link,
    node: Option<&Node>,
) -> Result<()> {
    match node {
        _ if wanted.count >= MAX_WANTED => return Ok(()),
        None if is_unhealed(run, link.id)? => {
            wanted.inner.extend((link.level > 0).then_some((offset, link)));
            wanted.nodes.entry((link.level, link.length)).or_default().push(link)
        }
        Some(Node::Leaf { runs, digest, .. })
            if ids(runs).any(|id| is_nameless(run, id) == Ok(true)) =>
        {
            wanted.leaves.entry(*digest).or_default().push(runs.clone())
        }
        _ => return Ok(()),
    }
    wanted.count += 1;
    Ok(())
}

fn offer(run: &mut UpkeepRun, wanted: &mut Wanted, link: Link, node: &Node) -> Result<bool> {
    let mut has_healed = false;
    if let Node::Leaf { runs, digest, .. } = node {
        for old in wanted.leaves.get(digest).into_iter().flatten() {
            for (lost, twin) in ids(old).zip(ids(runs)) {
                if is_nameless(run, lost)? && !is_nameless(run, twin)? {
                    has_healed |= unless_damaged(adopt(run, lost, twin, None))?.is_some();
                }
            }
        }
    }
    for &lost in wanted.nodes.get(&(link.level, link.length)).into_iter().flatten() {
        has_healed |= try_node(run, &mut wanted.known_ids, lost, link, 0)?;
    }
    Ok(has_healed)
}

/// Looks for each lost inner node at its own offset in the latest snapshots.
async fn offer_ranges(run: &mut UpkeepRun, list: &ListHead, wanted: &mut Wanted) -> Result<bool> {
    let mut snapshots = Snapshots::new(core::slice::from_ref(list));
    // Counted apart, so that many damaged ones do not hide a sound one behind them.
    let (mut sound, mut damaged, mut has_healed) = (0, 0, false);
    while sound < LATEST_TRIED
        && !wanted.inner.is_empty()
        && let Some((_, info)) = snapshots.next(&run.cx.log)?
    {
        let tried = if info.snapshot.damaged { &mut damaged } else { &mut sound };
        let Some(root) = info.root.filter(|_| *tried < LATEST_TRIED) else { continue };
        *tried += 1;
        for &(offset, lost) in &wanted.inner {
            has_healed |= try_node(run, &mut wanted.known_ids, lost, root, offset)?;
            run.commit_if_full().await?;
            run.pace.spend(READ_EFFORT).await;
        }
    }
    Ok(has_healed)
}

fn try_node(
    run: &mut UpkeepRun,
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
