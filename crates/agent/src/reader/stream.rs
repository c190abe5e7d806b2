//! Presents a stream, which has no manifest, as a tree of one file.

use sealstore_client::Snapshot;

use crate::{Entry, Kind, TreePath};

/// The entry of the one file that stands for a stream. Only the reading user may access it, since
/// it may be a database dump.
pub(super) fn entry(snapshot: &Snapshot) -> Entry {
    let path = TreePath::default().join(file_name(&snapshot.name).as_bytes());
    Entry {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        mtime: snapshot.time.into(),
        size: snapshot.size,
        ..Entry::new(path, Kind::File, 0o600)
    }
}

/// A snapshot's name as one harmless file name.
pub(crate) fn file_name(name: &str) -> String {
    let mut safe = name.replace(|c: char| c == '/' || c.is_control(), "_");
    safe.truncate(safe.floor_char_boundary(200));
    if matches!(safe.as_str(), "" | "." | "..") { "stream".to_owned() } else { safe }
}
