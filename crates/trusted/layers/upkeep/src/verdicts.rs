//! Finds the damaged snapshots, and names them or records them in the log.

use alloc::{sync::Arc, vec};
use core::mem;

use sealstore_boundary::Host;
use sealstore_format::{ChunkId, ErrorCode, LruBudget, Result, TenantId, require};
use sealstore_log::{Change, Log, SnapshotInfo, SnapshotList};
use sealstore_proto::{
    internal::ListRecord,
    limits::MAX_LIST_ITEMS,
    v1::{self, DamagedSnapshot, UpkeepStage, reply},
};
use sealstore_read::{Cache, CheckedNodes, RecipeCheck, RecipeChecker, Sample};

use crate::{
    context::UpkeepContext,
    ledger::{Flag, Ledger},
    progress::{READ_EFFORT, Reporter},
    run::RunState,
    walk::SnapshotWalk,
};

/// Together these take no more memory than a download does.
const TENANT_CACHE_BYTES: usize = 20 << 20;
const TENANT_NODES_BYTES: usize = 8 << 20;
const TENANT_CHECKER_BYTES: usize = 1 << 20;

/// Who is told which snapshots are damaged. Others learn only how many.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// No snapshot is named.
    Nobody,
    /// This tenant's snapshots are named.
    Tenant(TenantId),
    /// Every tenant's snapshots are named.
    Owner,
}

/// What becomes of the verdicts of the recipe checks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdicts {
    Tell(Audience),
    /// The log gets each that differs from what it has.
    Record,
    /// The log gets only those that find a damaged snapshot whole again.
    Clear,
    /// The log gets only those that find a whole snapshot damaged.
    Mark,
}

/// What a tenant's check keeps only so as not to read things twice.
pub(crate) struct TenantCaches {
    checker: RecipeChecker,
    cache: Cache,
    checked: LruBudget<ChunkId, ()>,
}

impl TenantCaches {
    pub(crate) fn new(host: &Host, share: f64) -> Result<Self> {
        let checker = RecipeChecker::new(Sample::new(host, share)?, TENANT_CHECKER_BYTES);
        let checked = LruBudget::new(TENANT_NODES_BYTES);
        Ok(Self { checker, cache: Cache::new(TENANT_CACHE_BYTES), checked })
    }

    pub(crate) fn free(&self) {
        self.checker.forget();
        self.cache.clear();
        self.checked.clear();
    }
}

/// Reads a tenant's snapshots. What it reports depends on no other tenant's.
pub(crate) async fn check_tenant(
    cx: Arc<UpkeepContext>,
    mut progress: Reporter,
    caches: Arc<TenantCaches>,
    tenant: TenantId,
) -> Result<()> {
    let version = cx.log.directory.version();
    let TenantCaches { checker, cache, checked } = &*caches;
    let mut lists = cx.log.totals_and_lists().2;
    lists.retain(|head| head.tenant == tenant.0.as_slice());
    let (reader, mut snapshots) = (cx.chunks.reader().through(cache), SnapshotWalk::new(&lists));
    progress.begin(UpkeepStage::CheckingSnapshots, cx.log.list(tenant).snapshots).await;
    while let Some((_, info)) = snapshots.next(&cx.log)? {
        if !info.is_listed() {
            continue;
        }
        let mut check = RecipeCheck::new(info.root);
        while let Some(bytes) = checker.step(reader, &mut check, checked, &|_| Ok(false))? {
            progress.spend(READ_EFFORT + bytes).await;
        }
        if !check.lost.is_empty() {
            // One that was forgotten and collected meanwhile is not damaged.
            let Some(now) = SnapshotList::of(&cx.log, tenant).find(&info.id.0)? else { continue };
            // A volume may only seem damaged, because its old blocks were collected meanwhile.
            require(now.root == info.root || reader.version() == version, ErrorCode::Conflict)?;
        }
        tell(&cx.log, &mut progress, Audience::Tenant(tenant), tenant, info, check).await;
    }
    Ok(())
}

async fn tell(
    log: &Log,
    progress: &mut Reporter,
    audience: Audience,
    tenant: TenantId,
    info: SnapshotInfo,
    check: RecipeCheck,
) {
    progress.note(|found| {
        found.checked_snapshots += 1;
        found.damaged_snapshots += u64::from(!check.lost.is_empty());
    });
    if !check.lost.is_empty() && [Audience::Owner, Audience::Tenant(tenant)].contains(&audience) {
        let name = log.policy().tenant(&tenant.0).map(|listed| listed.name.clone());
        // Which bytes a lost page of the hash tree vouched for is not known here.
        let whole = 0..info.snapshot.length;
        let has_lost_pages = check.lost.last().is_some_and(|it| it.end > info.snapshot.length);
        let lost = if has_lost_pages { core::slice::from_ref(&whole) } else { &check.lost };
        let lost = lost.iter().map(|it| v1::Range { offset: it.start, length: it.end - it.start });
        let damaged = DamagedSnapshot {
            tenant: name.unwrap_or_default(),
            snapshot: Some(v1::Snapshot { damaged: true, ..info.snapshot }),
            lost: lost.collect(),
            has_more: check.has_more(),
        };
        progress.tell(reply::Kind::DamagedSnapshot(damaged)).await;
    }
    progress.finish_item(READ_EFFORT / 32).await;
}

impl CheckedNodes for Ledger {
    fn is_checked(&self, node: ChunkId) -> Result<bool> {
        Ok(self.with(node, |mark| mark.has(Flag::Checked))? == Some(true))
    }

    fn set_checked(&self, node: ChunkId) -> Result<()> {
        self.set(node, Flag::Checked).map(drop)
    }
}

/// Judges the snapshots that there are now, by what is known of their chunks. Returns whether
/// it has recorded any as damaged.
pub(crate) async fn check_snapshots(run: &mut RunState, verdicts: Verdicts) -> Result<bool> {
    let lists = run.cx.log.totals_and_lists().2;
    run.catch_up().await?;
    run.progress.begin(UpkeepStage::CheckingSnapshots, run.cx.log.snapshot_totals().0).await;
    let checker = RecipeChecker::new(Sample::default(), run.cx.memory_bytes / 8);
    let mut has_recorded_damage = false;
    for head in lists {
        let tenant = TenantId::try_from(&head.tenant)?;
        let (mut snapshots, mut change) = (SnapshotWalk::new(&[head]), ListRecord::default());
        while let Some((_, info)) = snapshots.next(&run.cx.log)? {
            let is_wanted = match verdicts {
                Verdicts::Tell(_) => info.is_listed(),
                Verdicts::Record => true,
                Verdicts::Clear => info.snapshot.damaged,
                Verdicts::Mark => !info.snapshot.damaged,
            };
            let mut check = RecipeCheck::new(info.root.filter(|_| is_wanted));
            let ledger = &run.ledger;
            let has_failed = |id| Ok(ledger.mark(id)?.has(Flag::Unreadable));
            while checker.step(run.reader(), &mut check, ledger, &has_failed)?.is_some() {
                run.progress.spend(4 * READ_EFFORT).await;
            }
            run.progress.spend(READ_EFFORT / 32).await;
            match (verdicts, info.snapshot.damaged, check.lost.is_empty()) {
                _ if !is_wanted => {}
                (Verdicts::Tell(audience), ..) => {
                    tell(&run.cx.log, &mut run.progress, audience, tenant, info, check).await
                }
                (_, false, false) => change.damaged.push(info.id.into()),
                (_, true, true) => change.healed.push(info.id.into()),
                _ => run.progress.advance(1),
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

fn record_verdicts(run: &RunState, tenant: TenantId, change: ListRecord) -> Result<()> {
    if change != ListRecord::default() {
        run.append(Change { list: Some((tenant, vec![change])), ..Default::default() })?;
    }
    Ok(())
}
