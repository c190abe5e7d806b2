//! `check` and `repair`.

use std::path::PathBuf;

use crate::{
    harness::{Machine, noise},
    spoiled::{largest_container, zero},
};

/// A store with one tree, and the container that holds its big file.
fn with_tree(tenant: &str) -> (Machine, PathBuf) {
    let machine = Machine::with_store();
    machine.ok("--store s tenant add web --out web.identity");
    machine.write("tree/big\x1b", noise(1, 2 << 20));
    machine.write("tree/small", "small");
    machine.ok(&format!("--store s --tenant {tenant} backup --name tree tree"));
    let container = largest_container(&machine);
    (machine, container)
}

#[test]
fn a_bad_sector_is_found_and_mended() {
    let (machine, container) = with_tree("local");
    assert!(machine.ok("--store s check").text().contains("no damage"));
    zero(&container, 1 << 20..(1 << 20) + 4096);
    machine.ok("--store s check --metadata-only");
    let found = machine.run("--store s check --share 100%").exited(1);
    let name = container.file_name().unwrap().to_str().unwrap();
    assert!(found.text().contains(&format!("container {name}: mendable")), "{}", found.text());
    assert!(found.stderr.contains("nothing is lost; run `sealstore repair`"), "{}", found.stderr);
    assert_eq!(machine.json("--store s repair")["mended_objects"], 1);
    assert_eq!(machine.json("--store s check")["clean"], true);
    machine.run("--store s check --share 0").failed(2, "above 0 and up to 100");
}

#[test]
fn lost_files_are_named_and_the_next_backup_heals_them() {
    let (machine, container) = with_tree("web");
    zero(&container, 1 << 19..1 << 20);
    let found = machine.run("--store s check").exited(1);
    assert!(
        found.text().contains("tenant web): ") && found.text().contains("  tree/big\\"),
        "{}",
        found.text()
    );
    assert!(!found.text().contains(['\x1b']) && !found.text().contains("tree/small"));

    let server = machine.serve("--store s");
    let web = format!("--server {} --identity web.identity --allow-unshielded", server.url);
    let own = machine.run(&format!("{web} --json check")).exited(1).json();
    assert_eq!(own["snapshots"][0]["files"][0]["path"], "tree/big\x1b");
    machine.run(&format!("{web} repair")).failed(1, "lacks the right");
    let owner = server.as_owner();
    machine.run(&format!("{owner} repair")).exited(3);
    let old = machine.json(&format!("{web} snapshots"))[0].clone();
    assert_eq!(old["damaged"], true);

    // The agent's cache says that nothing has changed.
    machine.ok(&format!("{web} backup --name tree tree"));
    machine.ok(&format!("{web} restore {} out", old["id"].as_str().unwrap()));
    assert!(machine.read("out/tree/big\x1b") == machine.read("tree/big\x1b"));
    machine.ok(&format!("{owner} repair"));
    machine.ok(&format!("{owner} check"));
}
