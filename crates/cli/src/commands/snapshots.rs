//! The `snapshots` command.

use anyhow::Result;
use clap::Args;
use sealstore_agent::escape;
use sealstore_client::{Snapshot, SnapshotState};

use super::select::SnapshotFilter;
use crate::{
    context::CommandContext,
    output::{headed_table, joined, json, local_time, logging, size},
};

#[derive(Debug, Args)]
pub(crate) struct SnapshotsArgs {
    #[command(flatten)]
    which: SnapshotFilter,
    /// List instead the forgotten snapshots that `unforget` can bring back
    #[arg(long)]
    forgotten: bool,
}

impl SnapshotsArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let client = context.client().await?;
        let snapshots = match self.forgotten {
            true => self.which.among(client.forgotten_snapshots().await?),
            false => self.which.list(&client).await?,
        };
        if snapshots.is_empty() && !context.print.is_json {
            logging::note("No snapshots.");
        }
        let row = |snapshot: &Snapshot| {
            [
                short_id(snapshot),
                local_time(snapshot.time),
                format!("{:>10}", size(snapshot.size)),
                escape(&snapshot.name).to_string(),
                joined(snapshot.tags.iter().map(escape)),
                snapshot.undo_until.map(local_time).unwrap_or_default(),
                shortfall(snapshot),
            ]
        };
        let headings = [
            "ID",
            "TIME",
            "      SIZE",
            "NAME",
            "TAGS",
            if self.forgotten { "KEPT UNTIL" } else { "" },
            if snapshots.iter().all(|it| shortfall(it).is_empty()) { "" } else { "STATE" },
        ];
        let text = headed_table(headings, snapshots.iter().map(row));
        context.print.result(snapshots.iter().map(json::snapshot).collect(), text)
    }
}

/// Shortens the id to enough digits to be almost certainly unique among a million snapshots.
pub(super) fn short_id(snapshot: &Snapshot) -> String {
    format!("{:.12}", snapshot.id)
}

/// A row that says which snapshot a command has acted on.
pub(super) fn brief_row(snapshot: &Snapshot) -> [String; 4] {
    let name = escape(&snapshot.name).to_string();
    [short_id(snapshot), local_time(snapshot.time), name, shortfall(snapshot)]
}

/// The snapshot's state, or nothing if it is complete, so that the others stand out in a listing.
pub(super) fn shortfall(snapshot: &Snapshot) -> String {
    match snapshot.state() {
        SnapshotState::Complete => String::new(),
        state => state.to_string(),
    }
}
