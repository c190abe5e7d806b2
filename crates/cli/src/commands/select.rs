//! How commands pick snapshots.

use std::{collections::HashMap, time::SystemTime};

use anyhow::{Result, anyhow};
use clap::{Args, builder::NonEmptyStringValueParser};
use sealstore_agent::{Archive, escape};
use sealstore_authority::tags;
use sealstore_client::{Client, Error, Selector, Snapshot, SnapshotQuery};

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

/// Whether any snapshot has `text` as its name, or as the start of its id.
pub(super) async fn exists(client: &Client, text: &str) -> Result<bool, Error> {
    client.has_snapshot(SnapshotQuery::named([text])).await
}

/// Picks any number of snapshots from one listing, without going through all of it for each.
pub(super) struct Picker<'a> {
    all: &'a [Snapshot],
    /// The places of the snapshots, by their names and by the first digits of their ids.
    places: HashMap<String, Vec<usize>>,
}

impl<'a> Picker<'a> {
    /// `all` is oldest first.
    pub(super) fn new(all: &'a [Snapshot]) -> Self {
        let mut places = HashMap::<_, Vec<_>>::new();
        for (place, snapshot) in all.iter().enumerate() {
            for key in [snapshot.name.clone(), first_digits(&snapshot.id.to_string())] {
                places.entry(key).or_default().push(place);
            }
        }
        Self { all, places }
    }

    pub(super) fn find(&self, one: &SnapshotChoice) -> Result<Option<&'a Snapshot>> {
        let keys = [&one.snapshot, &first_digits(&one.snapshot)];
        let mut places: Vec<_> =
            keys.iter().filter_map(|&it| self.places.get(it)).flatten().collect();
        places.sort();
        let candidates = places.into_iter().map(|&place| &self.all[place]);
        let found = one.find(&Vec::from_iter(candidates.clone().cloned()))?.map(|it| it.id);
        Ok(candidates.into_iter().find(|it| Some(it.id) == found))
    }

    pub(super) fn pick(&self, one: &SnapshotChoice) -> Result<&'a Snapshot> {
        self.find(one)?.ok_or_else(|| one.not_found())
    }
}

fn first_digits(id: &str) -> String {
    id.chars().take(Selector::MIN_ID_DIGITS).map(|digit| digit.to_ascii_lowercase()).collect()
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
        self.list_named(client, &[]).await
    }

    /// Like [`Self::list`], but if there are any `texts`, only the snapshots that they may name.
    pub(super) async fn list_named(
        &self,
        client: &Client,
        texts: &[String],
    ) -> Result<Vec<Snapshot>> {
        Ok(self.among(client.snapshots_matching(&self.query(texts)).await?))
    }

    pub(super) fn query(&self, texts: &[String]) -> SnapshotQuery {
        SnapshotQuery::named(if texts.is_empty() { &self.name } else { texts })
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
