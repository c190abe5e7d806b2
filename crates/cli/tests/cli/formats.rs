//! Stores that earlier builds wrote, and one from a later build.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use sealstore_authority::Digest;
use sealstore_containers::{Store, StoreOptions};
use sealstore_tests::s3::S3Server;

use crate::{
    harness::{Machine, run, until},
    spoiled::{files, lose_entry},
};

const MARKER: &str = "s/sealstore.format";

pub(crate) fn kept_stores() -> Vec<PathBuf> {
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

/// Returns a machine with a copy of the committed store as `s`, and its keys beside it.
pub(crate) fn machine_with(kept: &Path) -> Machine {
    let machine = Machine::new();
    for (path, bytes) in files_under(kept) {
        machine.write(path.strip_prefix(kept).unwrap(), bytes);
    }
    fs::rename(machine.path("store"), machine.path("s")).unwrap();
    machine
}

fn assert_restores(machine: &Machine, target: &str) {
    assert_restores_from(machine, "s", target)
}

fn assert_restores_from(machine: &Machine, store: &str, target: &str) {
    let digests = String::from_utf8(machine.read("digests")).unwrap();
    assert!(digests.lines().count() > 5);
    for line in digests.lines() {
        let [digest, tenant, name, path] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}");
        };
        let at = format!("--store {store} --tenant {tenant}");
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
    machine.ok(&format!("check --store {store}"));
}

#[test]
fn a_store_of_each_format_is_recovered_restored_and_used() {
    let mut markers = Vec::new();
    for kept in kept_stores() {
        let machine = machine_with(&kept);
        markers.push(machine.read(MARKER));
        machine.ok("recover --store s --owner-key public-test-owner.key --keep-key");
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

/// Recovers a committed store, and brings back the snapshots that its digests name.
pub(crate) fn recover(machine: &Machine, store: &str) {
    machine.ok(&format!("recover --store {store} --owner-key public-test-owner.key --keep-key"));
    machine.ok(&format!("unforget --store {store} --tenant web forgotten"));
    machine.ok(&format!("volume snapshot vm --store {store} --tenant web"));
}

#[test]
fn a_store_of_each_format_is_whole_once_it_is_fanned_out() {
    for kept in kept_stores() {
        let (machine, mut options) = (machine_with(&kept), StoreOptions::default());
        options.large_above = 1;
        Store::open(&machine.path("s"), &options).unwrap().tend_stripes().unwrap();
        assert!(machine.read(MARKER).starts_with(b"sealstore format 2 "));
        recover(&machine, "s");
        assert_restores(&machine, "first");
        machine.ok("gc --now --max-waste 0 --store s");
        machine.ok("replicate copy --store s");
        assert_restores_from(&machine, "copy", "second");
    }
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_store_of_each_format_is_whole_in_a_bucket() {
    let server = S3Server::start();
    for (number, kept) in kept_stores().into_iter().enumerate() {
        let machine = machine_with(&kept).with_variables(S3Server::variables(server.address()));
        let store = format!("s3://bucket/kept-{number}");
        machine.ok(&format!("replicate {store} --store s"));
        recover(&machine, &store);
        assert_restores_from(&machine, &store, "first");
        machine.ok(&format!("gc --now --max-waste 0 --store {store}"));
        assert_restores_from(&machine, &store, "second");
    }
}

#[test]
fn an_earlier_builds_client_encrypted_store_goes_over_to_signed_snapshots() {
    let kept = kept_stores().into_iter().find(|it| it.ends_with("1-client-encrypted"));
    let machine = machine_with(&kept.unwrap());
    machine.ok("recover --store s --owner-key public-test-owner.key --keep-key");
    let server = machine.serve("--store s");
    let (at, owner) = (server.as_identity("public-test-web.identity"), server.as_owner());
    let old = machine.ok(&format!("cat v4 {owner}"));
    assert!(old.stderr.contains("is unauthenticated"), "{}", old.stderr);
    assert!(machine.ok(&format!("attest {at}")).stderr.contains("key rotate"));

    // The owner has done nothing yet, so the identity has no credential.
    machine.feed(&format!("backup --name first - {at}"), b"first");
    machine.ok(&format!("key rotate {owner}"));
    assert!(!machine.ok(&format!("attest {at}")).stderr.contains("key rotate"));
    machine.feed(&format!("backup --name second - {at}"), b"second");
    for name in ["first", "second"] {
        for reader in [at.clone(), format!("{owner} --tenant web")] {
            let read = machine.ok(&format!("cat {name} {reader}"));
            assert!(
                read.text() == name && !read.stderr.contains("authenticated"),
                "{}",
                read.stderr
            );
        }
    }
    machine.ok(&format!("volume snapshot vm --name disk {at}"));
    assert!(machine.ok(&format!("cat disk {at}")).stderr.contains("partly unauthenticated"));
}

#[test]
fn losing_the_first_entry_after_an_earlier_builds_checkpoint_looks_like_no_rollback() {
    const CHECKPOINT: u32 = 0x16;
    let kept = kept_stores().into_iter().find(|it| it.ends_with("1-enclave-encrypted"));
    let machine = machine_with(&kept.unwrap());
    let entry = |number: u32| machine.path(format!("s/log/0/{number:08x}"));
    let next = files(&machine, "s/log").iter().position(|it| *it == entry(CHECKPOINT + 1)).unwrap();
    while files(&machine, "s/log").len() > next {
        lose_entry(&machine, next);
    }
    machine.ok("recover --store s --owner-key public-test-owner.key --keep-key");
    let server = machine.serve("--store s");
    let at = server.as_identity("public-test-web.identity");
    let visit = || {
        let mut command = machine.command(&format!("snapshots {at}"));
        run(command.env("SEALSTORE_HOME", machine.path("visitor")), b"").exited(0);
    };
    visit();
    assert!(!entry(CHECKPOINT + 1).exists());
    for content in [b"one", b"two"] {
        machine.feed(&format!("backup --name new - {at}"), content);
    }
    lose_entry(&machine, next);
    machine.feed(&format!("backup --name new - {at}"), b"three");
    until(|| !entry(CHECKPOINT).exists());
    // Otherwise the daemon's memory would prove the visit, and not the log.
    let address = server.address();
    server.stop();
    let _server = machine.serve(&format!("--store s --listen {address}"));
    visit();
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
