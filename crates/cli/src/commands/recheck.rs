//! Runs a check beside a writer, and tells real damage from the effects of that writer's work.
//!
//! Such a check may look for an object that `gc` has deleted since the check began, or for the
//! spare of a log entry that is being written. A later check does not, so only what two of them
//! find is reported.

use std::{
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use anyhow::{Result, bail};
use sealstore_client::{CheckReport, Client, Damage, Error, ObjectState};
use sealstore_server::Mode;

use super::findings::Findings;
use crate::{context::CommandContext, output::progress::ProgressDisplay};

const ATTEMPTS: usize = 10;
const MAX_DOUBTS: usize = 1 << 16;

/// How a check ended, and what it found until then.
pub(super) type CheckAttempt = (Result<CheckReport, Error>, Findings);

/// Checks `share` of the data, and again if a writer has got in the way.
pub(super) async fn check(context: &CommandContext, share: f64) -> Result<CheckAttempt> {
    let client = context.client().await?;
    let once = async |share| once(&client, share, context.options.tenant.is_some()).await;
    if context.daemon().await.is_none_or(|daemon| daemon.mode() == Mode::Normal) {
        return Ok(once(share).await.0);
    }
    for _ in 0..ATTEMPTS {
        let (checked, doubts) = once(share).await;
        // A second check of only the metadata is enough to see whether the same objects are still
        // missing.
        if doubts.0.is_empty() || doubts.are_among(&once(0.0).await.1) {
            return Ok(checked);
        }
    }
    bail!("the store's writer kept deleting what this check read; run it with --server, or later")
}

async fn once(client: &Client, share: f64, is_for_tenant: bool) -> (CheckAttempt, Doubts) {
    let (mut found, mut doubts) = (Findings::default(), Doubts::default());
    let check = client.check().share(share).only_own_tenant(is_for_tenant);
    let note = |damage| {
        doubts.note(&damage);
        found.add(damage)
    };
    let report = check.on_progress(ProgressDisplay::of_upkeep()).on_damage(note).await;
    if matches!(report, Err(Error::Damaged | Error::LogDamaged | Error::Conflict)) {
        doubts.add(UNREADABLE_LOG);
    }
    ((report, found), doubts)
}

/// Stands for a log that could not be read to its end. No sample leaves it out.
const UNREADABLE_LOG: u64 = 0;

/// Hashes of the names of the objects that a writer could have made look damaged. If there are very
/// many, the least hashes are a sample that two checks share.
#[derive(Default)]
struct Doubts(BTreeSet<u64>);

impl Doubts {
    fn note(&mut self, damage: &Damage) {
        // A container is written atomically, so a writer cannot be the reason why one exists but is
        // unsound.
        if let Damage::Object(object) = damage
            && (object.state == ObjectState::Missing
                || !["container", "stripe"].iter().any(|kind| object.name.starts_with(kind)))
        {
            self.add(BuildHasherDefault::<DefaultHasher>::default().hash_one(&object.name));
        }
    }

    fn add(&mut self, hash: u64) {
        self.0.insert(hash);
        if self.0.len() > MAX_DOUBTS {
            self.0.pop_last();
        }
    }

    fn are_among(&self, others: &Self) -> bool {
        let end = others.0.last().filter(|_| others.0.len() == MAX_DOUBTS);
        self.0.range(..=*end.unwrap_or(&u64::MAX)).all(|hash| others.0.contains(hash))
    }
}
