//! The `cat` command.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use sealstore_agent::{Archive, Entry, Error, Kind, ProblemKind, TreePath};

use super::sync_stdout;
use crate::{
    commands::{select::SnapshotChoice, shortfall},
    context::CommandContext,
    exit::CommandOutcome,
    options::values::Size,
    output::{self, progress::ProgressDisplay, stdout::Stdout},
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

impl CatArgs {
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let mut archive = shortfall::open(&self.which, context).await?;
        let path = match &self.path {
            Some(pasted) => Some(archive.resolve(pasted).await?),
            None => None,
        };
        // With no path, the one file that the snapshot has may not be the one that was meant.
        let mut unsaved = archive.unsaved_at(path.clone().unwrap_or_default()).await?;
        unsaved.retain(|problem| problem.kind != ProblemKind::Metadata);
        let outcome = shortfall::name_all("", &unsaved);
        self.write(archive, path).await?;
        sync_stdout().map(|()| outcome)
    }

    async fn write(&self, mut archive: Archive, path: Option<TreePath>) -> Result<()> {
        let file = match path {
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
