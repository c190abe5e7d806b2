//! `serve`.

use std::fs;

use rustix::process::Signal;

use crate::harness::Machine;

#[test]
fn a_blank_daemon_is_set_up_remotely_with_the_command_that_it_prints() {
    let (owner, host) = (Machine::new(), Machine::new());
    let key = owner.json("key generate")["public_key"].as_str().unwrap().to_owned();
    let mut server = host.serve(&format!("--store s --owner {key}"));
    owner.run(&format!("init {}", server.as_owner())).failed(1, "--daemon-key");
    owner.ok(&server.advice());
    owner.feed(&format!("backup --name n - {}", server.as_owner()), b"content");
    assert!(server.log().contains("unshielded: no enclave protects"), "{}", server.log());
    server.process.signal(Signal::INT);
    assert_eq!(server.process.wait(), Some(0));

    let server = host.serve("--store s");
    assert_eq!(owner.ok(&format!("cat n {}", server.as_owner())).text(), "content");
    assert!(!host.has("home/owner.key"));
}

#[test]
fn a_successor_is_prepared_while_the_daemon_serves() {
    let (owner, next) = (Machine::with_store(), Machine::new());
    let running = owner.serve("--store s");
    let store = format!("--store {}", owner.path("s").display());
    let mut preparing = next.serve(&format!("{store} --prepare"));
    owner.ok(&preparing.advice());
    assert_eq!(preparing.process.wait(), Some(0));
    owner.feed(&format!("backup --name n - {}", running.as_owner()), b"content");
    running.stop();
    let successor = next.serve(&store);
    assert_eq!(owner.ok(&format!("cat n {}", successor.as_owner())).text(), "content");
}

#[test]
fn an_enclave_that_cannot_run_is_not_done_without() {
    let machine = Machine::with_store();
    machine.write("junk.so", "junk");
    machine.run("serve --store s --listen 127.0.0.1:0 --enclave junk.so").failed(1, "junk.so");
    machine.run("enclave measure junk.so").failed(1, "junk.so");
}

#[test]
fn a_store_that_has_gone_back_is_refused_until_that_is_accepted() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    machine.copy("s", &machine.path("earlier"));
    let server = machine.serve("--store s");
    let at = server.as_identity("web.id");
    let address = server.address();
    machine.feed(&format!("backup --name n - {at}"), b"content");
    server.stop();
    machine.ok("snapshots --store s");

    fs::remove_dir_all(machine.path("s")).unwrap();
    machine.copy("earlier", &machine.path("s"));
    assert!(
        machine.ok("snapshots --store s").stderr.starts_with("warning: THE STORE HAS GONE BACK")
    );
    let _server = machine.serve(&format!("--store s --listen {address}"));
    machine.run(&format!("snapshots {at}")).failed(1, "--accept-rollback");
    machine.ok(&format!("snapshots {at} --accept-rollback"));
    machine.ok(&format!("snapshots {at}"));
}

#[test]
fn an_old_identity_reaches_the_daemon_under_names_that_were_added_later() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let server = machine.serve("--store s --listen 127.0.0.2:0 --host 127.0.0.2");
    machine.feed(&format!("backup --name n - {}", server.as_identity("web.id")), b"content");
    machine.ok(&format!("key rotate {}", server.as_owner()));
    let policy = machine.ok(&format!("policy show {}", server.as_owner())).text().to_owned();
    server.stop();

    let server = machine.serve("--store s --listen 127.0.0.3:0");
    machine.run(&format!("cat n {}", server.as_identity("web.id"))).failed(1, "does not cover");
    server.stop();
    machine.write("p.toml", policy.replace("hosts = []", "hosts = ['127.0.0.3']"));
    machine.ok("policy apply p.toml --store s");
    let server = machine.serve("--store s --listen 127.0.0.3:0");
    assert_eq!(machine.ok(&format!("cat n {}", server.as_identity("web.id"))).text(), "content");
}
