//! Goes through the snapshots and their recipes.

use alloc::{vec, vec::Vec};

use sealstore_proto::internal::ShelfHead;

use super::{keeper::Keeper, ledger::Flag};
use crate::{
    Result,
    ids::{Run, TenantId},
    log::{ShelfScan, Shelved},
    recipe::{Link, Node, read_node},
    store::Store,
};

/// Every snapshot that was not purged when the run began: tenant by tenant, the newest first.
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
                }
            }
        }
    }
}

impl Keeper {
    /// Takes the next node off `unread` that does not have `flag` yet, and flags it, so that a
    /// shared subtree is gone through once. Returns the node itself and, for a leaf, its chunks.
    pub(super) fn next_node(&self, unread: &mut Vec<Link>, flag: Flag) -> Result<Option<Vec<Run>>> {
        while let Some(link) = unread.pop() {
            if self.ledger.set(link.id, flag)? {
                let mut all = vec![link.id.into()];
                match read_node(self.reader(), &link)? {
                    Node::Leaf { runs, .. } => all.extend(runs),
                    Node::Inner { children } => unread.extend(children.into_iter().rev()),
                }
                return Ok(Some(all));
            }
        }
        Ok(None)
    }

    pub(super) fn snapshot_count(&self) -> u64 {
        self.shelves.iter().map(|shelf| shelf.snapshots).sum()
    }
}
