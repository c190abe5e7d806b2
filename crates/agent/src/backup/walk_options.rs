//! The settings that decide what a walk takes.

use std::path::PathBuf;

use rustix::fs::FileType;

use super::Marker;
use crate::Patterns;
use crate::disk::FileStatus;

#[derive(Clone, Debug, Default)]
pub(super) struct WalkOptions {
    pub excludes: Patterns,
    pub excludes_ignoring_case: Patterns,
    pub exclude_caches: bool,
    pub exclude_if_present: Vec<Marker>,
    pub max_file_bytes: Option<u64>,
    pub one_file_system: bool,
    pub exclude_system: bool,
    pub allow_empty: bool,
    pub trusts_times: bool,
    /// The walk is a dry run of which only the totals matter, so it opens as few files as it can.
    pub only_counts: bool,
    pub stores: Vec<PathBuf>,
    /// The backup's own caches, which change during the walk and are worthless in a backup.
    pub caches: Vec<PathBuf>,
}

impl WalkOptions {
    pub(super) fn patterns(&self) -> [&Patterns; 2] {
        [&self.excludes, &self.excludes_ignoring_case]
    }

    pub(super) fn markers(&self) -> Vec<Marker> {
        let cache_tag = self.exclude_caches.then(Marker::cache_tag);
        self.exclude_if_present.iter().cloned().chain(cache_tag).collect()
    }

    pub(super) fn is_too_large(&self, status: &FileStatus) -> bool {
        status.file_type == FileType::RegularFile
            && self.max_file_bytes.is_some_and(|max| status.size > max)
    }

    /// The options that leave directories out. Snapshots store a hash of this, so the text for the
    /// same options must not change. It includes the `Debug` form of [`Patterns`].
    pub(super) fn exclusions(&self) -> String {
        let Self { excludes, exclude_caches, one_file_system, exclude_system, .. } = self;
        let text = format!("{excludes:?} {exclude_caches} {one_file_system} {exclude_system}");
        match (&self.excludes_ignoring_case, &self.exclude_if_present) {
            (patterns, markers) if patterns.is_empty() && markers.is_empty() => text,
            others => format!("{text} {others:?}"),
        }
    }
}
