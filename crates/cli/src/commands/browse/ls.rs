//! The `ls` command.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;

use super::{Gaps, entry_json, line, open_at};
use crate::{
    commands::{select::SnapshotChoice, shortfall},
    context::CommandContext,
    exit::CommandOutcome,
};

#[derive(Debug, Args)]
pub(crate) struct LsArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// List only this path and what is under it
    path: Option<PathBuf>,
    /// Also show mode, owner, size, time and link targets
    #[arg(long, short)]
    long: bool,
    /// Do not descend into folders
    #[arg(long)]
    shallow: bool,
}

impl LsArgs {
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let (mut archive, path) = open_at(&self.which, self.path, context).await?;
        let lacking = shortfall::name_all("", &archive.unsaved_at(&path).await?);
        let mut entries = match self.shallow {
            true => archive.children(path).await?,
            false => archive.list(path).await?,
        };
        let (mut listing, mut gaps, mut is_empty) =
            (context.print.listing(), Gaps::default(), true);
        while let Some(entry) = gaps.pass("", async || entries.next().await).await? {
            listing.item(|| entry_json(&entry), || line(&entry, self.long))?;
            is_empty = false;
        }
        if is_empty && gaps.outcome() == CommandOutcome::Partial {
            bail!("nothing could be listed; try another snapshot");
        }
        listing.finish().map(|()| gaps.outcome().and(lacking))
    }
}
