//! What a daemon reports. docs/reference/monitoring.md lists every name.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use sealstore_containers::{Store, Wanted, copies::RecentCopies};
use sealstore_proto::{
    internal::{Counters, Lookups},
    v1::{CopyStatus, StoreTotals, TenantHealth, TenantStatus, UpkeepRun, UpkeepTask},
};
use tokio::{sync::Mutex, task::spawn_blocking, time::timeout};

use super::exposition::Exposition;
use crate::{
    ecalls::Ecalls,
    fairness::Party,
    host_view::Readiness,
    labels::enum_label,
    runner::CoreRunner,
    store_host::StoreHost,
    traffic::{RPCS, RpcCounts, SessionResult, Traffic},
};

/// This is shorter than Prometheus's usual timeout, so that a scrape still gets the host's figures
/// when every worker hangs.
const CORE_TIMEOUT: Duration = Duration::from_secs(8);
const NOTES_TIMEOUT: Duration = Duration::from_secs(1);

/// Writes the figures that only the core has, if it is unlocked and answers in time.
pub(super) async fn write_core(out: &mut Exposition, runner: &CoreRunner, asking: Arc<Mutex<()>>) {
    let Readiness::Ready { shielded } = runner.ecalls().view().readiness() else { return };
    out.family("shielded", "Whether only an attested enclave may serve the store.").only(shielded);
    let ask = async {
        let turn = asking.lock_owned().await;
        let counters = runner.run(Party::Host, move |core| {
            let _turn = turn;
            core.counters()
        });
        counters.await
    };
    let Ok(Ok(mut counters)) = timeout(CORE_TIMEOUT, ask).await else { return };
    let status = counters.status.take().unwrap_or_default();
    core(out, &counters);
    totals(out, &status.stats.and_then(|stats| stats.store).unwrap_or_default());
    tenants(out, &status.tenants);
    jobs(out, &status.tenants);
    upkeep(out, &status.upkeep);
    damage(out, &status.tenants, &status.upkeep);
}

/// Writes what replication has noted of the copies. `copies` is held while the notes are read, so
/// that a disk that hangs holds up one thread and no more.
pub(super) async fn write_copies(
    out: &mut Exposition,
    store: Arc<Store>,
    copies: Arc<Mutex<RecentCopies>>,
) {
    let read = async {
        let mut copies = copies.lock_owned().await;
        spawn_blocking(move || copies.get(store.objects())).await
    };
    let Ok(Ok(copies)) = timeout(NOTES_TIMEOUT, read).await else { return };
    let mut family = |name, help, value: fn(&CopyStatus) -> Option<i64>| {
        let samples = copies.iter().filter_map(|it| Some((&it.name, value(it)?)));
        out.family(name, help).each("copy", samples);
    };
    family("copy_last_success_timestamp_seconds", "When its last good update began.", |it| {
        Some(it.updated)
    });
    family("copy_locked_until_timestamp_seconds", "When its Object Lock ends.", |it| {
        it.locked_until
    });
}

fn read(count: &AtomicU64) -> u64 {
    count.load(Ordering::Relaxed)
}

pub(super) fn write_host(out: &mut Exposition, ecalls: &Ecalls, ocalls: &StoreHost, store: &Store) {
    out.family("ecalls_total", "Calls into the trusted core.").only(ecalls.count());
    out.family("ocalls_total", "The trusted core's calls to the host.").only(ocalls.count());
    out.family("container_read_bytes_total", "What the core has read from containers.")
        .only(store.container_bytes_read());
    let scrub = store.scrub_counts();
    out.family("scrub_objects_total", "Objects that the scrubber verified.").only(scrub.objects);
    out.family("scrub_bytes_total", "What it read for that.").only(scrub.bytes);
    out.family("scrub_mended_total", "Damaged objects that it put right.").only(scrub.mended);
    out.family("scrub_damaged_total", "Damaged objects that it could not.").only(scrub.damaged);
    out.family("unrepaired_damage", "Whether damage has been found and not yet repaired.")
        .only(store.wanted() >= Wanted::Repair);
    out.family("audit_failures_total", "Records missing from the audit log's file.")
        .only(ecalls.audit_log().failures());
}

pub(super) fn write_sessions(out: &mut Exposition, traffic: &Traffic) {
    let all = RPCS.map(|rpc| (enum_label(rpc.as_str_name(), "RPC_"), traffic.of(rpc)));
    let mut family = |name, help, count: fn(&RpcCounts) -> &AtomicU64| {
        out.family(name, help).each("rpc", all.iter().map(|(rpc, it)| (rpc, read(count(it)))));
    };
    family("sessions", "Open sessions, running or queued.", |it| &it.open);
    family("received_bytes_total", "What clients have sent.", |it| &it.received);
    family("sent_bytes_total", "What clients were sent.", |it| &it.sent);
    out.family("sessions_ended_total", "Sessions that have ended.");
    for (rpc, counts) in &all {
        for (result, count) in SessionResult::NAMES.into_iter().zip(&counts.ended) {
            out.with(&[("rpc", rpc), ("result", result)], read(count));
        }
    }
    out.family("refused_connections_total", "Connections that were not let in.")
        .only(read(&traffic.refused_connections));
}

fn core(out: &mut Exposition, counters: &Counters) {
    out.family("backed_up_bytes_total", "Logical bytes that uploads appended.")
        .only(counters.backed_up_bytes);
    out.family("chunks_total", "Chunks that uploads sent.").only(counters.chunks);
    let phases =
        [("core", counters.first_phase_duplicates), ("index", counters.second_phase_duplicates)];
    out.family("duplicate_chunks_total", "Chunks that were stored already.").each("phase", phases);
    out.family("cache_bytes", "What the core's cache holds.").only(counters.cache_bytes);
    let caches = [
        ("tables", counters.tables),
        ("frames", counters.frames),
        ("chunks", counters.decoded_chunks),
    ];
    let mut family = |name, help, count: fn(Lookups) -> u64| {
        out.family(name, help)
            .each("cache", caches.map(|(cache, it)| (cache, it.map_or(0, count))));
    };
    family("cache_hits_total", "Look-ups that the core's cache answered.", |it| it.hits);
    family("cache_misses_total", "What had to be read or decoded into it.", |it| it.misses);
}

fn totals(out: &mut Exposition, totals: &StoreTotals) {
    let stages = [
        ("received", totals.received_bytes),
        ("deduplicated", totals.unique_bytes),
        ("delta", totals.after_delta_bytes),
        ("compressed", totals.after_compression_bytes),
    ];
    out.family("stored_bytes", "What is left after each stage of reduction.").each("stage", stages);
    out.family("metadata_bytes", "Recipes and chunk tables.").only(totals.metadata_bytes);
    out.family("containers", "The store's containers.").only(totals.containers);
    out.family("backlog_bytes", "What waits to be optimized.").only(totals.deferred_bytes);
}

fn tenants(out: &mut Exposition, tenants: &[TenantStatus]) {
    out.family("tenant_last_backup_timestamp_seconds", "When it last made a backup; 0 for never.")
        .each("tenant", tenants.iter().map(|it| (&it.name, it.last_backup.unwrap_or(0))));
    let mut family = |name, help, value: fn(&TenantStatus) -> Option<u64>| {
        let samples = tenants.iter().filter_map(|it| Some((&it.name, value(it)?)));
        out.family(name, help).each("tenant", samples);
    };
    family("tenant_snapshots", "Its listed snapshots.", |it| Some(it.snapshots));
    family("tenant_logical_bytes", "Their size.", |it| Some(it.logical_bytes));
    family("tenant_quota_used_bytes", "What counts against its quota.", |it| Some(it.kept_bytes));
    family("tenant_quota_bytes", "Its quota.", |it| it.limits?.quota_bytes);
}

fn jobs(out: &mut Exposition, tenants: &[TenantStatus]) {
    let all = || tenants.iter().filter_map(|it| Some((&it.name, it.health?)));
    let mut count = |name, help, value: fn(TenantHealth) -> u64| {
        out.family(name, help).each("tenant", all().map(|(name, it)| (name, value(it))));
    };
    count("tenant_jobs", "Its jobs that recur and are not retired.", |it| it.jobs);
    count("tenant_failing_jobs", "Its jobs whose newest snapshot is not complete.", |it| {
        it.failing_jobs
    });
    count("tenant_incomplete_snapshots", "Its listed snapshots that are incomplete.", |it| {
        it.incomplete_snapshots
    });
    count("tenant_damaged_snapshots", "Its listed snapshots and volumes that are damaged.", |it| {
        it.damaged_snapshots
    });
    count("tenant_quota_refusing", "Whether its quota refuses backups.", |it| {
        it.refused_at.is_some().into()
    });
    count("tenant_jobs_unknown", "Whether some of its jobs could not be judged.", |it| {
        it.is_partly_unknown.into()
    });
    let mut time = |name, help, value: fn(TenantHealth) -> Option<i64>| {
        let samples = all().filter_map(|(name, it)| Some((name, value(it)?)));
        out.family(name, help).each("tenant", samples);
    };
    time(
        "tenant_stalest_job_timestamp_seconds",
        "The earliest of its jobs' last complete snapshots; 0 if a job has none.",
        |it| it.stalest,
    );
    time("tenant_freshest_job_timestamp_seconds", "The latest of them.", |it| it.freshest);
}

fn upkeep(out: &mut Exposition, runs: &[UpkeepRun]) {
    let mut family = |name, help, value: fn(&UpkeepRun) -> i128| {
        let sample =
            |run: &UpkeepRun| (enum_label(run.task().as_str_name(), "UPKEEP_TASK_"), value(run));
        out.family(name, help).each("task", runs.iter().map(sample));
    };
    family("upkeep_last_run_timestamp_seconds", "When the last run began.", |it| it.began.into());
    family("upkeep_last_run_failed", "Whether it failed.", |it| it.failure.is_some().into());
    family("upkeep_last_written_bytes", "What it wrote.", |it| it.written_bytes.into());
    family("upkeep_last_removed_bytes", "What it removed.", |it| it.removed_bytes.into());
}

fn damage(out: &mut Exposition, tenants: &[TenantStatus], runs: &[UpkeepRun]) {
    let checks = runs.iter().filter(|run| {
        run.failure.is_none() && matches!(run.task(), UpkeepTask::Check | UpkeepTask::Repair)
    });
    let last = checks.max_by_key(|run| run.began);
    let marked: u64 = tenants.iter().filter_map(|it| Some(it.health?.damaged_snapshots)).sum();
    out.family("damaged_snapshots", "Snapshots and volumes that are marked as damaged.")
        .only(marked);
    if let Some(last) = last {
        out.family(
            "damaged_objects",
            "Objects that the last check found missing or beyond mending.",
        )
        .only(last.damaged_objects);
    }
}
