//! What becomes of a file whose content is partly lost.

use std::fmt::Write;
use std::ops::Range;

use sealstore_client::SnapshotId;

use crate::{Entry, Kind, TreePath};

const MAX_NAME_BYTES: usize = 255;
/// A problem's text names this many ranges; its `missing` holds them all.
const MAX_NAMED_RANGES: usize = 100;

/// The name under which to keep the rest of a file that would be called `name`, given the ranges
/// that are `missing`. Returns `None` if all its content is lost.
pub(super) fn kept_name(
    entry: &Entry,
    name: &[u8],
    missing: &[Range<u64>],
    snapshot: SnapshotId,
) -> Option<Vec<u8>> {
    (total(missing) < entry.stored_len()).then(|| marked(name, snapshot))
}

/// What the names of damaged files end with.
pub(super) fn suffix(snapshot: SnapshotId) -> String {
    format!(".damaged-{:.8}", snapshot.to_string())
}

pub(super) fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// Adds the suffix for damaged files. It contains the snapshot's id, so no file in the snapshot can
/// have the same name.
fn marked(mut name: &[u8], snapshot: SnapshotId) -> Vec<u8> {
    let mut suffix = suffix(snapshot);
    if name.len() + suffix.len() > MAX_NAME_BYTES {
        suffix = format!("~{:.16}{suffix}", blake3::hash(name).to_hex().as_str());
        let room = MAX_NAME_BYTES - suffix.len();
        name = &name[..str::from_utf8(name).map_or(room, |text| text.floor_char_boundary(room))];
    }
    [name, suffix.as_bytes()].concat()
}

/// The metadata of a damaged file: it is private to its owner, and nobody can run it.
pub(super) fn kept_entry(entry: &Entry) -> Entry {
    let Entry { uid, gid, mtime, .. } = *entry;
    Entry { uid, gid, mtime, ..Entry::new(entry.path.clone(), Kind::File, 0o600) }
}

/// Says what is missing, and where the rest is, if it was kept.
pub(super) fn describe(missing: &[Range<u64>], kept: Option<&TreePath>) -> String {
    let Some(kept) = kept else { return "its content is lost".to_owned() };
    let total = total(missing);
    let mut text = format!("{total} bytes are lost; the rest is in {kept}, with zeros for bytes ");
    for (index, range) in missing.iter().take(MAX_NAMED_RANGES).enumerate() {
        let comma = if index == 0 { "" } else { ", " };
        let _ = write!(text, "{comma}{}-{}", range.start, range.end - 1);
    }
    if missing.len() > MAX_NAMED_RANGES {
        let _ = write!(text, " and {} more ranges", missing.len() - MAX_NAMED_RANGES);
    }
    text
}
