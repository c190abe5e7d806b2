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

    /// The options that leave directories out. Snapshots store a hash of this, so the bytes for the
    /// same options must not change.
    pub(super) fn exclusions(&self) -> Vec<u8> {
        let mut bytes =
            [self.exclude_caches, self.one_file_system, self.exclude_system].map(u8::from).to_vec();
        let mut add = |kind: u8, field: &[u8]| {
            bytes.extend([&[kind][..], &(field.len() as u64).to_le_bytes(), field].concat());
        };
        self.excludes.texts().for_each(|text| add(b'e', text.as_bytes()));
        self.excludes_ignoring_case.texts().for_each(|text| add(b'i', text.as_bytes()));
        for Marker { name, header } in &self.exclude_if_present {
            add(b'm', name);
            add(b'h', header);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_for_the_same_exclusions_stay_the_same() {
        let options = WalkOptions {
            excludes: Patterns::new(["!a"]).unwrap(),
            exclude_if_present: vec![Marker::new("b", "").unwrap()],
            one_file_system: true,
            ..WalkOptions::default()
        };
        let expected = b"\0\x01\0e\x02\0\0\0\0\0\0\0!am\x01\0\0\0\0\0\0\0bh\0\0\0\0\0\0\0\0";
        assert_eq!(options.exclusions(), expected);
    }
}
