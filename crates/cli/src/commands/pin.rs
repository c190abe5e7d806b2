//! The `pin` and `unpin` commands.

use anyhow::{Result, bail};
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_client::{Error, Snapshot};

use super::{
    forget::{described, named},
    select::SnapshotFilter,
    snapshots::brief_row,
};
use crate::{
    context::CommandContext,
    exit::CommandOutcome,
    output::{count, json, logging, table},
};

#[derive(Debug, Args)]
pub(crate) struct PinArgs {
    /// Names, each meaning the newest of that name; or ids, of 8 or more digits
    #[arg(value_name = "SNAPSHOT", required = true, value_parser = NonEmptyStringValueParser::new())]
    snapshots: Vec<String>,
    #[command(flatten)]
    which: SnapshotFilter,
}

#[derive(Debug, Args)]
pub(crate) struct UnpinArgs {
    /// Names, each meaning the newest pinned of that name; or ids, of 8 or more digits
    #[arg(value_name = "SNAPSHOT", required = true, value_parser = NonEmptyStringValueParser::new())]
    snapshots: Vec<String>,
    #[command(flatten)]
    which: SnapshotFilter,
}

impl PinArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let client = context.client().await?;
        let all = self.which.list(&client).await?;
        let ids: Vec<_> =
            named(&self.which, &self.snapshots, &all)?.iter().map(|it| it.id).collect();
        client.pin(&ids).await?;
        // Only the daemon knows whose pin each has now.
        let mut pinned = client.snapshots().await?;
        pinned.retain(|snapshot| ids.contains(&snapshot.id));
        print(context, &pinned)?;
        logging::note(format!("Pinned {}.", count(ids.len() as u64, "snapshot")));
        Ok(CommandOutcome::Done)
    }
}

impl UnpinArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let client = context.client().await?;
        let all = self.which.list(&client).await?;
        let pinned: Vec<_> = all.iter().filter(|it| it.pinned).cloned().collect();
        let mut chosen = Vec::<Snapshot>::new();
        for one in self.snapshots.iter().map(|text| self.which.one(text)) {
            match one.find(&pinned)? {
                Some(found) if chosen.contains(found) => {}
                Some(found) => chosen.push(found.clone()),
                None => logging::note(format!("{} has no pin.", described(one.among(&all)?))),
            }
        }
        let unpinned = client.unpin(&chosen.iter().map(|it| it.id).collect::<Vec<_>>()).await;
        if let Err(Error::PinnedByOwner) = unpinned
            && let Some(owners) = chosen.iter().find(|it| it.pinned_by_owner)
        {
            bail!("the owner has pinned {}, so only the owner can unpin it", described(owners));
        }
        unpinned?;
        chosen.iter_mut().for_each(|it| (it.pinned, it.pinned_by_owner) = (false, false));
        print(context, &chosen)?;
        logging::note(format!("Unpinned {}.", count(chosen.len() as u64, "snapshot")));
        Ok(CommandOutcome::Done)
    }
}

fn print(context: &CommandContext, snapshots: &[Snapshot]) -> Result<()> {
    let objects = snapshots.iter().map(json::snapshot).collect();
    context.print.result(objects, table(snapshots.iter().map(brief_row)))
}
