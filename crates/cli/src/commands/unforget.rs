//! The `unforget` command.

use std::collections::HashSet;

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_client::Snapshot;

use super::{
    select::{Picker, SnapshotFilter},
    snapshots::brief_row,
};
use crate::{
    context::CommandContext,
    output::{count, json, logging, table},
};

#[derive(Debug, Args)]
pub(crate) struct UnforgetArgs {
    /// Names, each meaning the newest forgotten of that name; or ids, of 8 or more digits
    #[arg(value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
    #[arg(required_unless_present = "all")]
    snapshots: Vec<String>,
    /// Bring back all, or all that --name, --tag and --before select
    #[arg(long, conflicts_with = "snapshots")]
    all: bool,
    #[command(flatten)]
    which: SnapshotFilter,
}

impl UnforgetArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let client = context.client().await?;
        let query = self.which.query(&self.snapshots).forgotten(true);
        let mut forgotten = self.which.among(client.snapshots_matching(&query).await?);
        let is_skipped =
            |it: &mut Snapshot| it.replaced && (self.all || self.snapshots.contains(&it.name));
        let skipped = forgotten.extract_if(.., is_skipped).count();
        if skipped > 0 {
            logging::note(format!(
                "Skipping {} that a rewrite has replaced. Only its id brings one back, with all that was removed from it.",
                count(skipped as u64, "snapshot")
            ));
        }
        let mut chosen: Vec<&Snapshot> = forgotten.iter().filter(|_| self.all).collect();
        let (picker, mut seen) = (Picker::new(&forgotten), HashSet::new());
        for one in self.snapshots.iter().map(|text| self.which.one(text)) {
            let missing = || one.none_of("forgotten snapshot", "snapshots --forgotten");
            let snapshot = picker.find(&one)?.ok_or_else(missing)?;
            if seen.insert(snapshot.id) {
                chosen.push(snapshot);
            }
        }
        client.unforget(&chosen.iter().map(|snapshot| snapshot.id).collect::<Vec<_>>()).await?;
        let object = |snapshot: &&Snapshot| {
            let mut object = json::snapshot(snapshot);
            object["undo_until"].take();
            object["replaced"] = false.into();
            object
        };
        context.print.result(
            chosen.iter().map(object).collect(),
            table(chosen.iter().copied().map(brief_row)),
        )?;
        logging::note(format!("Brought back {}.", count(chosen.len() as u64, "snapshot")));
        Ok(())
    }
}
