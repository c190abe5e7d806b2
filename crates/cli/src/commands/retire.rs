//! The `retire` command.

use anyhow::{Result, bail};
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::escape;
use sealstore_client::Error;
use serde_json::json;

use crate::{context::CommandContext, output::logging};

#[derive(Debug, Args)]
pub(crate) struct RetireArgs {
    /// The job as `status --all-jobs` shows it, or the name of one of its snapshots
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    job: String,
}

impl RetireArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let name = escape(&self.job);
        match context.client().await?.retire(&self.job).await {
            Err(Error::SnapshotNotFound) => bail!(
                "this tenant has no job called '{name}'; `sealstore status --all-jobs` lists them, and the owner picks a tenant with --tenant"
            ),
            retired => retired?,
        }
        let object = json!({ "name": self.job, "retired": true });
        context.print.result(object, format!("retired the job {name}"))?;
        logging::note("Its snapshots stay. `status` watches it again once it makes another.");
        Ok(())
    }
}
