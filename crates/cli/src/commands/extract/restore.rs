//! The `restore` command.

use std::{path::PathBuf, sync::Arc};

use anyhow::Result;
use clap::{
    ArgAction, Args, ValueEnum,
    builder::{PathBufValueParser, TypedValueParser},
};
use sealstore_agent::{Error, Event, Overwrite, Report, RestoreOptions};
use sealstore_client::Snapshot;
use serde_json::Value;

use super::{
    changes::ChangeList,
    part::{self, PartFlags},
    size_and_state,
};
use crate::{
    commands::select::SnapshotChoice,
    context::CommandContext,
    exit::CommandOutcome,
    interrupt::{self, Interrupted},
    options::{Options, values},
    output::{json, logging, progress::ProgressDisplay, shown, size},
};

#[derive(Debug, Args)]
pub(crate) struct RestoreArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// The folder to restore under, which is made if it is missing
    #[arg(value_parser = PathBufValueParser::new().try_map(values::local_target))]
    target: PathBuf,
    #[command(flatten)]
    part: PartFlags,
    /// Which existing files to replace if they differ; if-changed trusts size and time
    #[arg(long, value_name = "WHEN", default_value = "always")]
    overwrite: When,
    /// Delete from the restored folders what the snapshot lacks
    #[arg(long)]
    delete: bool,
    /// List what would change, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Afterwards, read each file back and compare it with the snapshot
    #[arg(long, conflicts_with = "dry_run")]
    verify: bool,
    /// Restore owners and groups by their numbers instead of their names
    #[arg(long)]
    numeric_owner: bool,
    /// List what changes; with -vv, also what does not
    #[arg(long, short, action = ArgAction::Count)]
    verbose: u8,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum When {
    Always,
    IfChanged,
    IfNewer,
    Never,
}

impl RestoreArgs {
    /// It handles a signal itself, so that it can put a half-written file away first.
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let (archive, extract) =
            interrupt::cancels(self.part.open(&self.which, context, self.delete)).await?;
        let (total, is_listed) = (part::size(&archive, &extract), self.dry_run || self.verbose > 0);
        let progress = match is_listed {
            true => ProgressDisplay::beside_output("restoring", total),
            false => ProgressDisplay::start("restoring", total),
        };
        let changes =
            is_listed.then(|| Arc::new(ChangeList::new(context.print.is_json, self.verbose > 1)));
        let (observer, list) = (progress.observer(), changes.clone());
        let mut archive = archive.on_event(move |event| match (event, &list) {
            (Event::Action(action, path), Some(list)) => list.add(action, path),
            (event, _) => observer(event),
        });
        let options = self.options(&context.options);
        let restore = archive.restore_with(&self.target, &extract, &options);
        let report = interrupt::cancels(async { restore.await.map_err(part::explain) }).await;
        archive.wait_for_cleanup().await;
        drop(progress);
        let may_pass = |error: &anyhow::Error| {
            error.is::<Interrupted>() || error.downcast_ref().is_some_and(Error::is_transient)
        };
        if !self.dry_run && report.as_ref().is_err_and(may_pass) {
            let target = shown(&self.target);
            logging::warning(format!("{target} is not complete: run the restore again to go on"));
        }
        let (snapshot, report) = (archive.snapshot(), report?);
        let (object, text) = (self.json(snapshot, &report), self.summary(snapshot, &report));
        match changes {
            Some(changes) => changes.finish(&object, &text)?,
            None => context.print.result(object, text)?,
        }
        Ok((&report).into())
    }

    fn options(&self, given: &Options) -> RestoreOptions {
        let overwrite = match self.overwrite {
            When::Always => Overwrite::Always,
            When::IfChanged => Overwrite::IfChanged,
            When::IfNewer => Overwrite::IfNewer,
            When::Never => Overwrite::Never,
        };
        let options = RestoreOptions::new()
            .overwrite(overwrite)
            .delete(self.delete)
            .dry_run(self.dry_run)
            .verify(self.verify)
            .numeric_owner(self.numeric_owner);
        let files = [&given.identity, &given.owner_key, &given.passphrase_file, &given.cache_dir];
        let own = files.into_iter().flatten().chain([&given.home]).map(PathBuf::as_path);
        own.chain(given.folder()).fold(options, RestoreOptions::protect)
    }

    fn summary(&self, snapshot: &Snapshot, report: &Report) -> String {
        let totals = &report.totals;
        let (restored, fetched) =
            if self.dry_run { ("would restore", "to fetch") } else { ("restored", "fetched") };
        let counts = [
            (totals.files_new, "new"),
            (totals.files_changed, "changed"),
            (totals.files_unchanged, "unchanged"),
            (totals.kept, "kept"),
            (totals.deleted, "deleted"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        let counts: String = counts.map(|(count, word)| format!("{count} {word}, ")).collect();
        format!(
            "{restored} {} to {}: {} ({counts}{} {fetched}{})",
            snapshot.id,
            shown(&self.target),
            size_and_state(report),
            size(totals.bytes_read),
            if self.verify && report.is_complete() { ", verified" } else { "" },
        )
    }

    fn json(&self, snapshot: &Snapshot, report: &Report) -> Value {
        let (mut object, totals) =
            (json::with_report(json::snapshot(snapshot), report), &report.totals);
        object["files_new"] = totals.files_new.into();
        object["files_changed"] = totals.files_changed.into();
        object["files_unchanged"] = totals.files_unchanged.into();
        object["kept"] = totals.kept.into();
        object["deleted"] = totals.deleted.into();
        object["bytes_read"] = totals.bytes_read.into();
        object["dry_run"] = self.dry_run.into();
        object["verified"] = (self.verify && report.is_complete()).into();
        object
    }
}
