//! The `pin` and `unpin` commands.

use anyhow::Result;

use crate::{context::CommandContext, exit::CommandOutcome};

#[derive(Debug, clap::Args)]
pub(crate) struct PinArgs {}

impl PinArgs {
    pub(super) async fn run(self, _context: &CommandContext) -> Result<CommandOutcome> {
        anyhow::bail!("this command is not built yet")
    }
}

#[derive(Debug, clap::Args)]
pub(crate) struct UnpinArgs {}

impl UnpinArgs {
    pub(super) async fn run(self, _context: &CommandContext) -> Result<CommandOutcome> {
        anyhow::bail!("this command is not built yet")
    }
}
