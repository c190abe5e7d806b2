//! Stores that earlier builds wrote, and one from a later build.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sealstore_authority::Digest;

use crate::harness::Machine;

const MARKER: &str = "s/sealstore.format";

fn kept_stores() -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores");
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.is_dir()).collect()
}

fn files_under(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = |path: PathBuf| match path.is_dir() {
        true => files_under(&path),
        false => [(path.clone(), fs::read(path).unwrap())].into(),
    };
    paths.flat_map(files).collect()
}

fn assert_restores(machine: &Machine, target: &str) {
    let digests = String::from_utf8(machine.read("digests")).unwrap();
    assert!(digests.lines().count() > 5);
    for line in digests.lines() {
        let [digest, tenant, name, path] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        let at = format!("--store s --tenant {tenant}");
        let content = if path == "-" {
            machine.ok(&format!("cat {name} {at}")).stdout
        } else {
            if !machine.has(target) {
                machine.ok(&format!("restore {name} {target} {at}"));
            }
            machine.read(Path::new(target).join(path))
        };
        assert_eq!(Digest::of(&[&content]).to_string(), digest, "{line}");
    }
    machine.ok("check --store s");
}

#[test]
fn a_store_of_each_format_is_recovered_restored_and_used() {
    let mut markers = Vec::new();
    for kept in kept_stores() {
        let machine = Machine::new();
        for (path, bytes) in files_under(&kept) {
            machine.write(path.strip_prefix(&kept).unwrap(), bytes);
        }
        fs::rename(machine.path("store"), machine.path("s")).unwrap();
        markers.push(machine.read(MARKER));
        machine.ok("recover --store s --owner-key public-test-owner.key");
        assert_eq!(machine.column("snapshots --store s", "name"), ["v2", "v3", "v4"]);
        machine.ok("unforget --store s --tenant web forgotten");
        machine.ok("volume snapshot vm --store s --tenant web");
        assert_restores(&machine, "first");

        let server = machine.serve("--store s");
        let at = server.as_identity("public-test-web.identity");
        machine.feed(&format!("backup --name new - {at}"), b"content");
        server.stop();
        machine.ok("gc --now --max-waste 0 --store s");
        machine.ok("optimize --store s");
        assert_restores(&machine, "second");
    }
    let current = Machine::with_store().read(MARKER);
    assert!(markers.contains(&current), "run tests/stores/make for the new format");
}

#[test]
fn a_newer_store_is_refused_untouched() {
    let machine = Machine::new();
    machine.feed("backup --store s --name n -", b"content");
    machine.write(MARKER, "sealstore format 999 d61a6a05\n");
    machine.write("s/log/.unfinished-by-a-newer-version", "x");
    let before = files_under(&machine.path("s"));
    for line in [
        "init",
        "backup --name n -",
        "snapshots",
        "cat n",
        "cat n --open-unshielded",
        "forget n",
        "gc --now",
        "check",
        "repair",
        "recover --owner-key home/owner.key",
        "serve --listen 127.0.0.1:0",
    ] {
        machine.run(&format!("{line} --store s")).failed(1, "newer version");
        assert!(files_under(&machine.path("s")) == before, "{line}");
    }
}
