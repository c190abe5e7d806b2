//! The `check` and `repair` commands.

use anyhow::{Result, bail};
use clap::Args;
use sealstore_client::CheckReport;
use serde_json::{Value, json};

use super::{findings::Findings, recheck};
use crate::{
    context::CommandContext,
    exit::CommandOutcome,
    output::{count, logging, progress::ProgressDisplay, size},
};

pub(super) const OUTDATED_POLICY: &str = "the log has lost a change of the policy, which may have revoked someone, so only the owner is served; look over `sealstore policy show`, and sign it anew with `policy apply`";

#[derive(Debug, Args)]
pub(crate) struct CheckArgs {
    /// Read only this share of the data, picked at random, and all metadata
    #[arg(long, value_name = "PERCENT", value_parser = percent)]
    share: Option<f64>,
    /// Read only the log, the chunk tables and the recipes
    #[arg(long, conflicts_with = "share")]
    metadata_only: bool,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
    let percent = percent.filter(|percent| *percent > 0.0 && *percent <= 100.0);
    percent.map(|percent| percent / 100.0).ok_or("write a percentage above 0 and up to 100")
}

impl CheckArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let share = self.share.unwrap_or(f64::from(!self.metadata_only));
        let (report, found) = recheck::check(context, share).await?;
        let report = print(context, report, found).await?;
        match report {
            _ if report.is_clean() => Ok(()),
            CheckReport { checked_objects: 0, lost_chunks: 0, .. } => {
                bail!(
                    "snapshots are damaged; ask the owner to run `sealstore repair`, then back up again"
                )
            }
            CheckReport { damaged_objects: 0, lost_chunks: 0, damaged_snapshots: 0, .. } => {
                bail!("the store is damaged, but nothing is lost; run `sealstore repair`")
            }
            _ => bail!(
                "the store is damaged; put files back from a copy if there is one, and run `sealstore repair`"
            ),
        }
    }
}

pub(super) async fn repair(context: &CommandContext) -> Result<CommandOutcome> {
    let mut found = Findings::default();
    let repair = context.client().await?.repair().on_progress(ProgressDisplay::of_upkeep());
    let report = repair.on_damage(|damage| found.add(damage)).await;
    let report = print(context, report, found).await?;
    if report.damaged_snapshots > 0 {
        logging::note(
            "A new backup of the same data heals what it can, and so do lost files that are put back within the undo period.",
        );
        logging::note(
            "Forget the snapshots that stay damaged, or keep them for what is left. `sealstore snapshots --forgotten` may list a good one, which `unforget` brings back.",
        );
    } else if report.lost_chunks > 0 {
        logging::note(
            "No listed snapshot needs the lost chunks. `sealstore gc` drops them once no forgotten one does.",
        );
    }
    if report.mendable_objects > 0 {
        logging::note(
            "Some objects could not be rewritten. See the daemon's log, make room, and repair again.",
        );
    }
    if report.recovered_snapshots > 0 {
        logging::note(
            "Some snapshots have lost their names and times. `sealstore snapshots --tag recovered` lists them.",
        );
    }
    if report.unproven_entries > 0 {
        logging::note(
            "What else the lost entries did may be undone. Look over the snapshots and the volumes.",
        );
    }
    if report.is_policy_outdated {
        logging::warning(OUTDATED_POLICY);
    }
    let data = [report.damaged_snapshots, report.lost_chunks, report.mendable_objects];
    let is_whole = data == [0; 3]
        && [report.unproven_entries, report.incomplete_lists] == [0; 2]
        && !report.is_policy_outdated;
    Ok(if is_whole { CommandOutcome::Done } else { CommandOutcome::Partial })
}

/// What was `found` before a run failed is printed too, since it may be the reason.
async fn print(
    context: &CommandContext,
    report: sealstore_client::Result<CheckReport>,
    found: Findings,
) -> Result<CheckReport> {
    let report = match report {
        Ok(report) => report,
        Err(error) => return found.print_before_failure(context).await.and(Err(error.into())),
    };
    if !context.print.is_json {
        found.print_text(context).await?;
        return context.print.result(Value::Null, summary(&report)).map(|()| report);
    }
    let object = json!({
        "clean": report.is_clean(),
        "checked_snapshots": report.checked_snapshots,
        "damaged_snapshots": report.damaged_snapshots,
        "checked_objects": report.checked_objects,
        "checked_bytes": report.checked_bytes,
        "mendable_objects": report.mendable_objects,
        "mended_objects": report.mended_objects,
        "damaged_objects": report.damaged_objects,
        "lost_chunks": report.lost_chunks,
        "healed_chunks": report.healed_chunks,
        "index_was_damaged": report.index_was_damaged,
        "log_was_rebuilt": report.log_was_rebuilt,
        "unproven_entries": report.unproven_entries,
        "incomplete_lists": report.incomplete_lists,
        "recovered_snapshots": report.recovered_snapshots,
        "is_policy_outdated": report.is_policy_outdated,
    });
    found.print_json(context, &object).await.map(|()| report)
}

fn summary(report: &CheckReport) -> String {
    let mut read = count(report.checked_snapshots, "snapshot");
    if report.checked_objects > 0 {
        read += &format!(
            " and {} ({})",
            count(report.checked_objects, "object"),
            size(report.checked_bytes)
        );
    }
    let counted = [
        (report.mendable_objects, "object", "mendable"),
        (report.mended_objects, "object", "mended"),
        (report.damaged_objects, "object", "beyond mending"),
        (report.healed_chunks, "chunk", "healed"),
        (report.lost_chunks, "chunk", "lost"),
        (report.damaged_snapshots, "snapshot", "damaged"),
        (report.recovered_snapshots, "snapshot", "recovered without a name"),
    ];
    let mut findings: Vec<_> = counted
        .into_iter()
        .filter(|&(number, ..)| number > 0)
        .map(|(number, noun, state)| format!("{} {state}", count(number, noun)))
        .collect();
    findings.extend(report.index_was_damaged.then(|| "an index was wrong".into()));
    findings.extend(report.log_was_rebuilt.then(|| "the log was written anew".into()));
    let findings = if findings.is_empty() { "no damage".into() } else { findings.join(", ") };
    format!("checked {read}: {findings}")
}
