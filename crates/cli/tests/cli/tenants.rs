//! Tenants, identities and `stats`.

use std::os::unix::fs::PermissionsExt;

use crate::harness::{Machine, noise};

#[test]
fn tenants_share_storage_and_nothing_else() {
    let (machine, data) = (Machine::with_store(), noise(1, 2 << 20));
    let server = machine.serve("--store s");
    for name in ["a", "b"] {
        machine.ok(&format!("tenant add {name} --out {name}.id {}", server.as_owner()));
        let at = server.as_identity(&format!("{name}.id"));
        machine.feed(&format!("backup --name of-{name} - {at}"), &data);
    }
    assert_eq!(machine.path("a.id").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let (a, b) = (server.as_identity("a.id"), server.as_identity("b.id"));
    assert_eq!(machine.column(&format!("snapshots {b}"), "name"), ["of-b"]);
    let id = &machine.column(&format!("snapshots {a}"), "id")[0];
    machine.run(&format!("cat {id} {b}")).failed(1, "no snapshot");
    machine.run(&format!("tenant add c --out c.id {b}")).failed(1, "only the owner");
    let own = serde_json::json!({ "snapshots": 1, "logical_bytes": data.len() });
    assert_eq!(machine.json(&format!("stats {b}")), own);
    let owner = server.as_identity("home/owner.key");
    assert_eq!(machine.column(&format!("snapshots --tenant a {owner}"), "name"), ["of-a"]);
    server.stop();

    let all = machine.json("stats --store s");
    assert_eq!(all["saved_by_deduplication"], data.len());
    let on_disk = all["disk_bytes"].as_f64().unwrap();
    assert!((1.0..1.2).contains(&(on_disk / data.len() as f64)), "{all}");
    assert!((all["ratio"].as_f64().unwrap() * on_disk - 2.0 * data.len() as f64).abs() < 1.0);
}

#[test]
fn rights_hold_and_a_lost_identity_is_replaced() {
    let machine = Machine::with_store();
    let first = machine.json("tenant add web --out old.id --rights write --store s");
    let server = machine.serve("--store s");
    let (owner, old) = (server.as_owner(), server.as_identity("old.id"));
    machine.feed(&format!("backup --name n - {old}"), b"history");
    machine.run(&format!("cat n {old}")).failed(1, "lacks the right");
    machine.run(&format!("backup --name n --time 2020-01-01 - {old}")).failed(1, "only the owner");

    machine.ok(&format!("identity revoke {} {owner}", first["id"].as_str().unwrap()));
    machine.run(&format!("backup --name n - {old}")).failed(1, "revoked");
    machine.ok(&format!("identity add web --out new.id --label new {owner}"));
    assert_eq!(machine.column(&format!("identity list {owner}"), "label"), ["new"]);
    assert_eq!(machine.ok(&format!("cat n {}", server.as_identity("new.id"))).text(), "history");

    machine.ok(&format!("identity add --rights monitor --out watch.id {owner}"));
    assert_eq!(machine.json(&format!("stats {}", server.as_identity("watch.id")))["snapshots"], 1);

    machine.ok(&format!("tenant remove web {owner}"));
    machine.run(&format!("snapshots {}", server.as_identity("new.id"))).failed(1, "revoked");
    assert_eq!(machine.json(&format!("tenant list {owner}"))[1]["removed"], true);
    assert_eq!(machine.ok(&format!("cat n --tenant web {owner}")).text(), "history");
}

#[test]
fn a_failed_enrolment_changes_neither_store_nor_files() {
    let machine = Machine::with_store();
    machine.write("taken", "precious");
    machine.run("tenant add web --out taken --store s").failed(1, "exists");
    machine.run("tenant add web --out no/folder --store s").failed(1, "folder");
    machine.run("tenant add web --out id --rights monitor --store s").failed(1, "no tenant");
    machine.run("tenant add web --out id --rights fly --store s").failed(2, "no right");
    machine.run("tenant add local --out id --store s").failed(1, "identity add");
    machine.run("identity add web --out id --store s").failed(1, "no such tenant");
    assert_eq!(machine.column("tenant list --store s", "name"), ["local"]);
    assert!(machine.read("taken") == b"precious" && !machine.has("id"));
}

#[test]
fn a_local_backup_may_name_a_new_tenant() {
    let machine = Machine::new();
    let ran = machine.feed("backup --store s --tenant lab --name n -", b"content");
    assert!(ran.stderr.contains("new tenant lab"));
    assert!(machine.column("snapshots --store s", "name").is_empty());
    assert_eq!(machine.ok("cat --store s --tenant lab n").text(), "content");
    machine.run("snapshots --store s --tenant lob").failed(1, "no such tenant");
}
