//! What restic records about a snapshot, and what that becomes in a store.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustic_core::Id;
use sealstore_client::Description;
use serde::Deserialize;

use super::node::parse_time;
use crate::escape::shown;
use crate::{Backup, default_name};

/// A snapshot in a restic repository.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// restic's id for it, as 64 hexadecimal digits.
    pub id: String,
    /// When its backup began.
    pub time: SystemTime,
    /// The machine that was backed up.
    pub host: String,
    /// The absolute paths that were backed up.
    pub paths: Vec<String>,
    /// Its tags.
    pub tags: Vec<String>,
    /// The bytes of content, which restic records from version 0.17 on.
    pub bytes: Option<u64>,
    pub(super) tree: Id,
    /// restic has made it of another snapshot, as `rewrite`, `tag` and `copy` do.
    pub(super) is_altered: bool,
    /// The numbers of the user who made it, and of that user's group.
    pub(super) owner: (u32, u32),
}

#[derive(Deserialize)]
struct SnapshotFile {
    time: String,
    tree: Id,
    original: Option<String>,
    hostname: Option<String>,
    paths: Option<Vec<String>>,
    tags: Option<Vec<String>>,
    uid: Option<u32>,
    gid: Option<u32>,
    summary: Option<Summary>,
}

#[derive(Deserialize)]
struct Summary {
    total_bytes_processed: Option<u64>,
}

impl Snapshot {
    pub(super) fn parse(id: Id, json: &[u8]) -> Option<Self> {
        let file: SnapshotFile = serde_json::from_slice(json).ok()?;
        Some(Self {
            id: id.to_hex().to_string(),
            time: parse_time(&file.time)?.to_system_time()?,
            host: file.hostname.unwrap_or_default(),
            paths: file.paths.unwrap_or_default(),
            tags: file.tags.unwrap_or_default(),
            bytes: file.summary.and_then(|summary| summary.total_bytes_processed),
            tree: file.tree,
            is_altered: file.original.is_some(),
            owner: (file.uid.unwrap_or_default(), file.gid.unwrap_or_default()),
        })
    }

    /// Its name in a store, such as `web:/etc,/home`. The `backup` command gives the same name to
    /// those paths on that host, so their history goes on.
    pub fn name(&self) -> String {
        let plain = |path| shown(&Path::new(path).components().collect::<PathBuf>()).to_string();
        default_name(&self.host, self.paths.iter().map(plain).collect())
    }

    /// The bytes with which the content of its import begins.
    pub(super) fn tree_mark(&self) -> Vec<u8> {
        self.tree.to_hex().as_bytes().into()
    }

    /// The tags that a store accepts, and those that are too long or too many for it.
    pub fn split_tags(&self) -> (Vec<String>, Vec<String>) {
        let (mut kept, mut refused) = (Vec::new(), Vec::new());
        // `restic backup --tag ''` records an empty tag, which means none.
        for tag in self.tags.iter().filter(|tag| !tag.is_empty()) {
            if !kept.contains(tag) {
                kept.push(tag.clone());
                if Description::new("-").tags(kept.clone()).check().is_err() {
                    refused.extend(kept.pop());
                }
            }
        }
        (kept, refused)
    }

    /// The settings that give an import this snapshot's name and time, and the tags that
    /// [a store accepts](Self::split_tags).
    pub fn backup(&self) -> Backup {
        Backup::new(self.name()).tags(self.split_tags().0).time(self.time)
    }
}
