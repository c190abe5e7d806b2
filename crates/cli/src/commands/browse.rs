//! The `ls`, `diff` and `find` commands.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use sealstore_agent::{Archive, Change, Entry, Error, Kind, Patterns, escape};
use sealstore_client::{Client, Snapshot};
use serde_json::{Value, json};

use super::{
    select::{SnapshotChoice, SnapshotFilter},
    shortfall,
    snapshots::short_id,
};
use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    output::{ListPrinter, json, local_time, logging},
};

#[derive(Debug, Args)]
pub(crate) struct LsArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// List only this path and what is under it
    path: Option<PathBuf>,
    /// Also show mode, owner, size, time and link targets
    #[arg(long, short)]
    long: bool,
    /// Do not descend into folders
    #[arg(long)]
    shallow: bool,
}

#[derive(Debug, Args)]
pub(crate) struct DiffArgs {
    #[command(flatten)]
    older: SnapshotChoice,
    /// The snapshot to compare it with, to which --before does not apply
    newer: String,
}

#[derive(Debug, Args)]
pub(crate) struct FindArgs {
    /// Patterns in gitignore syntax; one with no leading `/` matches at any depth
    #[arg(value_name = "GLOB", required = true)]
    patterns: Vec<String>,
    /// Search only this snapshot
    #[arg(long)]
    snapshot: Option<String>,
    #[command(flatten)]
    which: SnapshotFilter,
    /// Also show mode, owner, size, time and link targets
    #[arg(long, short)]
    long: bool,
}

impl LsArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let mut archive = shortfall::open(&self.which, context).await?;
        let path = self.path.unwrap_or_default();
        let lacking = shortfall::name_all("", &archive.unsaved_at(&path).await?);
        let mut entries = match self.shallow {
            true => archive.children(path).await?,
            false => archive.list(path).await?,
        };
        let (mut listing, mut gaps, mut is_empty) =
            (context.print.listing(), Gaps::default(), true);
        while let Some(entry) = gaps.pass("", async || entries.next().await).await? {
            listing.item(|| entry_json(&entry), || line(&entry, self.long))?;
            is_empty = false;
        }
        if is_empty && gaps.outcome() == CommandOutcome::Partial {
            bail!("nothing could be listed; try another snapshot");
        }
        listing.finish().map(|()| gaps.outcome().and(lacking))
    }
}

impl DiffArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let client = context.client().await?;
        let mut older = shortfall::open_with(&self.older, context, &client).await?;
        let newer = SnapshotChoice { snapshot: self.newer, before: None };
        let mut newer = shortfall::open_with(&newer, context, &client).await?;
        let mut lacking = CommandOutcome::Done;
        for archive in [&mut older, &mut newer] {
            let place = place(archive.snapshot());
            lacking = lacking.and(shortfall::name_all(&place, &archive.unsaved_at("").await?));
        }
        let (mut changes, mut listing) = (older.diff(&mut newer), context.print.listing());
        let mut gaps = Gaps::default();
        while let Some(change) = gaps.pass("not compared: ", async || changes.next().await).await? {
            let (sign, kind, old, new) = match &change {
                Change::Added(new) => ('+', "added", None, Some(new)),
                Change::Removed(old) => ('-', "removed", Some(old), None),
                Change::Modified { old, new } => ('M', "modified", Some(old), Some(new)),
                Change::Metadata { old, new } => ('U', "metadata", Some(old), Some(new)),
                _ => ('?', "other", None, None),
            };
            let object = || {
                let (old, new) = (old.map(entry_json), new.map(entry_json));
                let mut object = json!({ "change": kind, "old": old, "new": new });
                json::set_bytes(&mut object, "path", spelled(change.path()));
                object
            };
            listing.item(object, || format!("{sign} {}", escape(spelled(change.path()))))?;
        }
        listing.finish().map(|()| gaps.outcome().and(lacking))
    }
}

impl FindArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let patterns = Patterns::new(&self.patterns).map_err(usage)?;
        let client = context.client().await?;
        let mut snapshots = self.which.list(&client).await?;
        if let Some(text) = &self.snapshot {
            let only = self.which.one(text).among(&snapshots)?.clone();
            shortfall::warn([&only], &snapshots);
            snapshots = vec![only];
        } else {
            shortfall::warn(&snapshots, &snapshots);
        }
        let (mut listing, mut outcome) = (context.print.listing(), CommandOutcome::Done);
        for snapshot in &snapshots {
            match self.search(context, &client, snapshot, &patterns, &mut listing).await {
                Err(error) if error.downcast_ref().is_some_and(concerns_one_snapshot) => {
                    logging::warning(format!("skipped the snapshot {}: {error}", snapshot.id));
                    outcome = CommandOutcome::Partial;
                }
                Ok(CommandOutcome::Done) => {}
                searched => outcome = searched?,
            }
        }
        listing.finish().map(|()| outcome)
    }

    async fn search(
        &self,
        context: &CommandContext,
        client: &Client,
        snapshot: &Snapshot,
        patterns: &Patterns,
        listing: &mut ListPrinter,
    ) -> Result<CommandOutcome> {
        let mut archive = Archive::open_with(client, snapshot.id, context.retry(), |_| {}).await?;
        let (mut gaps, place) = (Gaps::default(), place(snapshot));
        let mut unsaved = archive.unsaved_matching(patterns).await?;
        // A job whose snapshots are always incomplete would otherwise bury the matches under
        // warnings.
        if self.snapshot.is_none() {
            unsaved.truncate(1);
        }
        let lacking = shortfall::name_all(&place, &unsaved);
        let mut entries = archive.find(patterns).await?;
        let lead = format!("{}  {}", short_id(snapshot), local_time(snapshot.time));
        while let Some(entry) = gaps.pass(&place, async || entries.next().await).await? {
            let object = || {
                let mut object = entry_json(&entry);
                object["snapshot"] = json::snapshot(snapshot);
                object
            };
            listing.item(object, || format!("{lead}  {}", line(&entry, self.long)))?;
        }
        Ok(gaps.outcome().and(lacking))
    }
}

/// The prefix that says which snapshot a warning is about, when several are read.
fn place(snapshot: &Snapshot) -> String {
    format!("in the snapshot {}, ", snapshot.id)
}

/// Counts the damaged parts of a file list that a command has skipped.
#[derive(Default)]
struct Gaps(u64);

impl Gaps {
    /// Returns the next readable item, and warns of each gap before it. Every warning starts with
    /// `lead`.
    async fn pass<T>(
        &mut self,
        lead: &str,
        mut next: impl AsyncFnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            match next().await {
                Err(Error::ListingLost(gap)) => logging::warning(format!("{lead}{gap}")),
                other => return other,
            }
            self.0 += 1;
        }
    }

    fn outcome(&self) -> CommandOutcome {
        if self.0 == 0 { CommandOutcome::Done } else { CommandOutcome::Partial }
    }
}

fn concerns_one_snapshot(error: &Error) -> bool {
    use sealstore_client::Error::{Damaged, SnapshotNotFound};
    matches!(
        error,
        Error::Malformed | Error::NewerFormat | Error::Client(Damaged | SnapshotNotFound)
    )
}

pub(super) fn line(entry: &Entry, is_long: bool) -> String {
    let path = escape(spelled(&entry.path));
    if !is_long {
        return path.to_string();
    }
    let size = match &entry.kind {
        Kind::CharDevice(it) | Kind::BlockDevice(it) => format!("{},{}", it.major, it.minor),
        _ => entry.size.to_string(),
    };
    let link = match (&entry.kind, entry.hard_link_to()) {
        (Kind::Symlink(target), _) => format!(" -> {}", escape(target)),
        (_, Some(first)) => format!(" link to {first}"),
        _ => String::new(),
    };
    let time = entry.mtime.to_system_time().map(local_time).unwrap_or_default();
    let (kind, mode) = (kind(entry).0, permissions(entry.mode));
    format!("{kind}{mode} {:>5} {:>5} {size:>12} {time} {path}{link}", entry.uid, entry.gid)
}

pub(super) fn entry_json(entry: &Entry) -> Value {
    let mut object = json!({
        "type": kind(entry).1,
        "size": entry.size,
        "mode": entry.mode,
        "uid": entry.uid,
        "gid": entry.gid,
        "mtime": entry.mtime.to_system_time().map(json::time),
    });
    json::set_bytes(&mut object, "path", spelled(&entry.path));
    if let Kind::Symlink(target) = &entry.kind {
        json::set_bytes(&mut object, "target", target);
    }
    if let Some(first) = entry.hard_link_to() {
        json::set_bytes(&mut object, "hard_link_to", first.as_bytes());
    }
    object
}

fn spelled(path: &sealstore_agent::TreePath) -> &[u8] {
    if path.is_root() { b"." } else { path.as_bytes() }
}

fn kind(entry: &Entry) -> (char, &'static str) {
    match entry.kind {
        Kind::File => ('-', "file"),
        Kind::Directory => ('d', "directory"),
        Kind::Symlink(_) => ('l', "symlink"),
        Kind::Fifo => ('p', "fifo"),
        Kind::CharDevice(_) => ('c', "char_device"),
        Kind::BlockDevice(_) => ('b', "block_device"),
        _ => ('?', "other"),
    }
}

/// Such as `rwsr-xr-x`.
fn permissions(mode: u32) -> String {
    let class = |(shift, special, letter): (u32, u32, char)| {
        let has = |bit: u32| mode >> shift & bit != 0;
        let execute = match (mode & special != 0, has(1)) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        };
        [if has(4) { 'r' } else { '-' }, if has(2) { 'w' } else { '-' }, execute]
    };
    [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')].into_iter().flat_map(class).collect()
}
