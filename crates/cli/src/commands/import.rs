//! The `import` commands.

use anyhow::Result;

use crate::{context::CommandContext, exit::CommandOutcome};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum ImportCommand {
    /// Import the snapshots of a restic repository
    Restic,
}

impl ImportCommand {
    pub(super) async fn run(self, _context: &CommandContext) -> Result<CommandOutcome> {
        anyhow::bail!("this command is not built yet")
    }
}
