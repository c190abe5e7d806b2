//! `mount`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::select::Many;
use crate::{
    context::Context,
    interrupt,
    output::{log, shown},
};

#[derive(Debug, Args)]
#[command(allow_missing_positional = true)]
pub(crate) struct Mount {
    /// Mount only this snapshot; otherwise each is a folder called TIME_ID_NAME
    #[arg(conflicts_with_all = ["name", "tag"])]
    snapshot: Option<String>,
    /// The folder to mount on
    dir: PathBuf,
    #[command(flatten)]
    which: Many,
}

impl Mount {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let mut mount = interrupt::cancels(self.mount(context)).await?;
        log::note(format!("Mounted on {}. Press Ctrl-C to unmount.", shown(&self.dir)));
        tokio::select! {
            unmounted = mount.unmounted() => Ok(unmounted?),
            () = interrupt::wait() => Ok(mount.unmount()?),
        }
    }

    async fn mount(&self, context: &Context) -> Result<sealstore_agent::Mount> {
        if let Some(text) = &self.snapshot {
            return Ok(self.which.one(text).open(context).await?.mount(&self.dir).await?);
        }
        let client = context.client().await?;
        let snapshots = self.which.list(&client).await?;
        Ok(sealstore_agent::Mount::all(&client, snapshots, &self.dir).await?)
    }
}
