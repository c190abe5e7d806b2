//! `status`.

use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use clap::Args;
use sealstore_agent::escape;
use sealstore_client::{TenantStatus, UpkeepRun, UpkeepTask};
use serde_json::{Value, json};

use super::limits::with_limits;
use crate::{
    context::Context,
    options::values::Span,
    output::{count, headed_table, json, local_time, size},
};

const NEARLY_FULL_PERCENT: u128 = 90;

#[derive(Debug, Args)]
pub(crate) struct Status {
    /// A tenant is late once its last backup is this old
    #[arg(long, value_name = "SPAN", default_value = "26h")]
    max_age: Span,
    /// Exit with 1 if a tenant is late or has never backed up, or upkeep failed or found damage
    #[arg(long)]
    strict: bool,
}

/// The order is that of the listing.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum State {
    Never,
    Late,
    Ok,
}

struct Row<'a> {
    tenant: &'a TenantStatus,
    age: Option<Duration>,
    state: State,
}

impl Status {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let status = context.client().await?.status().await?;
        let mut rows: Vec<_> =
            status.tenants.iter().map(|it| Row::new(it, status.now, self.max_age)).collect();
        rows.sort_by_key(|row| row.state);
        let behind = rows.iter().filter(|row| row.state != State::Ok).count();
        let (tenants, span) = (count(rows.len() as u64, "tenant"), self.max_age);
        let mut problems = Vec::from_iter(
            (behind > 0)
                .then(|| format!("no backup in the last {span} from {behind} of {tenants}")),
        );
        problems.extend(upkeep_problems(&status.upkeep));

        let mut headlines: Vec<_> = problems.iter().map(|it| format!("PROBLEM: {it}")).collect();
        if behind == 0 {
            headlines.push(match rows.len() {
                0 => "There are no tenants or backups yet.".into(),
                all => format!("OK: a backup in the last {span} from {all} of {tenants}"),
            });
        }
        let alias = if rows.iter().any(|row| row.tenant.alias.is_some()) { "ALIAS" } else { "" };
        let headings =
            ["TENANT", "STATE", "LAST BACKUP", "AGE", "SNAPSHOTS", "SIZE", "QUOTA", alias];
        let parts = [
            headlines.join("\n"),
            headed_table(headings, rows.iter().map(Row::cells)),
            store_text(&status, context.daemon().await.is_some()),
        ];
        let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>();
        let object = json!({
            "ok": problems.is_empty(),
            "problems": problems,
            "time": json::time(status.now),
            "max_age_seconds": span.0.as_secs(),
            "tenants": rows.iter().map(Row::json).collect::<Value>(),
            "upkeep": status.upkeep.iter().map(run_json).collect::<Value>(),
            "snapshots": status.stats.snapshots,
            "logical_bytes": status.stats.logical_bytes,
            "stored_bytes": stored_bytes(&status),
            "deferred_bytes": status.stats.store.map(|store| store.deferred_bytes),
        });
        context.print.result(object, text.join("\n\n"))?;
        if self.strict && !problems.is_empty() {
            bail!(problems.join("; "));
        }
        Ok(())
    }
}

impl<'a> Row<'a> {
    fn new(tenant: &'a TenantStatus, now: SystemTime, max_age: Span) -> Self {
        let age = tenant.last_backup.map(|time| now.duration_since(time).unwrap_or_default());
        let state = match age {
            None => State::Never,
            Some(age) if age >= max_age.0 => State::Late,
            Some(_) => State::Ok,
        };
        Self { tenant, age, state }
    }

    fn state(&self) -> &'static str {
        match self.state {
            State::Never => "never",
            State::Late => "late",
            State::Ok => "ok",
        }
    }

    fn cells(&self) -> [String; 8] {
        let TenantStatus { name, alias, quota_used_bytes: used, .. } = self.tenant;
        let mut state =
            if self.state == State::Ok { self.state().into() } else { self.state().to_uppercase() };
        let quota = self.tenant.limits.quota_bytes;
        if quota.is_some_and(|it| u128::from(*used) * 100 >= u128::from(it) * NEARLY_FULL_PERCENT) {
            state += ", nearly full";
        }
        if self.tenant.frozen {
            state += ", frozen";
        }
        [
            escape(name).to_string(),
            state,
            self.tenant.last_backup.map_or_else(|| "-".into(), local_time),
            self.age.map_or_else(|| "-".into(), roughly),
            self.tenant.snapshots.to_string(),
            size(self.tenant.logical_bytes),
            quota.map_or_else(|| "-".into(), |it| format!("{} of {}", size(*used), size(it))),
            escape(alias.as_deref().unwrap_or_default()).to_string(),
        ]
    }

    fn json(&self) -> Value {
        let object = json!({
            "name": self.tenant.name,
            "alias": self.tenant.alias,
            "state": self.state(),
            "frozen": self.tenant.frozen,
            "last_backup": self.tenant.last_backup.map(json::time),
            "age_seconds": self.age.map(|age| age.as_secs()),
            "snapshots": self.tenant.snapshots,
            "logical_bytes": self.tenant.logical_bytes,
            "quota_used_bytes": self.tenant.quota_used_bytes,
        });
        with_limits(object, self.tenant.limits)
    }
}

fn roughly(age: Duration) -> String {
    match age.as_secs() / 60 {
        minutes @ ..120 => format!("{minutes} min"),
        minutes @ ..2880 => format!("{} h", minutes / 60),
        minutes => format!("{} days", minutes / 1440),
    }
}

fn looks_for_damage(run: &UpkeepRun) -> bool {
    matches!(run.task, UpkeepTask::Check | UpkeepTask::Repair)
}

fn damage(run: &UpkeepRun) -> Option<String> {
    let (snapshots, objects) = (run.damaged_snapshots, run.damaged_objects);
    let found = [count(snapshots, "damaged snapshot"), count(objects, "damaged object")];
    (snapshots > 0 || objects > 0).then(|| format!("found {}", found.join(" and ")))
}

fn upkeep_problems(runs: &[UpkeepRun]) -> impl Iterator<Item = String> {
    let failed = runs.iter().filter(|run| run.error.is_some());
    let checks = runs.iter().filter(|run| run.error.is_none() && looks_for_damage(run));
    let found = checks.max_by_key(|run| run.began).and_then(|run| Some((run.task, damage(run)?)));
    failed
        .map(|run| format!("the last {} failed", run.task))
        .chain(found.map(|(task, damage)| format!("the last {task} {damage}")))
}

fn stored_bytes(status: &sealstore_client::Status) -> Option<u64> {
    status.stats.store.map(|it| it.after_compression_bytes.saturating_add(it.metadata_bytes))
}

/// Empty for a tenant, which sees only its own row.
fn store_text(status: &sealstore_client::Status, is_embedded: bool) -> String {
    let Some((store, stored)) = status.stats.store.zip(stored_bytes(status)) else {
        return String::new();
    };
    let cells = |run: &UpkeepRun| {
        let result = match &run.error {
            Some(error) => format!("FAILED: {error}"),
            None if looks_for_damage(run) => {
                damage(run).unwrap_or("no damage beyond mending".into())
            }
            None => {
                format!("wrote {}, removed {}", size(run.written_bytes), size(run.removed_bytes))
            }
        };
        [run.task.to_string(), local_time(run.began), result]
    };
    let runs = match status.upkeep.is_empty() {
        true if is_embedded => {
            "Only a running daemon knows how upkeep went; ask it with --server.".into()
        }
        true => "No upkeep has run since the daemon started.".into(),
        false => headed_table(["UPKEEP", "BEGAN", "RESULT"], status.upkeep.iter().map(cells)),
    };
    format!(
        "{runs}\n\n{} of {} in all, stored in {}; {} to optimize.",
        count(status.stats.snapshots, "snapshot"),
        size(status.stats.logical_bytes),
        size(stored),
        size(store.deferred_bytes),
    )
}

fn run_json(run: &UpkeepRun) -> Value {
    json!({
        "task": run.task.to_string(),
        "began": json::time(run.began),
        "error": run.error.as_ref().map(ToString::to_string),
        "written_bytes": run.written_bytes,
        "removed_bytes": run.removed_bytes,
        "damaged_snapshots": run.damaged_snapshots,
        "damaged_objects": run.damaged_objects,
    })
}
