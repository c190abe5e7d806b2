//! Standard input, commands and `cat`.

use std::io::{Read, Write};

use rustix::process::{Pid, Signal, test_kill_process};

use crate::harness::{Machine, Running, both_ways, noise, run, until};

#[test]
fn a_first_backup_needs_no_set_up_and_says_to_copy_the_key() {
    let machine = Machine::new();
    let first = machine.feed("backup --store s --name greeting -", b"hello");
    assert!(first.stderr.contains("Copy the owner's key") && first.stderr.contains("owner.key"));
    assert!(machine.has("home/owner.key"));
    assert_eq!(machine.feed("backup --store s --name greeting -", b"again").stderr, "");
    assert_eq!(machine.ok("cat --store s greeting").stdout, b"again");
    assert!(machine.ok("init --store t").stderr.contains("Copy the owner's key"));
}

#[test]
fn streams_of_any_size_come_back() {
    both_ways(|machine, at| {
        let inputs = [vec![], vec![7], noise(1, 3 << 20), vec![0; 64 << 20]];
        for (number, input) in inputs.iter().enumerate() {
            machine.feed(&format!("{at} backup --name n{number} --allow-empty -"), input);
            assert!(machine.ok(&format!("cat n{number} {at}")).stdout == *input);
        }
        let listed = machine.json(&format!("snapshots {at}"));
        assert_eq!(listed.as_array().unwrap().len(), inputs.len());
        for (snapshot, input) in listed.as_array().unwrap().iter().zip(&inputs) {
            assert_eq!(snapshot["size"], input.len());
            snapshot["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
        }
        let prefix = &listed[1]["id"].as_str().unwrap()[..10];
        machine.ok(&format!("restore {prefix} out {at}"));
        assert_eq!(machine.read("out/n1"), [7]);
    });
}

#[test]
fn cat_takes_a_range() {
    let (machine, input) = (Machine::new(), noise(2, 100_000));
    machine.feed("backup --store s --name n -", &input);
    let cat = |range: &str| machine.ok(&format!("cat --store s n {range}")).stdout;
    assert_eq!(cat("--offset 70000 --length 1KiB"), input[70_000..71_024]);
    assert_eq!(cat("--offset 99990 --length 500"), input[99_990..]);
    assert_eq!(cat("--length 0"), b"");
    machine.run("cat --store s n --offset 100001").failed(1, "past the end");
}

#[test]
fn a_commands_output_is_kept_only_if_it_succeeds() {
    both_ways(|machine, at| {
        machine.write("dump", noise(3, 2 << 20));
        let backup = |script| {
            let line = format!("{at} backup --name db --command -- sh -c");
            run(machine.command(&line).arg(script), b"")
        };
        backup("cat dump; exit 7").failed(1, "no snapshot");
        assert_eq!(machine.ok(&format!("snapshots --json {at}")).text(), "[]\n");
        backup("cat dump").exited(0);
        assert!(machine.ok(&format!("cat db {at}")).stdout == machine.read("dump"));
    });
}

#[test]
fn ctrl_c_leaves_no_snapshot_even_if_it_ends_the_input_too() {
    both_ways(|machine, at| {
        let mut backup = Running::start(&mut machine.command(&format!("{at} backup --name n -")));
        let mut input = backup.0.stdin.take().unwrap();
        input.write_all(&noise(4, 4 << 20)).unwrap();
        backup.signal(Signal::INT);
        drop(input);
        assert_eq!(backup.wait(), Some(1));
        let listed = machine.ok(&format!("snapshots --json {at}"));
        assert_eq!((listed.text(), &*listed.stderr), ("[]\n", ""));
    });
}

#[test]
fn a_backup_ends_with_its_command_when_the_server_goes() {
    let machine = Machine::with_store();
    let server = machine.serve("--store s");
    let line = format!("{} backup --name db --command -- sh -c", server.as_owner());
    let script = "echo some; echo $$ > new; mv new pid; exec sleep 600";
    let mut backup = Running::start(machine.command(&line).arg(script));
    until(|| machine.has("pid"));
    drop(server);
    assert_eq!(backup.wait(), Some(1));
    let pid: i32 = String::from_utf8(machine.read("pid")).unwrap().trim().parse().unwrap();
    let is_zombie =
        || std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| it.contains(") Z"));
    until(|| test_kill_process(Pid::from_raw(pid).unwrap()).is_err() || is_zombie());
    assert!(machine.column("snapshots --store s", "id").is_empty());
}

#[test]
fn a_reader_may_leave_or_stall() {
    let machine = Machine::new();
    machine.feed("backup --store s --name n -", &vec![0; 16 << 20]);
    for line in ["cat --store s n", "export --store s n"] {
        let mut cat = Running::start(&mut machine.command(line));
        cat.0.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        assert_eq!(cat.wait(), Some(1));
        assert_eq!(std::io::read_to_string(cat.0.stderr.take().unwrap()).unwrap(), "");

        let mut cat = Running::start(&mut machine.command(line));
        cat.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        cat.signal(Signal::TERM);
        assert_eq!(cat.wait(), Some(1));
    }
}
