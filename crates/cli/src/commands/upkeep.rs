//! The `gc` and `optimize` commands.

use anyhow::{Result, bail};
use clap::Args;
use sealstore_agent::escape;
use sealstore_client::UpkeepReport;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::objects;
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    options::values::whole_percent,
    output::{count, logging, progress::ProgressDisplay, shown_store, size},
};

fn waste_percent(text: &str) -> Result<u8, &'static str> {
    whole_percent(text).ok().filter(|&it| it < 100).ok_or("write a whole percentage from 0 to 99")
}

#[derive(Debug, Args)]
pub(crate) struct GcArgs {
    /// Skip the undo period, so that forgotten snapshots and deleted S3 objects are gone for good; only the owner may.
    /// It covers all tenants, or the one that --tenant names. A job's last good snapshot stays if a rule forgot it
    #[arg(long)]
    now: bool,
    /// Stop waiting for files that the store has lost, and free all that only they lead to; only the owner may
    #[arg(long)]
    give_up_lost: bool,
    /// Rewrite a container once more than this share of it is dead; 0 erases every dead byte
    #[arg(long, value_name = "PERCENT", value_parser = waste_percent)]
    max_waste: Option<u8>,
    /// Read the metadata of the whole store, not only what has changed; done every 90 days anyway
    #[arg(long)]
    full: bool,
    /// Estimate what would be freed, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

#[derive(Debug, Args)]
pub(crate) struct OptimizeArgs {
    /// Stop once the store has shrunk to this share of its size, from 0 to 1
    #[arg(long, value_name = "SHARE", default_value_t = 0.0, value_parser = share)]
    alpha: f64,
    /// Read the metadata of the whole store, not only what has changed; done every 90 days anyway
    #[arg(long)]
    full: bool,
    /// Count what would be rewritten, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("write a number from 0 to 1")
}

/// Upkeep would promote a copy and delete its earlier restore points, which nobody runs it for.
async fn refuse_copy(context: &CommandContext, is_dry_run: bool) -> Result<()> {
    let Some(store) = context.options.store().filter(|_| !is_dry_run).cloned() else {
        return Ok(());
    };
    let shown = shown_store(&store).to_string();
    // Opening the store reports any failure, and with better advice.
    if spawn_blocking(move || store.is_copy().unwrap_or(false)).await? {
        bail!(
            "{shown} is a copy, and upkeep would delete its restore points: run this on the source, \
             and free the copy's space with `replicate --delete-after`; a backup to it, or `serve`, \
             makes it a store of its own"
        );
    }
    Ok(())
}

impl GcArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let tenant = context.options.tenant.as_deref();
        if self.give_up_lost && tenant.is_some() {
            return Err(usage(
                "--give-up-lost concerns all tenants, since they share files; run it with no tenant set",
            ));
        }
        refuse_copy(context, self.dry_run).await?;
        let compacted = match self.now {
            true => objects::compact_all(context, self.dry_run).await?,
            false => CommandOutcome::Done,
        };
        let gc = context.client().await?.gc().only_own_tenant(tenant.is_some()).full(self.full);
        let mut gc = gc.now(self.now).give_up_lost(self.give_up_lost).dry_run(self.dry_run);
        if let Some(percent) = self.max_waste {
            gc = gc.max_waste_percent(percent);
        }
        let report = gc.on_progress(ProgressDisplay::of_upkeep()).await?;
        let (forgotten, purged) = (report.forgotten_snapshots, report.purged_snapshots);
        let held = report.held_snapshots.saturating_sub(report.last_good_snapshots);
        let (purged, dropped) = (count(purged, "snapshot"), count(report.dropped_chunks, "chunk"));
        let whose = tenant.map(|name| format!(" of the tenant {}", escape(name)));
        let purged = purged + &whose.unwrap_or_default();
        let text = match self.dry_run {
            true => {
                format!("would purge {purged} and drop {dropped}, {}", saving(&report, "about "))
            }
            false => format!("purged {purged} and dropped {dropped}, {}", saving(&report, "")),
        };
        print(context, &report, self.dry_run, text)?;
        if forgotten > 0 {
            let done = if self.dry_run { "would forget" } else { "forgot" };
            logging::note(format!("Retention rules {done} {}.", count(forgotten, "snapshot")));
        }
        if held > 0 {
            let reason = match (self.now, tenant) {
                (true, None) => "of frozen tenants",
                (true, Some(_)) => "of other or frozen tenants",
                (false, None) => "within the undo period, which --now skips",
                (false, Some(_)) => "of other tenants, or within the undo period",
            };
            let other =
                if report.put_off_tenants > 0 { ", or whose purge was put off" } else { "" };
            logging::note(format!("Kept {} {reason}{other}.", count(held, "forgotten snapshot")));
        }
        if report.purged_journals > 0 {
            let done = if self.dry_run { "Would purge" } else { "Purged" };
            let states = count(report.purged_journals, "earlier state");
            logging::note(format!(
                "{done} {states} of S3 buckets, with their deleted and overwritten objects."
            ));
        }
        if report.held_journals > 0 {
            let states = count(report.held_journals, "earlier state");
            logging::note(format!(
                "Kept {states} of S3 buckets, which `objects undo` brings objects back from."
            ));
        }
        if report.last_good_snapshots > 0 {
            logging::note(format!(
                "Kept {} past the undo period, as the last complete backup of a job. `snapshots --forgotten` lists it, and `unforget` brings it back. If you then `forget` it by its id, `gc --now` purges it.",
                count(report.last_good_snapshots, "forgotten snapshot")
            ));
        }
        Ok(warn_of_undone_work(&report).and(compacted))
    }
}

/// Warns of what `gc` has left undone. If there is anything, the run counts as done in part.
fn warn_of_undone_work(report: &UpkeepReport) -> CommandOutcome {
    let mut outcome = CommandOutcome::Done;
    if report.put_off_tenants > 0 {
        logging::warning(format!(
            "the retention rules or the purge of {} were put off, since damage waits for a repair or the store changed meanwhile; run `gc` again",
            count(report.put_off_tenants, "tenant")
        ));
        outcome = CommandOutcome::Partial;
    }
    if report.waits_for_losses {
        logging::warning(
            "some space is not freed for now, since it may belong to files that the store has lost; run `sealstore repair`, and put back the files that it names, or give them up with `sealstore gc --give-up-lost`",
        );
        outcome = CommandOutcome::Partial;
    }
    outcome
}

impl OptimizeArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        refuse_copy(context, self.dry_run).await?;
        let optimize = context.client().await?.optimize().target(self.alpha).dry_run(self.dry_run);
        let report = optimize.full(self.full).on_progress(ProgressDisplay::of_upkeep()).await?;
        let chunks = count(report.rewritten_chunks, "chunk");
        let text = match self.dry_run {
            true => format!("would rewrite up to {chunks}"),
            false if report.written_bytes > report.removed_bytes => {
                format!("rewrote {chunks} for quicker restores, {}", saving(&report, ""))
            }
            false => format!("rewrote {chunks}, {}", saving(&report, "")),
        };
        print(context, &report, self.dry_run, text)
    }
}

fn saving(report: &UpkeepReport, about: &str) -> String {
    match report.removed_bytes.checked_sub(report.written_bytes) {
        Some(freed) => format!("freeing {about}{}", size(freed)),
        None => format!("taking {about}{} more", size(report.written_bytes - report.removed_bytes)),
    }
}

fn print(
    context: &CommandContext,
    report: &UpkeepReport,
    dry_run: bool,
    text: String,
) -> Result<()> {
    let object = json!({
        "dry_run": dry_run,
        "forgotten_snapshots": report.forgotten_snapshots,
        "purged_snapshots": report.purged_snapshots,
        "held_snapshots": report.held_snapshots,
        "last_good_snapshots": report.last_good_snapshots,
        "purged_bucket_states": report.purged_journals,
        "held_bucket_states": report.held_journals,
        "dropped_chunks": report.dropped_chunks,
        "rewritten_chunks": report.rewritten_chunks,
        "written_bytes": report.written_bytes,
        "removed_bytes": report.removed_bytes,
        "removed_containers": report.removed_containers,
        "deepest_chain": report.deepest_chain,
        "waits_for_losses": report.waits_for_losses,
        "put_off_tenants": report.put_off_tenants,
        "was_full_pass": report.was_full_pass,
        "ledger_was_wrong": report.ledger_was_wrong,
    });
    if report.ledger_was_wrong {
        logging::warning(
            "the full pass has found the ledger of earlier runs to be wrong; run `sealstore check` to see that no snapshot has suffered",
        );
    }
    context.print.result(object, text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gc_that_leaves_work_undone_is_done_in_part() {
        let mut whole = UpkeepReport::default();
        whole.held_snapshots = 2;
        let (mut put_off, mut waiting) = (whole, whole);
        put_off.put_off_tenants = 1;
        waiting.waits_for_losses = true;
        let outcomes = [whole, put_off, waiting].map(|report| warn_of_undone_work(&report));
        assert_eq!(
            outcomes,
            [CommandOutcome::Done, CommandOutcome::Partial, CommandOutcome::Partial]
        );
    }
}
