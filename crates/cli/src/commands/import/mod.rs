//! The `import` commands.

mod access;
mod restic;
mod selection;

use anyhow::Result;

use crate::{context::CommandContext, exit::CommandOutcome};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum ImportCommand {
    /// Import the snapshots of a restic repository
    Restic(restic::ResticArgs),
}

impl ImportCommand {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let Self::Restic(command) = self;
        command.run(context).await
    }
}
