//! `snapshots`.

use anyhow::Result;
use clap::Args;
use sealstore_agent::escape;
use sealstore_client::Snapshot;

use super::select::Many;
use crate::{
    context::Context,
    output::{headed_table, joined, json, local_time, log, size},
};

#[derive(Debug, Args)]
pub(crate) struct Snapshots {
    #[command(flatten)]
    which: Many,
}

impl Snapshots {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        let snapshots = self.which.list(&context.client().await?).await?;
        if snapshots.is_empty() && !context.print.is_json {
            log::note("No snapshots.");
        }
        let row = |snapshot: &Snapshot| {
            [
                short_id(snapshot),
                local_time(snapshot.time),
                format!("{:>10}", size(snapshot.size)),
                escape(&snapshot.name).to_string(),
                joined(snapshot.tags.iter().map(escape)),
            ]
        };
        let headings = ["ID", "TIME", "      SIZE", "NAME", "TAGS"];
        let text = headed_table(headings, snapshots.iter().map(row));
        context.print.result(snapshots.iter().map(json::snapshot).collect(), text)
    }
}

/// Enough digits to be unique among a million snapshots, all but surely.
pub(super) fn short_id(snapshot: &Snapshot) -> String {
    format!("{:.12}", snapshot.id)
}
