//! See [`crate::fuzzing`].
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use super::encoding::Decoder;
use super::leaf::{self, LeafWriter};
use super::{ManifestWriter, read_all};
use crate::Entry;
use crate::fuzzing::sample_entries;

const CONTENT_LEN: u64 = 1 << 50;

/// A whole manifest.
pub fn manifest(bytes: &[u8]) -> bool {
    read_all(bytes, CONTENT_LEN).map(check).is_ok()
}

/// A leaf, without its first byte.
pub fn leaf(bytes: &[u8]) -> bool {
    leaf::decode(Decoder::new(bytes), 0, CONTENT_LEN).map(check).is_ok()
}

fn check(mut entries: Vec<Entry>) {
    assert!(entries.is_sorted_by(|a, b| a.path < b.path));
    for entry in &mut entries {
        assert!(entry.stored().end <= CONTENT_LEN && entry.stored_len() <= entry.size);
        let whole = entry.ranges_stored_in(&[0..CONTENT_LEN / 2, CONTENT_LEN / 2..CONTENT_LEN]);
        assert_eq!(whole.iter().map(|it| it.end - it.start).sum::<u64>(), entry.stored_len());
        if entry.size == 0 {
            entry.content.offset = 0;
        }
    }
    if !entries.is_empty() {
        assert_eq!(read_all(&write(&entries), CONTENT_LEN).unwrap(), entries);
    }
}

fn write(entries: &[Entry]) -> Vec<u8> {
    let mut writer = ManifestWriter::new();
    entries.iter().for_each(|entry| writer.push(entry).unwrap());
    writer.finish().unwrap().flat_map(Result::unwrap).collect()
}

/// Valid manifests, with an index node and without.
pub fn manifests() -> Vec<Vec<u8>> {
    vec![write(&sample_entries()), write(&sample_entries()[1..3])]
}

/// A valid leaf.
pub fn sample_leaf() -> Vec<u8> {
    let mut writer = LeafWriter::default();
    sample_entries().iter().for_each(|entry| writer.push(entry));
    writer.finish().split_off(1)
}
