//! Finds snapshots that the log has lost, by the roots of their recipes.
//!
//! An upload stores its root last and then ends the segment. So a node that ends its segment, and
//! that no node and no snapshot leads to, was a snapshot's root. Its name, tags and time are gone.

use alloc::{sync::Arc, vec, vec::Vec};

use sealstore_authority::snapshot_id;
use sealstore_proto::{internal::StoredSnapshot, limits::RECOVERED_TAG, v1};

use super::{
    keeper::Keeper,
    ledger::{Flag, Scan},
    pace::READ_EFFORT,
};
use crate::{
    Result,
    container::{Encoding, Record, Tier},
    ids::{ChunkId, SnapshotId, TenantId},
    log::Shelved,
    read::unless_damaged,
    recipe::{self, HashTree, Link},
    upload::quota,
};

/// What a check calls the entries that were the log's last.
pub(super) const LOST_END: &str = "the end of the log";

impl Keeper {
    /// Whether the log was longer once, and containers that it does not name hold recipes. If the
    /// whole store has gone back, there are none.
    pub(super) async fn has_lost_end(&mut self) -> Result<bool> {
        if self.store.log.keeps_strays() || !self.store.suspicion().lost_end {
            return Ok(self.store.log.keeps_strays());
        }
        for id in self.stray_containers().await? {
            let table = unless_damaged(self.reader().table(id))?;
            if table.iter().flat_map(|it| it.records()).any(|it| it.row.encoding == Encoding::Node)
            {
                return Ok(true);
            }
            self.pace.spend(READ_EFFORT).await;
        }
        Ok(false)
    }

    /// The roots of the snapshots that are known must be flagged as marked.
    pub(super) async fn find_roots(&mut self) -> Result<Vec<(TenantId, Shelved)>> {
        self.mark_children().await?;
        let mut found = Vec::new();
        for page in 0..self.ledger.pages() {
            for segment in self.ledger.segments(page)? {
                let ordinal = self.ledger.places(segment)?.span().saturating_sub(1);
                let id = ChunkId { segment, ordinal };
                // A volume leaves a root behind at each commit.
                let is_root = |it: &Arc<Record>| {
                    it.row.encoding == Encoding::Node && it.frame.lane.tier != Tier::Blocks
                };
                if !self.ledger.mark(id)?.has(Flag::Marked)
                    && let Some(record) = unless_damaged(self.reader().record(id))?.filter(is_root)
                    && let Some(root) = unless_damaged(recipe::link_to(self.reader(), &record))?
                    && let Some(tenant) = self.tenant_of(&record)
                {
                    found.push((tenant, self.describe(root)?));
                }
                self.pace.spend(READ_EFFORT).await;
            }
        }
        Ok(found)
    }

    async fn mark_children(&mut self) -> Result<()> {
        let mut scan = Scan::default();
        while let Some(containers) = self.ledger.containers(&mut scan, |each| each.sound > 0)? {
            for (id, _) in containers {
                let table = self.reader().table(id)?;
                for record in table.records().iter().filter(|it| it.row.encoding == Encoding::Node)
                {
                    let node = unless_damaged(self.reader().verified(record))?;
                    for child in node.iter().flat_map(|node| recipe::children_of(node)) {
                        self.ledger.with(child, |mark| mark.set(Flag::Marked))?;
                    }
                    self.pace.spend(record.row.length as usize).await;
                }
                self.pace.spend(READ_EFFORT).await;
            }
        }
        Ok(())
    }

    /// The tenant that has stored a node. The members of a sharing group cannot be told apart.
    fn tenant_of(&self, node: &Record) -> Option<TenantId> {
        let policy = self.store.log.policy();
        let mut alone = policy.all_tenants().filter(|tenant| tenant.domain.0 == tenant.id.0);
        let own = alone.find(|&it| self.store.place_nodes(it).domain == node.frame.lane.domain);
        own.map(|tenant| tenant.id).or_else(|| policy.tenant_for_strays())
    }

    fn describe(&self, root: Link) -> Result<Shelved> {
        let signed = match self.store.is_client_encrypted {
            true => HashTree::statement_at_end(self.reader(), root)?,
            false => None,
        };
        let (id, length) = match &signed {
            Some(signed) => (SnapshotId(snapshot_id::recovered(&signed.id)), signed.length),
            None => (SnapshotId(self.store.host.random()?), root.length),
        };
        let snapshot = v1::Snapshot {
            id: id.into(),
            name: snapshot_id::recovered_name(&id.0),
            tags: vec![RECOVERED_TAG.into()],
            time: self.pace.now,
            length,
            is_signed: signed.is_some(),
            overhead: quota::overhead(length, root.surplus, root.length - length),
            imported: true,
            ..Default::default()
        };
        let root = root.encode().into();
        Shelved::new(StoredSnapshot { snapshot: Some(snapshot), root, ..Default::default() })
    }
}
