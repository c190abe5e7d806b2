//! The `snapshots` command.

use anyhow::Result;
use clap::Args;
use sealstore_agent::escape;
use sealstore_client::{Snapshot, SnapshotState};

use super::{
    all_tenants::{self, TenantScope},
    select::SnapshotFilter,
};
use crate::{
    context::CommandContext,
    output::{headed_table, joined, json, local_time, logging, size},
};

/// A snapshot, with its tenant if those of all tenants are listed.
type Listed = (Option<String>, Snapshot);

#[derive(Debug, Args)]
pub(crate) struct SnapshotsArgs {
    #[command(flatten)]
    which: SnapshotFilter,
    #[command(flatten)]
    tenants: TenantScope,
    /// List instead the forgotten snapshots that `unforget` can bring back
    #[arg(long)]
    forgotten: bool,
}

impl SnapshotsArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let mut listed = Vec::new();
        for tenant in self.tenants.names(context).await? {
            let client = all_tenants::client(context, tenant.as_deref()).await?;
            let snapshots = match self.forgotten {
                true => self.which.among(client.forgotten_snapshots().await?),
                false => self.which.list(&client).await?,
            };
            let is_mentioned = self.tenants.mention_others(context, &client).await;
            if snapshots.is_empty() && tenant.is_none() && !is_mentioned && !context.print.is_json {
                logging::note("No snapshots.");
            }
            listed.extend(snapshots.into_iter().map(|snapshot| (tenant.clone(), snapshot)));
        }
        let object = |(tenant, snapshot): &Listed| {
            all_tenants::with_tenant(json::snapshot(snapshot), tenant.as_deref())
        };
        context.print.result(listed.iter().map(object).collect(), self.table(&listed))
    }

    fn table(&self, listed: &[Listed]) -> String {
        let state = |snapshot: &Snapshot| {
            let shortfall = shortfall(snapshot);
            let marks = [
                (!shortfall.is_empty(), &*shortfall),
                (snapshot.pinned, "pinned"),
                (snapshot.rewritten.is_some(), "rewritten"),
                (snapshot.replaced, "replaced"),
            ];
            joined(marks.into_iter().filter(|mark| mark.0).map(|mark| mark.1))
        };
        let row = |(tenant, snapshot): &Listed| {
            [
                short_id(snapshot),
                local_time(snapshot.time),
                format!("{:>10}", size(snapshot.size)),
                format!("{:>10}", snapshot.added.map_or("-".into(), size)),
                tenant.iter().map(|name| escape(name).to_string()).collect(),
                escape(&snapshot.name).to_string(),
                joined(snapshot.tags.iter().map(escape)),
                snapshot.undo_until.map(local_time).unwrap_or_default(),
                state(snapshot),
            ]
        };
        let headings = [
            "ID",
            "TIME",
            "      SIZE",
            "     ADDED",
            if self.tenants.all_tenants { "TENANT" } else { "" },
            "NAME",
            "TAGS",
            if self.forgotten { "KEPT UNTIL" } else { "" },
            if listed.iter().all(|(_, it)| state(it).is_empty()) { "" } else { "STATE" },
        ];
        headed_table(headings, listed.iter().map(row))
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
