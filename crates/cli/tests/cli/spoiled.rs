//! Makes snapshots that are not complete, in the store `s`.

use std::fs;

use crate::harness::{Machine, noise};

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
    let shards = fs::read_dir(machine.path("s/containers")).unwrap();
    let files = shards.flat_map(|shard| fs::read_dir(shard.unwrap().path()).unwrap());
    let largest = files.map(Result::unwrap).max_by_key(|file| file.metadata().unwrap().len());
    let path = largest.unwrap().path();
    let mut bytes = fs::read(&path).unwrap();
    bytes[1 << 19..1 << 20].fill(0);
    fs::write(path, bytes).unwrap();
    assert_eq!(machine.run("repair --store s --json").json()["damaged_snapshots"], 1);
}
