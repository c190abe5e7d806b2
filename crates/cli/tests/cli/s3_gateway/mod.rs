//! `gateway --s3`, driven by a small S3 client that can also send what no real one would.

mod bodies;
mod client;
mod crowding;
mod durability;
mod kept_stores;
mod listings;
mod multipart;
mod objects;
mod objects_command;
mod refusals;
mod starting;

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::PathBuf,
    process::Command,
};

use rustix::process::Signal;

use self::client::{ACCESS_KEY, S3, SECRET_KEY};
use crate::harness::{Machine, Running, both_ways};

struct Gateway {
    process: Running,
    s3: S3,
    log: PathBuf,
}

/// The command `gateway`, with the keys in its environment.
fn command(machine: &Machine, options: &str) -> Command {
    let mut command = machine.command(&format!("gateway {options}"));
    command.env("SEALSTORE_S3_ACCESS_KEY", ACCESS_KEY).env("SEALSTORE_S3_SECRET_KEY", SECRET_KEY);
    command
}

impl Gateway {
    fn start(machine: &Machine, options: &str) -> Self {
        Self::spawn(machine, &mut command(machine, &format!("--s3 127.0.0.1:0 {options}")))
    }

    fn spawn(machine: &Machine, command: &mut Command) -> Self {
        let log = tempfile::NamedTempFile::new_in(machine.path("")).unwrap().keep().unwrap().1;
        let mut process = Running::start(command.stderr(File::create(&log).unwrap()));
        let mut line = String::new();
        BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let url = line.trim_end().strip_prefix("Serving S3 at ");
        let url = url.unwrap_or_else(|| panic!("{:?}", fs::read_to_string(&log)));
        Self { process, s3: S3::new(url), log }
    }

    /// One with the bucket `pail`.
    fn with_bucket(machine: &Machine, options: &str) -> Self {
        let gateway = Self::start(machine, options);
        gateway.s3.put("/pail").ok();
        gateway
    }

    fn stop(mut self) {
        self.process.signal(Signal::TERM);
        let (status, log) = (self.process.wait(), fs::read_to_string(&self.log).unwrap());
        assert!(status == Some(0) && !log.contains(SECRET_KEY) && !log.contains("panic"), "{log}");
    }
}

/// Runs `test` on a gateway with an embedded store, where the protocol is all that matters.
fn with_bucket(test: impl FnOnce(&S3)) {
    let machine = Machine::with_store();
    let gateway = Gateway::with_bucket(&machine, "--store s");
    test(&gateway.s3);
    gateway.stop();
}

/// Runs `test` on an embedded store, through a daemon, and on a client-encrypted store.
fn with_bucket_every_way(test: impl Fn(&S3)) {
    let run = |machine: &Machine, options: &str| {
        let gateway = Gateway::with_bucket(machine, options);
        test(&gateway.s3);
        gateway.stop();
    };
    both_ways(run);
    let machine = Machine::new();
    machine.ok("init --store s --mode client-encrypted");
    machine.ok("tenant add web --out web.id --store s");
    let server = machine.serve("--store s");
    run(&machine, &server.as_identity("web.id"));
    server.stop();
}
