//! `du`, `diff` with a folder, and listings of all tenants.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
};

use serde_json::json;

use crate::harness::{Machine, both_ways, column, noise};

#[test]
fn du_lists_the_largest_first_and_counts_hard_links_once() {
    both_ways(|machine, at| {
        machine.write("up/t/a/one", noise(1, 1000));
        machine.write("up/t/b/deep/two", noise(2, 5000));
        machine.write("up/t/c", noise(3, 2000));
        fs::hard_link(machine.path("up/t/a/one"), machine.path("up/t/b/link")).unwrap();
        machine.ok(&format!("backup up/t --name n {at}"));
        let rows = |line: &str| {
            let all = machine.json(&format!("du n {line} {at}"));
            let row = |it: &serde_json::Value| json!([it["path"], it["bytes"], it["files"]]);
            json!(all.as_array().unwrap().iter().map(row).collect::<Vec<_>>())
        };
        let top = json!([
            ["up/t", 8000, 4],
            ["up/t/b", 5000, 2],
            ["up/t/c", 2000, 1],
            ["up/t/a", 1000, 1]
        ]);
        assert_eq!(rows(""), top);
        assert_eq!(rows("up/t/b --depth 0"), json!([["up/t/b", 6000, 2]]));
        assert_eq!(rows("up/t/c"), json!([["up/t/c", 2000, 1]]));
        assert_eq!(rows("--depth 3")[3], json!(["up/t/b/deep/two", 5000, 1]));
        machine.run(&format!("du n nowhere {at}")).failed(1, "has no nowhere");
    });
}

#[test]
fn diff_compares_a_snapshot_with_its_source_and_with_a_restore() {
    both_ways(|machine, at| {
        for name in ["gone/x", "mode", "same", "silent", "type/x"] {
            machine.write(format!("t/{name}"), noise(1, 200_000));
        }
        machine.write("beside", "not a source");
        let source = machine.path("t");
        machine.ok(&format!("backup {} --name n {at}", source.display()));
        machine.ok(&format!("restore n out {at}"));
        for folder in ["t", "./t/", "out", "/", source.to_str().unwrap()] {
            assert_eq!(machine.ok(&format!("diff n {folder} {at}")).text(), "", "{folder}");
        }

        // This change shows neither in the size nor in the time.
        let time = machine.path("t/silent").metadata().unwrap().modified().unwrap();
        machine.write("t/silent", noise(2, 200_000));
        File::open(machine.path("t/silent")).unwrap().set_modified(time).unwrap();
        fs::set_permissions(machine.path("t/mode"), Permissions::from_mode(0o400)).unwrap();
        for name in ["t/gone", "t/type"] {
            fs::remove_dir_all(machine.path(name)).unwrap();
        }
        symlink("/", machine.path("t/type")).unwrap();
        machine.write("t/new/x", "");
        machine.write("t/cache/x", "");
        let changes = machine.ok(&format!("diff n t --exclude cache {at}"));
        let lead = format!("{}/", source.strip_prefix("/").unwrap().display());
        assert_eq!(
            changes.text().replace(&lead, ""),
            "- gone\n- gone/x\nU mode\n+ new\n+ new/x\nM silent\nM type\n- type/x\n"
        );
        machine.run(&format!("diff n n --exclude x {at}")).failed(2, "put ./ before it");
        assert!(
            machine
                .run(&format!("diff n ./none {at}"))
                .exited(1)
                .stderr
                .contains("cannot read the folder")
        );
    });
}

#[test]
fn diff_is_not_misled_by_a_folder_that_holds_its_own_name() {
    let machine = Machine::with_store();
    for name in ["site/manage.py", "site/site/settings.py"] {
        machine.write(name, "text");
    }
    machine.ok("backup -C site . --name n --store s");
    machine.write("site/log", "text");
    assert_eq!(machine.ok("diff n site --store s").text(), "+ log\n");
    let log = machine.path("site/log");
    assert_eq!(
        machine.ok(&format!("diff n site --exclude {} --store s", log.display())).text(),
        ""
    );
}

#[test]
fn the_owner_is_pointed_to_the_snapshots_of_other_tenants() {
    let machine = Machine::with_store();
    machine.write("t/file", "text");
    for tenant in ["web", "db"] {
        machine.ok(&format!("tenant add {tenant} --out {tenant}.id --store s"));
        machine.ok(&format!("backup t --name n --tenant {tenant} --store s"));
    }
    let check = |at: &str| {
        for command in ["snapshots", "find file", "snapshots --json"] {
            let said = machine.ok(&format!("{command} {at}")).stderr;
            assert!(said.contains("2 snapshots (db, web): pass --all-tenants"), "{said}");
            assert!(!said.contains("No snapshots"), "{said}");
        }
        assert_eq!(
            column(&machine.json(&format!("snapshots --all-tenants {at}")), "tenant"),
            ["db", "web"]
        );
        let found = machine.ok(&format!("find file --all-tenants {at}"));
        assert_eq!(found.text().lines().map(|line| &line[..3]).collect::<Vec<_>>(), ["db ", "web"]);
    };
    check("--store s");
    let said = machine.run("rewrite --all --exclude file --store s").exited(1).stderr;
    assert!(said.contains("(db, web): pass --tenant NAME"), "{said}");
    let server = machine.serve("--store s");
    check(&server.as_owner());
    let web = server.as_identity("web.id");
    assert_eq!(machine.ok(&format!("snapshots {web}")).stderr, "");
    machine.run(&format!("snapshots --all-tenants {web}")).failed(2, "the owner's key");
}

#[test]
fn a_time_may_be_relative() {
    let machine = Machine::with_store();
    for (name, time) in [("old", "9d"), ("recent", "3d"), ("new", "now")] {
        machine.feed(&format!("backup - --name {name} --time {time} --store s"), b"text");
    }
    assert_eq!(machine.column("snapshots --before 7d --store s", "name"), ["old"]);
    assert_eq!(machine.column("snapshots --before yesterday --store s", "name"), ["old", "recent"]);
}

#[test]
fn a_folder_can_follow_a_snapshot_after_a_colon() {
    let machine = Machine::with_store();
    machine.write("t/sub/file", "text");
    machine.write("copy/new", "");
    machine.ok("backup t --name n --store s");
    assert_eq!(machine.ok("ls n:t/sub --store s").text(), "t/sub\nt/sub/file\n");
    assert_eq!(machine.json("du n:/t sub/file --store s")[0]["bytes"], 4);
    assert_eq!(machine.ok("diff n:t/sub copy --store s").text(), "- t/sub/file\n+ t/sub/new\n");

    machine.ok("backup copy --name n:t --store s");
    machine.run("restore n:t t --delete --store s").failed(2, "can mean two things");
    assert!(machine.ok("restore n:t out --store s").stderr.contains("write `n --path t`"));
    assert!(machine.has("out/copy/new"));
}
