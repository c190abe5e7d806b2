//! Backups go where they are meant to: not into a bare mount point, nor a folder called `host:`.

use std::{fs, os::unix::fs::symlink};

use crate::harness::{Machine, run};

/// Leaves `usb` an empty folder, as a mount point is without its disk.
fn unmount(machine: &Machine) {
    fs::rename(machine.path("usb"), machine.path("away")).unwrap();
    fs::create_dir(machine.path("usb")).unwrap();
}

/// Fails if anything was left in the mount point.
fn mount(machine: &Machine) {
    fs::remove_dir(machine.path("usb")).unwrap();
    fs::rename(machine.path("away"), machine.path("usb")).unwrap();
}

#[test]
fn no_spelling_makes_a_store_in_a_bare_mount_point() {
    let machine = Machine::new();
    machine.write("data/file", "first");
    machine.ok("backup data --store usb/backups");
    symlink("usb/backups", machine.path("link")).unwrap();
    symlink(machine.path("usb"), machine.path("disk")).unwrap();
    symlink("backups", machine.path("usb/current")).unwrap();
    machine.ok("snapshots --store usb/current");
    unmount(&machine);
    let absolute = machine.path("usb/backups").display().to_string();
    let spellings = "usb/backups ./usb//backups/ data/../usb/backups usb/x/../backups link link/ \
        disk/backups usb/current disk/current";
    for store in spellings.split_whitespace().chain([&*absolute]) {
        machine.run(&format!("backup data --store {store}")).failed(1, "unmounted");
    }
    let key = machine.json("key show")["public_key"].as_str().unwrap().to_owned();
    let serve = format!("serve --listen 127.0.0.1:0 --owner {key}");
    for line in ["volume create v --size 1MiB", "snapshots", "gc", "replicate copy", &serve] {
        machine.run(&format!("{line} --store usb/backups")).failed(1, "unmounted");
    }
    mount(&machine);
    assert_eq!(machine.ok("backup data --store link").stderr, "");
    assert_eq!(machine.column("snapshots --store usb/backups", "id").len(), 2);
    machine.ok("backup data --store usb/another");
}

#[test]
fn init_makes_a_store_anew_and_disks_may_take_turns() {
    let machine = Machine::new();
    let back_up = || run(&mut machine.command("backup --store usb --name n -"), b"data");
    machine.ok("init --store usb");
    unmount(&machine);
    back_up().failed(1, "`sealstore init`");
    // The marker alone is no store either.
    machine.copy("away/sealstore.format", &machine.path("usb"));
    back_up().failed(1, "unmounted");
    machine.ok("init --store usb");
    assert_eq!(back_up().exited(0).stderr, "");
    fs::remove_dir_all(machine.path("usb")).unwrap();
    fs::rename(machine.path("away"), machine.path("usb")).unwrap();
    assert_eq!(back_up().exited(0).stderr, "");

    machine.ok("init --store stranger");
    unmount(&machine);
    fs::rename(machine.path("stranger"), machine.path("usb")).unwrap();
    assert!(back_up().exited(0).stderr.contains("holds another store"));
}

#[test]
fn what_a_client_has_seen_of_a_store_is_memory_enough() {
    let machine = Machine::new();
    machine.feed("backup --store usb/backups --name n -", b"data");
    fs::remove_dir_all(machine.path("home/places")).unwrap();
    unmount(&machine);
    machine.write("file", "data");
    machine.run("backup file --store usb/backups/").failed(1, "unmounted");
    mount(&machine);
}

#[test]
fn a_daemon_that_was_set_up_remotely_knows_its_place() {
    let (host, owner) = (Machine::new(), Machine::new());
    let key = owner.json("key generate")["public_key"].as_str().unwrap().to_owned();
    let options = format!("--store usb/s --owner {key}");
    let server = host.serve(&options);
    owner.ok(&server.advice());
    server.stop();
    unmount(&host);
    host.run(&format!("serve --listen 127.0.0.1:0 {options}")).failed(1, "--init");
    assert!(!host.has("usb/s"));
    assert!(host.serve(&format!("{options} --init")).advice().starts_with("init"));
}

#[test]
fn replicate_makes_no_second_copy_in_a_bare_mount_point() {
    let owner = Machine::with_store();
    let line = format!("replicate --store {} usb/copy", owner.path("s").display());
    // The second has no home folder.
    for machine in [&owner, &Machine::new()] {
        machine.ok(&line);
        unmount(machine);
        machine.run(&line).failed(1, "unmounted");
        machine.run("replicate usb/copy --list").failed(1, "unmounted");
        assert_eq!(machine.path("usb").read_dir().unwrap().count(), 0);
        machine.ok(&format!("{line} --init"));
        machine.ok(&line);
    }
}

#[test]
fn the_addresses_of_other_tools_make_no_folder() {
    let machine = Machine::with_store();
    machine.write("file", "data");
    machine.write("config.toml", "");
    let entries = || machine.path("").read_dir().unwrap().count();
    let before = entries();
    let advice = "s3://BUCKET/PREFIX";
    for place in ["sftp:u@host:/backups", "u@host:path", "b2:bucket", "file:///x", r"\\nas\x"] {
        machine.run(&format!("replicate --store s {place}")).failed(2, "./");
        machine.run(&format!("init --store {place}")).failed(2, advice);
        run(machine.command("backup file").env("SEALSTORE_STORE", place), b"").failed(2, advice);
        machine.write("config.toml", format!("store = '{place}'"));
        machine.run("backup file --config config.toml").failed(2, advice);
    }
    machine.run("backup file --store=~/backups").failed(2, "~");
    assert_eq!(entries(), before);

    machine.ok("replicate --store s ./u@host:path");
    machine.write("a:b/config.toml", "store = '~/backups'");
    machine.ok("backup file --config a:b/config.toml");
    machine.write("a:b/config.toml", "store = 'backups'");
    machine.ok("backup file --config a:b/config.toml");
    assert!(["u@host:path", "user/backups", "a:b/backups"].iter().all(|it| machine.has(it)));
}

#[test]
fn a_restore_or_an_export_to_a_remote_address_makes_no_local_file() {
    let machine = Machine::new();
    machine.feed("backup --store s --name n -", b"data");
    let entries = || machine.path("").read_dir().unwrap().count();
    let before = entries();
    for place in ["u@host:/srv", "10.0.0.12:out", "s3://bucket/out", "sftp:host:x", r"\\nas\x"] {
        machine.run(&format!("restore n {place} --store s")).failed(2, "./");
        machine.run(&format!("export n --out {place} --store s")).failed(2, "./");
    }
    assert_eq!(entries(), before);
    for place in ["./u@host:out", "out-2026-03-01T12:30:00", "sub/a:b"] {
        machine.ok(&format!("restore n {place} --store s"));
        assert_eq!(machine.read(format!("{place}/n")), b"data");
    }
}
