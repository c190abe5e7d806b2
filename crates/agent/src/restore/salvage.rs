//! What becomes of a file whose content is partly lost.

use std::fmt::Write;
use std::ops::Range;

use sealstore_client::SnapshotId;

use crate::{Entry, Kind, TreePath};

const MAX_NAME_BYTES: usize = 255;
/// A problem's text names this many ranges; its `missing` holds them all.
const MAX_NAMED_RANGES: usize = 100;

/// Where to restore `path`, which is a name of `entry`, given the ranges that are `missing`.
/// Returns `None` if all its content is lost.
pub(super) fn kept_path(
    entry: &Entry,
    path: &TreePath,
    missing: &[Range<u64>],
    snapshot: SnapshotId,
) -> Option<TreePath> {
    match total(missing) {
        0 => Some(path.clone()),
        all if all == entry.stored_len() => None,
        _ => Some(marked(path, snapshot)),
    }
}

fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// Adds the suffix for damaged files. It contains the snapshot's id, so no file in the snapshot can
/// have the same name.
fn marked(path: &TreePath, snapshot: SnapshotId) -> TreePath {
    let (mut name, mut suffix) = (path.name(), format!(".damaged-{:.8}", snapshot.to_string()));
    if name.len() + suffix.len() > MAX_NAME_BYTES {
        suffix = format!("~{:.16}{suffix}", blake3::hash(name).to_hex().as_str());
        let room = MAX_NAME_BYTES - suffix.len();
        name = &name[..str::from_utf8(name).map_or(room, |text| text.floor_char_boundary(room))];
    }
    path.parent().unwrap_or_default().join(&[name, suffix.as_bytes()].concat())
}

/// The metadata of a damaged file: it is private to its owner, and nobody can run it.
pub(super) fn kept_entry(entry: &Entry, path: TreePath) -> Entry {
    let Entry { uid, gid, mtime, .. } = *entry;
    Entry { uid, gid, mtime, ..Entry::new(path, Kind::File, 0o600) }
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
