//! Runs a check beside a writer, and tells real damage from the effects of that writer's work.
//!
//! Such a check may look for an object that `gc` has deleted since the check began, or for the
//! spare of a log entry that is being written. A later check does not, so only what two of them
//! find is reported.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use sealstore_client::{CheckReport, Client, Damage, Error, ObjectState};
use sealstore_server::Mode;

use crate::{context::CommandContext, output::progress::ProgressDisplay};

const ATTEMPTS: usize = 10;

/// How a check ended, and what it found until then.
pub(super) type CheckAttempt = (Result<CheckReport, Error>, Vec<Damage>);

/// Checks `share` of the data, and again if a writer has got in the way.
pub(super) async fn check(context: &CommandContext, share: f64) -> Result<CheckAttempt> {
    let client = context.client().await?;
    let once = async |share| once(&client, share, context.options.tenant.is_some()).await;
    if context.daemon().await.is_none_or(|daemon| daemon.mode() == Mode::Normal) {
        return Ok(once(share).await);
    }
    for _ in 0..ATTEMPTS {
        let checked = once(share).await;
        let doubtful = doubts(&checked);
        // A second check of only the metadata is enough to see whether the same objects are still
        // missing.
        if doubtful.is_empty() || doubtful.is_subset(&doubts(&once(0.0).await)) {
            return Ok(checked);
        }
    }
    bail!("the store's writer kept deleting what this check read; run it with --server, or later")
}

async fn once(client: &Client, share: f64, is_for_tenant: bool) -> CheckAttempt {
    let mut found = Vec::new();
    let check = client.check().share(share).only_own_tenant(is_for_tenant);
    let check = check.on_progress(ProgressDisplay::of_upkeep());
    (check.on_damage(|damage| found.push(damage)).await, found)
}

/// The objects that a writer could have made look damaged. `None` stands for a log that could not
/// be read to its end.
fn doubts((report, found): &CheckAttempt) -> BTreeSet<Option<String>> {
    let objects = found.iter().filter_map(|damage| match damage {
        Damage::Object(object) => Some(object),
        _ => None,
    });
    // A container is written atomically, so a writer cannot be the reason why one exists but is
    // unsound.
    let doubtful = objects.filter(|object| {
        object.state == ObjectState::Missing
            || !["container", "stripe"].iter().any(|kind| object.name.starts_with(kind))
    });
    let log =
        matches!(report, Err(Error::Damaged | Error::LogDamaged | Error::Conflict)).then_some(None);
    doubtful.map(|object| Some(object.name.clone())).chain(log).collect()
}
