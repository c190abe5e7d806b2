//! Counts the references to each chunk.
//!
//! A recipe node *holds* its children once, however many references lead to it. So a new snapshot
//! costs only its new nodes, and a purged one only those that no other has.

use alloc::vec;

use sealstore_format::{ErrorCode, Link, Node, Result, require};
use sealstore_read::read_node;

use super::{RunState, chains::flag_with_bases};
use crate::{
    ledger::{Flag, Holders, Queue, Scan},
    progress::READ_EFFORT,
};

fn held_by(holders: Holders) -> Flag {
    if holders == Holders::All { Flag::Held } else { Flag::HeldAsNewest }
}

/// Counts the references of all roots that are new. With `skips_purged` it leaves out those that
/// have been purged since, which is safe only before the run has read any pins.
pub(crate) async fn hold_roots(run: &mut RunState, skips_purged: bool) -> Result<()> {
    let mut scan = Scan::of(Queue::Unheld);
    while let Some(roots) = run.ledger.roots.next(&mut scan, |root| !root.is_held)? {
        for (key, root) in roots {
            if root.is_purged && skips_purged {
                run.ledger.roots.remove(key)?;
                continue;
            }
            hold(run, root.link, Holders::All, root.is_damaged).await?;
            run.ledger.roots.change(key, |root| root.is_held = true)?;
            run.finish_item(READ_EFFORT / 32).await;
        }
    }
    run.prune(Queue::Unheld).await
}

/// Takes back the references of the roots that were purged. All new ones must be held by now, or a
/// subtree that only changes hands would be read twice.
pub(crate) async fn release_roots(run: &mut RunState) -> Result<()> {
    let mut scan = Scan::of(Queue::Purged);
    while let Some(roots) =
        run.ledger.roots.next(&mut scan, |root| root.is_purged && root.is_held)?
    {
        for (key, root) in roots {
            release(run, root.link, Holders::All).await?;
            run.ledger.roots.remove(key)?;
            run.finish_item(READ_EFFORT / 32).await;
        }
    }
    run.prune(Queue::Purged).await
}

/// Adds a reference to `root`. Only of a recipe that `is_damaged` may parts be gone or lost.
pub(crate) async fn hold(
    run: &mut RunState,
    root: Link,
    holders: Holders,
    is_damaged: bool,
) -> Result<()> {
    let (mut unread, flag) = (vec![root], held_by(holders));
    while let Some(link) = unread.pop() {
        let exists = run.ledger.count(link.id.into(), holders, 1)?.is_some();
        require(exists || is_damaged, ErrorCode::Damaged)?;
        if !exists || run.ledger.mark(link.id)?.has(flag) {
            continue;
        }
        match read_node(run.reader().healing(), &link) {
            Ok(Node::Inner { children }) => unread.extend(children.into_iter().rev()),
            Ok(Node::Leaf { runs, .. }) => {
                for chunks in runs.into_iter().filter(|chunks| chunks.count > 0) {
                    let exists = run.ledger.count(chunks, holders, 1)?.is_some();
                    require(exists || is_damaged, ErrorCode::Damaged)?;
                    // A lost delta is not counted as a dependant, yet it heals only with its base.
                    for id in chunks.ids().take_while(|_| run.ledger.has_lost_chunks()) {
                        if run.ledger.is_lost(id)? {
                            flag_with_bases(run, id.into(), Flag::Pinned)?;
                        }
                    }
                }
            }
            // Only on a repair's word is a node given up, with all that it alone leads to.
            Err(ErrorCode::Damaged) if is_damaged && run.ledger.is_lost(link.id)? => continue,
            Err(error) => return Err(error),
        }
        run.ledger.set(link.id, flag)?;
        run.note_work(READ_EFFORT).await;
    }
    Ok(())
}

/// Takes back a reference to `root`.
pub(crate) async fn release(run: &mut RunState, root: Link, holders: Holders) -> Result<()> {
    let (mut unread, flag) = (vec![root], held_by(holders));
    while let Some(link) = unread.pop() {
        if run.ledger.count(link.id.into(), holders, -1)? != Some(0)
            || run.ledger.with(link.id, |mark| mark.clear(flag))? != Some(true)
        {
            continue;
        }
        match read_node(run.reader().healing(), &link)? {
            Node::Inner { children } => unread.extend(children.into_iter().rev()),
            Node::Leaf { runs, .. } => {
                runs.into_iter().try_for_each(|it| run.ledger.count(it, holders, -1).map(drop))?
            }
        }
        run.note_work(READ_EFFORT).await;
    }
    Ok(())
}
