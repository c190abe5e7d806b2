use std::collections::HashSet;

use rand::prelude::*;

use super::*;
use crate::entry::HardLink;
use crate::{Device, Entry, Kind, Result, Timestamp, TreePath, Xattr};

const CONTENT_LEN: u64 = 1 << 50;

fn write(entries: &[Entry]) -> Vec<Vec<u8>> {
    let mut writer = ManifestWriter::new();
    entries.iter().for_each(|entry| writer.push(entry).unwrap());
    writer.finish().unwrap().map(Result::unwrap).collect()
}

fn read(manifest: &[u8]) -> Result<Vec<Entry>> {
    read_all(manifest, CONTENT_LEN)
}

fn varied(count: usize, rng: &mut StdRng) -> Vec<Entry> {
    let entry = |index| {
        let path = TreePath::new(format!("d{:04}/f{index:07}", index / 100));
        let device = Device { major: rng.random(), minor: rng.random() };
        let kinds = [Kind::Directory, Kind::Symlink(vec![0xff, b'\n']), Kind::CharDevice(device)];
        let kind = kinds.get(rng.random_range(0..6)).cloned().unwrap_or(Kind::File);
        let mut entry = Entry::new(path, kind, rng.random());
        (entry.uid, entry.gid) = (rng.random_range(0..2), rng.random());
        let mut name = || ["ann", "zoë"].get(rng.random_range(0..3)).map(|&name| name.into());
        (entry.user, entry.group) = (name(), name());
        entry.flags = if rng.random_bool(0.1) { rng.random() } else { 0 };
        entry.mtime = Timestamp { seconds: rng.random(), nanos: rng.random_range(0..999_999_999) };
        if rng.random_bool(0.1) {
            entry.xattrs.push(Xattr { name: b"user.a".into(), value: vec![0, 1] });
        }
        if entry.kind == Kind::File {
            entry.size = rng.random_range(100..1 << 40);
            entry.content.offset = rng.random_range(0..1 << 40);
            entry.content.digest = rng.random();
            entry.content.holes = [0..7, 50..entry.size][..rng.random_range(0..3)].to_vec();
            entry.link =
                rng.random_bool(0.1).then(|| HardLink { first: TreePath::new("a"), names: 2 });
        }
        entry
    };
    (0..count).map(entry).collect()
}

fn plain(names: impl Iterator<Item = String>) -> Vec<Entry> {
    let entry = |(index, name)| {
        let mut entry = Entry::new(TreePath::new(name), Kind::File, 0o644);
        (entry.size, entry.content.offset) = (10, 10 * index as u64);
        entry
    };
    names.enumerate().map(entry).collect()
}

#[test]
fn entries_come_back_at_every_height() {
    let mut rng = StdRng::seed_from_u64(1);
    for count in [1, 2, 300, 1024, 5000, 150_000] {
        let entries = varied(count, &mut rng);
        assert!(read(&write(&entries).concat()).unwrap() == entries, "{count}");
    }
}

#[test]
fn the_longest_paths_fit() {
    let stem = format!("{}/", "n".repeat(63)).repeat(crate::path::MAX_DEPTH - 1) + &"n".repeat(60);
    let path = |index| TreePath::parse(format!("{stem}{index:04}").into()).unwrap();
    let entry = |index| {
        let link = Some(HardLink { first: path(0), names: 20 });
        Entry { link, ..Entry::new(path(index), Kind::Fifo, 0) }
    };
    let entries: Vec<Entry> = (0..20).map(entry).collect();
    assert!(read(&write(&entries).concat()).unwrap() == entries);
}

#[test]
fn a_new_file_changes_only_the_nodes_above_it() {
    let names = || (0..50_000).map(|index| format!("d/{index:06}"));
    let before: HashSet<Vec<u8>> = write(&plain(names())).into_iter().collect();
    let after = write(&plain(["d/0".to_owned()].into_iter().chain(names())));
    let changed = after.iter().filter(|node| !before.contains(*node)).count();
    assert!(after.len() > 100 && changed <= 5, "{changed} of {}", after.len());
}

#[test]
fn refuses_unsafe_and_unordered_paths() {
    let cases: [&[&str]; 6] =
        [&[".."], &["a/../../b"], &["/etc/passwd"], &["b", "a"], &["a", "a"], &[""]];
    for paths in cases {
        let entry = |path: &&str| Entry::new(TreePath::unchecked(path.as_bytes()), Kind::File, 0);
        let entries: Vec<Entry> = paths.iter().map(entry).collect();
        assert!(read(&write(&entries).concat()).is_err(), "{paths:?}");
    }
}

#[test]
fn altered_bytes_give_an_error_or_ordered_entries() {
    let mut rng = StdRng::seed_from_u64(2);
    let good = write(&varied(700, &mut rng)).concat();
    let mut refused = 0;
    for round in 0..3000 {
        let mut bytes = good.clone();
        // The index and the footer are a small part, so half of the rounds aim there.
        let start = if round % 2 == 0 { 0 } else { bytes.len() - 100 };
        for _ in 0..rng.random_range(1..4) {
            bytes[rng.random_range(start..good.len())] = rng.random();
        }
        match read(&bytes) {
            Ok(entries) => assert!(entries.is_sorted_by(|a, b| a.path < b.path)),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 1000);
}

#[test]
fn a_later_version_is_named_as_such() {
    let mut bytes = write(&plain(["a".to_owned()].into_iter())).concat();
    *bytes.last_mut().unwrap() += 1;
    assert!(matches!(read(&bytes), Err(crate::Error::NewerFormat)));
}
