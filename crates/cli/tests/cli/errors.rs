//! Each mistake gets one line that says what to do, and leaves nothing behind.

use crate::harness::{Machine, run};

#[test]
fn a_daemon_refuses_strangers_and_a_client_an_unshielded_daemon() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    machine.ok("init --store other");
    machine.ok("tenant add web --out other.id --store other");
    machine.write("junk.id", "junk");
    let server = machine.serve("--store s");
    let list = |options: &str| machine.run(&format!("snapshots {options}"));
    list(&server.as_identity("other.id")).failed(1, "check the address and the identity file");
    list(&server.as_identity("junk.id")).failed(1, "not a sealstore identity");
    list(&format!("--server {} --identity web.id", server.url)).failed(1, "--allow-unshielded");
    machine.run("gc --store s").failed(1, "in use");
    let at = server.as_identity("web.id");
    server.stop();
    list(&at).failed(1, "cannot reach the daemon");
    let retried = list(&format!("{at} --retries 1")).exited(1);
    assert!(retried.stderr.starts_with("warning: trying again"), "{}", retried.stderr);
}

#[test]
fn a_missing_snapshot_is_named() {
    let machine = Machine::with_store();
    for line in ["cat nope", "restore nope out", "ls nope", "forget nope", "export nope --out out"]
    {
        machine.run(&format!("{line} --store s")).failed(1, "'nope'; `sealstore snapshots`");
    }
    assert!(!machine.has("out"));
}

#[test]
fn a_folder_that_is_not_a_store_is_left_alone() {
    let machine = Machine::new();
    machine.write("photos/cat.jpg", "meow");
    machine.run("snapshots --store photos").failed(1, "sealstore init");
    machine.run("serve --store missing --listen 127.0.0.1:0").failed(1, "sealstore init");
    machine.run("init --store photos").failed(1, "new or empty folder");
    machine.run("backup --store photos --name n -").failed(1, "new or empty folder");
    assert_eq!(machine.path("photos").read_dir().unwrap().count(), 1);
    assert!(!machine.has("missing"));
    machine.ok("init --store s");
    machine.run("init --store s").failed(1, "already set up");
}

#[test]
fn a_slip_makes_no_store() {
    let machine = Machine::new();
    machine.write("file", "content");
    machine.run("init --store other --min-tcb-evaluation 21").failed(2, "add --measurement");
    let measurement = format!("init --measurement {}", "ab".repeat(32));
    for (line, status, advice) in [
        ("backup mistyped", 1, "mistyped"),
        ("backup --name n --command -- no-such-program", 1, "no-such-program"),
        ("backup --from-tar no.tar", 1, "no.tar"),
        ("backup file --exclude-file no.txt", 1, "no.txt"),
        ("backup file --enclave no.so", 1, "no.so"),
        ("backup file --owner-key no.key", 1, "no.key"),
        ("backup", 2, "sealstore backup --help"),
        ("backup -", 2, "--name"),
        ("backup --name= file", 2, "name"),
        ("backup --name n - file", 2, "not both"),
        ("backup --name n - --exclude x", 2, "stream"),
        ("backup --name n - --dry-run", 2, "--dry-run"),
        ("backup file --exclude [z-a]", 2, "pattern"),
        ("backup file --time someday", 2, "2025-03-31"),
        ("backup file --tenant ../x", 2, "--tenant"),
        ("backup file --delta-depth 99", 2, "delta depth"),
        ("backup file --server https://localhost:1", 2, "not both"),
        ("backup file --open-unshielded", 2, "only reads"),
        ("bakup file", 2, "'backup'"),
        ("init --host a/b", 2, "--host"),
        (&measurement, 2, "--enclave"),
    ] {
        machine.run(&format!("--store s {line}")).failed(status, advice);
        assert!(!machine.has("s") && !machine.has("home/owner.key"), "{line}");
    }
    machine.run("snapshots").failed(2, "--store DIR or --server URL");
    machine.run("").exited(2);
}

#[test]
fn text_in_errors_is_escaped() {
    let machine = Machine::with_store();
    for line in ["cat", "backup", "tenant remove", "policy apply", "stats", "stats --config"] {
        let ran = run(machine.command(&format!("--store s {line}")).arg("a\n\x1b[2J\u{202e}"), b"");
        assert_ne!(ran.status, Some(0));
        assert!(!ran.stderr.trim_end().contains(['\n', '\x1b', '\u{202e}']), "{:?}", ran.stderr);
    }
}
