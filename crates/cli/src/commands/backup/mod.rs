//! The `backup` command.

pub(super) mod input;

use std::{
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use sealstore_agent::{Event, Patterns, ProblemKind, Report, Saved, Totals, escape};
use sealstore_client::Description;
use sealstore_server::Location;

use self::input::BackupInput;
use super::{browse, init};
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    key_files,
    options::{Filters, Options, values},
    output::{count, json, logging, progress::ProgressDisplay, shown, size},
};

#[derive(Debug, Args)]
pub(crate) struct BackupArgs {
    /// Files and folders; `-` for standard input; with --command, the command and its arguments
    #[arg(value_name = "PATH", required_unless_present = "from_tar")]
    paths: Vec<PathBuf>,
    /// The snapshot's name; by default the host's name and the paths
    #[arg(long)]
    name: Option<String>,
    /// Tag the snapshot
    #[arg(long)]
    tag: Vec<String>,
    /// Back up the output of the command after `--`, only if it exits 0
    #[arg(long)]
    command: bool,
    /// Import an uncompressed tar archive as a tree; `-` for standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["paths", "command"])]
    from_tar: Option<PathBuf>,
    /// Date the snapshot, for imported history; only the owner may
    #[arg(long, value_parser = values::time)]
    time: Option<SystemTime>,
    #[command(flatten)]
    filters: Filters,
    /// Accept an input with no data, and a source that had files before and is now empty
    #[arg(long)]
    allow_empty: bool,
    /// List what would be saved, and save nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Read and send everything, even what seems unchanged; the store still keeps each chunk once
    #[arg(long)]
    force: bool,
    /// Neither use nor write the incremental cache
    #[arg(long)]
    no_cache: bool,
}

impl BackupArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        crate::interrupt::cancels(self.back_up(context)).await
    }

    async fn back_up(self, context: &CommandContext) -> Result<CommandOutcome> {
        let options = &context.options;
        let input = BackupInput::new(self.paths, self.command, self.from_tar)?;
        let name = self.name.map_or_else(|| input.default_name(), Ok)?;
        Description::new(&name).tags(self.tag.clone()).check().map_err(usage)?;
        let backup = sealstore_agent::Backup::new(name).tags(self.tag);
        let mut backup =
            backup.force(self.force).allow_empty(self.allow_empty).retry(context.retry());
        if matches!(input, BackupInput::Paths(_) | BackupInput::Tar(_)) {
            backup = filtered(backup, [&options.filters, &self.filters])?;
        } else if self.filters != Filters::default() {
            return Err(usage("a stream has no files to leave out; drop the options that exclude"));
        }
        if let Some(time) = self.time {
            backup = backup.time(time);
        }
        if let Some(folder) = options.folder() {
            backup = backup.skip_store(folder);
        }
        if self.dry_run {
            return rehearse(context, backup, input).await;
        }
        options.place()?;
        // The daemon would refuse this too, but only at the commit, after the whole upload.
        if self.time.is_some() && key_files::identity(options)?.is_some() {
            bail!("only the owner may pass --time; use --owner-key FILE and --tenant NAME");
        }
        if let Some(cache) = cache_dir(options).filter(|_| !self.no_cache) {
            backup = backup.cache_dir(cache);
        }

        let (total, source) = (input.size(), input.open()?);
        if let Some(store) = options.store() {
            init::prepare_for_backup(context, store).await?;
        }
        let client = context.client().await?;
        let progress = ProgressDisplay::start("backing up", total);
        let saved = backup.on_event(progress.observer()).run(&client, source).await;
        let saved = saved.map_err(|error| match error.is_transient() {
            true => anyhow!("the backup did not finish, so run it again: {error}"),
            false => error.into(),
        })?;
        drop(progress);
        print(context, &saved)?;
        // An empty source may be an unmounted disk, and a job's first backup has no earlier one to
        // be compared with.
        let Totals { files, others, failures, .. } = saved.report.totals;
        if saved.snapshot.manifest_size > 0
            && [files, others, failures] == [0; 3]
            && !self.allow_empty
        {
            logging::warning(
                "the snapshot holds no file; is the disk mounted, or is all of it excluded?",
            );
        }
        Ok((&saved.report).into())
    }
}

/// Later patterns decide, so the command line's come after the config file's.
fn filtered(
    backup: sealstore_agent::Backup,
    layers: [&Filters; 2],
) -> Result<sealstore_agent::Backup> {
    let mut patterns = Patterns::default();
    for layer in layers {
        layer.exclude_file.iter().try_for_each(|file| patterns.add_file(file))?;
        layer.exclude.iter().try_for_each(|pattern| patterns.add(pattern)).map_err(usage)?;
    }
    Ok(backup
        .exclude(patterns)
        .exclude_caches(layers.iter().any(|layer| layer.exclude_caches))
        .exclude_system(layers.iter().any(|layer| layer.exclude_system))
        .one_file_system(layers.iter().any(|layer| layer.one_file_system)))
}

/// The cache's hashes can confirm a guess at content, so it never goes into the store.
fn cache_dir(options: &Options) -> Option<&Path> {
    let cache = options.cache_dir.as_deref()?;
    if options.store().is_some_and(|store| store.contains(&Location::Folder(cache.into()))) {
        logging::warning(format!("not using {}: choose a cache outside the store", shown(cache)));
        return None;
    }
    Some(cache)
}

async fn rehearse(
    context: &CommandContext,
    backup: sealstore_agent::Backup,
    input: BackupInput,
) -> Result<CommandOutcome> {
    let BackupInput::Paths(paths) = input else {
        return Err(usage("--dry-run is for paths, since a stream cannot be read twice"));
    };
    let listing = Arc::new(Mutex::new(Some(Ok(context.print.listing()))));
    let (shared, name_problems) = (listing.clone(), ProgressDisplay::default().observer());
    // The event that names a mount comes just before the entry of its mount point.
    let is_at_mount = AtomicBool::new(false);
    let list = move |event: Event<'_>| {
        if matches!(event, Event::Problem(it) if it.kind == ProblemKind::MountLeftOut) {
            is_at_mount.store(true, Ordering::Relaxed);
        }
        let Event::Entry(entry) = event else { return name_problems(event) };
        let is_left_out = is_at_mount.swap(false, Ordering::Relaxed);
        let object = || {
            let mut object = browse::entry_json(entry);
            if is_left_out {
                object["mount_left_out"] = true.into();
            }
            object
        };
        if let Ok(mut slot) = shared.lock()
            && let Some(Ok(listing)) = &mut *slot
            && let Err(error) = listing.item(object, || browse::line(entry, false))
        {
            *slot = Some(Err(error));
        }
    };
    let report = backup.on_event(list).dry_run(paths).await?;
    if let Some(listing) = listing.lock().ok().and_then(|mut slot| slot.take()) {
        listing?.finish()?;
    }
    logging::note(format!("Would save {}.", summary(&report)));
    Ok((&report).into())
}

fn print(
    context: &CommandContext,
    Saved { snapshot, report, bytes_sent, .. }: &Saved,
) -> Result<()> {
    let mut object = json::with_report(json::snapshot(snapshot), report);
    object["bytes_read"] = report.totals.bytes_read.into();
    object["bytes_sent"] = (*bytes_sent).into();
    let content = if snapshot.manifest_size == 0 { size(snapshot.size) } else { summary(report) };
    let (id, name, sent) = (snapshot.id, escape(&snapshot.name), size(*bytes_sent));
    context.print.result(object, format!("saved {id} as {name}: {content}, {sent} sent"))
}

/// Such as `3 files, 1.5 MiB`.
pub(super) fn summary(report: &Report) -> String {
    let totals = &report.totals;
    let summary = format!("{}, {}", count(totals.files, "file"), size(totals.bytes));
    match totals.failures {
        0 => summary,
        failures => format!("{summary}, INCOMPLETE with {}", count(failures, "problem")),
    }
}
