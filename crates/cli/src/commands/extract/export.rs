//! The `export` command.

use std::{
    fs::File,
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Result, anyhow, bail};
use clap::{
    Args,
    builder::{PathBufValueParser, TypedValueParser},
};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::{
    part::{self, PartFlags},
    size_and_state, sync, sync_stdout,
};
use crate::{
    commands::select::SnapshotChoice,
    context::CommandContext,
    exit::{CommandOutcome, usage},
    options::values,
    output::{json, progress::ProgressDisplay, shown, stdout::Stdout},
};

#[derive(Debug, Args)]
pub(crate) struct ExportArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// Write this new file instead of standard output
    #[arg(long, value_name = "FILE")]
    #[arg(value_parser = PathBufValueParser::new().try_map(values::local_target))]
    out: Option<PathBuf>,
    #[command(flatten)]
    part: PartFlags,
}

impl ExportArgs {
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let Some(path) = self.out.as_deref().filter(|path| path.as_os_str() != "-") else {
            if io::stdout().is_terminal() {
                return Err(usage(
                    "a tar archive is not for a terminal; redirect it, or pass --out",
                ));
            }
            let (archive, extract) = self.part.open(&self.which, context, false).await?;
            let progress = ProgressDisplay::start("exporting", part::size(&archive, &extract));
            let mut archive = archive.on_event(progress.observer());
            let report =
                archive.export_tar(Stdout::widened(), &extract).await.map_err(part::explain)?;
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
        let (archive, extract) = self.part.open(&self.which, context, false).await?;
        let progress = ProgressDisplay::start("exporting", part::size(&archive, &extract));
        let mut archive = archive.on_event(progress.observer());
        let report = archive
            .export_tar(file.as_file().try_clone()?, &extract)
            .await
            .map_err(part::explain)?;
        let unsynced = |error: Errno| anyhow!("cannot sync {}: {error}", shown(path));
        sync(&file).map_err(unsynced)?;
        let file = file.persist_noclobber(path).map_err(|failed| unwritable(failed.error))?;
        // A folder that is writable but not readable cannot be opened, so its whole file system is
        // synced.
        File::open(folder).map_or_else(|_| rustix::fs::syncfs(file), sync).map_err(unsynced)?;
        drop(progress);
        let snapshot = archive.snapshot();
        let text =
            format!("exported {} to {}: {}", snapshot.id, shown(path), size_and_state(&report));
        context.print.result(json::with_report(json::snapshot(snapshot), &report), text)?;
        Ok((&report).into())
    }
}
