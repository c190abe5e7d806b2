//! A real disk that fills up.

use std::{fs::File, io::Write, path::PathBuf, process::Command};

use crate::harness::{Machine, noise, run};

const BACKUP_BYTES: usize = 5 << 20;

/// A file system that is unmounted when this is dropped.
struct Mounted(PathBuf);

impl Mounted {
    /// Runs `script`, which mounts 64 MiB at `disk`.
    fn new(machine: &Machine, script: &str) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("mkdir disk; {script}")]).current_dir(machine.path(""));
        assert!(shell.status().unwrap().success());
        Self(machine.path("disk"))
    }

    fn take_the_last_byte(&self) {
        let mut file = File::options().create(true).append(true).open(self.0.join("hog0")).unwrap();
        for size in [1 << 20, 1024] {
            while file.write_all(&vec![1; size]).and_then(|()| file.sync_all()).is_ok() {}
        }
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        Command::new("umount").arg(&self.0).status().ok();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Embedded,
    Served,
    Restarted,
}

fn fill_and_get_out(script: &str, way: Way, is_shared: bool) {
    let machine = Machine::new();
    let disk = Mounted::new(&machine, script);
    machine.ok("init --store disk/s");
    let mut server = (way != Way::Embedded).then(|| machine.serve("--store disk/s"));
    let mut at = server.as_ref().map_or("--store disk/s".into(), |server| server.as_owner());
    let back_up = |seed: u64, at: &str| {
        let mut command = machine.command(&format!("backup --name n{seed} - {at} --quiet"));
        run(&mut command, &noise(seed, BACKUP_BYTES))
    };
    let fitted = (0..).take_while(|&seed| back_up(seed, &at).status == Some(0)).count() as u64;
    assert!(fitted >= 6, "{fitted}");
    if is_shared {
        disk.take_the_last_byte();
    }
    if way == Way::Restarted {
        drop(server.take());
        at = server.insert(machine.serve("--store disk/s")).as_owner();
    }

    let refused = back_up(99, &at).exited(1);
    assert!(refused.stderr.contains("error: the store's disk is full"), "{}", refused.stderr);
    let status = machine.run(&format!("status --strict {at}")).exited(1);
    assert!(status.text().contains("disk is full"), "{}", status.text());
    let holds = |seed| {
        assert!(machine.ok(&format!("cat n{seed} {at}")).stdout == noise(seed, BACKUP_BYTES));
    };
    assert_eq!(machine.column(&format!("snapshots {at}"), "name").len() as u64, fitted);
    holds(fitted - 1);
    machine.ok(&format!("check {at}"));
    let names: Vec<_> = (1..fitted).map(|seed| format!("n{seed}")).collect();
    machine.ok(&format!("forget {} {at}", names.join(" ")));
    if is_shared {
        disk.take_the_last_byte();
    }
    machine.ok(&format!("gc --now {at}"));
    back_up(99, &at).exited(0);
    [0, 99].into_iter().for_each(holds);
    machine.ok(&format!("check {at}"));
}

fn every_way(script: &str) {
    fill_and_get_out(script, Way::Served, false);
    for way in [Way::Embedded, Way::Served, Way::Restarted] {
        fill_and_get_out(script, way, true);
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn on_tmpfs() {
    every_way("mount -t tmpfs -o size=64m tmpfs disk");
}

#[test]
#[ignore = "needs root and a free loop device"]
fn on_ext4() {
    every_way("truncate -s 64M image; mkfs.ext4 -q -m 0 -b 4096 image; mount -o loop image disk");
}

/// Fills a tmpfs with small backups, forgets them one by one, and collects the garbage. `$TMPDIR`
/// is on the same disk.
fn fill_with_small_backups(options: &str, is_served: bool, is_shared: bool) {
    let machine = Machine::new().with_variables([("TMPDIR".into(), "disk".into())]);
    let disk = Mounted::new(&machine, &format!("mount -t tmpfs -o {options} tmpfs disk"));
    machine.ok("init --store disk/s");
    let server = is_served.then(|| machine.serve("--store disk/s --metrics 127.0.0.1:0"));
    let at = server.as_ref().map_or("--store disk/s".into(), |server| server.as_owner());
    let back_up = |seed: u64| {
        run(&mut machine.command(&format!("backup --name n{seed} - {at}")), &noise(seed, 200_000))
    };
    let fitted = (0..).take_while(|&seed| back_up(seed).status == Some(0)).count() as u64;
    assert!(fitted >= 30 && back_up(fitted).stderr.contains("disk is full"), "{fitted}");
    let hogs = (0..).map(|number| disk.0.join(format!("hog{number}")));
    let hogs: Vec<_> =
        hogs.take_while(|hog| is_shared && File::create(hog).is_ok()).take(300).collect();
    if is_shared {
        disk.take_the_last_byte();
    }
    let mut left = (1..fitted).peekable();
    while left.peek().is_some() {
        let before = left.peek().copied();
        let forgets = |seed: &u64| machine.run(&format!("forget n{seed} {at}")).status == Some(0);
        while left.next_if(forgets).is_some() {}
        assert_ne!(left.peek().copied(), before, "nothing could be forgotten");
        assert!(machine.ok(&format!("cat n0 {at}")).stdout == noise(0, 200_000));
        machine.ok(&format!("gc --now {at}"));
        hogs.iter().for_each(|hog| drop(std::fs::remove_file(hog)));
    }
    back_up(999).exited(0);
    machine.ok(&format!("check {at}"));
    server.iter().for_each(|server| assert_eq!(server.get("/readyz").0, 200));
}

#[test]
#[ignore = "needs the right to mount"]
fn out_of_inodes_or_bytes_with_no_other_disk_to_go_to() {
    for options in ["size=64m,nr_inodes=300", "size=12m"] {
        for (is_served, is_shared) in [(true, false), (true, true), (false, true)] {
            fill_with_small_backups(options, is_served, is_shared);
        }
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn a_restore_stops_when_there_is_no_room_for_a_folder() {
    let machine = Machine::new();
    let _disk = Mounted::new(&machine, "mount -t tmpfs -o size=64m,nr_inodes=50 none disk");
    for folder in 0..100 {
        std::fs::create_dir_all(machine.path(format!("source/{folder}/inner"))).unwrap();
    }
    machine.ok("backup --store s --name folders source");
    let restored = machine.run("restore --store s folders disk/target");
    assert!(!restored.stderr.contains("skipped"), "{}", restored.stderr);
    restored.failed(1, "No space left");
}
