//! What the commands that read a snapshot say about one that is incomplete or damaged.

use std::collections::HashMap;

use anyhow::Result;
use sealstore_agent::{Archive, Problem, escape};
use sealstore_client::{Client, Snapshot};

use super::select::{One, is_before};
use crate::{
    context::Context,
    exit::Outcome,
    output::{local_time, log},
};

/// Opens the snapshot, and warns if it falls short.
pub(super) async fn open(which: &One, context: &Context) -> Result<Archive> {
    open_with(which, context, &context.client_for_restore().await?).await
}

pub(super) async fn open_with(which: &One, context: &Context, client: &Client) -> Result<Archive> {
    let archive = which.open_with(context, client).await?;
    if flaw(archive.snapshot()).is_some() {
        // The list only serves the advice, and must not stand in the way of a restore.
        let mut all = client.snapshots().await.unwrap_or_default();
        all.retain(|it| is_before(it, which.before));
        warn([archive.snapshot()], &all);
    }
    Ok(archive)
}

/// Names each of `shown` that falls short, and the newest of its name in `all` that does not.
pub(super) fn warn<'a>(shown: impl IntoIterator<Item = &'a Snapshot>, all: &[Snapshot]) {
    let newest_whole: HashMap<_, _> =
        all.iter().filter(|it| flaw(it).is_none()).map(|it| (&it.name, it)).collect();
    for snapshot in shown {
        let Some(state) = flaw(snapshot) else { continue };
        let advice = newest_whole.get(&snapshot.name).map_or_else(String::new, |it| {
            format!("; the newest complete one is {}, of {}", it.id, local_time(it.time))
        });
        let (id, name) = (snapshot.id, escape(&snapshot.name));
        log::warning(format!("the snapshot {id} of {name} is {state}{advice}"));
    }
}

/// The outcome of offering all of `snapshots` to a reader.
pub(super) fn outcome<'a>(snapshots: impl IntoIterator<Item = &'a Snapshot>) -> Outcome {
    if snapshots.into_iter().any(|it| flaw(it).is_some()) {
        Outcome::Partial
    } else {
        Outcome::Done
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

/// Names what a snapshot lacks of the part that was asked for, each after `lead`.
pub(super) fn name_all(lead: &str, unsaved: &[Problem]) -> Outcome {
    unsaved.iter().for_each(|problem| log::warning(format!("{lead}{problem}")));
    if unsaved.is_empty() { Outcome::Done } else { Outcome::Partial }
}
