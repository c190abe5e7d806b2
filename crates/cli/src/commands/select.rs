//! How commands pick snapshots.

use std::time::SystemTime;

use anyhow::{Result, anyhow};
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Archive, escape};
use sealstore_authority::tags;
use sealstore_client::{Client, Error, Selector, Snapshot};

use super::all_tenants;
use crate::{
    context::CommandContext,
    options::values,
    output::{local_time, progress::ProgressDisplay},
};

#[derive(Debug, Args)]
pub(super) struct SnapshotChoice {
    /// A name, which means the newest of that name; or the first 8 or more digits of an id
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub snapshot: String,
    /// Pick the newest snapshot before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub before: Option<SystemTime>,
}

impl SnapshotChoice {
    pub(super) async fn open_with(
        &self,
        context: &CommandContext,
        client: &Client,
    ) -> Result<Archive> {
        let observer = ProgressDisplay::default().observer();
        match Archive::open_with(client, self.selector(), context.retry(), observer).await {
            Err(sealstore_agent::Error::Client(Error::SnapshotNotFound)) => {
                // A text with a colon may still be found, as a snapshot and a folder.
                if !self.snapshot.contains(':') {
                    all_tenants::mention_others(context, client, "--tenant NAME").await;
                }
                Err(self.not_found())
            }
            opened => Ok(opened?),
        }
    }

    /// Picks as the daemon does, for an identity that may list but not read. `all` is oldest first.
    pub(super) fn among<'a>(&self, all: &'a [Snapshot]) -> Result<&'a Snapshot> {
        self.find(all)?.ok_or_else(|| self.not_found())
    }

    pub(super) fn find<'a>(&self, all: &'a [Snapshot]) -> Result<Option<&'a Snapshot>> {
        match self.selector().among(all) {
            Err(Error::SnapshotNotFound) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn selector(&self) -> Selector {
        self.before.into_iter().fold(Selector::from(&*self.snapshot), Selector::before)
    }

    fn not_found(&self) -> anyhow::Error {
        self.none_of("snapshot", "snapshots")
    }

    pub(super) fn none_of(&self, kind: &str, listing: &str) -> anyhow::Error {
        let when = self.before.map(|time| format!(" before {}", local_time(time)));
        let is_short_id = self.snapshot.len() < Selector::MIN_ID_DIGITS
            && self.snapshot.bytes().all(|digit| digit.is_ascii_hexdigit());
        let hint = match &*self.snapshot {
            "latest" => " (a snapshot's name stands for the latest of that name)",
            _ if is_short_id => ", and an id needs at least 8 digits",
            _ => "",
        };
        anyhow!(
            "no {kind}{} has the name or id '{}'{hint}; `sealstore {listing}` lists them",
            when.unwrap_or_default(),
            escape(&self.snapshot)
        )
    }
}

#[derive(Debug, Args)]
pub(super) struct SnapshotFilter {
    /// Only snapshots with one of these names
    #[arg(long)]
    pub name: Vec<String>,
    /// Only snapshots with all of these tags, such as a,b
    #[arg(long)]
    pub tag: Vec<String>,
    /// Only snapshots before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub before: Option<SystemTime>,
}

impl SnapshotFilter {
    /// Lists the matching snapshots, oldest first.
    pub(super) async fn list(&self, client: &Client) -> Result<Vec<Snapshot>> {
        Ok(self.among(client.snapshots().await?))
    }

    pub(super) fn among(&self, mut snapshots: Vec<Snapshot>) -> Vec<Snapshot> {
        snapshots.retain(|snapshot| {
            (self.name.is_empty() || self.name.contains(&snapshot.name))
                && self.tag.iter().all(|tag| tags::has(&snapshot.tags, tag))
                && is_before(snapshot, self.before)
        });
        snapshots
    }

    /// Selects the snapshot that `text` names, with the same `--before`.
    pub(super) fn one(&self, text: &str) -> SnapshotChoice {
        SnapshotChoice { snapshot: text.into(), before: self.before }
    }
}

pub(super) fn is_before(snapshot: &Snapshot, time: Option<SystemTime>) -> bool {
    time.is_none_or(|time| snapshot.time < time)
}
