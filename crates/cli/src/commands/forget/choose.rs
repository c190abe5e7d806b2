//! How the commands that change snapshots choose several of them.

use std::collections::HashSet;

use anyhow::{Result, bail};
use sealstore_agent::escape;
use sealstore_client::Snapshot;

use crate::{
    commands::{
        select::{Picker, SnapshotFilter},
        snapshots::short_id,
    },
    output::local_time,
};

/// The snapshots among `all` that `texts` name, each once.
pub(in crate::commands) fn named<'a>(
    which: &SnapshotFilter,
    texts: &[String],
    all: &'a [Snapshot],
) -> Result<Vec<&'a Snapshot>> {
    let picker = Picker::new(all);
    let found = texts.iter().map(|text| picker.pick(&which.one(text)));
    let (mut found, mut seen) = (found.collect::<Result<Vec<_>>>()?, HashSet::new());
    found.retain(|snapshot| seen.insert(snapshot.id));
    Ok(found)
}

/// All the snapshots that `which` has `selected`. A name that selects none is likely a slip.
pub(in crate::commands) fn every<'a>(
    which: &SnapshotFilter,
    selected: &'a [Snapshot],
) -> Result<Vec<&'a Snapshot>> {
    let names: HashSet<_> = selected.iter().map(|snapshot| &snapshot.name).collect();
    if let Some(name) = which.name.iter().find(|name| !names.contains(name)) {
        bail!(
            "no snapshot with the name '{}' matches; `sealstore snapshots` lists them",
            escape(name)
        );
    }
    if selected.is_empty() {
        bail!("no snapshot matches; `sealstore snapshots` lists them");
    }
    Ok(selected.iter().collect())
}

pub(in crate::commands) fn has_filter(which: &SnapshotFilter) -> bool {
    !which.name.is_empty() || !which.tag.is_empty() || which.before.is_some()
}

/// Such as `3f2a9c01b7e4 (db, 2026-03-01 12:00:00)`.
pub(in crate::commands) fn described(snapshot: &Snapshot) -> String {
    format!("{} ({}, {})", short_id(snapshot), escape(&snapshot.name), local_time(snapshot.time))
}
