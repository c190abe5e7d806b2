//! Empties wasteful containers, and deletes those that the log does not name.

use alloc::{sync::Arc, vec::Vec};

use hashbrown::HashSet;
use sealstore_proto::{internal::ObjectKind, v1::StoreTotals};

use super::{
    keeper::{Keeper, Purpose, stored_bytes, weight},
    ledger::{Container, Flag, Scan},
    pace::READ_EFFORT,
};
use crate::{Result, ids::ObjectId, log::Change};

const LISTED_AT_ONCE: u32 = 1 << 16;
pub(super) const DEFAULT_MAX_WASTE_PERCENT: u32 = 10;

impl Keeper {
    /// Rewrites each container of which more than this share is dead, or that `must_go`.
    pub(super) async fn sweep(
        &mut self,
        max_waste_percent: u32,
        must_go: impl Fn(&Container) -> bool + Sync,
    ) -> Result<()> {
        self.commit().await?;
        // Those that hold nothing go first, since that takes no room.
        if !self.pace.is_dry_run {
            self.sweep_once(None, &|_| false).await?;
        }
        self.sweep_once(Some(max_waste_percent), &must_go).await
    }

    async fn sweep_once(
        &mut self,
        max_waste_percent: Option<u32>,
        must_go: &(impl Fn(&Container) -> bool + Sync),
    ) -> Result<()> {
        // A dry run has dropped nothing, so any container may hold chunks that it would have.
        let (mut scan, is_dry_run) = (Scan::default(), self.pace.is_dry_run);
        // One with lost chunks has to stay for its table, so copying out of it frees nothing.
        let wanted =
            |each: &Container| ((each.has_waste || is_dry_run) && each.lost == 0) || must_go(each);
        while let Some(containers) = self.ledger.containers(&mut scan, wanted)? {
            for (id, container) in containers {
                let is_due = |dead: u64, all: u64| match max_waste_percent {
                    Some(percent) => dead * 100 > all * u64::from(percent) || must_go(&container),
                    None => dead == all,
                };
                self.empty(id, container, is_due).await?;
                self.commit_if_full().await?;
            }
        }
        self.commit().await
    }

    async fn empty(
        &mut self,
        id: ObjectId,
        container: Container,
        is_due: impl Fn(u64, u64) -> bool,
    ) -> Result<()> {
        let Some(table) = self.table(id, &container)? else {
            // What else it added to the totals is not known any more.
            if container.lost == 0 && !self.pace.is_dry_run {
                let totals = StoreTotals { containers: 1, ..Default::default() };
                self.rewriter.retire(container.name(id), &totals);
            }
            return Ok(());
        };
        let (mut kept, mut dead, mut all) = (Vec::new(), 0, 0);
        let pretends = self.pace.is_dry_run && self.purpose == Purpose::Collect;
        for record in table.records() {
            all += weight(record);
            if self.is_in_force(id, record)?
                && (!pretends || self.ledger.mark(record.row.id)?.has(Flag::Live))
            {
                kept.push(Arc::new(record.clone()));
            } else {
                dead += weight(record);
            }
        }
        self.pace.advance(1);
        self.pace.spend(READ_EFFORT).await;
        if !is_due(dead, all) {
            return Ok(());
        }
        if self.pace.is_dry_run {
            let mut report = self.pace.report();
            let bytes = stored_bytes(&table.totals());
            report.written_bytes +=
                (u128::from(bytes) * u128::from(all - dead) / u128::from(all.max(1))) as u64;
            report.removed_bytes += bytes;
            report.removed_containers += 1;
            return Ok(());
        }
        let _read_ahead = self.reader().fetch_ahead(&kept)?;
        for record in kept {
            self.copy(&record, record.frame.lane.tier)?;
            self.pace.spend(record.row.encoded_length as usize).await;
        }
        if container.lost == 0 {
            self.rewriter.retire(container.name(id), &table.totals());
        }
        Ok(())
    }

    /// The containers that neither an entry that is left nor a running upload knows.
    pub(super) async fn stray_containers(&mut self) -> Result<Vec<ObjectId>> {
        let (mut below, mut strays) = (None, Vec::new());
        while let Some(listed) =
            self.store.host.next_listed(ObjectKind::Container, &mut below, LISTED_AT_ONCE)?
        {
            strays.extend(self.unknown_among(listed).await?);
        }
        Ok(strays)
    }

    /// Those of these containers that neither the ledger nor a running upload knows.
    async fn unknown_among(&mut self, listed: Vec<ObjectId>) -> Result<Vec<ObjectId>> {
        self.store.barrier.rewind();
        let (announced, mut unknown) =
            (HashSet::<_>::from_iter(self.catch_up_with_holds().await?), Vec::new());
        for id in listed.into_iter().filter(|id| !announced.contains(id)) {
            unknown.extend(self.ledger.container(id)?.is_none().then_some(id));
        }
        Ok(unknown)
    }

    /// Deletes what crashes left behind: containers that neither the log nor an upload knows. The
    /// listing only says where to look.
    pub(super) async fn remove_orphans(&mut self) -> Result<()> {
        let mut below = None;
        while let Some(listed) =
            self.store.host.next_listed(ObjectKind::Container, &mut below, LISTED_AT_ONCE)?
        {
            let orphans = self.unknown_among(listed).await?;
            // An entry of its own proves that the log is durable, and that no other writer has it.
            if !orphans.is_empty() && !self.pace.is_dry_run {
                self.append(Change::default())?;
            }
            for batch in orphans.chunks(256) {
                self.remove(batch)?;
                self.pace.spend(batch.len() * READ_EFFORT).await;
            }
        }
        Ok(())
    }
}
