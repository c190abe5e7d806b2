//! The `mount` command.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{select::SnapshotFilter, shortfall};
use crate::{
    context::CommandContext,
    exit::CommandOutcome,
    interrupt,
    output::{logging, shown},
};

#[derive(Debug, Args)]
#[command(allow_missing_positional = true)]
pub(crate) struct MountArgs {
    /// Mount only this snapshot; otherwise each is a folder called TIME_ID_NAME
    #[arg(conflicts_with_all = ["name", "tag"])]
    snapshot: Option<String>,
    /// The folder to mount on
    dir: PathBuf,
    #[command(flatten)]
    which: SnapshotFilter,
}

impl MountArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let (mut mount, outcome) = interrupt::cancels(self.mount(context)).await?;
        logging::note(format!("Mounted on {}. Press Ctrl-C to unmount.", shown(&self.dir)));
        tokio::select! {
            unmounted = mount.unmounted() => unmounted?,
            () = interrupt::wait() => mount.unmount()?,
        }
        Ok(outcome)
    }

    async fn mount(
        &self,
        context: &CommandContext,
    ) -> Result<(sealstore_agent::Mount, CommandOutcome)> {
        if let Some(text) = &self.snapshot {
            let mut archive = shortfall::open(&self.which.one(text), context).await?;
            shortfall::name_all("", &archive.unsaved_at("").await?);
            let outcome = shortfall::outcome([archive.snapshot()]);
            return Ok((archive.mount(&self.dir).await?, outcome));
        }
        let client = context.client().await?;
        let snapshots = self.which.list(&client).await?;
        shortfall::warn(&snapshots, &snapshots);
        let outcome = shortfall::outcome(&snapshots);
        Ok((sealstore_agent::Mount::all(&client, snapshots, &self.dir).await?, outcome))
    }
}
