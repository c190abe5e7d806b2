//! `volume`, and the NBD that it serves.

mod clients;
mod protocol;
mod raw;

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    os::unix::fs::{FileExt, PermissionsExt},
};

use rustix::process::Signal;

use self::raw::{EIO, FLUSH, FUA, Nbd, READ, WRITE};
use crate::harness::{Machine, Running, noise};

/// A running `volume serve`.
struct Export {
    process: Running,
    url: String,
}

impl Export {
    fn start(machine: &Machine, options: &str) -> Self {
        let mut command = machine.command(&format!("volume serve {options}"));
        let log = File::options().create(true).append(true).open(machine.path("log")).unwrap();
        let (mut process, mut line) = (Running::start(command.stderr(log)), String::new());
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let url = line.trim_end().split_once(" at ").map(|(_, url)| url.into());
        Self {
            process,
            url: url.unwrap_or_else(|| panic!("{:?}", fs::read_to_string(machine.path("log")))),
        }
    }

    fn stop(mut self) {
        self.process.signal(Signal::TERM);
        assert_eq!(self.process.wait(), Some(0));
    }
}

#[test]
fn a_backed_up_image_becomes_a_volume_and_a_snapshot_again() {
    let (machine, mut image) = (Machine::new(), vec![0; 3 << 20]);
    image[1 << 20..2 << 20].copy_from_slice(&noise(1, 1 << 20));
    machine.write("vm/notes", "text");
    let sparse = File::create(machine.path("vm/disk.img")).unwrap();
    sparse
        .set_len(3 << 20)
        .and_then(|()| sparse.write_all_at(&noise(1, 1 << 20), 1 << 20))
        .unwrap();
    machine.ok("backup --store s --name vm vm");
    for (line, status, advice) in [
        ("create v", 2, "--size"),
        ("create v --size 0", 2, "cannot be empty"),
        ("create v --size 2EiB", 1, "1 EiB"),
        ("create v --from missing", 1, "no snapshot"),
        ("create v --from vm --path vm", 1, "vm"),
        ("create v --from vm --path vm/disk.img --size 1MiB", 1, "no smaller"),
        ("delete v", 1, "volume list"),
        ("serve v --listen 0.0.0.0:0", 2, "loopback"),
        ("serve v --socket vm/notes", 1, "another --socket"),
    ] {
        machine.run(&format!("volume {line} --store s")).failed(status, advice);
    }
    let stored = || machine.json("stats --store s")["unique_bytes"].as_u64().unwrap();
    let before = stored();
    machine.ok("volume create v --from vm --path vm/disk.img --store s");
    assert!(stored() < before + 100_000);

    let export = Export::start(&machine, "v --socket sock --store s");
    assert_eq!(machine.path("sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let mut nbd = Nbd::connect(&machine.path("sock"));
    assert!(nbd.ask(READ, 0, 0, 3 << 20, &[]).unwrap() == image);
    nbd.write(0, (1 << 20) + 1, b"changed").unwrap();
    image[(1 << 20) + 1..][..7].copy_from_slice(b"changed");
    // A clean stop flushes.
    export.stop();
    assert!(!machine.has("sock"));

    machine.run("volume resize v 2MiB --store s").failed(1, "--shrink");
    machine.ok("volume resize v 2MiB --shrink --store s");
    machine.ok("volume resize v 3MiB --store s");
    assert_eq!(machine.json("volume list --store s")[0]["size"], 3 << 20);
    machine.ok("volume snapshot v --store s");
    machine.ok("volume delete v --store s");
    machine.ok("forget vm --store s");
    machine.ok("gc --now --store s");
    assert!(machine.ok("cat v --store s").stdout == image);
    machine.ok("check --store s");
}

#[test]
fn what_was_flushed_outlasts_a_kill_of_either_side_and_a_lost_daemon_is_an_error() {
    let machine = Machine::new();
    machine.ok("volume create v --size 1MiB --store s");
    let mut server = machine.serve("--store s");
    let (at, listen) = (server.as_owner(), format!("--store s --listen {}", &server.url[8..]));
    let serve =
        |timeout| Export::start(&machine, &format!("v --socket sock {at} --patience {timeout}"));
    let (export, mut nbd) = (serve(120), Nbd::connect(&machine.path("sock")));
    nbd.write(0, 0, b"flushed").and_then(|()| nbd.ask(FLUSH, 0, 0, 0, &[])).unwrap();
    drop(server);
    // The write succeeds while the daemon is away, because it only goes to the cache.
    nbd.write(0, 8192, &[7; 4096]).unwrap();
    server = machine.serve(&listen);
    nbd.write(FUA, 5000, b"forced").unwrap();
    machine.run(&format!("volume serve v --socket other {at}")).failed(1, "volume evict");
    drop((export, server));

    server = machine.serve(&listen);
    let (export, mut nbd) = (serve(2), Nbd::connect(&machine.path("sock")));
    let read = |nbd: &mut Nbd| nbd.ask(READ, 0, 0, 9000, &[]);
    let found = read(&mut nbd).unwrap();
    assert!(
        found.starts_with(b"flushed") && found[5000..].starts_with(b"forced") && found[8999] == 7
    );

    server.process.signal(Signal::STOP);
    assert_eq!(read(&mut nbd), Err(EIO));
    drop(server);
    nbd.write(0, 0, &[8; 4096]).unwrap();
    assert_eq!((nbd.ask(FLUSH, 0, 0, 0, &[]), read(&mut nbd)), (Err(EIO), Err(EIO)));
    let _server = machine.serve(&listen);
    crate::harness::until(|| nbd.ask(FLUSH, 0, 0, 0, &[]).is_ok());

    machine.ok(&format!("volume evict v {at}"));
    let successor = Export::start(&machine, &format!("v --socket other {at}"));
    assert_eq!(nbd.ask(WRITE, FUA, 0, 4096, &[9; 4096]), Err(EIO));
    assert_eq!(read(&mut Nbd::connect(&machine.path("other"))).unwrap()[0], 8);
    successor.stop();
    drop(export);
}
