//! Importing repositories that the real restic has made: the program that `$SEALSTORE_RESTIC` names.

mod access;
mod damage;
mod files;
mod history;
mod servers;

use std::{
    collections::BTreeMap,
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;

use crate::harness::{Machine, Ran, run};

const PASSWORD: &str = "correct horse";
const IMPORT: &str = "import restic repo --store s";

/// A machine with an empty repository in `repo`, whose password every command has.
fn with_repository(init_options: &str) -> Machine {
    let machine = Machine::new().with_variables([("RESTIC_PASSWORD".into(), PASSWORD.into())]);
    restic(&machine, &format!("init {init_options}"));
    machine
}

/// `line` is split at spaces.
fn restic_command(machine: &Machine, line: &str) -> Command {
    let mut command = Command::new(env::var_os("SEALSTORE_RESTIC").unwrap());
    command.args(line.split_whitespace()).arg("--no-cache").current_dir(machine.path(""));
    command.env_clear().env("RESTIC_REPOSITORY", machine.path("repo"));
    command.env("RESTIC_PASSWORD", PASSWORD).env("TZ", "UTC");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn restic(machine: &Machine, line: &str) -> Ran {
    run(&mut restic_command(machine, line), b"").exited(0)
}

/// Backs up with restic, and returns the snapshot's id.
fn back_up(machine: &Machine, arguments: &str) -> String {
    let summary = restic(machine, &format!("backup --quiet --json {arguments}")).json();
    summary["snapshot_id"].as_str().unwrap().into()
}

/// Checks that an item of an import's result restores as restic restores its snapshot.
fn assert_restores_alike(machine: &Machine, item: &Value, store: &str) {
    let [theirs, ours] =
        [&item["restic_id"], &item["snapshot"]["id"]].map(|id| id.as_str().unwrap());
    restic(machine, &format!("restore {theirs} --target {ours}.expected"));
    machine.ok(&format!("restore {ours} {ours}.found {store}"));
    let [expected, found] =
        ["expected", "found"].map(|end| describe(&machine.path(format!("{ours}.{end}"))));
    assert_eq!(Vec::from_iter(found.keys()), Vec::from_iter(expected.keys()));
    for (path, description) in &found {
        assert_eq!(description, &expected[path], "{path:?}");
    }
}

/// All that a restore sets, for each path under `top`.
fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut first_names) = (BTreeMap::new(), BTreeMap::new());
    for path in paths_under(top) {
        let (it, name) = (path.symlink_metadata().unwrap(), path.strip_prefix(top).unwrap());
        let content =
            it.is_file().then(|| sealstore_client::Digest::of(&[&fs::read(&path).unwrap()]));
        let first_name = first_names.entry(it.ino()).or_insert(name.to_owned());
        let numbers = (it.uid(), it.gid(), it.mtime(), it.mtime_nsec(), it.rdev(), it.nlink());
        let rest =
            (content.map(|it| it.to_string()), path.read_link().ok(), first_name, xattrs(&path));
        all.insert(name.to_owned(), format!("{:o} {numbers:?} {rest:?}", it.mode()));
    }
    all
}

fn paths_under(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().map(Result::unwrap) {
        paths.push(entry.path());
        if entry.file_type().unwrap().is_dir() {
            paths.extend(paths_under(&entry.path()));
        }
    }
    paths.sort();
    paths
}

fn xattrs(path: &Path) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let mut names = [0; 4096];
    let len = rustix::fs::llistxattr(path, &mut names).unwrap_or(0);
    let with_value = |name: &[u8]| {
        let mut value = [0; 4096];
        let len = rustix::fs::lgetxattr(path, name, &mut value).unwrap();
        (name.to_vec(), value[..len].to_vec())
    };
    names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(with_value).collect()
}

fn statuses(result: &Value) -> Vec<String> {
    crate::harness::column(&result["snapshots"], "status")
}
