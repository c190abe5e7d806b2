//! `SNAPSHOT:FOLDER`, which names a snapshot and a folder in it.

use anyhow::Result;
use sealstore_agent::{Archive, Error};
use sealstore_client::{Client, Snapshot};

use super::{select::SnapshotChoice, shortfall};
use crate::context::CommandContext;

/// Opens the snapshot, and also returns the folder if `which` names one.
///
/// Names such as `host:/etc` have colons too, so the whole text is tried as a name first.
pub(super) async fn open<'a>(
    which: &'a SnapshotChoice,
    context: &CommandContext,
    client: &Client,
) -> Result<(Archive, Option<&'a str>)> {
    let error = match shortfall::open_with(which, context, client).await {
        Ok(archive) => return Ok((archive, None)),
        Err(error) => error,
    };
    if !which.snapshot.contains(':') || error.downcast_ref().is_some_and(Error::is_transient) {
        return Err(error);
    }
    let all = client.snapshots().await?;
    let text = &which.snapshot;
    let Some((snapshot, folder)) = split(text, &all).filter(|_| !exists(text, &all)) else {
        return Err(error);
    };
    let which = SnapshotChoice { snapshot: snapshot.into(), before: which.before };
    Ok((shortfall::open_with(&which, context, client).await?, Some(folder)))
}

/// Splits `text` after the longest name or id that it begins with.
pub(super) fn split<'a>(text: &'a str, all: &[Snapshot]) -> Option<(&'a str, &'a str)> {
    let mut splits = text.rmatch_indices(':').map(|(at, _)| (&text[..at], &text[at + 1..]));
    splits.find(|(name, _)| !name.is_empty() && exists(name, all))
}

fn exists(name: &str, all: &[Snapshot]) -> bool {
    !matches!(SnapshotChoice { snapshot: name.into(), before: None }.find(all), Ok(None))
}
