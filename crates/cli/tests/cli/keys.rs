//! The owner's keys, recovery and rescue.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use serde_json::json;

use crate::harness::{Machine, run};

fn with_backup() -> Machine {
    let machine = Machine::new();
    machine.feed("backup --store s --name n -", b"content");
    machine
}

/// Another machine, with the store and with the owner's key as `safe.key`.
fn moved(old: &Machine) -> Machine {
    let new = Machine::new();
    old.copy("s", &new.path("s"));
    old.copy("home/owner.key", &new.path("safe.key"));
    new
}

#[test]
fn a_copied_store_can_be_written_after_recovery_and_not_before() {
    let old = with_backup();
    old.ok("identity add local --out web.id --store s");
    let new = moved(&old);
    old.copy("web.id", &new.path("web.id"));
    new.run("cat --store s n").failed(1, "sealstore recover --owner-key");
    new.run("gc --store s --owner-key safe.key").failed(1, "sealstore recover --owner-key");
    new.ok("key generate --out wrong.key");
    new.run("recover --store s --owner-key wrong.key").failed(1, "does not own");
    assert!(!new.has("home/owner.key"));

    assert!(new.ok("recover --store s --owner-key safe.key").stderr.contains("--keep-key"));
    assert!(!new.has("home/owner.key"));
    new.ok("gc --store s --owner-key safe.key");
    assert!(new.ok("recover --store s --owner-key safe.key --keep-key").stderr.contains("Copied"));
    assert_eq!(new.ok("cat --store s n").text(), "content");
    fs::remove_file(new.path("home/owner.key")).unwrap();
    let server = new.serve("--store s");
    assert_eq!(new.ok(&format!("cat n {}", server.as_identity("web.id"))).text(), "content");
}

#[test]
fn a_locked_daemon_is_recovered_from_the_owners_machine() {
    let owner = with_backup();
    let host = moved(&owner);
    let server = host.serve("--store s");
    owner.run(&format!("cat n {}", server.as_owner())).failed(1, "sealstore recover");
    owner.run(&format!("recover {}", server.as_owner())).failed(1, "--daemon-key");
    owner.ok(&server.advice());
    assert_eq!(owner.ok(&format!("cat n {}", server.as_owner())).text(), "content");
    server.stop();
    assert!(!host.has("home/owner.key"));
}

#[test]
fn the_owners_key_alone_reads_a_store() {
    let new = moved(&with_backup());
    let rescue = "--store s --owner-key safe.key --open-unshielded";
    assert_eq!(new.ok(&format!("cat n {rescue}")).text(), "content");
    new.run(&format!("forget n {rescue} --quiet")).failed(1, "reading only");
    new.run("gc --store s --owner-key safe.key").failed(1, "locked");
}

#[test]
fn a_passphrase_is_needed_until_it_is_removed() {
    let machine = with_backup();
    machine.write("secret", "\u{feff}open sesame\r\n");
    machine.write("wrong", "open says me");
    machine.run("key passphrase").failed(1, "--new-passphrase-file");
    machine.ok("key passphrase --new-passphrase-file secret");
    machine.run("cat --store s n").failed(1, "--passphrase-file");
    machine.run("cat --store s n --passphrase-file wrong").failed(1, "not the passphrase");

    let mut backup = machine.command("backup --store s --name env --command -- env");
    run(backup.env("SEALSTORE_PASSPHRASE", "open sesame"), b"").exited(0);
    machine.ok("key add --out recovery.key --store s --passphrase-file secret");
    machine.run("key show --owner-key recovery.key").failed(1, "needs its passphrase");
    machine.ok("key passphrase --remove --passphrase-file secret");
    let environment = machine.ok("cat --store s env");
    assert!(environment.text().contains("PATH=") && !environment.text().contains("sesame"));
}

#[test]
fn a_spare_key_works_until_it_is_removed() {
    let machine = with_backup();
    let recovery =
        machine.json("key generate --out recovery.key")["id"].as_str().unwrap().to_owned();
    let verify = || machine.run("key verify --store s --owner-key recovery.key");
    verify().failed(1, "does not own");
    machine.ok("key add --key recovery.key --store s");
    verify().exited(0);
    assert_eq!(machine.column("key list --store s", "id")[1], recovery);
    machine.ok(&format!("key remove {recovery} --store s"));
    verify().failed(1, "does not own");
    machine.run("key generate").failed(1, "exists");
}

#[test]
fn a_leaked_key_is_replaced_and_the_data_stays() {
    let machine = with_backup();
    machine.ok("identity add local --out web.id --store s");
    machine.copy("home/owner.key", &machine.path("leaked.key"));
    let leaked = machine.json("key show")["id"].as_str().unwrap().to_owned();
    let server = machine.serve("--store s");
    let at = server.as_owner();
    machine.ok(&format!("key replace --out new.key {at}"));
    assert_eq!(machine.read(format!("home/owner.key.{leaked}.old")), machine.read("leaked.key"));
    machine.run(&format!("cat n --owner-key leaked.key {at}")).failed(1, "does not own");
    assert_eq!(machine.ok(&format!("cat n {}", server.as_identity("web.id"))).text(), "content");

    machine.ok(&format!("key rotate {at}"));
    let attested = machine.json(&format!("attest {at}"));
    let generations = json!([
        { "number": 1, "exposures": ["unshielded", "replaced_owner_key"], "emptied": false },
        { "number": 2, "exposures": ["unshielded"], "emptied": false },
        { "number": 3, "exposures": ["unshielded"], "emptied": false },
    ]);
    assert_eq!(attested["store"]["generations"], generations);
    assert_eq!(attested["shielded"], false);
    let told = machine.ok(&format!("attest {}", server.as_identity("web.id")));
    assert!(told.text().contains("unshielded") && told.text().contains("EXPOSED"));
}

#[test]
fn a_key_that_the_store_refused_is_not_left_behind() {
    let machine = with_backup();
    machine
        .run("key add --out recovery.key --store s --open-unshielded -q")
        .failed(1, "reading only");
    assert!(!machine.has("recovery.key"));
}

#[test]
fn new_stores_and_copies_are_closed_to_other_users() {
    let machine = with_backup();
    fs::create_dir(machine.path("prepared")).unwrap();
    fs::set_permissions(machine.path("prepared"), Permissions::from_mode(0o775)).unwrap();
    machine.ok("init --store prepared");
    machine.ok("replicate copy --store s");
    let modes =
        ["s", "copy", "prepared"].map(|it| machine.path(it).metadata().unwrap().mode() & 0o777);
    assert_eq!(modes, [0o700, 0o700, 0o770]);
}

#[test]
fn a_key_file_that_is_open_to_other_users_is_named_and_one_that_they_can_write_is_refused() {
    let machine = with_backup();
    machine.ok("identity add local --out web.id --store s");
    let chmod =
        |file, mode| fs::set_permissions(machine.path(file), Permissions::from_mode(mode)).unwrap();
    chmod("home/machine.key", 0o666);
    assert!(machine.ok("cat n --store s").stderr.contains("0666"));
    assert_eq!(machine.path("home/machine.key").metadata().unwrap().mode() & 0o777, 0o600);

    let server = machine.serve("--store s");
    let (identity, owner) = (server.as_identity("web.id"), server.as_owner());
    for (file, at) in [("web.id", identity), ("home/owner.key", owner)] {
        let cat = |mode| {
            chmod(file, mode);
            machine.run(&format!("cat n {at}"))
        };
        cat(0o666).failed(1, "chmod 600");
        assert_eq!(cat(0o644).exited(0).stderr.matches("chmod 600").count(), 1);
        assert!(!cat(0o440).exited(0).stderr.contains("chmod"));
    }
}
