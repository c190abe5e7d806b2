//! How commands pick snapshots.

use std::time::SystemTime;

use anyhow::{Result, anyhow};
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Archive, escape};
use sealstore_client::{Client, Error, Selector, Snapshot};

use crate::{
    context::Context,
    options::values,
    output::{local_time, progress::Progress},
};

#[derive(Debug, Args)]
pub(super) struct One {
    /// A name, which means the newest of that name; else an id, or a unique prefix of one
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub snapshot: String,
    /// Pick the newest snapshot before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub before: Option<SystemTime>,
}

impl One {
    pub(super) async fn open_with(&self, context: &Context, client: &Client) -> Result<Archive> {
        let mut selector = Selector::from(&*self.snapshot);
        if let Some(time) = self.before {
            selector = selector.before(time);
        }
        let observer = Progress::default().observer();
        match Archive::open_with(client, selector, context.retry(), observer).await {
            Err(sealstore_agent::Error::Client(Error::SnapshotNotFound)) => Err(self.not_found()),
            opened => Ok(opened?),
        }
    }

    /// Picks as the daemon does, for an identity that may list but not read. `all` is oldest first.
    pub(super) fn among<'a>(&self, all: &'a [Snapshot]) -> Result<&'a Snapshot> {
        self.find(all)?.ok_or_else(|| self.not_found())
    }

    pub(super) fn find<'a>(&self, all: &'a [Snapshot]) -> Result<Option<&'a Snapshot>> {
        let candidates = all.iter().rev().filter(|snapshot| is_before(snapshot, self.before));
        if let Some(named) = candidates.clone().find(|snapshot| snapshot.name == self.snapshot) {
            return Ok(Some(named));
        }
        let prefix = self.snapshot.to_ascii_lowercase();
        let mut by_id = candidates.filter(|snapshot| snapshot.id.to_string().starts_with(&prefix));
        match (by_id.next(), by_id.next()) {
            (Some(_), Some(_)) => Err(Error::AmbiguousSnapshot.into()),
            (only, _) => Ok(only),
        }
    }

    fn not_found(&self) -> anyhow::Error {
        self.none_of("snapshot", "snapshots")
    }

    pub(super) fn none_of(&self, kind: &str, listing: &str) -> anyhow::Error {
        let when = self.before.map(|time| format!(" before {}", local_time(time)));
        anyhow!(
            "no {kind}{} has the name or id '{}'; `sealstore {listing}` lists them",
            when.unwrap_or_default(),
            escape(&self.snapshot)
        )
    }
}

#[derive(Debug, Args)]
pub(super) struct Many {
    /// Only snapshots with one of these names
    #[arg(long)]
    pub name: Vec<String>,
    /// Only snapshots with all of these tags
    #[arg(long)]
    pub tag: Vec<String>,
    /// Only snapshots before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub before: Option<SystemTime>,
}

impl Many {
    /// Oldest first.
    pub(super) async fn list(&self, client: &Client) -> Result<Vec<Snapshot>> {
        Ok(self.among(client.snapshots().await?))
    }

    pub(super) fn among(&self, mut snapshots: Vec<Snapshot>) -> Vec<Snapshot> {
        snapshots.retain(|snapshot| {
            (self.name.is_empty() || self.name.contains(&snapshot.name))
                && self.tag.iter().all(|tag| snapshot.tags.contains(tag))
                && is_before(snapshot, self.before)
        });
        snapshots
    }

    /// The snapshot that `text` means, as of the same time.
    pub(super) fn one(&self, text: &str) -> One {
        One { snapshot: text.into(), before: self.before }
    }
}

fn is_before(snapshot: &Snapshot, time: Option<SystemTime>) -> bool {
    time.is_none_or(|time| snapshot.time < time)
}
