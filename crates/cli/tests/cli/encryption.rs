//! A client-encrypted store, from the command line.

use crate::harness::{Machine, noise};

#[test]
fn a_tree_goes_through_a_key_server_and_comes_back_without_it() {
    let machine = Machine::new();
    machine
        .run("init --store s --mode client-encrypted --privacy epoch")
        .failed(2, "--uses-per-key");
    assert_eq!(machine.json("init --store s --mode client-encrypted")["mode"], "client-encrypted");
    machine.ok("tenant add web --out web.id --store s");
    machine.ok("identity add web --rights write --out writer.id --store s");
    machine.run("key-server --listen 127.0.0.1:0").exited(2);
    let key_file = String::from_utf8(machine.read("home/owner.key")).unwrap();
    let owner = key_file.lines().find_map(|line| line.strip_prefix("public = ")).unwrap();
    let (server, keys) = (
        machine.serve("--store s"),
        machine.listen("key-server", &format!("--owner {owner}"), &[]),
    );
    machine.ok(&format!("{} --server {}", keys.advice(), server.url));
    machine.run("key-server --listen 127.0.0.1:0").failed(1, "another key server");
    machine.ok("init --store other --mode client-encrypted");
    machine.run(&format!("{} --store other", keys.advice())).failed(1, "serves another store");
    let set = machine
        .json(&format!("encryption set --compress on --renew-seconds 600 {}", server.as_owner()));
    assert!(
        set["compress"] == true
            && set["renew_seconds"] == 600
            && set["key_server"]["url"] == keys.url
    );
    assert_eq!(machine.json(&format!("encryption show {}", server.as_identity("web.id"))), set);

    let writer = server.as_identity("writer.id");
    (0..50).for_each(|n| machine.write(format!("tree/{n}"), noise(n, 100 + 3000 * n as usize)));
    machine.ok(&format!("backup tree --name tree {writer}"));
    machine.write("tree/7", "changed");
    let second = machine.json(&format!("backup tree --name tree --speculative-keys {writer}"));
    assert!(second["bytes_sent"].as_u64().unwrap() < 500_000, "{second}");
    machine.run(&format!("cat tree tree/7 {writer}")).failed(1, "right");
    keys.stop();
    machine
        .run(&format!("backup tree --force --retries 0 {writer}"))
        .failed(1, "sealstore key-server");
    machine.ok(&format!("restore tree out {}", server.as_identity("web.id")));
    assert!(
        (0..50).all(|n| machine.read(format!("out/tree/{n}")) == machine.read(format!("tree/{n}")))
    );
    let address = server.address();
    server.stop();

    // Another store of the same owner must not be sent plaintext in its place.
    machine.ok("init --store plain");
    let impostor = machine.serve(&format!("--store plain --listen {address}"));
    machine
        .run(&format!("backup tree {}", impostor.as_owner()))
        .failed(1, "would be sent plaintext");
    impostor.stop();

    assert_eq!(
        machine.ok("cat tree tree/7 --tenant web --store s --open-unshielded").stdout,
        b"changed"
    );
    machine.run("encryption set --key-rate 9 --store s").failed(1, "--allow-unshielded");
    assert_eq!(machine.json("encryption show --store s"), set);
    machine.ok("encryption key-server --in-daemon --store s");
    machine.feed("backup --name stream - --store s", b"content");
    assert_eq!(machine.ok("cat stream --store s").stdout, b"content");
    machine.ok("check --store s");
    machine.run("encryption provers --store s").failed(2, "--measurement");
    Machine::with_store().run("encryption show --store s").failed(1, "--mode client-encrypted");
}

#[test]
fn an_owner_that_cannot_note_the_mode_restores_but_does_not_back_up() {
    let machine = Machine::new();
    machine.ok("init --store s --mode client-encrypted");
    machine.feed("backup --store s --name n -", b"content");
    std::fs::remove_dir_all(machine.path("home/seen")).unwrap();
    machine.write("home/seen", "in the way");
    let server = machine.serve("--store s");
    assert_eq!(machine.ok(&format!("cat n {}", server.as_owner())).text(), "content");
    let backup = machine.run(&format!("backup --name n home/seen {}", server.as_owner()));
    assert!(backup.exited(1).stderr.contains("cannot note"));
}
