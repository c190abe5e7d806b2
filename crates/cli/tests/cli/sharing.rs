//! Several commands on one folder at once, and a folder that cannot be written.

use std::{
    fs::{self, File},
    io::{Read, Write},
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use rustix::process::Signal;

use crate::harness::{Machine, Running, noise, run, until};

const STREAM_BYTES: usize = 300_000;

fn with_backups() -> Machine {
    let machine = Machine::new();
    machine.write("tree/file", "text");
    machine.ok("backup --store s --name tree tree");
    machine.feed("backup --store s --name stream -", &noise(0, STREAM_BYTES));
    machine
}

/// Runs every reading command on the store of [`with_backups`].
fn reads_everything(machine: &Machine, at: &str) {
    assert!(machine.ok(&format!("cat stream {at}")).stdout == noise(0, STREAM_BYTES));
    assert_eq!(machine.column(&format!("snapshots {at}"), "name"), ["tree", "stream"]);
    fs::remove_dir_all(machine.path("out")).ok();
    machine.ok(&format!("restore tree out {at}"));
    assert_eq!(machine.read("out/tree/file"), b"text");
    assert!(machine.ok(&format!("check {at}")).text().contains("no damage"));
    for line in [
        "export tree",
        "ls tree",
        "find file",
        "diff tree tree",
        "stats",
        "status",
        "tenant list",
        "identity list",
        "volume list",
        "key list",
        "policy show",
        "forget stream --dry-run",
        "gc --dry-run",
        "optimize --dry-run",
    ] {
        machine.ok(&format!("{line} {at}"));
    }
}

/// A backup that has the store, and keeps it until its input is closed.
fn holding(machine: &Machine) -> Running {
    let mut backup = Running::start(&mut machine.command("backup --store s --name held -"));
    // More than a pipe holds, so the backup has begun to read when this returns.
    backup.0.stdin.as_mut().unwrap().write_all(&noise(1, 3_000_000)).unwrap();
    backup
}

/// Starts a command, and returns once it has said that it waits for its turn.
fn waiting(machine: &Machine, line: &str, log: &str) -> Running {
    let log = machine.path(log);
    let running = Running::start(machine.command(line).stderr(File::create(&log).unwrap()));
    until(|| fs::read_to_string(&log).unwrap().contains("waiting for another command"));
    running
}

#[test]
fn readers_work_beside_a_backup_while_a_second_writer_waits_its_turn() {
    let machine = with_backups();
    let mut first = holding(&machine);
    let mut second = waiting(&machine, "backup --store s --name second tree", "second.log");
    let mut interrupted = waiting(&machine, "forget stream --store s", "interrupted.log");
    reads_everything(&machine, "--store s");
    interrupted.signal(Signal::INT);
    assert_eq!(interrupted.wait(), Some(1));
    drop(first.0.stdin.take());
    assert_eq!((first.wait(), second.wait()), (Some(0), Some(0)));
    assert_eq!(machine.column("snapshots --store s", "name"), ["tree", "stream", "held", "second"]);
}

#[test]
fn readers_work_beside_a_daemon_and_a_writer_is_sent_to_it() {
    let machine = with_backups();
    let server = machine.serve("--store s");
    reads_everything(&machine, "--store s");
    machine.run("backup --store s tree").failed(1, "--server");
    machine.feed(&format!("backup --name new - {}", server.as_owner()), b"new");
    assert_eq!(machine.ok("cat new --store s").text(), "new");
}

#[test]
fn first_backups_that_race_all_succeed() {
    let machine = Machine::new();
    machine.write("tree/file", "text");
    let lines = (0..6).map(|racer| format!("backup --store new/s --name {} tree", racer / 2));
    thread::scope(|scope| {
        let machine = &machine;
        lines.for_each(|line| drop(scope.spawn(move || machine.ok(&line))));
    });
    let mut names = machine.column("snapshots --store new/s", "name");
    names.sort();
    assert_eq!(names, ["0", "0", "1", "1", "2", "2"]);
    machine.ok("check --store new/s");
}

#[test]
fn a_stalled_reader_holds_up_no_writer_and_can_feed_one() {
    let (machine, content) = (Machine::new(), noise(2, 12 << 20));
    machine.feed("backup --store s --name x -", &content);
    let mut slow = Running::start(&mut machine.command("cat x --store s"));
    let (mut output, mut read) = (slow.0.stdout.take().unwrap(), vec![0]);
    output.read_exact(&mut read).unwrap();

    let mut source = Running::start(&mut machine.command("cat x --store s"));
    let mut copy = machine.command("backup --store s --name y -");
    assert_eq!(Running::start(copy.stdin(source.0.stdout.take().unwrap())).wait(), Some(0));
    machine.ok("optimize --store s");
    output.read_to_end(&mut read).unwrap();
    assert_eq!((source.wait(), slow.wait()), (Some(0), Some(0)));
    assert!(read == content && machine.ok("cat y --store s").stdout == content);
}

#[test]
fn a_check_beside_garbage_collection_reports_only_real_damage() {
    let machine = with_backups();
    let server = machine.serve("--store s");
    let (at, is_done) = (server.as_owner(), AtomicBool::new(false));
    let checks = thread::scope(|scope| {
        scope.spawn(|| {
            for seed in (10..).take_while(|_| !is_done.load(SeqCst)) {
                machine.feed(&format!("backup --name passing - {at}"), &noise(seed, 2 << 20));
                machine.ok(&format!("forget passing {at}"));
                machine.ok(&format!("gc --now --max-waste 0 {at}"));
            }
        });
        let checks = [(); 3].map(|()| machine.run("check --store s"));
        is_done.store(true, SeqCst);
        checks
    });
    checks.into_iter().for_each(|check| drop(check.exited(0)));

    let shards = fs::read_dir(machine.path("s/containers")).unwrap().flatten();
    let files = shards.flat_map(|shard| fs::read_dir(shard.path()).unwrap().flatten());
    files.for_each(|file| fs::remove_file(file.path()).unwrap());
    assert!(machine.run("check --store s").exited(1).text().contains("missing"));
}

#[test]
fn the_owners_key_alone_reads_a_store_without_changing_it() {
    let (old, new) = (with_backups(), Machine::new());
    old.copy("s", &new.path("s"));
    old.copy("home/owner.key", &new.path("key"));
    let keys = || fs::read_dir(new.path("s/keys")).unwrap().count();
    let before = keys();
    reads_everything(&new, "--store s --owner-key key");
    assert_eq!(keys(), before);
}

#[test]
#[ignore = "needs the right to mount"]
fn readers_work_where_nothing_can_be_written() {
    let machine = with_backups();
    let script = "for it in s home; do mount --bind -o ro $it $it; done
        export TMPDIR=$PWD/s
        for line in 'cat stream' snapshots check status stats 'restore tree out'; do
            $0 $line --store s >/dev/null
        done
        rm -r out; ! $0 forget tree --store s; $0 restore tree out --store s";
    let program = machine.command("");
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-ec", script]).arg(program.get_program());
    shell.current_dir(machine.path("")).env("SEALSTORE_HOME", machine.path("home"));
    let piped = std::process::Stdio::piped;
    run(shell.stdin(piped()).stdout(piped()).stderr(piped()), b"").exited(0);
    assert_eq!(machine.read("out/tree/file"), b"text");
}
