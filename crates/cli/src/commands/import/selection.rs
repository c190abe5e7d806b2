//! Picks the snapshots to import, as restic's commands pick theirs.

use std::path::Path;

use anyhow::{Result, bail};
use sealstore_agent::{
    escape,
    restic::{DamagedFile, Repository, Snapshot},
};

use crate::output::logging;

const LATEST: &str = "latest";

#[derive(Debug, clap::Args)]
pub(super) struct Selection {
    /// Only these snapshots: restic's ids, or `latest`
    #[arg(value_name = "ID")]
    pub ids: Vec<String>,
    /// Only snapshots of this host, or of any of several
    #[arg(long, short = 'H')]
    host: Vec<String>,
    /// Only snapshots with all of these tags; if repeated, with any of the lists
    #[arg(long, value_name = "TAG[,TAG]")]
    tag: Vec<String>,
    /// Only snapshots of this absolute path, or of all of several
    #[arg(long)]
    path: Vec<String>,
}

pub(super) struct Selected {
    /// The places of the snapshots in the repository's list.
    pub indexes: Vec<usize>,
    /// Whether something that was asked for may be missing. A warning has named it.
    pub falls_short: bool,
}

/// Whether a word could stand for a snapshot.
pub(super) fn is_id(word: &str) -> bool {
    word == LATEST || (!word.is_empty() && word.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

impl Selection {
    pub(super) fn pick(&self, repository: &Repository) -> Result<Selected> {
        let all = repository.snapshots();
        let passing: Vec<_> = (0..all.len()).filter(|&index| self.passes(&all[index])).collect();
        let lost: Vec<_> =
            repository.damaged_files().iter().filter_map(DamagedFile::snapshot).collect();
        // Nobody can tell whether a snapshot that cannot be read would have passed the filters.
        let mut falls_short = self.ids.is_empty() && !lost.is_empty();
        let mut indexes = if self.ids.is_empty() { passing.clone() } else { Vec::new() };
        for id in &self.ids {
            let prefix = id.to_ascii_lowercase();
            let has_prefix = |it: &String| is_id(id) && it.starts_with(&prefix);
            let found: Vec<_> =
                (0..all.len()).filter(|&index| has_prefix(&all[index].id)).collect();
            match found[..] {
                [] if id == LATEST => {
                    indexes.extend(passing.last());
                    falls_short |= !lost.is_empty();
                }
                [] if lost.iter().any(has_prefix) => falls_short = true,
                [] => {
                    bail!("the repository has no snapshot {}; see `restic snapshots`", escape(id))
                }
                [index] if passing.contains(&index) => indexes.push(index),
                [_] => bail!(
                    "the snapshot {id} does not pass --host, --tag or --path; leave those out"
                ),
                _ => bail!("several snapshots start with {id}; give more digits"),
            }
        }
        indexes.sort_unstable();
        indexes.dedup();
        let is_filtered =
            [&self.ids, &self.host, &self.tag, &self.path].iter().any(|it| !it.is_empty());
        if indexes.is_empty() && is_filtered && !falls_short {
            bail!("no snapshot in the repository matches; see `restic snapshots`");
        }
        let passed = || passing.iter().map(|&index| &all[index]);
        let hosts = self.host.iter().filter(|host| !passed().any(|it| it.host == **host));
        let lists = self.tag.iter().filter(|list| !passed().any(|it| has_tags(it, list)));
        for (option, value) in hosts.map(|it| ("host", it)).chain(lists.map(|it| ("tag", it))) {
            logging::warning(format!("--{option} '{}' selects no snapshot", escape(value)));
            falls_short = true;
        }
        Ok(Selected { indexes, falls_short })
    }

    fn passes(&self, snapshot: &Snapshot) -> bool {
        // Paths compare by their names, so a slash at the end makes no difference.
        let has_path = |path| snapshot.paths.iter().any(|it| Path::new(it) == Path::new(path));
        (self.host.is_empty() || self.host.contains(&snapshot.host))
            && (self.tag.is_empty() || self.tag.iter().any(|list| has_tags(snapshot, list)))
            && self.path.iter().all(has_path)
    }
}

/// An empty list stands for a snapshot without tags.
fn has_tags(snapshot: &Snapshot, list: &str) -> bool {
    list.split(',').map(str::trim).all(|tag| {
        (tag.is_empty() && snapshot.tags.is_empty()) || snapshot.tags.iter().any(|it| it == tag)
    })
}
