//! Tar archives in and out, and the mount.

use std::{fs, process::Command};

use rustix::process::Signal;

use crate::harness::{Machine, Ran, Running, both_ways, noise, until};

/// Runs a bash script that fails if any part of a pipeline does. `sealstore` reaches the store `at`.
fn shell(machine: &Machine, at: &str, script: &str) -> Ran {
    let sealstore = machine.command("");
    let script = format!("sealstore() {{ \"$0\" {at} \"$@\"; }}; {script}");
    let mut bash = Command::new("bash");
    bash.args(["-eo", "pipefail", "-c", &script]).arg(sealstore.get_program()).env_clear();
    bash.envs(sealstore.get_envs().filter_map(|(name, value)| Some((name, value?))));
    bash.current_dir(machine.path("")).output().unwrap().into()
}

#[test]
fn joined_and_compressed_archives_import_from_a_file_or_a_pipe() {
    both_ways(|machine, at| {
        machine.write("a", noise(1, 300_000));
        machine.write("b", "b");
        let script = "tar -czf joined a; tar -cJf - b >> joined
            sealstore backup --name file --from-tar joined
            (tar -cf - a; tar -b 4096 -cf - b) | sealstore backup --name pipe --from-tar -
            for name in file pipe; do
                mkdir $name; sealstore export $name | tar --acls -xpC $name
                cmp a $name/a; cmp b $name/b
            done";
        shell(machine, at, script).exited(0);

        let joined = machine.read("joined");
        machine.write("cut", &joined[..joined.len() - 1]);
        machine.run(&format!("backup --from-tar cut {at}")).failed(1, "ends too soon");
        assert_eq!(machine.column(&format!("snapshots {at}"), "name"), ["file", "pipe"]);
    });
}

#[test]
fn input_after_the_archive_is_read_to_its_end_and_named() {
    both_ways(|machine, at| {
        machine.write("a", "a");
        machine.write("junk", "junk".repeat(1 << 20));
        let script =
            "(tar -cf - a; cat junk; touch written) | sealstore backup --name t --from-tar -";
        let stderr = shell(machine, at, script).exited(3).stderr;
        assert!(stderr.contains("4194304 more bytes") && machine.has("written"), "{stderr}");
    });
}

#[test]
#[ignore = "needs /dev/fuse and the right to mount"]
fn a_mount_shows_the_new_snapshots_that_pass_its_filter() {
    both_ways(|machine, at| {
        let save = |name: &str, text: &str| {
            machine.feed(&format!("backup --name {name} - {at}"), text.as_bytes());
        };
        let shows = |text: &str| {
            fs::read_to_string(machine.path("mnt/latest/db")).is_ok_and(|read| read == text)
        };
        fs::create_dir(machine.path("mnt")).unwrap();
        save("db", "one");
        let mut mount = Running::start(&mut machine.command(&format!("mount mnt --name db {at}")));
        until(|| shows("one"));
        save("other", "other");
        save("db", "two");
        until(|| shows("two"));
        assert!(machine.has("mnt/names/db/latest/db") && !machine.has("mnt/names/other"));
        mount.signal(Signal::INT);
        assert_eq!(mount.wait(), Some(0));
    });
}
