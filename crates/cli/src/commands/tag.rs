//! The `tag` command.

use anyhow::Result;

use crate::{context::CommandContext, exit::CommandOutcome};

#[derive(Debug, clap::Args)]
pub(crate) struct TagArgs {}

impl TagArgs {
    pub(super) async fn run(self, _context: &CommandContext) -> Result<CommandOutcome> {
        anyhow::bail!("this command is not built yet")
    }
}
