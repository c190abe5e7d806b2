//! Helpers that damage the store `s`, and make incomplete snapshots in it.

use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
};

use crate::harness::{Machine, noise};

/// The files of a folder's subfolders, by their names.
pub(crate) fn files(machine: &Machine, folder: &str) -> Vec<PathBuf> {
    let shards = fs::read_dir(machine.path(folder)).unwrap().map(|shard| shard.unwrap().path());
    let files = shards.filter(|shard| shard.is_dir()).flat_map(|it| fs::read_dir(it).unwrap());
    let mut files: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    files.sort();
    files
}

pub(crate) fn largest_container(machine: &Machine) -> PathBuf {
    let containers = files(machine, "s/containers").into_iter();
    containers.max_by_key(|file| file.metadata().unwrap().len()).unwrap()
}

/// Deletes a log entry and its spare. `place` counts the entries that are left, from the oldest.
pub(crate) fn lose_entry(machine: &Machine, place: usize) {
    for folder in ["s/log", "s/spares"] {
        fs::remove_file(&files(machine, folder)[place]).unwrap();
    }
}

pub(crate) fn zero(file: &Path, range: Range<usize>) {
    let mut bytes = fs::read(file).unwrap();
    bytes[range].fill(0);
    fs::write(file, bytes).unwrap();
}

/// Backs up the folders `a` and `b`, of which `b` is missing unless it is to be `complete`.
/// Returns the snapshot's id.
pub(crate) fn back_up(machine: &Machine, options: &str, complete: bool) -> String {
    machine.write("a/file", "a");
    machine.write("b/file", "b");
    if !complete {
        fs::remove_dir_all(machine.path("b")).unwrap();
    }
    let ran = machine.run(&format!("backup --store s --json a b {options}"));
    ran.exited(if complete { 0 } else { 3 }).json()["id"].as_str().unwrap().into()
}

/// Makes a snapshot that `repair` then marks as damaged. It must be the store's only large one.
pub(crate) fn back_up_damaged(machine: &Machine, options: &str) {
    machine.feed(&format!("backup --store s {options} -"), &noise(7, 2 << 20));
    zero(&largest_container(machine), 1 << 19..1 << 20);
    assert_eq!(machine.run("repair --store s --json").json()["damaged_snapshots"], 1);
}
