//! `policy show` and `policy apply`.

use crate::harness::{Machine, run};

fn changes(machine: &Machine, options: &str) -> usize {
    machine.json(&format!("policy apply --store s {options}"))["changes"].as_array().unwrap().len()
}

#[test]
fn one_file_enrols_200_hosts_once() {
    let machine = Machine::with_store();
    let host = |number| {
        format!(
            "[[tenant]]\r\nname = 'web{number}'\r\nsharing-group = 'web'\r\n\
             identity = [{{ rights = ['write'] }}]\r\n"
        )
    };
    let hosts: String = (0..200).map(host).collect();
    machine.write("p.toml", format!("\u{feff}hosts = ['backup.example']\r\n{hosts}[[upkeep]]"));
    machine.run("policy apply --store s p.toml").failed(2, "--out-dir");
    assert_eq!(changes(&machine, "p.toml --out-dir ids --dry-run"), 602);
    assert!(!machine.has("ids"));
    assert_eq!(changes(&machine, "p.toml --out-dir ids"), 602);
    assert_eq!(machine.path("ids").read_dir().unwrap().count(), 201);
    assert_eq!(changes(&machine, "p.toml --out-dir ids"), 0);

    assert_eq!(machine.json("tenant list --store s")[200]["sharing_group"], "web");
    assert_eq!(machine.json("attest --store s")["store"]["hosts"][0], "backup.example");
    let server = machine.serve("--store s");
    let at = server.as_identity("ids/web199.identity");
    machine.feed(&format!("backup --name n - {at}"), b"content");
    machine.run(&format!("cat n {at}")).failed(1, "lacks the right");
}

#[test]
fn what_is_shown_applies_unchanged() {
    let machine = Machine::with_store();
    let label = "a \"b\" \\ \n\x1b\x7f\u{202e} é 🦀";
    run(machine.command("tenant add web --out a --store s --label").arg(label), b"").exited(0);
    machine.ok("tenant add gone --out b --store s");
    machine.ok("tenant remove gone --store s");
    machine.ok("identity add --rights maintain --out c --store s");
    let shown = machine.ok("policy show --store s");
    assert!(!shown.text().contains(['\x1b', '\x7f', '\u{202e}']));
    machine.write("p.toml", &shown.stdout);
    assert_eq!(changes(&machine, "p.toml"), 0);
    assert_eq!(machine.ok("policy show --store s").text(), shown.text());

    machine.ok("init --store other");
    machine.run("policy apply --store other p.toml").failed(1, "another store");
}

#[test]
fn a_slip_removes_nobody() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    for (text, advice) in [
        ("", "would remove the tenant web"),
        ("[[tenant]]\nname = 'web'", "would revoke the identity"),
        ("[[tenant]]\nnmae = 'web'", "line 2: unknown field `nmae`"),
        ("[[tenant]]\nname = 'web'\n[[tenant]]\nname = 'web'", "listed twice"),
        ("[[tenant]]\nname = 'web'\nidentity = [{ rights = ['monitor'] }]", "identity of web"),
        ("[[tenant]]\nname = 'db'\nidentity = [{}, {}]", "label of its own"),
        ("[enclave]\nmeasurements = ['abc']", "64 hex digits"),
    ] {
        machine.write("p.toml", text);
        machine.run("policy apply --store s p.toml --out-dir ids").failed(1, advice);
    }
    assert_eq!(machine.column("identity list --store s", "tenant"), ["web"]);
    machine.run("identity list --store s --tenant WEB").failed(1, "no such tenant");
    machine.write("p.toml", "");
    assert_eq!(changes(&machine, "p.toml --allow-removals"), 1);
    assert_eq!(machine.json("tenant list --store s")[1]["removed"], true);
}

#[test]
fn an_old_file_does_not_undo_a_revocation() {
    let machine = Machine::with_store();
    let id = machine.json("tenant add web --out web.id --store s")["id"].clone();
    machine.write("p.toml", machine.ok("policy show --store s").stdout);
    machine.ok(&format!("identity revoke {} --store s", id.as_str().unwrap()));
    machine.run("policy apply --store s p.toml").failed(1, "has changed since");
    assert!(machine.column("identity list --store s", "id").is_empty());
}

#[test]
fn only_a_running_enclave_can_shield_a_store() {
    let machine = Machine::with_store();
    machine.write("p.toml", format!("[enclave]\nmeasurements = ['{}']", "ab".repeat(32)));
    machine.run("policy apply --store s p.toml").failed(1, "hardware enclave");
    assert_eq!(machine.json("attest --store s")["store"]["shielded"], false);
}
