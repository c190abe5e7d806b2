//! What the commands that read a snapshot say about one that is incomplete or damaged.

use std::collections::HashMap;

use anyhow::Result;
use sealstore_agent::{Archive, Problem, escape};
use sealstore_client::{Client, Snapshot, SnapshotQuery};

use super::select::{SnapshotChoice, is_before};
use crate::{
    context::CommandContext,
    exit::CommandOutcome,
    output::{local_time, logging},
};

/// Opens the snapshot, and warns if it is incomplete or damaged.
pub(super) async fn open(which: &SnapshotChoice, context: &CommandContext) -> Result<Archive> {
    open_with(which, context, &context.client_for_restore().await?).await
}

pub(super) async fn open_with(
    which: &SnapshotChoice,
    context: &CommandContext,
    client: &Client,
) -> Result<Archive> {
    let archive = which.open_with(context, client).await?;
    if flaw(archive.snapshot()).is_some() {
        // The list is only needed for the warning's advice, so a failure to get it must not stop a
        // restore.
        let namesakes = SnapshotQuery::named([&archive.snapshot().name]);
        let mut all = client.snapshots_matching(&namesakes).await.unwrap_or_default();
        all.retain(|it| is_before(it, which.before));
        warn([archive.snapshot()], &all);
    }
    Ok(archive)
}

/// Warns of each incomplete or damaged snapshot in `shown`, and suggests the newest whole one of
/// that name in `all`.
pub(super) fn warn<'a>(shown: impl IntoIterator<Item = &'a Snapshot>, all: &[Snapshot]) {
    let newest_whole: HashMap<_, _> =
        all.iter().filter(|it| flaw(it).is_none()).map(|it| (&it.name, it)).collect();
    for snapshot in shown {
        let Some(state) = flaw(snapshot) else { continue };
        let advice = newest_whole.get(&snapshot.name).map_or_else(String::new, |it| {
            format!("; the newest complete one is {}, of {}", it.id, local_time(it.time))
        });
        let (id, name) = (snapshot.id, escape(&snapshot.name));
        logging::warning(format!("the snapshot {id} of {name} is {state}{advice}"));
    }
}

/// The outcome of offering all of `snapshots` to a reader.
pub(super) fn outcome<'a>(snapshots: impl IntoIterator<Item = &'a Snapshot>) -> CommandOutcome {
    if snapshots.into_iter().any(|it| flaw(it).is_some()) {
        CommandOutcome::Partial
    } else {
        CommandOutcome::Done
    }
}

fn flaw(snapshot: &Snapshot) -> Option<&'static str> {
    match (snapshot.incomplete, snapshot.damaged) {
        (true, true) => Some("incomplete and damaged"),
        (true, false) => Some("incomplete"),
        (false, true) => Some("damaged"),
        (false, false) => None,
    }
}

/// Warns of each entry that the backup did not save. Every warning starts with `lead`.
pub(super) fn name_all(lead: &str, unsaved: &[Problem]) -> CommandOutcome {
    unsaved.iter().for_each(|problem| logging::warning(format!("{lead}{problem}")));
    if unsaved.is_empty() { CommandOutcome::Done } else { CommandOutcome::Partial }
}
