//! A daemon that goes away at a bad moment, and a bucket that hangs.

use std::{
    fs::File,
    io::{self, Read},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    thread,
};

use rustix::process::Signal;

use crate::harness::{Machine, Running, noise, until};

/// Starts a relay to `server`. Storing a number other than `u64::MAX` in `cut` makes the relay cut
/// the next connection, once, after the server has sent that many bytes.
fn cutting(server: String, cut: Arc<AtomicU64>) -> String {
    limiting(server, cut, |end| drop(end.shutdown(Shutdown::Both)))
}

/// Like [`cutting`], but does `at_limit` to both ends of the connection in place of the cut.
fn limiting(server: String, cut: Arc<AtomicU64>, at_limit: fn(TcpStream)) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&server) else { continue };
            let ends = [&client, &server].map(|end| end.try_clone().unwrap());
            let limit = cut.swap(u64::MAX, SeqCst);
            thread::spawn(move || io::copy(&mut &ends[0], &mut &ends[1]));
            thread::spawn(move || {
                io::copy(&mut (&server).take(limit), &mut &client).ok();
                [client, server].map(at_limit)
            });
        }
    });
    url
}

#[test]
fn a_restore_outlasts_a_daemon_that_goes_away_at_its_very_start() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let (server, cut) = (machine.serve("--store s"), Arc::new(AtomicU64::new(u64::MAX)));
    let url = cutting(server.address(), cut.clone());
    let at = format!("--server {url} --allow-unshielded --identity web.id");
    machine.feed(&format!("backup --name n - {at}"), b"content");
    // The cuts fall in the outer handshake, in each of the two attestations, and in the session's
    // own handshake.
    for bytes in [0, 1500, 3500, 5000] {
        cut.store(bytes, SeqCst);
        let ran = machine.ok(&format!("cat n {at}"));
        assert!(ran.text() == "content" && ran.stderr.contains("trying again"), "{}", ran.stderr);
        cut.store(bytes, SeqCst);
        machine.run(&format!("cat n {at} --retries 0")).failed(1, "cannot reach the daemon");
    }
}

#[test]
fn a_restore_that_runs_out_of_retries_says_that_its_target_is_not_complete() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let (server, cut) = (machine.serve("--store s"), Arc::new(AtomicU64::new(u64::MAX)));
    let url = cutting(server.address(), cut.clone());
    let at = format!("--server {url} --allow-unshielded --identity web.id");
    let content = noise(1, 8 << 20);
    machine.feed(&format!("backup --name n - {at}"), &content);
    cut.store(4 << 20, SeqCst);
    let ran = machine.run(&format!("restore n out {at} --retries 0")).exited(1);
    assert!(ran.stderr.contains("out is not complete: run the restore again"), "{}", ran.stderr);
    assert!(!machine.path("out/n").exists());
    machine.ok(&format!("restore n out {at}"));
    assert!(machine.read("out/n") == content);
}

#[test]
fn an_interrupted_restore_leaves_no_half_written_file() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let (server, limit) = (machine.serve("--store s"), Arc::new(AtomicU64::new(u64::MAX)));
    let url = limiting(server.address(), limit.clone(), drop);
    let at = format!("--server {url} --allow-unshielded --identity web.id");
    machine.feed(&format!("backup --name n - {at}"), &noise(1, 16 << 20));
    // The exit would race with the clean-up, so one round could pass by luck.
    for _ in 0..8 {
        limit.store(8 << 20, SeqCst);
        let mut restore = Running::start(&mut machine.command(&format!("restore n out {at}")));
        let files = || std::fs::read_dir(machine.path("out")).map_or(0, Iterator::count);
        until(|| files() == 1);
        restore.signal(Signal::INT);
        assert_eq!((restore.wait(), files()), (Some(1), 0));
    }
}

#[test]
fn a_restore_waits_for_a_known_daemon_that_died_just_before_it() {
    let machine = Machine::with_store();
    let server = machine.serve("--store s");
    let (at, address) = (server.as_owner(), server.address());
    machine.feed(&format!("backup --name n - {at}"), b"content");
    drop(server);
    let line = format!("restore n out {at}");
    let stranger = Machine::new();
    stranger.ok("key generate");
    stranger.run(&line).failed(1, "cannot reach the daemon");

    let log = File::create(machine.path("log")).unwrap();
    let mut restore = Running::start(machine.command(&line).stderr(log));
    until(|| machine.read("log").starts_with(b"warning: trying again"));
    let _server = machine.serve(&format!("--store s --listen {address}"));
    assert_eq!(restore.wait(), Some(0));
    assert_eq!(machine.read("out/n"), b"content");
}

#[cfg(feature = "s3")]
mod bucket {
    use std::{
        io::Write,
        net::TcpListener,
        sync::{
            Arc,
            atomic::{AtomicUsize, Ordering::SeqCst},
        },
        thread,
    };

    use rustix::process::Signal;
    use sealstore_tests::{
        relay::{Fate, relay},
        s3::S3Server,
    };

    use crate::harness::{Machine, Running, noise, until};

    const STORE: &str = "--store s3://bucket/backups";

    /// Requests hang for longer than `until` waits, so a process that waits for them fails the test.
    fn machine_at(address: std::net::SocketAddr) -> Machine {
        let timeout = ("AWS_TIMEOUT".into(), "1h".into());
        Machine::new().with_variables(S3Server::variables(address).into_iter().chain([timeout]))
    }

    #[test]
    fn a_signal_ends_a_command_whose_bucket_hangs_from_the_start() {
        thread::scope(|scope| {
            for (line, has_key, status) in [
                ("backup --name n -", false, 1),
                ("check", true, 1),
                ("snapshots", true, 1),
                ("replicate copy", true, 1),
                ("serve --listen 127.0.0.1:0", true, 0),
            ] {
                scope.spawn(move || {
                    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
                    let machine = machine_at(silent.local_addr().unwrap());
                    has_key.then(|| machine.ok("key generate"));
                    let mut running =
                        Running::start(&mut machine.command(&format!("{line} {STORE}")));
                    let _request = silent.accept().unwrap();
                    running.signal(Signal::TERM);
                    assert_eq!(running.wait(), Some(status), "{line}");
                });
            }
        });
    }

    #[test]
    #[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
    fn a_signal_ends_a_daemon_whose_bucket_hangs_under_a_backup() {
        let bucket = S3Server::start();
        // How many requests have hung, plus one while they are to hang.
        let hung = Arc::new(AtomicUsize::new(0));
        let counter = hung.clone();
        let machine = machine_at(relay(bucket.address(), move |_| {
            if counter.load(SeqCst) > 0 {
                counter.fetch_add(1, SeqCst);
                loop {
                    thread::park();
                }
            }
            Fate::Pass
        }));
        machine.feed(&format!("backup --name kept - {STORE}"), b"kept");
        let mut server = machine.serve(&format!("{STORE} --shutdown-grace 3600 --lease 3600"));
        hung.store(1, SeqCst);
        let line = format!("backup --name n - --retries 0 {}", server.as_owner());
        let mut backup = Running::start(&mut machine.command(&line));
        backup.0.stdin.take().unwrap().write_all(&noise(1, 1000)).unwrap();
        until(|| hung.load(SeqCst) > 1);
        server.process.signal(Signal::TERM);
        assert_eq!((server.process.wait(), backup.wait()), (Some(0), Some(1)));
        hung.store(0, SeqCst);
        machine.feed(&format!("backup --name next - {STORE}"), b"next");
        assert_eq!(machine.column(&format!("snapshots {STORE}"), "name"), ["kept", "next"]);
    }

    #[test]
    #[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
    fn a_daemon_that_stops_lets_a_backup_finish_over_a_slow_link() {
        let bucket = S3Server::start();
        let slowed = Arc::new(AtomicUsize::new(0));
        let counter = slowed.clone();
        let machine = machine_at(relay(bucket.address(), move |head| {
            let length = |line: &str| line.strip_prefix("content-length: ")?.parse::<u64>().ok();
            if head.lines().find_map(length) > Some(500_000) {
                counter.fetch_add(1, SeqCst);
                thread::sleep(std::time::Duration::from_secs(6));
            }
            Fate::Pass
        }));
        machine.feed(&format!("backup --name first - {STORE}"), b"first");
        let mut server = machine.serve(&format!("{STORE} --shutdown-grace 3600 --lease 3600"));
        let line = format!("backup --name slow - --retries 0 {}", server.as_owner());
        let mut backup = Running::start(&mut machine.command(&line));
        backup.0.stdin.take().unwrap().write_all(&noise(1, 1 << 20)).unwrap();
        until(|| slowed.load(SeqCst) > 0);
        server.process.signal(Signal::TERM);
        assert_eq!((backup.wait(), server.process.wait()), (Some(0), Some(0)));
        assert_eq!(machine.column(&format!("snapshots {STORE}"), "name"), ["first", "slow"]);
    }

    #[test]
    #[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
    fn writers_of_a_bucket_take_turns_and_a_check_runs_beside_a_daemon() {
        let bucket = S3Server::start();
        let machine = machine_at(bucket.address());
        thread::scope(|scope| {
            // Two share a cache folder, and the third is as if on another machine.
            for (name, cache) in [("a", "one"), ("b", "one"), ("c", "two")] {
                let line = format!("backup --name {name} - {STORE} --cache-dir {cache} --lease 3");
                let machine = &machine;
                scope.spawn(move || machine.feed(&line, name.as_bytes()));
            }
        });
        let _server = machine.serve(STORE);
        assert!(machine.ok(&format!("check {STORE}")).text().contains("3 snapshots"));
        machine.run(&format!("forget a {STORE}")).failed(1, "--server");
    }
}
