//! A real disk that fills up.

use std::{fs::File, io::Write, path::PathBuf, process::Command};

use crate::harness::{Machine, noise, run};

const BACKUP_BYTES: usize = 5 << 20;

/// Unmounted when dropped.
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
        let mut file = File::options().create(true).append(true).open(self.0.join("hog")).unwrap();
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
