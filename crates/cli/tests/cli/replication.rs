//! `replicate`, and the drill in the operator's guide.

#[cfg(feature = "s3")]
mod locked;
#[cfg(feature = "s3")]
mod servers;
mod watching;

use std::{env, fs, net::TcpListener, os::unix::process::CommandExt, path::Path, process::Command};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::harness::{Machine, Running, noise};

/// The shell blocks of the guide's drill. The first only sets variables.
fn drill() -> Vec<String> {
    let guide = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/guide/disaster-recovery.md");
    let guide = fs::read_to_string(guide).unwrap();
    let section = guide.split("\n## ").find(|it| it.starts_with("A disaster-recovery drill"));
    let blocks = section.unwrap().split("```sh\n").skip(1);
    blocks.map(|block| block.split_once("```").unwrap().0.into()).collect()
}

#[test]
fn the_drill_works_as_it_is_written() {
    let (old, standby) = (Machine::with_store(), Machine::new());
    old.ok("tenant add web1 --out web1.identity --store s");
    old.write("etc/data", noise(1, 300_000));
    let server = old.serve("--store s");
    old.ok(&format!("backup --name system etc {}", server.as_identity("web1.identity")));
    // `replicate` works beside the daemon, and needs no key.
    standby.ok(&format!("replicate --store {} copy", old.path("s").display()));
    assert!(!standby.has("home"));
    server.stop();
    old.copy("home/owner.key", &standby.path("the key"));
    old.copy("web1.identity", &standby.path("the identity"));
    drop(old);

    run_drill(&standby, "copy", &[]);
    assert!(standby.read("a drill/served/etc/data") == noise(1, 300_000));
    assert!(!standby.has("copy/index"), "the copy was only read");
}

/// Runs the drill on a machine that has `the key` and `the identity`. It restores to `a drill`.
fn run_drill(standby: &Machine, copy: &str, variables: &[(String, String)]) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let blocks = drill();
    let own = format!(
        "COPY={copy} KEY='the key' IDENTITY='the identity' DRILL='a drill' ADDRESS={address}"
    );
    let script = format!("{}{own}\n{}", blocks[0], blocks[1..].concat());
    let programs = Path::new(env!("CARGO_BIN_EXE_sealstore")).parent().unwrap().display();
    let log = fs::File::create(standby.path("log")).unwrap();
    let mut shell = Command::new("bash");
    shell.args(["-eux", "-c", &script]).current_dir(standby.path("")).env_clear().process_group(0);
    shell.env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()));
    shell.envs(variables.iter().cloned());
    let mut shell = Running::start(shell.stdout(log.try_clone().unwrap()).stderr(log));
    let status = shell.wait();
    if status != Some(0) {
        // The script's daemon is still there.
        kill_process_group(Pid::from_child(&shell.0), Signal::KILL).ok();
        panic!("{}", String::from_utf8_lossy(&standby.read("log")));
    }
}

#[test]
fn slips_are_refused_and_a_copy_can_go_back() {
    let machine = Machine::with_store();
    machine.feed("backup --store s --name kept -", b"data");
    machine.write("papers/letter", "text");
    machine.run("replicate copy").failed(2, "--store");
    machine.run("replicate --store missing copy").failed(1, "is not a store");
    machine.run("replicate copy --rewind 2020-01-01").failed(1, "is not a store");
    machine.run("replicate --store s papers").failed(1, "is not empty");
    for target in ["s", "./s/copy", "."] {
        machine.run(&format!("replicate --store s {target}")).failed(2, "apart from the store");
    }
    assert!(!machine.has("copy"));

    assert!(machine.json("replicate --store s copy")["copied_objects"].as_u64() > Some(3));
    let between = jiff::Timestamp::now();
    machine.ok("forget kept --store s");
    machine.ok("gc --now --max-waste 0 --store s");
    assert_eq!(machine.json("replicate --store s copy --delete-after 1h")["deleted_objects"], 0);
    assert_eq!(machine.json("replicate copy --list")[1]["shown"], true);
    machine.ok(&format!("replicate copy --rewind {between}"));
    assert_eq!(machine.ok("cat kept --store copy --open-unshielded").text(), "data");
    // Reading the copy, here or on another machine, must not discard its later restore points.
    let other = Machine::new();
    machine.copy("home/owner.key", &other.path("key"));
    let copy = format!("--store {}", machine.path("copy").display());
    other.ok(&format!("recover --owner-key key --keep-key {copy}"));
    for reader in [&machine, &other] {
        assert_eq!(reader.ok(&format!("cat kept {copy}")).text(), "data");
        reader.ok(&format!("check {copy}"));
    }
    for change in ["replicate --store s copy", "tenant add new --store copy --out new.id"] {
        machine.run(change).failed(1, "--discard-later");
    }
    assert_eq!(machine.json("replicate copy --list")[1]["shown"], false);
    machine.ok(&format!("replicate copy --rewind {between} --discard-later"));
    let deleted = machine.json("replicate --store s copy --verify --delete-after 0h");
    assert_eq!(deleted["deleted_objects"], 2, "a container and a log entry");
    machine.run("replicate copy --rewind 2020-01-01").failed(1, "--list");

    for upkeep in ["gc", "gc --now", "optimize"] {
        machine.run(&format!("{upkeep} --store copy")).failed(1, "would delete its restore points");
    }
    machine.ok("gc --dry-run --store copy");
    assert_eq!(machine.json("replicate copy --list")[0]["shown"], true);

    machine.feed("backup --store copy --name promoted -", b"data");
    machine.ok("gc --store copy");
    machine.run("replicate --store s copy").failed(1, "has been in use as a store");
}
