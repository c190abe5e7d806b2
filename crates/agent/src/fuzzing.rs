//! The entry points for the fuzz targets, with valid inputs for each. No other build contains this
//! module.
//!
//! Each function that takes bytes panics if a rule is broken, and returns whether they were valid.
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use std::path::Path;

use crate::entry::HardLink;
use crate::{Device, Entry, Kind, Patterns, Timestamp, TreePath, Xattr};
pub use crate::{
    cache::fuzzing::{cache_file, sample_cache_file},
    manifest::fuzzing::{leaf, manifest, manifests, sample_leaf},
    tarball::fuzzing::{tar, tars},
};

/// A file of patterns, and a path to match them against.
pub fn patterns(file: &[u8], path: &[u8]) -> bool {
    // Many patterns are slow to compile, and show nothing that a few do not.
    let file = &file[..file.len().min(120)];
    let (stored, mut patterns) = (tempfile::NamedTempFile::new().unwrap(), Patterns::default());
    std::fs::write(&stored, file).unwrap();
    let (Ok(()), Some(path)) = (patterns.add_file(&stored), TreePath::parse(path.to_vec())) else {
        return false;
    };
    let source = (path.parent().unwrap_or_default(), TreePath::new(Path::new("top").join(&path)));
    let (Ok(selector), Ok(excluder)) = (patterns.selector(), patterns.excluder(&[source])) else {
        return false;
    };
    for is_directory in [false, true] {
        excluder.verdict(&path, is_directory);
        // A partial restore reads only the scope, so every match must lie within it.
        if selector.verdict(&path, is_directory) == Some(true) {
            assert!(path.starts_with(&patterns.scope()), "{patterns:?} {path}");
        }
    }
    true
}

/// A tree with one of everything.
pub(crate) fn sample_entries() -> Vec<Entry> {
    let entry = |path: &str, kind| Entry::new(TreePath::new(path), kind, 0o750);
    let file = |path, size| Entry { size, ..entry(path, Kind::File) };
    let link = Some(HardLink { first: TreePath::new("a/file"), names: 2 });
    let xattrs = vec![Xattr { name: b"user.a=%".into(), value: b"\n\0".into() }];
    let mtime = Timestamp { seconds: -5, nanos: 7 };
    let mut sparse = file("sparse", 5000);
    sparse.content.holes = vec![0..1000, 1010..4990];
    vec![
        Entry { implied: true, ..entry("a", Kind::Directory) },
        entry("a/device", Kind::CharDevice(Device { major: 1, minor: 300 })),
        Entry { link: link.clone(), xattrs, ..file("a/file", 30) },
        Entry { uid: 3_000_000, gid: 7, mtime, ..entry("b/fifo", Kind::Fifo) },
        Entry { link, ..file("c", 30) },
        entry(&"long".repeat(30), Kind::Symlink(b"../target".repeat(12))),
        sparse,
    ]
}
