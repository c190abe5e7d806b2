//! What `status` says of the store as a whole: its upkeep and its size.

use sealstore_client::{Status, StoreProblem, UpkeepRun, UpkeepTask};
use serde_json::{Value, json};

use crate::{
    advice,
    commands::check::OUTDATED_POLICY,
    output::{count, headed_table, json, local_time, size},
};

fn looks_for_damage(run: &UpkeepRun) -> bool {
    matches!(run.task, UpkeepTask::Check | UpkeepTask::Repair)
}

fn damage(run: &UpkeepRun) -> Option<String> {
    let (snapshots, objects) = (run.damaged_snapshots, run.damaged_objects);
    let found = [count(snapshots, "damaged snapshot"), count(objects, "damaged object")];
    (snapshots > 0 || objects > 0).then(|| format!("found {}", found.join(" and ")))
}

/// The store's problems, with the commands that help.
pub(super) fn problems(status: &Status) -> impl Iterator<Item = String> {
    status.store_problems().map(|problem| match problem {
        StoreProblem::UnrepairedDamage => {
            format!(
                "{problem}; unless a daemon or the next backup does that, run `sealstore repair`"
            )
        }
        StoreProblem::LateCopy => super::copies::late(status),
        StoreProblem::OutdatedPolicy => OUTDATED_POLICY.into(),
        _ => problem.to_string(),
    })
}

pub(super) fn stored_bytes(status: &Status) -> Option<u64> {
    status.stats.store.map(|it| it.after_compression_bytes.saturating_add(it.metadata_bytes))
}

/// The text is empty for a tenant, which may see only its own row.
pub(super) fn text(status: &Status, is_embedded: bool) -> String {
    let Some((store, stored)) = status.stats.store.zip(stored_bytes(status)) else {
        return String::new();
    };
    let cells = |run: &UpkeepRun| {
        let result = match &run.error {
            Some(error) => format!("FAILED: {}", advice::explain(error)),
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

pub(super) fn run_json(run: &UpkeepRun) -> Value {
    json!({
        "task": run.task.to_string(),
        "began": json::time(run.began),
        "error": run.error.as_ref().map(|error| advice::explain(error)),
        "written_bytes": run.written_bytes,
        "removed_bytes": run.removed_bytes,
        "damaged_snapshots": run.damaged_snapshots,
        "damaged_objects": run.damaged_objects,
    })
}
