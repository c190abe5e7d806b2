//! `rewrite`.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use crate::harness::{Machine, both_ways, noise};

const SECRET: &[u8] = b"hunter2-is-the-password-of-the-database";

/// A tree in which the secret shares a chunk with its neighbours.
fn write_tree(machine: &Machine) {
    machine.write("t/big", noise(1, 3 << 20));
    for index in 0..200 {
        machine.write(format!("t/conf/{index:03}"), noise(index, 700));
    }
    machine.write("t/conf/100.pem", SECRET);
    machine.write("t/keys/long.pem", noise(2, 100_000));
    machine.write("t/last", noise(3, 5000));
}

fn assert_restores_the_rest(machine: &Machine, at: &str, snapshot: &str) {
    machine.ok(&format!("restore {snapshot} out {at}"));
    let changes = machine.ok(&format!("diff {snapshot} ./t {at}"));
    assert_eq!(changes.text(), "+ t/conf/100.pem\n+ t/keys/long.pem\n");
    for name in ["t/big", "t/conf/000", "t/conf/100", "t/conf/101", "t/conf/199", "t/last"] {
        assert!(machine.read(format!("out/{name}")) == machine.read(name), "{name}");
    }
    assert!(!machine.has("out/t/conf/100.pem") && !machine.has("out/t/keys/long.pem"));
}

#[test]
fn it_removes_files_and_keeps_times_names_tags_and_order() {
    both_ways(|machine, at| {
        write_tree(machine);
        machine.ok(&format!("backup t --name n --tag one {at}"));
        machine.ok(&format!("backup t --name n --tag two {at}"));
        machine.ok(&format!("backup t --name n --exclude *.pem {at}"));
        let before = machine.json(&format!("snapshots {at}"));

        let plan = machine.json(&format!("rewrite --all --exclude *.pem --dry-run {at}"));
        assert_eq!((&plan[1]["files"], &plan[1]["bytes"]), (&2.into(), &100_039.into()));
        assert_eq!(machine.json(&format!("snapshots {at}")), before);

        let ran = machine.ok(&format!("rewrite --all --exclude *.pem {at}"));
        assert!(ran.stderr.contains("Rewrote 2 of 3") && ran.stderr.contains("gc --now"));
        let after = machine.json(&format!("snapshots {at}"));
        for index in 0..3 {
            for field in ["time", "name", "tags", "state"] {
                assert_eq!(after[index][field], before[index][field]);
            }
            assert_eq!(after[index]["id"] == before[index]["id"], index == 2);
        }
        assert_eq!(machine.column(&format!("snapshots --forgotten {at}"), "id").len(), 2);
        assert_eq!(machine.ok(&format!("find *.pem {at}")).text(), "");
        assert_restores_the_rest(machine, at, after[0]["id"].as_str().unwrap());
    });
}

fn stored_bytes(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata().unwrap() {
        status if status.is_dir() => stored_bytes(&entry.path()),
        status => status.len(),
    };
    fs::read_dir(folder).unwrap().map(|entry| size(entry.unwrap())).sum()
}

#[test]
fn the_purge_frees_the_files_in_both_modes() {
    for mode in ["", "--mode client-encrypted"] {
        let machine = Machine::new();
        machine.ok(&format!("init --store s {mode}"));
        write_tree(&machine);
        machine.write("t/keys/long.pem", noise(2, 4 << 20));
        machine.ok("backup t --name n --store s");
        machine.ok("rewrite n --exclude *.pem --store s");
        let before = stored_bytes(&machine.path("s"));
        machine.ok("gc --now --max-waste 0 --store s");
        assert!(stored_bytes(&machine.path("s")) + (7 << 19) < before, "{mode}");
        machine.ok("check --store s");
        assert_restores_the_rest(&machine, "--store s", "n");
    }
}

#[test]
fn the_other_names_of_a_removed_file_stay_linked_and_are_named() {
    let machine = Machine::with_store();
    machine.write("t/a", SECRET);
    for name in ["t/b", "t/c"] {
        fs::hard_link(machine.path("t/a"), machine.path(name)).unwrap();
    }
    machine.ok("backup t --name n --store s");
    let ran = machine.run("rewrite n --exclude t/a --store s").exited(3);
    assert!(ran.stderr.contains("t/b: it stays, and is a hard link to t/a"), "{}", ran.stderr);
    assert!(!machine.ok("ls n --long --store s").text().contains("t/a"));
    machine.ok("restore n out --store s");
    let inode = |name| machine.path(name).metadata().unwrap().ino();
    assert_eq!((inode("out/t/b"), machine.read("out/t/c")), (inode("out/t/c"), SECRET.into()));
}

#[test]
fn what_cannot_be_removed_is_named() {
    let machine = Machine::with_store();
    write_tree(&machine);
    machine.ok("backup t --name n --store s");
    machine
        .run("rewrite --all --exclude *.pme --store s")
        .failed(1, "nothing in 1 snapshot matches");
    machine.run("rewrite --exclude x --store s").failed(2, "SNAPSHOT");
    machine.run("rewrite --all --store s").failed(2, "--exclude");
    assert!(machine.run("rewrite n --exclude t --store s").exited(1).stderr.contains("forget it"));
    let ran = machine
        .run("rewrite n --exclude keys --exclude long.pem --exclude typo --store s")
        .exited(3);
    assert_eq!(ran.stderr.matches("matches nothing").count(), 1);
    assert!(ran.stderr.contains("'typo' matches nothing"), "{}", ran.stderr);
}

#[test]
fn a_path_may_be_spelled_as_for_a_backup() {
    let machine = Machine::with_store();
    for name in ["user/private/key", "user/a[1]", "user/a1"] {
        machine.write(name, SECRET);
    }
    let home = machine.path("user").display().to_string();
    machine.ok(&format!("backup {home} --name n --store s"));
    machine.ok(&format!("rewrite n --exclude ~//private --exclude {home}/a[1] --store s"));
    let left = machine.ok(&format!("ls n {home} --store s"));
    assert_eq!(left.text(), format!("{0}\n{0}/a1\n", &home[1..]));
}

#[test]
fn a_path_means_the_same_in_all_snapshots_and_its_lookalikes_are_named() {
    let machine = Machine::with_store();
    for name in ["t/app/conf/key", "t/other"] {
        machine.write(name, SECRET);
    }
    machine.ok("backup -C t . --name old --store s");
    machine.write("t/conf/key", SECRET);
    machine.ok("backup -C t . --name new --store s");
    let said = machine.run("rewrite --all --exclude conf/key --store s").exited(3).stderr;
    assert!(said.contains("app/conf/key: it stays, and may be the same as conf/key"), "{said}");
    assert_eq!(machine.column("find key --store s", "path"), ["app/conf/key"; 2]);

    let source = machine.path("t").display().to_string();
    machine.ok(&format!("backup {source} --name absolute --store s"));
    let said = machine.run(&format!("rewrite --all --exclude {source}/other --store s")).exited(3);
    assert_eq!(said.stderr.matches(" other: it stays").count(), 2, "{}", said.stderr);
}

#[test]
fn an_incomplete_snapshot_stays_incomplete_and_says_what_it_lacks() {
    let machine = Machine::with_store();
    write_tree(&machine);
    machine.run("backup t missing gone.pem --name n --store s").exited(3);
    machine.ok("rewrite n --exclude *.pem --store s");
    let said = machine.run("ls n --store s").exited(3).stderr;
    assert!(said.contains("incomplete missing") && !said.contains("gone.pem"), "{said}");
}

#[test]
fn it_needs_the_right_to_delete() {
    let machine = Machine::with_store();
    write_tree(&machine);
    machine.ok("tenant add web --rights write,read --out web.id --store s");
    let server = machine.serve("--store s");
    let at = server.as_identity("web.id");
    machine.ok(&format!("backup t --name n {at}"));
    let before = machine.json(&format!("snapshots {at}"));
    machine.run(&format!("rewrite n --exclude *.pem {at}")).failed(1, "right");
    assert_eq!(machine.json(&format!("snapshots {at}")), before);
}

#[test]
fn a_removed_tenant_is_rewritten_once_it_is_reinstated() {
    let machine = Machine::with_store();
    machine.write("t/key.pem", SECRET);
    machine.ok("tenant add web --out web.id --store s");
    machine.ok("backup t --name n --store s --tenant web");
    machine.ok("tenant remove web --store s");
    let rewrite = "rewrite n --exclude *.pem --store s --tenant web";
    machine.run(rewrite).failed(1, "has been removed");
    let policy = machine.ok("policy show --store s");
    machine.write("p.toml", policy.text().replace("removed = true", "removed = false"));
    machine.ok("policy apply --store s p.toml");
    machine.ok(rewrite);
}
