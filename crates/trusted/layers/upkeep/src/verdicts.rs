//! Finds the damaged snapshots, and names them or records them in the log.

use alloc::{string::String, sync::Arc, vec};
use core::mem;

use sealstore_boundary::Host;
use sealstore_format::{ChunkId, ErrorCode, LruBudget, Result, TenantId, require};
use sealstore_log::{Change, SnapshotInfo, SnapshotList};
use sealstore_proto::{
    internal::ListRecord,
    limits::MAX_LIST_ITEMS,
    v1::{self, DamagedSnapshot, UpkeepStage, reply},
};
use sealstore_read::{Cache, CheckHints, RecipeCheck, RecipeChecker, Sample};

use crate::{
    context::UpkeepContext,
    ledger::{Flag, Ledger},
    pace::{Pace, READ_EFFORT},
    run::UpkeepRun,
    walk::Snapshots,
};

/// Together no more than a download takes.
const TENANT_CACHE_BYTES: usize = 20 << 20;
const TENANT_NODES_BYTES: usize = 8 << 20;
const TENANT_AUDITOR_BYTES: usize = 1 << 20;

/// Who is told which snapshots are damaged. Others learn only how many.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    Nobody,
    Tenant(TenantId),
    Owner,
}

/// What becomes of the verdicts of an audit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdicts {
    Tell(Audience),
    /// The log gets each that differs from what it has.
    Record,
    /// Likewise, for only the snapshots that it has as damaged,
    Clear,
    /// or only those that it has as whole.
    Mark,
}

/// What a tenant's check keeps only so as not to read things twice.
pub(crate) struct TenantCaches {
    auditor: RecipeChecker,
    cache: Cache,
    audited: LruBudget<ChunkId, ()>,
}

impl TenantCaches {
    pub(crate) fn new(host: &Host, share: f64) -> Result<Self> {
        let auditor = RecipeChecker::new(Sample::new(host, share)?, TENANT_AUDITOR_BYTES);
        let audited = LruBudget::new(TENANT_NODES_BYTES);
        Ok(Self { auditor, cache: Cache::new(TENANT_CACHE_BYTES), audited })
    }

    pub(crate) fn free(&self) {
        self.auditor.forget();
        self.cache.clear();
        self.audited.clear();
    }
}

/// Reads a tenant's snapshots. What it reports depends on no other tenant's.
pub(crate) async fn check_tenant(
    cx: Arc<UpkeepContext>,
    mut pace: Pace,
    memory: Arc<TenantCaches>,
    tenant: TenantId,
) -> Result<()> {
    let version = cx.log.directory.version();
    let (TenantCaches { auditor, cache, audited }, mut lists) =
        (&*memory, cx.log.totals_and_lists().2);
    lists.retain(|head| head.tenant == tenant.0.as_slice());
    let (reader, mut snapshots) = (cx.chunks.reader().through(cache), Snapshots::new(&lists));
    pace.begin(UpkeepStage::CheckingSnapshots, cx.log.list(tenant).snapshots).await;
    while let Some((_, info)) = snapshots.next(&cx.log)? {
        if !info.is_listed() {
            continue;
        }
        let mut audit = RecipeCheck::new(info.root);
        while let Some(bytes) = auditor.step(reader, &mut audit, audited)? {
            pace.spend(READ_EFFORT + bytes).await;
        }
        if !audit.lost.is_empty() {
            // One that was forgotten and collected meanwhile is not damaged.
            let Some(now) = SnapshotList::of(&cx.log, tenant).find(&info.id.0)? else { continue };
            // Nor need a volume be, whose old blocks were collected.
            require(now.root == info.root || reader.version() == version, ErrorCode::Conflict)?;
        }
        tell(&cx, &mut pace, Audience::Tenant(tenant), tenant, info, audit).await;
    }
    Ok(())
}

async fn tell(
    cx: &UpkeepContext,
    pace: &mut Pace,
    audience: Audience,
    tenant: TenantId,
    info: SnapshotInfo,
    audit: RecipeCheck,
) {
    pace.note(|found| {
        found.checked_snapshots += 1;
        found.damaged_snapshots += u64::from(!audit.lost.is_empty());
    });
    if !audit.lost.is_empty() && [Audience::Owner, Audience::Tenant(tenant)].contains(&audience) {
        let policy = cx.log.policy();
        let listed = policy.body.tenants.iter().find(|listed| listed.id == tenant.0.as_slice());
        // Which bytes a lost page of the hash tree vouched for is not known here.
        let whole = 0..info.snapshot.length;
        let has_lost_pages = audit.lost.last().is_some_and(|it| it.end > info.snapshot.length);
        let lost = if has_lost_pages { core::slice::from_ref(&whole) } else { &audit.lost };
        let lost = lost.iter().map(|it| v1::Range { offset: it.start, length: it.end - it.start });
        let damaged = DamagedSnapshot {
            tenant: listed.map_or_else(String::new, |listed| listed.name.clone()),
            snapshot: Some(v1::Snapshot { damaged: true, ..info.snapshot }),
            lost: lost.collect(),
            has_more: audit.has_more(),
        };
        pace.tell(reply::Kind::DamagedSnapshot(damaged)).await;
    }
    pace.advance(1);
    pace.spend(READ_EFFORT / 32).await;
}

impl CheckHints for Ledger {
    fn is_suspect(&self, id: ChunkId) -> Result<bool> {
        Ok(self.mark(id)?.has(Flag::Unreadable))
    }

    fn is_checked(&self, node: ChunkId) -> Result<bool> {
        Ok(self.with(node, |mark| mark.has(Flag::Audited))? == Some(true))
    }

    fn set_checked(&self, node: ChunkId) -> Result<()> {
        self.set(node, Flag::Audited).map(drop)
    }
}

/// Judges the snapshots that there are now, by what is known of their chunks. Returns whether
/// it has recorded any as damaged.
pub(crate) async fn audit(run: &mut UpkeepRun, verdicts: Verdicts) -> Result<bool> {
    let lists = run.cx.log.totals_and_lists().2;
    run.catch_up().await?;
    run.pace.begin(UpkeepStage::CheckingSnapshots, run.cx.log.snapshot_totals().0).await;
    let auditor = RecipeChecker::new(Sample::default(), run.cx.memory_bytes / 8);
    let mut has_recorded_damage = false;
    for head in lists {
        let tenant = TenantId::try_from(&head.tenant)?;
        let (mut snapshots, mut change) = (Snapshots::new(&[head]), ListRecord::default());
        while let Some((_, info)) = snapshots.next(&run.cx.log)? {
            let is_wanted = match verdicts {
                Verdicts::Tell(_) => info.is_listed(),
                Verdicts::Record => true,
                Verdicts::Clear => info.snapshot.damaged,
                Verdicts::Mark => !info.snapshot.damaged,
            };
            let audit =
                audit_one(run, &auditor, RecipeCheck::new(info.root.filter(|_| is_wanted))).await?;
            match (verdicts, info.snapshot.damaged, audit.lost.is_empty()) {
                _ if !is_wanted => {}
                (Verdicts::Tell(audience), ..) => {
                    tell(&run.cx, &mut run.pace, audience, tenant, info, audit).await
                }
                (_, false, false) => change.damaged.push(info.id.into()),
                (_, true, true) => change.healed.push(info.id.into()),
                _ => run.pace.advance(1),
            }
            has_recorded_damage |= !change.damaged.is_empty();
            if change.damaged.len() + change.healed.len() >= MAX_LIST_ITEMS {
                record_verdicts(run, tenant, mem::take(&mut change))?;
            }
        }
        record_verdicts(run, tenant, change)?;
    }
    Ok(has_recorded_damage)
}

async fn audit_one(
    run: &mut UpkeepRun,
    auditor: &RecipeChecker,
    mut audit: RecipeCheck,
) -> Result<RecipeCheck> {
    loop {
        if auditor.step(run.reader(), &mut audit, &run.ledger)?.is_none() {
            run.pace.spend(READ_EFFORT / 32).await;
            return Ok(audit);
        }
        run.pace.spend(4 * READ_EFFORT).await;
    }
}

fn record_verdicts(run: &UpkeepRun, tenant: TenantId, change: ListRecord) -> Result<()> {
    if change != ListRecord::default() {
        run.append(Change { list: Some((tenant, vec![change])), ..Default::default() })?;
    }
    Ok(())
}
