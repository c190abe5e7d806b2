//! The `backup` command.

mod filters;
mod hooks;
pub(super) mod input;
mod outage;
mod paths;
mod result;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use sealstore_agent::{Backup, Event, Totals};
use sealstore_client::{Description, SnapshotId};
use sealstore_server::Location;
use tokio::{task::spawn_blocking, time::timeout};

pub(super) use self::result::summary;
use self::{hooks::Hooks, input::BackupInput, paths::PathArgs};
use super::init;
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    interrupt, key_files,
    options::{BackupSettings, Options, values},
    output::{logging, progress::ProgressDisplay, shown},
};

/// A read of a disk that has stopped answering holds the last command up for no longer than this.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, Args)]
pub(crate) struct BackupArgs {
    #[command(flatten)]
    sources: PathArgs,
    /// The snapshot's name; by default the host's name and the paths
    #[arg(long)]
    name: Option<String>,
    /// Tag the snapshot
    #[arg(long)]
    tag: Vec<String>,
    /// Back up the output of the command after `--`, if it exits 0
    #[arg(long)]
    command: bool,
    /// Import tar archives, also joined or in gzip, zstd or xz; `-` for standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["paths", "command"])]
    from_tar: Option<PathBuf>,
    /// Date the snapshot, for imported history; only the owner may
    #[arg(long, value_parser = values::time)]
    time: Option<SystemTime>,
    #[command(flatten)]
    settings: Box<BackupSettings>,
    /// Accept an input with no data, or a source that is now empty
    #[arg(long)]
    allow_empty: bool,
    /// List what would be saved, and save nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
    /// Name each new and changed file
    #[arg(long, short = 'v')]
    verbose: bool,
    /// Read and send everything, even what seems unchanged
    #[arg(long)]
    force: bool,
    /// Neither use nor write the incremental cache
    #[arg(long)]
    no_cache: bool,
}

/// How far a backup has come, which is needed afterwards even if it is cancelled.
#[derive(Default)]
struct Milestones {
    name: String,
    /// The backup, once it may have files open.
    reader: Option<Backup>,
    snapshot: Option<SnapshotId>,
}

impl BackupArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let mut hooks = Hooks::new(&self.settings, &context.options.backup);
        if self.dry_run && !hooks.is_empty() {
            // They would change the system, or report a backup that has not been made.
            logging::note("A dry run does not run the commands before and after.");
            hooks = Hooks::default();
        }
        let mut reached = Milestones::default();
        if !hooks.has_after() {
            return self.check_and_back_up(context, &hooks, &mut reached).await;
        }
        interrupt::listen_for_hangup()?;
        let _postponed = interrupt::postpone_exit().await;
        let result = self.check_and_back_up(context, &hooks, &mut reached).await;
        // The last command may unmount the source or the store.
        if let Some(backup) = &reached.reader {
            timeout(CLOSE_TIMEOUT, backup.sources_closed()).await.ok();
        }
        let closed = context.close().await;
        let result = result.and_then(|outcome| closed.map(|()| outcome));
        hooks.run_after(&reached.name, reached.snapshot, result).await
    }

    async fn check_and_back_up(
        &self,
        context: &CommandContext,
        hooks: &Hooks<'_>,
        reached: &mut Milestones,
    ) -> Result<CommandOutcome> {
        let input = BackupInput::new(&self.sources, self.command, self.from_tar.as_deref())?;
        reached.name = self.name.clone().map_or_else(|| input.default_name(), Ok)?;
        Description::new(&reached.name).tags(self.tag.clone()).check().map_err(usage)?;
        filters::check(&self.settings, &input)?;
        if self.verbose && input.is_stream() {
            return Err(usage("a stream has no files to name; drop --verbose"));
        }
        if !self.dry_run {
            context.options.place()?;
        } else if !matches!(input, BackupInput::Paths(_)) {
            return Err(usage("--dry-run is for paths, since a stream cannot be read twice"));
        }
        if self.name.is_none() && self.sources.has_piped_list() && !self.dry_run {
            logging::warning(
                "all lists that are piped in from this folder share one history; give each job a --name",
            );
        }
        hooks.run_before(&reached.name).await?;
        interrupt::cancels(self.back_up(context, input, reached)).await
    }

    /// The first command may have made any file that this opens. Such a file may also be a pipe, so
    /// it is opened on another thread, where the wait for it does not delay a signal.
    async fn back_up(
        &self,
        context: &CommandContext,
        input: BackupInput,
        reached: &mut Milestones,
    ) -> Result<CommandOutcome> {
        let (options, started, allow_empty) = (&context.options, Instant::now(), self.allow_empty);
        let mut backup = self.configured(context, &reached.name);
        if !input.is_stream() {
            let layers = [options.backup.clone(), (*self.settings).clone()];
            backup = spawn_blocking(move || filters::apply(backup, &layers)).await??;
        }
        if self.dry_run {
            let sources = self.sources.clone();
            let paths = spawn_blocking(move || sources.read(allow_empty)).await??;
            return result::rehearse(context, backup, paths).await;
        }
        // The daemon would refuse this too, but only at the commit, after the whole upload.
        if self.time.is_some() && key_files::identity(options)?.is_some() {
            bail!("only the owner may pass --time; use --owner-key FILE and --tenant NAME");
        }
        if let Some(cache) = cache_dir(options).filter(|_| !self.no_cache) {
            backup = backup.cache_dir(cache);
        }
        reached.reader = input.is_on_disk().then(|| backup.clone());
        let (is_of_paths, total) = (matches!(input, BackupInput::Paths(_)), input.size());
        let source = spawn_blocking(move || input.open(allow_empty)).await??;
        if let Some(store) = options.store() {
            outage::outlast(context, store, async || {
                init::prepare_for_backup(context, store).await
            })
            .await?;
        }
        let client = context.client().await?;

        let progress = ProgressDisplay::start("backing up", total);
        let (show, is_verbose) = (progress.observer(), self.verbose);
        let observer = move |event: Event<'_>| {
            if is_verbose {
                result::name_file(&event, !is_of_paths);
            }
            show(event);
        };
        let backup = backup.estimate(progress.is_shown()).on_event(observer);
        let saved =
            backup.run(&client, source).await.map_err(|error| match error.is_transient() {
                true => anyhow!(error).context("the backup did not finish, so run it again"),
                false => error.into(),
            })?;
        reached.snapshot = Some(saved.snapshot.id);
        drop(progress);
        result::print(context, &saved, is_of_paths, started.elapsed())?;
        // An empty source may be an unmounted disk, and a job's first backup has no earlier one to
        // be compared with.
        let Totals { files, others, failures, .. } = saved.report.totals;
        if saved.snapshot.manifest_size > 0 && [files, others, failures] == [0; 3] && !allow_empty {
            logging::warning(
                "the snapshot holds no file; is the disk mounted, or is all of it excluded?",
            );
        }
        Ok((&saved.report).into())
    }

    /// A backup with the settings that need no file to be read.
    fn configured(&self, context: &CommandContext, name: &str) -> Backup {
        let backup = Backup::new(name).tags(self.tag.clone()).retry(context.retry());
        let backup = backup.force(self.force).allow_empty(self.allow_empty);
        let backup = self.time.into_iter().fold(backup, Backup::time);
        match (context.options.folder(), &context.options.cache_dir) {
            (Some(folder), _) => backup.skip_store(folder),
            // The embedded daemon of a bucket keeps its indexes and frames there.
            (None, Some(cache)) if context.options.store().is_some() => {
                backup.skip_cache(cache.join("buckets"))
            }
            _ => backup,
        }
    }
}

/// The cache's hashes can confirm a guess at content, so it never goes into the store.
pub(super) fn cache_dir(options: &Options) -> Option<&Path> {
    let cache = options.cache_dir.as_deref()?;
    if options.store().is_some_and(|store| store.contains(&Location::Folder(cache.into()))) {
        logging::warning(format!("not using {}: choose a cache outside the store", shown(cache)));
        return None;
    }
    Some(cache)
}
