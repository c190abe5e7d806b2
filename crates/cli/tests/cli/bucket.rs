//! Stores on a real S3 server.

use std::{
    fs::{self, File},
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use rustix::process::Signal;
use sealstore_tests::{
    relay::{Fate, relay},
    s3::{Program, S3Server},
};

use crate::harness::{Machine, Running, noise, run, until};

const STORE: &str = "--store s3://bucket/backups";

fn machine_at(address: SocketAddr) -> Machine {
    Machine::new().with_variables(S3Server::variables(address))
}

/// An empty machine, to which the owner has brought the key of `first`.
fn recovered(server: &S3Server, first: &Machine) -> Machine {
    let machine = machine_at(server.address());
    machine.write("owner.key", first.read("home/owner.key"));
    machine.ok(&format!("recover --owner-key owner.key --keep-key {STORE}"));
    machine
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_new_machine_restores_all_although_minio_was_killed() {
    a_new_machine_restores_all_although_the_server_was_killed(Program::Minio);
}

#[test]
#[cfg_attr(not(seaweedfs), ignore = "needs SEALSTORE_SEAWEEDFS")]
fn a_new_machine_restores_all_although_seaweedfs_was_killed() {
    a_new_machine_restores_all_although_the_server_was_killed(Program::SeaweedFs);
}

fn a_new_machine_restores_all_although_the_server_was_killed(program: Program) {
    let server = Arc::new(Mutex::new(S3Server::start_program(program)));
    // The start of the request at which the server is killed, and how many such pass first.
    let trap = Arc::new(Mutex::new(None::<(&str, usize)>));
    // The relay outlives this test, and must not keep the server running.
    let (killed, armed) = (Arc::downgrade(&server), trap.clone());
    let address = server.lock().unwrap().address();
    let first = machine_at(relay(address, move |head| {
        let mut armed = armed.lock().unwrap();
        match &mut *armed {
            Some((start, left @ 1..)) if head.starts_with(*start) => *left -= 1,
            Some((start, 0)) if head.starts_with(*start) => {
                *armed = None;
                let killed = killed.upgrade().unwrap();
                // It dies while this request and others are under way.
                thread::spawn(move || killed.lock().unwrap().restart());
                return Fate::LoseAnswer;
            }
            _ => {}
        }
        Fate::Pass
    }));
    let with_a_kill = |start, passed, line: &str, input: &[u8]| {
        *trap.lock().unwrap() = Some((start, passed));
        first.feed(&format!("{line} {STORE}"), input);
        assert!(trap.lock().unwrap().is_none(), "{line} never made that request");
    };
    let (large, kept) = (noise(1, 14 << 20), noise(1, 6 << 20));
    first.write("tree/a/file", "text");
    first.ok(&format!("backup --name tree tree {STORE}"));
    with_a_kill("PUT /bucket/backups/containers/", 1, "backup --name large -", &large);
    first.feed(&format!("backup --name kept - {STORE}"), &kept);
    first.ok(&format!("forget large {STORE}"));
    match program {
        Program::Minio => with_a_kill("PUT /bucket/backups/log/", 2, "gc --now --max-waste 0", b""),
        // It is slow to take puts again after a restart, so it is killed only once.
        Program::SeaweedFs => drop(first.ok(&format!("gc --now --max-waste 0 {STORE}"))),
    }

    let server = server.lock().unwrap();
    let new = recovered(&server, &first);
    drop(first);
    new.write("home/config.toml", "store = 's3://bucket/backups'");
    assert_eq!(new.column("snapshots", "name"), ["tree", "kept"]);
    assert!(new.ok("cat kept").stdout == kept);
    new.ok("restore tree out");
    assert_eq!(new.read("out/tree/a/file"), b"text");
    new.ok("check");
    new.run("snapshots --store s3://bucket/other").failed(1, "is not a store");
    new.run("snapshots --store s3:/bucket").failed(2, "s3://BUCKET/PREFIX");
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn daemons_fail_over_on_minio() {
    daemons_race_and_fail_over_and_lose_no_acknowledged_backup(Program::Minio);
}

#[test]
#[cfg_attr(not(seaweedfs), ignore = "needs SEALSTORE_SEAWEEDFS")]
fn daemons_fail_over_on_seaweedfs() {
    daemons_race_and_fail_over_and_lose_no_acknowledged_backup(Program::SeaweedFs);
}

fn daemons_race_and_fail_over_and_lose_no_acknowledged_backup(program: Program) {
    let server = S3Server::start_program(program);
    let first = machine_at(server.address());
    first.ok(&format!("init {STORE}"));
    let second = recovered(&server, &first);
    let serving = format!("{STORE} --lease 2 --shutdown-grace 0");
    let back_up = |machine: &Machine, way: &str, seed: u64| {
        let line = format!("backup --retries 0 --name {seed} - {way}");
        run(&mut machine.command(&line), &noise(seed, 50_000)).status == Some(0)
    };

    // One takes the store from the other while that is backing up.
    let mut old = first.serve(&serving);
    let (way, reader) = (old.as_owner(), second.serve(&format!("{STORE} --read-only")));
    assert!(back_up(&first, &way, 0));
    let refused = second.run(&format!("forget 0 {STORE}")).exited(1);
    assert!(refused.stderr.contains("is being written by process"), "{}", refused.stderr);
    let (mut acknowledged, mut new) = thread::scope(|scope| {
        let racing =
            scope.spawn(|| (1..).take_while(|&seed| back_up(&first, &way, seed)).collect());
        let new = second.serve(&format!("{serving} --take-over"));
        assert!(back_up(&second, &new.as_owner(), 1000));
        (racing.join().unwrap(), new)
    });
    Vec::extend(&mut acknowledged, [0, 1000]);
    assert_eq!(old.process.wait(), Some(1));
    assert!(old.log().contains("another writer has taken the store over"), "{}", old.log());

    // A standby waits while the writer lives, and takes over when that hangs.
    let standby = thread::scope(|scope| {
        let standby = scope.spawn(|| first.serve(&format!("{serving} --standby")));
        let is_waiting = |file: fs::DirEntry| {
            fs::read_to_string(file.path()).is_ok_and(|log| log.contains("has claimed"))
        };
        until(|| fs::read_dir(first.path("")).unwrap().flatten().any(is_waiting));
        new.process.signal(Signal::STOP);
        standby.join().unwrap()
    });
    assert!(back_up(&first, &standby.as_owner(), 2000));
    new.process.signal(Signal::CONT);
    assert!(!back_up(&second, &new.as_owner(), 3000));
    assert_eq!(new.process.wait(), Some(1));

    for seed in acknowledged.into_iter().chain([2000]) {
        assert!(
            second.ok(&format!("cat {seed} {}", reader.as_owner())).stdout == noise(seed, 50_000)
        );
    }
    first.ok(&format!("gc {}", standby.as_owner()));
    standby.stop();
    reader.stop();
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn on_a_versioned_bucket_no_daemon_lists_to_keep_or_watch_the_store() {
    let (server, requests) = (S3Server::start(), Arc::new(Mutex::new(Vec::<String>::new())));
    server.enable_versioning();
    let seen = requests.clone();
    // No request passes while the test has locked the list.
    let machine = machine_at(relay(server.address(), move |head| {
        seen.lock().unwrap().extend(head.lines().next().map(Into::into));
        Fate::Pass
    }));
    for line in
        ["backup --name old -", "backup --name kept -", "forget old", "gc --now --max-waste 0"]
    {
        machine.feed(&format!("{line} {STORE}"), line.as_bytes());
    }
    let has_markers = |folder: &str| {
        let target = format!("/bucket?prefix=backups%2F{folder}%2F&versions");
        String::from_utf8(server.request("GET", &target, &[], &[]).1)
            .unwrap()
            .contains("<DeleteMarker>")
    };
    assert!(has_markers("log"));

    let writer = machine.serve(&format!("{STORE} --lease 6"));
    let reader = machine.serve(&format!("{STORE} --read-only"));
    let log = File::create(machine.path("log")).unwrap();
    let line = format!("serve --standby --listen 127.0.0.1:0 {STORE}");
    let mut standby = Running::start(machine.command(&line).stderr(log));
    until(|| String::from_utf8_lossy(&machine.read("log")).contains("has claimed"));
    // The first backup waits for the writer's daily comparison of the bucket with its log.
    machine.feed(&format!("backup --name first - {}", writer.as_owner()), b"first");
    requests.lock().unwrap().clear();
    machine.feed(&format!("backup --name second - {}", writer.as_owner()), b"second");
    assert_eq!(machine.ok(&format!("cat second {}", reader.as_owner())).text(), "second");
    let count = |part: &str| requests.lock().unwrap().iter().filter(|it| it.contains(part)).count();
    until(|| count("PUT /bucket/backups/claims/") >= 2);
    assert_eq!(count("list-type"), count("suspects"), "{requests:?}");
    assert!(!has_markers("claims"));

    // The standby is told to stop, and only then finds the store free.
    standby.signal(Signal::STOP);
    writer.stop();
    let mut held = requests.lock().unwrap();
    held.clear();
    standby.signal(Signal::TERM);
    standby.signal(Signal::CONT);
    // On a busy machine the thread that takes the signal may run later than the one that asks.
    let status = format!("/proc/{}/status", standby.0.id());
    let has_heard = |status: String| status.contains("ShdPnd:\t0000000000000000");
    until(|| std::fs::read_to_string(&status).map_or(true, has_heard));
    drop(held);
    assert_eq!((standby.wait(), count("PUT ")), (Some(0), 0));
    reader.stop();
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_backup_waits_for_a_known_bucket_that_is_away_at_its_start() {
    let (server, is_away) = (S3Server::start(), Arc::new(AtomicBool::new(false)));
    let refuses = is_away.clone();
    let address = relay(server.address(), move |_| match refuses.load(SeqCst) {
        true => Fate::LoseAnswer,
        false => Fate::Pass,
    });
    let (machine, stranger) = (machine_at(address), machine_at(address));
    let line = format!("backup tree {STORE}");
    [&machine, &stranger].iter().for_each(|machine| machine.write("tree/file", "text"));
    machine.ok(&line);
    is_away.store(true, SeqCst);
    let log = File::create(machine.path("log")).unwrap();
    let mut backup = Running::start(machine.command(&line).stderr(log));
    stranger.run(&line).failed(1, "s3://bucket/backups");
    until(|| machine.read("log").starts_with(b"warning: trying again"));
    is_away.store(false, SeqCst);
    assert_eq!(backup.wait(), Some(0));
}
