//! Backups that hold less than was asked for, and what reading them says.

use std::{fs, process::Command};

use crate::harness::{Machine, Ran, both_ways, column, run};

#[test]
fn every_reader_says_what_an_incomplete_snapshot_lacks() {
    both_ways(|machine, at| {
        let run = |line: &str| machine.run(&format!("{line} {at}"));
        machine.write("a/file", "in a");
        machine.write("b/file", "in b");
        let whole = run("backup --name job a b --json").exited(0).json();
        let whole_id = whole["id"].as_str().unwrap();
        fs::remove_dir_all(machine.path("b")).unwrap();
        assert_eq!(run("backup --name job a b --json").exited(3).json()["state"], "incomplete");
        assert_eq!(machine.column(&format!("snapshots {at}"), "state"), ["complete", "incomplete"]);

        let diff = format!("diff {whole_id} job");
        for line in ["restore job out", "export job", "cat job", "ls job", "find file", &diff] {
            let stderr = run(line).exited(3).stderr;
            assert!(stderr.contains("incomplete b: ") && stderr.contains(whole_id), "{stderr}");
        }
        assert_eq!(machine.read("out/a/file"), b"in a");
        let restored = run("restore job out --json").exited(3).json();
        assert_eq!(column(&restored["problems"], "kind"), ["unsaved"]);
        for line in ["restore job part --include /a", "cat job a/file", "ls job a"] {
            assert!(run(line).exited(0).stderr.contains("is incomplete"));
        }
        assert_eq!(run(&format!("restore {whole_id} all")).exited(0).stderr, "");
    });
}

#[test]
fn no_data_makes_no_snapshot_unless_it_is_allowed() {
    both_ways(|machine, at| {
        machine.feed(&format!("backup --name db - {at}"), b"the dump");
        machine.write("dump.sql", "");
        let inputs = ["-", "dump.sql", "--command -- true"];
        for input in inputs {
            machine.run(&format!("backup --name db {at} {input}")).failed(1, "--allow-empty");
        }
        assert_eq!(machine.ok(&format!("cat db {at}")).text(), "the dump");
        for input in inputs {
            machine.ok(&format!("backup --name db --allow-empty {at} {input}"));
            assert_eq!(machine.ok(&format!("cat db {at}")).text(), "");
        }
    });
}

#[test]
fn an_emptied_folder_is_noticed_with_no_cache_and_only_the_right_to_write() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --rights write --store s");
    let server = machine.serve("--store s");
    let line = format!("backup disk --no-cache --json {}", server.as_identity("web.id"));
    machine.write("disk/file", "data");
    machine.ok(&line);
    fs::remove_file(machine.path("disk/file")).unwrap();
    for _ in 0..2 {
        let saved = machine.run(&line).exited(3).json();
        assert_eq!(saved["state"], "incomplete");
        assert_eq!(column(&saved["problems"], "kind"), ["emptied"]);
    }
    machine.ok(&format!("{line} --allow-empty"));
    machine.ok(&line);
}

/// Runs the command while `homes/ann` is a file system of its own, with one file.
fn with_mount(machine: &Machine, line: &str) -> Ran {
    let script = format!("mount -t tmpfs tmpfs homes/ann; echo mail >homes/ann/mail; $0 {line}");
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-ec", &script]).arg(machine.command("").get_program());
    shell.current_dir(machine.path("")).env("SEALSTORE_HOME", machine.path("home"));
    let piped = std::process::Stdio::piped;
    run(shell.stdin(piped()).stdout(piped()).stderr(piped()), b"")
}

#[test]
#[ignore = "needs the right to mount"]
fn the_shipped_config_saves_a_mounted_home_and_misses_it_when_it_is_gone() {
    let machine = Machine::with_store();
    machine.write("agent.toml", include_str!("../../../../deploy/agent.toml"));
    machine.write("homes/other", "text");
    fs::create_dir(machine.path("homes/ann")).unwrap();
    let line = "backup homes --name homes --config agent.toml --store s";
    with_mount(&machine, line).exited(0);
    assert_eq!(machine.ok("cat homes homes/ann/mail --store s").text(), "mail\n");
    assert!(machine.run(line).exited(3).stderr.contains("homes/ann: it is empty"));
    let stayed = with_mount(&machine, &format!("{line} -x --quiet")).exited(0);
    assert!(stayed.stderr.contains("left out homes/ann"), "{}", stayed.stderr);
}

#[test]
#[ignore = "needs strace"]
fn a_restore_fails_if_it_cannot_sync() {
    let machine = Machine::new();
    machine.write("tree/file", "text");
    machine.ok("backup tree --name tree --store s");
    let mut strace = Command::new("strace");
    strace.args("-f -o trace -e trace=syncfs -e inject=syncfs:error=EIO".split(' '));
    strace.arg(machine.command("").get_program()).args("restore tree out --store s".split(' '));
    strace.current_dir(machine.path("")).env("SEALSTORE_HOME", machine.path("home"));
    Ran::from(strace.output().unwrap()).failed(1, "cannot sync");
}

#[test]
fn names_that_differ_in_a_date_are_watched_as_one_job() {
    let machine = Machine::new();
    machine.write("disk/file", "data");
    machine.ok("backup disk --name home-2026-12-30 --store s");
    fs::remove_file(machine.path("disk/file")).unwrap();
    machine.run("backup disk --name home-2026-12-31 --store s").exited(3);
    machine.ok("backup disk --name other-2026-12-31 --store s");
}

#[test]
#[ignore = "needs the right to mount"]
fn a_disk_is_missed_though_its_mount_point_is_gone_or_has_been_written_to() {
    let removed: fn(&Machine) = |it| fs::remove_dir(it.path("homes/ann")).unwrap();
    let written: fn(&Machine) = |it| it.write("homes/ann/app.pid", "1");
    for (change, sources, advice) in [
        (removed, "homes", "its mount point is gone"),
        (written, "homes", "none is now"),
        (written, "homes/ann", "none is now"),
    ] {
        let machine = Machine::with_store();
        machine.write("homes/other", "text");
        fs::create_dir(machine.path("homes/ann")).unwrap();
        let line = |name: &str| format!("backup {sources} --name {name} --store s");
        for name in ["job", "excluded", "stays", "narrowed"] {
            with_mount(&machine, &line(name)).exited(0);
        }
        with_mount(&machine, &line("job")).exited(0);
        change(&machine);
        for _ in 0..2 {
            assert!(machine.run(&line("job")).exited(3).stderr.contains(advice));
        }
        machine.ok(&line("job --allow-empty"));
        machine.ok(&line("job"));
        machine.ok("backup homes/other --name narrowed --store s");
        if sources == "homes" {
            machine.ok(&line("excluded --exclude ann"));
            machine.ok(&line("stays -x"));
        }
    }
}

#[test]
fn a_first_backup_that_finds_no_file_warns() {
    let (machine, warning) = (Machine::with_store(), "holds no file");
    machine.write("tree/file", "content");
    std::fs::create_dir(machine.path("bare")).unwrap();
    for (line, warns) in [
        ("--name a bare", true),
        ("--name b tree --exclude file", true),
        ("--name c bare --allow-empty", false),
        ("--name d tree", false),
    ] {
        let said = machine.ok(&format!("backup --store s {line}")).stderr;
        assert_eq!(said.contains(warning), warns, "{line}: {said}");
    }
}
