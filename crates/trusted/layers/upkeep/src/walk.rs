//! Goes through the snapshots.

use alloc::vec::Vec;

use sealstore_format::{Result, TenantId};
use sealstore_log::{ListScan, Log, SnapshotInfo};
use sealstore_proto::internal::ListHead;

/// Every volume, and every snapshot that was not purged when the run began: tenant by tenant, the
/// newest first. Each snapshot list is a hash chain, so this yields them all or fails.
pub(crate) struct SnapshotWalk {
    lists: Vec<ListHead>,
    scan: Option<(TenantId, ListScan)>,
    page: Vec<SnapshotInfo>,
}

impl SnapshotWalk {
    pub(crate) fn new(lists: &[ListHead]) -> Self {
        Self { lists: lists.to_vec(), scan: None, page: Vec::new() }
    }

    pub(crate) fn next(&mut self, log: &Log) -> Result<Option<(TenantId, SnapshotInfo)>> {
        loop {
            match &mut self.scan {
                Some((tenant, _)) if !self.page.is_empty() => {
                    return Ok(self.page.pop().map(|info| (*tenant, info)));
                }
                Some((_, scan)) if scan.remaining() > 0 => {
                    self.page = scan.next_page(log)?;
                    self.page.reverse();
                }
                _ => {
                    let Some(head) = self.lists.pop() else { return Ok(None) };
                    let tenant = TenantId::try_from(&head.tenant)?;
                    self.scan = Some((tenant, ListScan::at(tenant, &head)));
                    self.page =
                        head.volumes.into_iter().map(SnapshotInfo::new).collect::<Result<_>>()?;
                }
            }
        }
    }
}
