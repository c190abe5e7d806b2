//! Goes through the snapshots and their recipes.

use alloc::{vec, vec::Vec};

use sealstore_proto::internal::ShelfHead;

use super::{keeper::Keeper, ledger::Flag};
use crate::{
    ErrorCode, Result,
    ids::{ChunkId, Run, TenantId},
    log::{ShelfScan, Shelved},
    recipe::{Link, Node, read_node},
    store::Store,
};

/// Every volume, and every snapshot that was not purged when the run began: tenant by tenant, the
/// newest first.
/// Each shelf is a hash chain, so this yields them all or fails.
pub(super) struct Snapshots {
    shelves: Vec<ShelfHead>,
    scan: Option<(TenantId, ShelfScan)>,
    page: Vec<Shelved>,
}

impl Snapshots {
    pub(super) fn new(shelves: &[ShelfHead]) -> Self {
        Self { shelves: shelves.to_vec(), scan: None, page: Vec::new() }
    }

    pub(super) fn next(&mut self, store: &Store) -> Result<Option<(TenantId, Shelved)>> {
        loop {
            match &mut self.scan {
                Some((tenant, _)) if !self.page.is_empty() => {
                    return Ok(self.page.pop().map(|shelved| (*tenant, shelved)));
                }
                Some((_, scan)) if scan.remaining() > 0 => {
                    self.page = scan.next_page(store)?;
                    self.page.reverse();
                }
                _ => {
                    let Some(head) = self.shelves.pop() else { return Ok(None) };
                    let tenant = TenantId::try_from(&head.tenant)?;
                    self.scan = Some((tenant, ShelfScan::from(tenant, &head)));
                    self.page =
                        head.volumes.into_iter().map(Shelved::new).collect::<Result<_>>()?;
                }
            }
        }
    }
}

/// The nodes of a recipe that a walk has yet to read.
pub(super) struct Recipe {
    unread: Vec<Link>,
    /// A repair has found its snapshot damaged, so parts of it may be gone.
    is_damaged: bool,
}

impl Recipe {
    pub(super) fn of(shelved: &Shelved) -> Self {
        Self { unread: Vec::from_iter(shelved.root), is_damaged: shelved.snapshot.damaged }
    }

    /// A tree that an upload holds. Its snapshot may have been found damaged since.
    pub(super) fn held(root: Link) -> Self {
        Self { unread: vec![root], is_damaged: true }
    }
}

impl Keeper {
    /// Takes the next node of `recipe` that does not have `flag` yet, and flags it, so that a
    /// shared subtree is gone through once. Returns the node itself and, for a leaf, its chunks.
    pub(super) fn next_node(
        &self,
        recipe: &mut Recipe,
        flag: Flag,
    ) -> Result<Option<Vec<ChunkId>>> {
        let is_damaged = recipe.is_damaged;
        let is_gone = |id| Ok::<_, ErrorCode>(is_damaged && self.ledger.home(id)?.is_none());
        while let Some(link) = recipe.unread.pop() {
            if is_gone(link.id)? || !self.ledger.set(link.id, flag)? {
                continue;
            }
            let mut all = vec![link.id];
            match read_node(self.reader().healing(), &link) {
                Ok(Node::Inner { children }) => recipe.unread.extend(children.into_iter().rev()),
                Ok(Node::Leaf { runs, .. }) => {
                    for id in runs.into_iter().flat_map(Run::ids) {
                        all.extend((!is_gone(id)?).then_some(id));
                    }
                }
                // Only on a repair's word is a node given up, with all that it alone leads to.
                Err(ErrorCode::Damaged) if is_damaged && self.ledger.is_lost(link.id)? => {}
                Err(error) => return Err(error),
            }
            return Ok(Some(all));
        }
        Ok(None)
    }

    pub(super) fn snapshot_count(&self) -> u64 {
        self.shelves.iter().map(|shelf| shelf.snapshots + shelf.volumes.len() as u64).sum()
    }
}
