//! Lists, excludes, the commands around a backup, and its summary.

mod excludes;

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
};

use rustix::process::Signal;

use crate::harness::{Machine, Running, both_ways, noise, run, until};

const TELL: &str = "echo \"$SEALSTORE_RESULT|$SEALSTORE_EXIT_STATUS|$SEALSTORE_SNAPSHOT_NAME|\
    $SEALSTORE_SNAPSHOT_ID|$SEALSTORE_ERROR\" >told";

fn with_hooks(machine: &Machine, line: &str, before: &str, after: &str) -> Command {
    let mut command = machine.command(line);
    command.args(["--run-before", before, "--run-after", after]);
    command
}

/// What the last command has written down. It can be read only once.
fn told(machine: &Machine) -> String {
    let text = String::from_utf8(machine.read("told")).unwrap();
    fs::remove_file(machine.path("told")).unwrap();
    text.trim_end().into()
}

#[test]
fn lists_come_from_files_and_pipes_and_keep_the_jobs_name() {
    both_ways(|machine, at| {
        for name in ["a/1", "b/2", "new\nline", "user/notes"] {
            machine.write(name, name);
        }
        machine.write("list", "a\n");
        let first = machine.json(&format!("backup --files-from list {at}"));
        machine.write("list", "b/*\n~/notes\nmissing\n");
        let second = machine.run(&format!("backup --files-from list --json {at}")).exited(3);
        assert!(second.stderr.contains("skipped missing"), "{}", second.stderr);
        assert!(second.json()["name"] == first["name"] && second.json()["files"] == 2);

        for flag in ["--files-from", "--files-from-raw"] {
            machine.feed(&format!("backup --name n b {flag} - {at}"), b"new\nline\0a\0");
            assert_eq!(machine.ok(&format!("ls n {at}")).text(), "a\na/1\nb\nb/2\nnew\\nline\n");
        }
    });
}

#[test]
fn a_list_that_is_empty_or_no_list_makes_no_store() {
    let machine = Machine::new();
    machine.write("a", "a");
    machine.write("comments", "# nothing\n\n");
    machine.write("hopeless", "*.none\n");
    for (options, status, advice) in [
        ("a --files-from comments", 1, "is empty"),
        ("--files-from - --allow-empty", 1, "is empty"),
        ("--files-from hopeless", 1, "*.none: nothing matches"),
        ("--files-from none", 1, "cannot read the list none"),
        ("--files-from /dev/zero", 1, "limit of 256 MiB"),
        ("a --exclude-file /dev/zero", 1, "limit of 8 MiB"),
        ("a --config /dev/zero", 1, "limit is 16 MiB"),
        ("a --exclude $UNSET/private", 2, "$UNSET is not set"),
        ("a --exclude ~no.such.user/private", 2, "there is no user"),
        ("a --exclude-if-present :header", 2, "not a file's name"),
        ("-C . /etc", 2, "/etc is absolute"),
        ("--files-from - --files-from-raw -", 2, "only one list"),
        ("- --files-from comments", 2, "not both"),
        ("- --exclude-larger-than 1M", 2, "drop --exclude-larger-than"),
        ("- -v", 2, "drop --verbose"),
        ("--from-tar a --exclude-if-present x", 2, "not for --from-tar"),
        ("--from-tar a --files-from comments", 2, "cannot be used with"),
    ] {
        machine.run(&format!("backup --store s --name n {options}")).failed(status, advice);
    }
    assert!(!machine.has("s"));
}

#[test]
fn an_exclude_works_however_it_and_the_source_are_spelled() {
    let machine = Machine::new();
    for name in ["disk/me/private/key", "disk/me/public/private.txt"] {
        machine.write(name, name);
    }
    symlink("disk", machine.path("homes")).unwrap();
    let (homes, disk) = (machine.path("homes"), machine.path("disk"));
    let home = homes.join("me");
    let mut patterns =
        ["~/private", "$HOME/private ", "./private", "../me/private/."].map(String::from).to_vec();
    for top in [&homes, &disk] {
        let rests = ["*/private", "me//private/", "**/private", "me/public/../private"];
        patterns.extend(rests.map(|rest| format!("{}/{rest}", top.display())));
    }
    for source in [".".into(), "../me".into(), home.clone(), disk.join("me")] {
        for pattern in &patterns {
            machine.write("patterns", pattern);
            let mut command = machine.command("backup --dry-run --exclude-file");
            command.arg(machine.path("patterns")).arg(&source).env("HOME", &home);
            let ran = run(command.current_dir(&home), b"").exited(0);
            let is_right = !ran.text().contains("key") && ran.text().contains("private.txt");
            assert!(
                is_right && !ran.stderr.contains("warning"),
                "{pattern} {source:?} {}",
                ran.stderr
            );
        }
    }
    let ran = machine.ok("backup --dry-run disk --exclude /elsewhere/private");
    assert!(ran.stderr.contains("warning: /elsewhere/private: this pattern can match nothing"));
}

#[test]
fn a_pattern_from_the_working_folder_is_not_taken_from_the_snapshots_root() {
    let machine = Machine::new();
    let twin = format!("t{}/x", machine.path("t").display());
    machine.write("t/x", "x");
    machine.write(&twin, "x");
    let ran = machine.ok("backup --dry-run -C t . --exclude ./x");
    assert_eq!(ran.text().lines().filter(|line| line.ends_with("/x") || *line == "x").count(), 1);
}

#[test]
fn filters_come_from_the_config_file_and_a_flag_beats_it() {
    let machine = Machine::new();
    for name in ["t/a.TMP", "t/d/f", "t/d/.skip"] {
        machine.write(name, "");
    }
    machine.write("t/fits", [1; 1024]);
    machine.write("t/over", [1; 1025]);
    let config = "[backup]\niexclude = ['*.tmp']\nexclude-if-present = ['.skip']\nexclude-larger-than = '1k'";
    machine.write("home/config.toml", config);
    assert_eq!(machine.ok("backup -n t").text(), "t\nt/d\nt/d/.skip\nt/fits\n");
    assert!(machine.ok("backup -n t --exclude-larger-than off").text().contains("over"));
}

#[test]
fn the_summary_and_verbose_tell_what_has_changed() {
    both_ways(|machine, at| {
        let backup = format!("backup --name n t {at}");
        machine.write("t/same", "same");
        machine.write("t/edited", "one");
        assert!(machine.ok(&backup).text().contains(" sent; 2 new, 0 changed, 0 unchanged; took "));
        machine.write("t/edited", "two");
        machine.write("t/fresh", "x");
        let ran = machine.ok(&format!("{backup} -v --json"));
        assert_eq!(ran.stderr, "changed t/edited\nnew t/fresh\n");
        let saved = ran.json();
        assert!(["new", "changed", "unchanged"].iter().all(|it| saved[format!("files_{it}")] == 1));
        assert!(saved["compared"] == true && saved["duration_seconds"].is_f64());
        assert!(machine.ok(&format!("{backup} --no-cache")).text().contains("not compared"));
    });
}

#[test]
fn a_snapshots_mount_exists_only_between_the_commands_and_has_ordinary_paths() {
    both_ways(|machine, at| {
        let before = "mkdir -p snap/etc; echo data >snap/etc/f; echo key >snap/etc/key; \
            echo etc >list; echo noise; test -z \"$SEALSTORE_PASSPHRASE\"";
        let after = format!("! ls -l /proc/$PPID/fd | grep /snap && rm -r snap && {TELL}");
        let line =
            format!("backup --json --name n -C snap --files-from list --exclude /etc/key {at}");
        let mut command = with_hooks(machine, &line, before, &after);
        let ran = run(command.env("SEALSTORE_PASSPHRASE", "secret"), b"").exited(0);
        assert_eq!(told(machine), format!("ok|0|n|{}|", ran.json()["id"].as_str().unwrap()));
        assert!(ran.stderr.contains("noise") && !machine.has("snap"));
        assert_eq!(machine.ok(&format!("ls n {at}")).text(), "etc\netc/f\n");

        run(&mut with_hooks(machine, &format!("backup --name s - {at}"), "cat", "cat"), b"all")
            .exited(0);
        assert_eq!(machine.ok(&format!("cat s {at}")).text(), "all");
    });
}

#[test]
fn the_last_command_is_told_of_every_failure() {
    let machine = Machine::with_store();
    machine.write("f", "f");
    let server = machine.serve("--store s");
    let gone = server.as_owner();
    server.stop();
    for (options, before, status, start, reason) in [
        (
            "f --store s",
            "exit 7",
            1,
            "failed|1|n||",
            "--run-before command failed (exit status: 7)",
        ),
        ("none --store s", "true", 1, "failed|1|n||", "none"),
        ("f --store f/s", "true", 1, "failed|1|n||", "f/s"),
        (&format!("f {gone}"), "true", 1, "failed|1|n||", "127.0.0.1"),
        ("f", "true", 2, "failed|2|n||", "say where"),
        ("f none --store s", "true", 3, "incomplete|3|n|", "is incomplete"),
    ] {
        run(&mut with_hooks(&machine, &format!("backup --name n {options}"), before, TELL), b"")
            .exited(status);
        let told = told(&machine);
        assert!(told.starts_with(start) && told.contains(reason), "{told}");
    }
    assert_eq!(machine.column("snapshots --store s", "id").len(), 1);
    let ran = run(&mut with_hooks(&machine, "backup f --store s", "", "false"), b"").exited(1);
    assert!(ran.text().starts_with("saved ") && ran.stderr.contains("--run-after command failed"));
    run(&mut with_hooks(&machine, "backup f --dry-run", "touch told", TELL), b"").exited(0);
    assert!(!machine.has("told"));
}

#[test]
fn the_last_command_runs_after_a_signal_with_the_source_closed() {
    let machine = Machine::with_store();
    machine.write("source/big", noise(1, 16 << 20));
    let after = format!("! ls -l /proc/$PPID/fd | grep /source && {TELL}");
    let server = machine.serve("--store s");
    let line = format!("backup --name n source --limit-upload 100kB {}", server.as_owner());
    for (signal, before) in [(Signal::TERM, "touch started; exec sleep 600"), (Signal::INT, "")] {
        let mut backup = Running::start(&mut with_hooks(&machine, &line, before, &after));
        let is_reading = || {
            let open = fs::read_dir(format!("/proc/{}/fd", backup.0.id())).unwrap().flatten();
            open.filter_map(|fd| fd.path().read_link().ok()).any(|path| path.ends_with("big"))
        };
        until(|| if before.is_empty() { is_reading() } else { machine.has("started") });
        backup.signal(signal);
        assert_eq!(backup.wait(), Some(1));
        assert!(told(&machine).starts_with("interrupted|1|n||"));
    }
}

#[test]
fn commands_in_a_config_file_that_others_can_write_are_refused() {
    let machine = Machine::with_store();
    machine.write("f", "f");
    machine.write("home/config.toml", "[backup]\nrun-before = 'touch ran'");
    let chmod = |mode| {
        fs::set_permissions(machine.path("home/config.toml"), fs::Permissions::from_mode(mode))
            .unwrap()
    };
    chmod(0o666);
    machine.run("backup --store s f").failed(1, "another user could change it");
    machine.ok("backup --store s f --run-before=");
    assert!(!machine.has("ran"));
    chmod(0o644);
    machine.ok("backup --store s f");
    assert!(machine.has("ran"));
}
