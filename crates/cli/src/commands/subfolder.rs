//! `SNAPSHOT:FOLDER`, which names a snapshot and a folder in it.

use anyhow::Result;
use sealstore_agent::{Archive, Error};
use sealstore_client::Client;

use super::{
    select::{SnapshotChoice, exists},
    shortfall,
};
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
    let text = &which.snapshot;
    let Some((snapshot, folder)) = split(client, text).await? else { return Err(error) };
    if exists(client, text).await? {
        return Err(error);
    }
    let which = SnapshotChoice { snapshot: snapshot.into(), before: which.before };
    Ok((shortfall::open_with(&which, context, client).await?, Some(folder)))
}

/// Splits `text` after the longest name or id that it begins with.
pub(super) async fn split<'a>(
    client: &Client,
    text: &'a str,
) -> Result<Option<(&'a str, &'a str)>> {
    for (at, _) in text.rmatch_indices(':').filter(|(at, _)| *at > 0) {
        if exists(client, &text[..at]).await? {
            return Ok(Some((&text[..at], &text[at + 1..])));
        }
    }
    Ok(None)
}
