//! `cat`, `restore` and `export`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use sealstore_agent::{Archive, Entry, Error, Extract, Kind, Patterns, Report};
use tempfile::NamedTempFile;

use super::{backup::summary, select::One};
use crate::{
    context::Context,
    exit::{Outcome, usage},
    options::values::Size,
    output::{self, json, progress::Progress, shown, stdout::Stdout},
};

/// How much of a range is held in memory at a time.
const RANGE_STEP: u64 = 16 << 20;

#[derive(Debug, Args)]
pub(crate) struct Cat {
    #[command(flatten)]
    which: One,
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
pub(crate) struct Restore {
    #[command(flatten)]
    which: One,
    /// The folder to restore under, which is made if it is missing
    target: PathBuf,
    #[command(flatten)]
    part: Part,
}

#[derive(Debug, Args)]
pub(crate) struct Export {
    #[command(flatten)]
    which: One,
    /// Write this new file instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    part: Part,
}

#[derive(Debug, Args)]
struct Part {
    /// Take only what matches this pattern, and all under it
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
}

impl Part {
    fn extract(&self) -> Result<Extract> {
        Ok(Extract::new().include(Patterns::new(&self.include).map_err(usage)?))
    }

    fn size(&self, archive: &Archive) -> Option<u64> {
        self.include.is_empty().then_some(archive.snapshot().size)
    }
}

impl Cat {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let mut archive = self.which.open(context).await?;
        let file = match &self.path {
            Some(path) => archive.entry(path).await?,
            None => only_file(&mut archive).await?,
        };
        let out = Stdout::widened();
        if self.offset.is_none() && self.length.is_none() {
            let progress = Progress::beside_output("reading", Some(file.size));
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

impl Restore {
    pub(super) async fn run(self, context: &Context) -> Result<Outcome> {
        let extract = self.part.extract()?;
        let archive = self.which.open(context).await?;
        let progress = Progress::start("restoring", self.part.size(&archive));
        let mut archive = archive.on_event(progress.observer());
        let report = archive.restore(&self.target, &extract).await?;
        drop(progress);
        print(context, "restored", &archive, &self.target, &report)
    }
}

impl Export {
    pub(super) async fn run(self, context: &Context) -> Result<Outcome> {
        let extract = self.part.extract()?;
        let Some(path) = self.out.as_deref().filter(|path| path.as_os_str() != "-") else {
            if io::stdout().is_terminal() {
                return Err(usage(
                    "a tar archive is not for a terminal; redirect it, or pass --out",
                ));
            }
            let archive = self.which.open(context).await?;
            let progress = Progress::start("exporting", self.part.size(&archive));
            let mut archive = archive.on_event(progress.observer());
            return Ok((&archive.export_tar(Stdout::widened(), &extract).await?).into());
        };
        if path.symlink_metadata().is_ok() {
            bail!("{} exists; remove it, or choose another name", shown(path));
        }
        let unwritable =
            |error: io::Error| anyhow!("cannot write {}: {}", shown(path), error.kind());
        // The archive gets its name only when it is whole.
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        let file = NamedTempFile::new_in(folder.unwrap_or(".".as_ref())).map_err(unwritable)?;
        let archive = self.which.open(context).await?;
        let progress = Progress::start("exporting", self.part.size(&archive));
        let mut archive = archive.on_event(progress.observer());
        let report = archive.export_tar(file.as_file().try_clone()?, &extract).await?;
        file.as_file().sync_all().map_err(unwritable)?;
        file.persist_noclobber(path).map_err(|failed| unwritable(failed.error))?;
        drop(progress);
        print(context, "exported", &archive, path, &report)
    }
}

fn print(
    context: &Context,
    done: &str,
    archive: &Archive,
    target: &Path,
    report: &Report,
) -> Result<Outcome> {
    let snapshot = archive.snapshot();
    let text = format!("{done} {} to {}: {}", snapshot.id, shown(target), summary(report));
    context.print.result(json::with_report(json::snapshot(snapshot), report), text)?;
    Ok(report.into())
}
