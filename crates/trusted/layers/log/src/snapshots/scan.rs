//! Reads a whole snapshot list backwards from its head.

use alloc::vec::Vec;

use sealstore_format::{Result, TenantId};
use sealstore_proto::internal::ListHead;

use super::{
    chain::{Chain, mending_catalog},
    fold::ListFold,
    info::SnapshotInfo,
};
use crate::log::Log;

/// Goes through a tenant's snapshots, forgotten ones too, the latest to arrive first. To find a few
/// among many, use a [`ListSearch`](super::search::ListSearch).
pub struct ListScan {
    tenant: TenantId,
    first: u64,
    chain: Chain,
    fold: ListFold,
}

impl ListScan {
    /// Scans the snapshot list as it is now.
    pub fn new(log: &Log, tenant: TenantId) -> Self {
        Self::at(tenant, &log.list(tenant))
    }

    /// Scans the snapshot list as it was when `head` was its head.
    pub fn at(tenant: TenantId, head: &ListHead) -> Self {
        Self::since(tenant, head, head.first)
    }

    /// Scans only the records from `place` on, or all if the list has been restated since. What they
    /// have done to earlier snapshots does not show.
    pub fn since(tenant: TenantId, head: &ListHead, place: u64) -> Self {
        let chain = Chain::since(tenant, head, place.max(head.first));
        Self { tenant, first: head.first, chain, fold: ListFold::default() }
    }

    /// How many records are still to be read, and snapshots to be returned.
    pub fn remaining(&self) -> u64 {
        self.chain.remaining().saturating_add(self.fold.ready.len() as u64)
    }

    /// The next snapshots. It fails with `Conflict` if the list has been rewritten meanwhile.
    pub fn next_page(&mut self, log: &Log) -> Result<Vec<SnapshotInfo>> {
        if self.fold.ready.is_empty() && self.chain.remaining() > 0 {
            let page = mending_catalog(log, self.tenant, self.first, || self.chain.next_page(log))?;
            page.into_iter().try_for_each(|record| self.fold.take(record))?;
            if self.chain.remaining() == 0 {
                self.fold.finish();
            }
        }
        Ok(self.fold.next_page())
    }

    /// Calls `visit` with each snapshot until it returns false.
    pub fn visit(mut self, log: &Log, mut visit: impl FnMut(SnapshotInfo) -> bool) -> Result<()> {
        while self.remaining() > 0 && self.next_page(log)?.into_iter().all(&mut visit) {}
        Ok(())
    }
}
