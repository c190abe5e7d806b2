//! Backups of a store that has lost data or log entries.

use std::{fs, io::Write};

use rustix::process::Signal;

use crate::{
    harness::{Machine, Running, both_ways, noise, until},
    spoiled::{files, largest_container, lose_entry, zero},
};

fn zero_128_kib(machine: &Machine) {
    zero(&largest_container(machine), 1 << 20..(1 << 20) + (128 << 10));
}

/// Every listed snapshot must be complete, and hold `tree/big` as it is now.
fn assert_all_restore(machine: &Machine, store: &str, count: usize) {
    let listed = format!("{store} snapshots");
    until(|| machine.column(&listed, "state") == vec!["complete"; count]);
    for id in machine.column(&listed, "id") {
        assert!(
            machine.ok(&format!("{store} cat {id} tree/big")).stdout == machine.read("tree/big")
        );
    }
}

#[test]
fn a_backup_after_a_failed_check_restores_and_heals_the_one_before() {
    for force in ["", "--force"] {
        both_ways(|machine, store| {
            machine.write("tree/big", noise(1, 6 << 20));
            machine.ok(&format!("{store} backup tree"));
            zero_128_kib(machine);
            machine.run(&format!("{store} check")).exited(1);
            until(|| machine.column(&format!("{store} snapshots"), "state") == ["damaged"]);
            machine.run(&format!("{store} status --strict")).exited(1);
            machine.ok(&format!("{store} backup {force} tree"));
            assert_all_restore(machine, store, 2);
            until(|| machine.run(&format!("{store} status --strict")).status == Some(0));
        });
    }
}

#[test]
fn a_backup_notices_a_container_that_is_missing_or_cut_short_and_sends_its_bytes_again() {
    for left in [None, Some(0), Some(1 << 20)] {
        both_ways(|machine, store| {
            machine.write("tree/big", noise(1, 10 << 20));
            machine.ok(&format!("{store} backup tree"));
            let container = largest_container(machine);
            match left {
                Some(length) => fs::write(&container, &machine.read(&container)[..length]).unwrap(),
                None => fs::remove_file(container).unwrap(),
            }
            machine.ok(&format!("{store} backup tree"));
            assert_all_restore(machine, store, 2);
        });
    }
}

#[test]
fn a_failed_restore_is_remembered_and_status_says_so() {
    let machine = Machine::with_store();
    machine.write("tree/big", noise(1, 6 << 20));
    machine.ok("--store s backup --name tree tree");
    zero_128_kib(&machine);
    machine.ok("--store s status --strict");
    machine.run("--store s restore tree out").exited(3);
    let status = machine.run("--store s status --strict").exited(1);
    assert!(status.text().contains("sealstore repair"), "{}", status.text());
    machine.ok("--store s backup --name tree tree");
    assert_all_restore(&machine, "--store s", 2);
    machine.ok("--store s check");
}

#[test]
fn a_stream_outlives_the_snapshot_that_it_copies_from() {
    for fate in ["forgotten", "damaged"] {
        let machine = Machine::with_store();
        let server = machine.serve("--store s");
        let (owner, data) = (server.as_owner(), noise(1, 6 << 20));
        machine.feed(&format!("{owner} backup --name db -"), &data);
        let mut backup =
            Running::start(&mut machine.command(&format!("{owner} backup --name db -")));
        let mut input = backup.0.stdin.take().unwrap();
        // More than a pipe holds, so the backup has begun.
        input.write_all(&data[..256 << 10]).unwrap();
        if fate == "forgotten" {
            machine.ok(&format!("{owner} forget db"));
            machine.ok(&format!("{owner} gc --now --max-waste 0"));
        } else {
            zero_128_kib(&machine);
            machine.run(&format!("{owner} repair")).exited(3);
        }
        // It asks again after so long, however quick the commands above were.
        std::thread::sleep(std::time::Duration::from_millis(100));
        input.write_all(&data[256 << 10..]).unwrap();
        drop(input);
        assert_eq!(backup.wait(), Some(0), "{fate}");
        server.stop();
        assert!(machine.ok("--store s cat db").stdout == data);
    }
}

#[test]
fn a_daemon_that_has_lost_a_log_entry_loses_nothing_when_it_is_killed() {
    for is_repaired in [true, false] {
        let machine = Machine::with_store();
        machine.write("tree/big", noise(1, 1 << 20));
        let mut server = machine.serve("--store s");
        let owner = server.as_owner();
        for _ in 0..3 {
            machine.ok(&format!("{owner} backup tree"));
        }
        lose_entry(&machine, 1);
        if is_repaired {
            machine.ok(&format!("{owner} repair"));
        }
        machine.ok(&format!("{owner} backup tree"));
        server.process.signal(Signal::KILL);
        server.process.wait();
        assert_all_restore(&machine, "--store s", 4);
        machine.ok("--store s check");
    }
}

#[test]
fn a_closed_store_with_a_gap_gives_its_trees_back_and_says_what_is_missing() {
    lose_an_entry_and_repair(&Machine::with_store());
}

#[test]
fn a_signed_snapshot_whose_description_is_lost_comes_back_too() {
    let machine = Machine::new();
    machine.ok("init --store s --mode client-encrypted");
    lose_an_entry_and_repair(&machine);
}

fn lose_an_entry_and_repair(machine: &Machine) {
    for name in ["first", "second", "third"] {
        machine.write("tree/big", noise(1, 1 << 20));
        for number in 0..600 {
            machine.write(format!("tree/{name}/{number}"), name);
        }
        machine.ok(&format!("--store s backup --name {name} tree"));
    }
    let entries = files(machine, "s/log").len();
    lose_entry(machine, entries - 2);
    fs::remove_dir_all(machine.path("s/index")).unwrap();
    for command in ["snapshots", "backup tree", "gc", "restore first out"] {
        machine.run(&format!("--store s {command}")).failed(1, "run `sealstore repair`");
    }
    let checked = machine.run("--store s check").exited(1);
    assert!(checked.stderr.contains("log entry 0000000"), "{}", checked.stderr);

    let repaired = machine.run("--store s repair").exited(3);
    for told in ["log entry 0000000", "list of snapshots of tenant local: missing"] {
        assert!(repaired.text().contains(told), "{}", repaired.text());
    }
    assert_all_restore(machine, "--store s", 3);
    let recovered = &machine.column("--store s snapshots --tag recovered", "name")[0];
    machine.ok(&format!("--store s restore {recovered} out"));
    assert_eq!(machine.read("out/tree/second/599"), b"second");
    assert!(!machine.has("out/tree/third"));
    machine.ok("--store s backup tree");
    machine.ok("--store s check");
}

#[test]
fn a_rule_waits_for_the_repair_of_fresh_damage_and_a_dry_run_warns_of_it() {
    let machine = Machine::with_store();
    for (seed, length) in [(1, 1000), (2, 1000), (3, 1 << 20)] {
        machine.feed("backup --store s --name db -", &noise(seed, length));
    }
    let warning = "damage waits for a repair";
    assert!(!machine.ok("forget --store s --keep-last 1 -n").stderr.contains(warning));
    let server = machine.serve("--store s --upkeep off");
    fs::remove_file(largest_container(&machine)).unwrap();
    assert!(machine.ok("forget --store s --keep-last 1 -n").stderr.contains(warning));
    let rehearsal = machine.ok("tenant retain local --store s --keep-last 1 -n");
    assert!(rehearsal.stderr.contains(warning));
    machine.ok(&format!("forget --keep-last 1 {}", server.as_owner()));
    let states = machine.column(&format!("snapshots {}", server.as_owner()), "state");
    assert_eq!(states, ["complete", "damaged"]);
}

#[test]
fn gc_names_the_last_good_snapshot_that_it_keeps_and_a_rule_says_when_nothing_matches() {
    let machine = Machine::with_store();
    for (seed, length) in [(1, 1000), (2, 1 << 20)] {
        machine.feed("backup --store s --name db -", &noise(seed, length));
    }
    let warning = "no snapshot matches";
    assert!(machine.ok("forget --store s --name bd --keep-last 1").stderr.contains(warning));
    assert!(!machine.ok("forget --store s --name db --keep-last 1").stderr.contains(warning));
    fs::remove_file(largest_container(&machine)).unwrap();
    machine.ok("forget --store s db");
    let said = machine.ok("gc --store s --now").stderr;
    assert!(said.contains("1 forgotten snapshot past the undo period"), "{said}");
    assert!(!said.contains("frozen"), "{said}");
}

#[test]
fn gc_waits_for_a_lost_file_until_the_owner_gives_it_up() {
    let machine = Machine::with_store();
    machine.feed("backup --store s --name db -", &noise(1, 1 << 20));
    fs::remove_file(largest_container(&machine)).unwrap();
    machine.run("repair --store s").exited(3);
    assert!(machine.run("gc --store s --now").exited(3).stderr.contains("--give-up-lost"));
    machine.run("gc --store s --give-up-lost --tenant local").failed(2, "all tenants");
    machine.ok("gc --store s --give-up-lost");
    machine.ok("gc --store s");
}
