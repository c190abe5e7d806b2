//! The `pin` and `unpin` commands.

use std::collections::HashSet;

use anyhow::{Result, bail};
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_client::{Error, Snapshot};

use super::{
    forget::{described, named},
    select::{Picker, SnapshotFilter},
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
        let all = self.which.list_named(&client, &self.snapshots).await?;
        let ids: Vec<_> =
            named(&self.which, &self.snapshots, &all)?.iter().map(|it| it.id).collect();
        client.pin(&ids).await?;
        // Only the daemon knows whose pin each has now.
        let mut pinned = client.snapshots_matching(&self.which.query(&self.snapshots)).await?;
        let chosen: HashSet<_> = ids.iter().collect();
        pinned.retain(|snapshot| chosen.contains(&snapshot.id));
        print(context, &pinned)?;
        logging::note(format!("Pinned {}.", count(ids.len() as u64, "snapshot")));
        Ok(CommandOutcome::Done)
    }
}

impl UnpinArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let client = context.client().await?;
        let all = self.which.list_named(&client, &self.snapshots).await?;
        let pinned: Vec<_> = all.iter().filter(|it| it.pinned).cloned().collect();
        let (pinned, all) = (Picker::new(&pinned), Picker::new(&all));
        let (mut chosen, mut seen) = (Vec::<Snapshot>::new(), HashSet::new());
        for one in self.snapshots.iter().map(|text| self.which.one(text)) {
            match pinned.find(&one)? {
                Some(found) => chosen.extend(seen.insert(found.id).then(|| found.clone())),
                None => logging::note(format!("{} has no pin.", described(all.pick(&one)?))),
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
