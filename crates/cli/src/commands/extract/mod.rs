//! The `cat`, `restore` and `export` commands.

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail};
use clap::{
    Args,
    builder::{PathBufValueParser, TypedValueParser},
};
use rustix::{fs::FileType, io::Errno};
use sealstore_agent::{Archive, Entry, Error, Extract, Kind, Patterns, ProblemKind, Report};
use tempfile::NamedTempFile;

use super::{backup::summary, select::SnapshotChoice, shortfall};
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    interrupt::{self, Interrupted},
    options::values::{self, Size},
    output::{self, json, progress::ProgressDisplay, shown, stdout::Stdout},
};

/// How much of a range is held in memory at a time.
const RANGE_STEP: u64 = 16 << 20;

#[derive(Debug, Args)]
pub(crate) struct CatArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// The file, if the snapshot holds several
    path: Option<PathBuf>,
    /// Start at this byte
    #[arg(long, value_name = "SIZE")]
    offset: Option<Size>,
    /// Write at most this many bytes
    #[arg(long, value_name = "SIZE")]
    length: Option<Size>,
}

#[derive(Debug, Args)]
pub(crate) struct RestoreArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// The folder to restore under, which is made if it is missing
    #[arg(value_parser = PathBufValueParser::new().try_map(values::local_target))]
    target: PathBuf,
    #[command(flatten)]
    part: IncludeFlags,
}

#[derive(Debug, Args)]
pub(crate) struct ExportArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// Write this new file instead of standard output
    #[arg(long, value_name = "FILE")]
    #[arg(value_parser = PathBufValueParser::new().try_map(values::local_target))]
    out: Option<PathBuf>,
    #[command(flatten)]
    part: IncludeFlags,
}

#[derive(Debug, Args)]
struct IncludeFlags {
    /// Take only what matches this pattern, and all under it
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
}

impl IncludeFlags {
    fn extract(&self) -> Result<Extract> {
        Ok(Extract::new().include(Patterns::new(&self.include).map_err(usage)?))
    }

    fn size(&self, archive: &Archive) -> Option<u64> {
        self.include.is_empty().then_some(archive.snapshot().size)
    }
}

impl CatArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let mut archive = shortfall::open(&self.which, context).await?;
        // With no path, the one file that the snapshot has may not be the one that was meant.
        let mut unsaved = archive.unsaved_at(self.path.clone().unwrap_or_default()).await?;
        unsaved.retain(|problem| problem.kind != ProblemKind::Metadata);
        let outcome = shortfall::name_all("", &unsaved);
        self.write(archive).await?;
        sync_stdout().map(|()| outcome)
    }

    async fn write(&self, mut archive: Archive) -> Result<()> {
        let file = match &self.path {
            Some(path) => archive.entry(path).await?,
            None => only_file(&mut archive).await?,
        };
        let out = Stdout::widened();
        if self.offset.is_none() && self.length.is_none() {
            let progress = ProgressDisplay::beside_output("reading", Some(file.size));
            archive.on_event(progress.observer()).cat(Some(file.path.as_path()), out).await?;
            return Ok(());
        }
        let mut start = self.offset.map_or(0, |offset| offset.0.as_u64());
        if start > file.size {
            bail!("--offset is past the end, which is at byte {}; ask for less", file.size);
        }
        let end = self.length.map_or(u64::MAX, |length| start.saturating_add(length.0.as_u64()));
        loop {
            let bytes =
                archive.read(&file, start..end.min(start.saturating_add(RANGE_STEP))).await?;
            if bytes.is_empty() {
                return Ok(());
            }
            output::print(&bytes)?;
            start += bytes.len() as u64;
        }
    }
}

async fn only_file(archive: &mut Archive) -> Result<Entry, Error> {
    let (mut entries, mut only) = (archive.list("").await?, None);
    while let Some(entry) = entries.next().await? {
        if entry.kind == Kind::File && only.replace(entry).is_some() {
            return Err(Error::PathNeeded);
        }
    }
    only.ok_or(Error::PathNeeded)
}

impl RestoreArgs {
    /// It handles a signal itself, so that it can remove a half-written file first.
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let extract = self.part.extract()?;
        let archive = interrupt::cancels(shortfall::open(&self.which, context)).await?;
        let progress = ProgressDisplay::start("restoring", self.part.size(&archive));
        let mut archive = archive.on_event(progress.observer());
        let restore = async { Ok(archive.restore(&self.target, &extract).await?) };
        let report = interrupt::cancels(restore).await;
        archive.wait_for_cleanup().await;
        drop(progress);
        let may_pass = |error: &anyhow::Error| {
            error.is::<Interrupted>() || error.downcast_ref().is_some_and(Error::is_transient)
        };
        if report.as_ref().is_err_and(may_pass) {
            let target = shown(&self.target);
            output::logging::warning(format!("{target} is not complete: run the restore again"));
        }
        print(context, "restored", &archive, &self.target, &report?)
    }
}

impl ExportArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let extract = self.part.extract()?;
        let Some(path) = self.out.as_deref().filter(|path| path.as_os_str() != "-") else {
            if io::stdout().is_terminal() {
                return Err(usage(
                    "a tar archive is not for a terminal; redirect it, or pass --out",
                ));
            }
            let archive = shortfall::open(&self.which, context).await?;
            let progress = ProgressDisplay::start("exporting", self.part.size(&archive));
            let mut archive = archive.on_event(progress.observer());
            let report = archive.export_tar(Stdout::widened(), &extract).await?;
            return sync_stdout().map(|()| (&report).into());
        };
        if path.symlink_metadata().is_ok() {
            bail!("{} exists; remove it, or choose another name", shown(path));
        }
        let unwritable =
            |error: io::Error| anyhow!("cannot write {}: {}", shown(path), error.kind());
        // The archive gets its name only when it is whole.
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let folder = folder.unwrap_or(".".as_ref());
        let file = NamedTempFile::new_in(folder).map_err(unwritable)?;
        let archive = shortfall::open(&self.which, context).await?;
        let progress = ProgressDisplay::start("exporting", self.part.size(&archive));
        let mut archive = archive.on_event(progress.observer());
        let report = archive.export_tar(file.as_file().try_clone()?, &extract).await?;
        let unsynced = |error: Errno| anyhow!("cannot sync {}: {error}", shown(path));
        sync(&file).map_err(unsynced)?;
        let file = file.persist_noclobber(path).map_err(|failed| unwritable(failed.error))?;
        // A folder that is writable but not readable cannot be opened, so its whole file system is
        // synced.
        File::open(folder).map_or_else(|_| rustix::fs::syncfs(file), sync).map_err(unsynced)?;
        drop(progress);
        print(context, "exported", &archive, path, &report)
    }
}

/// Syncs the file or disk that standard output was redirected to, if it was.
fn sync_stdout() -> Result<()> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(io::stdout())?.st_mode);
    if matches!(kind, FileType::RegularFile | FileType::BlockDevice) {
        sync(io::stdout()).map_err(|error| anyhow!("cannot sync the output: {error}"))?;
    }
    Ok(())
}

/// Syncs `file`, and succeeds if its file system does not support that.
fn sync(file: impl AsFd) -> rustix::io::Result<()> {
    rustix::fs::fsync(file).or_else(|error| if error == Errno::INVAL { Ok(()) } else { Err(error) })
}

fn print(
    context: &CommandContext,
    done: &str,
    archive: &Archive,
    target: &Path,
    report: &Report,
) -> Result<CommandOutcome> {
    let snapshot = archive.snapshot();
    let text = format!("{done} {} to {}: {}", snapshot.id, shown(target), summary(report));
    context.print.result(json::with_report(json::snapshot(snapshot), report), text)?;
    Ok(report.into())
}
