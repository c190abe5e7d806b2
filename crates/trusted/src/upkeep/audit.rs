//! Finds the damaged snapshots, and names them or records them in the log.

use alloc::{string::String, sync::Arc, vec};
use core::mem;

use sealstore_proto::{
    internal::ShelfChange,
    limits::MAX_LIST_ITEMS,
    v1::{self, DamagedSnapshot, UpkeepStage, reply},
};

use super::{
    keeper::Keeper,
    ledger::{Flag, Ledger},
    pace::{Pace, READ_EFFORT},
    walk::Snapshots,
};
use crate::{
    ErrorCode, Result,
    ids::{ChunkId, TenantId},
    log::{Change, Shelved},
    read::{Budgeted, Cache, Reader},
    recipe::{Audit, Auditor, Knowledge, Sample},
    require,
    store::Store,
};

/// Together no more than a download takes.
const TENANT_CACHE_BYTES: usize = 20 << 20;
const TENANT_NODES_BYTES: usize = 8 << 20;
const TENANT_AUDITOR_BYTES: usize = 1 << 20;

/// Who is told which snapshots are damaged. Others learn only how many.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Audience {
    Nobody,
    Tenant(TenantId),
    Owner,
}

/// What becomes of the verdicts of an audit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdicts {
    Tell(Audience),
    /// The log gets each that differs from what it has.
    Record,
    /// Likewise, for only the snapshots that it has as damaged,
    Clear,
    /// or only those that it has as whole.
    Mark,
}

/// What a tenant's check keeps only so as not to read things twice.
pub(super) struct Memory {
    auditor: Auditor,
    cache: Cache,
    audited: Budgeted<ChunkId, ()>,
}

impl Memory {
    pub(super) fn new(store: &Store, share: f64) -> Result<Self> {
        let auditor = Auditor::new(Sample::new(&store.host, share)?, TENANT_AUDITOR_BYTES);
        let audited = Budgeted::new(TENANT_NODES_BYTES);
        Ok(Self { auditor, cache: Cache::new(TENANT_CACHE_BYTES), audited })
    }

    pub(super) fn free(&self) {
        self.auditor.forget();
        self.cache.clear();
        self.audited.clear();
    }
}

/// Reads a tenant's snapshots. What it reports depends on no other tenant's.
pub(super) async fn check_tenant(
    store: Arc<Store>,
    mut pace: Pace,
    memory: Arc<Memory>,
    tenant: TenantId,
) -> Result<()> {
    let version = store.directory.version();
    let (Memory { auditor, cache, audited }, mut shelves) = (&*memory, store.log.moment().2);
    shelves.retain(|head| head.tenant == tenant.0.as_slice());
    let (reader, mut snapshots) = (Reader::new(&store).through(cache), Snapshots::new(&shelves));
    pace.begin(UpkeepStage::CheckingSnapshots, store.log.shelf(tenant).snapshots).await;
    while let Some((_, shelved)) = snapshots.next(&store)? {
        if !shelved.is_listed() {
            continue;
        }
        let mut audit = Audit::new(shelved.root);
        while let Some(bytes) = auditor.step(reader, &mut audit, audited)? {
            pace.spend(READ_EFFORT + bytes).await;
        }
        if !audit.lost.is_empty() {
            // One that was forgotten and collected meanwhile is not damaged.
            let Some(now) = store.find_snapshot(tenant, &shelved.id.0)? else { continue };
            // Nor need a volume be, whose old blocks were collected.
            require(now.root == shelved.root || reader.version() == version, ErrorCode::Conflict)?;
        }
        tell(&store, &mut pace, Audience::Tenant(tenant), tenant, shelved, audit).await;
    }
    Ok(())
}

async fn tell(
    store: &Store,
    pace: &mut Pace,
    audience: Audience,
    tenant: TenantId,
    shelved: Shelved,
    audit: Audit,
) {
    pace.note(|found| {
        found.checked_snapshots += 1;
        found.damaged_snapshots += u64::from(!audit.lost.is_empty());
    });
    if !audit.lost.is_empty() && [Audience::Owner, Audience::Tenant(tenant)].contains(&audience) {
        let policy = store.log.policy();
        let listed = policy.body.tenants.iter().find(|listed| listed.id == tenant.0.as_slice());
        // Which bytes a lost page of the hash tree vouched for is not known here.
        let whole = 0..shelved.snapshot.length;
        let has_lost_pages = audit.lost.last().is_some_and(|it| it.end > shelved.snapshot.length);
        let lost = if has_lost_pages { core::slice::from_ref(&whole) } else { &audit.lost };
        let lost = lost.iter().map(|it| v1::Range { offset: it.start, length: it.end - it.start });
        let damaged = DamagedSnapshot {
            tenant: listed.map_or_else(String::new, |listed| listed.name.clone()),
            snapshot: Some(v1::Snapshot { damaged: true, ..shelved.snapshot }),
            lost: lost.collect(),
            has_more: audit.has_more(),
        };
        pace.tell(reply::Kind::DamagedSnapshot(damaged)).await;
    }
    pace.advance(1);
    pace.spend(READ_EFFORT / 32).await;
}

impl Knowledge for Ledger {
    fn is_suspect(&self, id: ChunkId) -> Result<bool> {
        Ok(self.mark(id)?.has(Flag::Unreadable))
    }

    fn is_audited(&self, node: ChunkId) -> Result<bool> {
        Ok(self.with(node, |mark| mark.has(Flag::Audited))? == Some(true))
    }

    fn set_audited(&self, node: ChunkId) -> Result<()> {
        self.set(node, Flag::Audited).map(drop)
    }
}

impl Keeper {
    /// Judges the snapshots that there are now, by what is known of their chunks. Returns whether
    /// it has recorded any as damaged.
    pub(super) async fn audit(&mut self, verdicts: Verdicts) -> Result<bool> {
        let shelves = self.store.log.moment().2;
        self.catch_up().await?;
        self.pace.begin(UpkeepStage::CheckingSnapshots, self.store.log.all_shelves().0).await;
        let auditor = Auditor::new(Sample::default(), self.store.settings.upkeep_bytes / 8);
        let mut has_recorded_damage = false;
        for head in shelves {
            let tenant = TenantId::try_from(&head.tenant)?;
            let (mut snapshots, mut change) = (Snapshots::new(&[head]), ShelfChange::default());
            while let Some((_, shelved)) = snapshots.next(&self.store)? {
                let is_wanted = match verdicts {
                    Verdicts::Tell(_) => shelved.is_listed(),
                    Verdicts::Record => true,
                    Verdicts::Clear => shelved.snapshot.damaged,
                    Verdicts::Mark => !shelved.snapshot.damaged,
                };
                let audit = self
                    .audit_one(&auditor, Audit::new(shelved.root.filter(|_| is_wanted)))
                    .await?;
                match (verdicts, shelved.snapshot.damaged, audit.lost.is_empty()) {
                    _ if !is_wanted => {}
                    (Verdicts::Tell(audience), ..) => {
                        tell(&self.store, &mut self.pace, audience, tenant, shelved, audit).await
                    }
                    (_, false, false) => change.damaged.push(shelved.id.into()),
                    (_, true, true) => change.healed.push(shelved.id.into()),
                    _ => self.pace.advance(1),
                }
                has_recorded_damage |= !change.damaged.is_empty();
                if change.damaged.len() + change.healed.len() >= MAX_LIST_ITEMS {
                    self.record_verdicts(tenant, mem::take(&mut change))?;
                }
            }
            self.record_verdicts(tenant, change)?;
        }
        Ok(has_recorded_damage)
    }

    async fn audit_one(&mut self, auditor: &Auditor, mut audit: Audit) -> Result<Audit> {
        loop {
            if auditor.step(self.reader(), &mut audit, &self.ledger)?.is_none() {
                self.pace.spend(READ_EFFORT / 32).await;
                return Ok(audit);
            }
            self.pace.spend(4 * READ_EFFORT).await;
        }
    }

    fn record_verdicts(&self, tenant: TenantId, change: ShelfChange) -> Result<()> {
        if change != ShelfChange::default() {
            self.append(Change { shelf: Some((tenant, vec![change])), ..Default::default() })?;
        }
        Ok(())
    }
}
