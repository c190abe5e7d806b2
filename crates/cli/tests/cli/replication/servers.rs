//! Copies on servers that have no conditional puts.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::{Command, Stdio},
    sync::Arc,
    thread,
};

use sealstore_containers::{Error, ObjectId, ObjectKind, ObjectName};
use sealstore_tests::s3::S3Server;
use tempfile::TempDir;

use crate::harness::{Machine, Running, noise, until};

const COPY: &str = "s3://bucket/copy";

/// `rclone serve s3` on a folder. Unless it `checks_signatures`, a proxy may change requests.
struct Rclone {
    _process: Running,
    folder: TempDir,
    address: SocketAddr,
}

impl Rclone {
    fn start(checks_signatures: bool) -> Self {
        let folder = TempDir::new().unwrap();
        fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let [_, (_, user), (_, password)] = S3Server::variables(address);
        let mut command = Command::new(env::var_os("SEALSTORE_RCLONE").unwrap());
        command.args(["serve", "s3", "data", "--addr", &address.to_string()]);
        command.args(checks_signatures.then(|| format!("--auth-key={user},{password}")));
        command.current_dir(folder.path()).env_clear().env("HOME", folder.path());
        let mut process = Running::start(command.stderr(Stdio::null()));
        until(|| {
            assert!(process.0.try_wait().unwrap().is_none(), "rclone has ended");
            TcpStream::connect(address).is_ok()
        });
        Self { _process: process, folder, address }
    }
}

/// A proxy. `judge` may change the head of each request, or give an error to answer it with.
pub(super) fn proxy(
    server: SocketAddr,
    judge: impl Fn(&mut String) -> Option<(u16, &'static str)> + Send + Sync + 'static,
) -> SocketAddr {
    let (listener, judge) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(judge));
    let address = listener.local_addr().unwrap();
    let pass = move |mut client: TcpStream| -> io::Result<()> {
        let (mut reader, mut head) = (BufReader::new(&client), String::new());
        while reader.read_line(&mut head)? > 2 {}
        let length = head.lines().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        if let Some((status, code)) = judge(&mut head) {
            let text = format!("<Error><Code>{code}</Code><Message>refused</Message></Error>");
            let headers =
                format!("connection: close\r\netag: \"0\"\r\ncontent-length: {}", text.len());
            return write!(client, "HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n{text}");
        }
        let mut server = TcpStream::connect(server)?;
        let head = head.replacen("\r\n", "\r\nconnection: close\r\n", 1);
        server.write_all(&[head.as_bytes(), &body].concat())?;
        io::copy(&mut server, &mut client).map(drop)
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let pass = pass.clone();
            thread::spawn(move || pass(client));
        }
    });
    address
}

/// Refuses what Amazon does under Object Lock, and the checksums that Backblaze B2 has refused.
pub(super) fn judge_checksum(head: &str) -> Option<(u16, &'static str)> {
    let signed = head.split_once("SignedHeaders=").map_or("", |it| it.1).split(',').next()?;
    let lacks_checksum = head.starts_with("PUT") && !signed.contains("content-md5");
    (lacks_checksum || head.contains("x-amz-checksum-")).then_some((400, "InvalidRequest"))
}

fn machine_at(address: SocketAddr) -> Machine {
    Machine::new().with_variables(S3Server::variables(address))
}

/// All that is done with a copy, and what cannot be.
fn keeps_a_copy_but_no_store(address: SocketAddr) {
    let source = machine_at(address);
    source.feed("backup --store s --name old -", &noise(1, 200_000));
    source.ok(&format!("replicate --store s {COPY}"));
    source.feed("backup --store s --name new -", &noise(2, 200_000));
    source.ok("forget old --store s");
    source.ok("gc --now --max-waste 0 --store s");
    let run = source.json(&format!("replicate --store s {COPY} --delete-after 0h"));
    assert!(run["deleted_objects"].as_u64() > Some(0), "{run}");
    assert_eq!(source.json(&format!("replicate --store s {COPY} --verify"))["copied_objects"], 0);

    let new = machine_at(address);
    new.write("key", source.read("home/owner.key"));
    new.ok(&format!("recover --owner-key key --keep-key --store {COPY}"));
    new.ok(&format!("check --store {COPY}"));
    assert!(new.ok(&format!("cat new --store {COPY}")).stdout == noise(2, 200_000));
    new.ok(&format!("replicate --store {COPY} back"));
    new.feed("backup --store back --name later -", b"data");
    assert_eq!(new.column("snapshots --store back", "name"), ["new", "later"]);

    for writer in [&format!("forget new --store {COPY}"), "init --store s3://bucket/live"] {
        new.run(writer).failed(1, "can hold a copy but no store in use");
    }
    assert_eq!(new.json(&format!("replicate {COPY} --list"))[0]["shown"], true);
}

#[test]
#[cfg_attr(not(rclone), ignore = "needs SEALSTORE_RCLONE")]
fn rclone_keeps_a_copy_but_no_store() {
    let rclone = Rclone::start(true);
    keeps_a_copy_but_no_store(rclone.address);
}

#[test]
#[cfg_attr(not(rclone), ignore = "needs SEALSTORE_RCLONE")]
fn listings_are_whole_and_in_order_whatever_order_the_server_has() {
    let rclone = Rclone::start(true);
    let ids = Vec::from_iter((1..=1100).rev().map(|number| ObjectId(2 * number)));
    for id in ids.iter().rev() {
        let digits = format!("{:032x}", !id.0);
        let (folder, file) = digits.split_at(30);
        for key in [format!("keys/headers/{digits}"), format!("log/{folder}/{file}")] {
            let path = rclone.folder.path().join("data/bucket/copy").join(key);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "x").unwrap();
        }
    }
    let storage = S3Server::location_at(rclone.address, COPY).open_storage().unwrap();
    for kind in [ObjectKind::KeyHeader, ObjectKind::LogEntry] {
        assert_eq!(storage.list(kind, None, usize::MAX).unwrap(), ids);
        assert_eq!(storage.list(kind, None, 1).unwrap(), ids[..1]);
        assert_eq!(storage.list(kind, Some(ObjectId(1001)), 300).unwrap(), ids[600..900]);
    }
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_server_that_refuses_conditions_keeps_a_copy_but_no_store() {
    let server = S3Server::start();
    keeps_a_copy_but_no_store(proxy(server.address(), |head| {
        judge_checksum(head).or(head.contains("if-none-match").then_some((501, "NotImplemented")))
    }));
}

#[test]
#[cfg_attr(not(rclone), ignore = "needs SEALSTORE_RCLONE")]
fn of_runs_that_overlap_where_conditions_are_ignored_one_writes() {
    let rclone = Rclone::start(false);
    let address = proxy(rclone.address, |head| {
        *head = head.replace("if-none-match: *\r\n", "");
        None
    });
    let open = || S3Server::location_at(address, "s3://bucket/race").for_updates().unwrap().0;
    let storages = [(); 4].map(|()| open().open_or_create_storage().unwrap());
    for number in 1..4 {
        let name = ObjectName::numbered(ObjectKind::Lease, number);
        let outcomes = thread::scope(|scope| {
            let racers =
                storages.each_ref().map(|it| scope.spawn(move || it.create(name, &[b"x"])));
            racers.map(|racer| racer.join().unwrap())
        });
        let refused = outcomes.iter().filter(|it| matches!(it, Err(Error::AlreadyExists))).count();
        assert_eq!((refused, outcomes.iter().flatten().count()), (3, 1), "{outcomes:?}");
    }

    let source = machine_at(address);
    source.feed("backup --store s --name data -", &noise(1, 200_000));
    let runs = thread::scope(|scope| {
        let run = || source.run(&format!("replicate --store s {COPY}"));
        [(); 3].map(|()| scope.spawn(run)).map(|run| run.join().unwrap())
    });
    assert!(runs.iter().any(|run| run.status == Some(0)), "{}", runs[0].stderr);
    for run in runs.iter().filter(|run| run.status != Some(0)) {
        assert!(run.stderr.contains("is being written by"), "{}", run.stderr);
    }
    source.ok(&format!("check --store {COPY}"));

    // A killed rclone leaves a part of a file, in a run that has not ended.
    source.feed("backup --store s --name more -", &noise(2, 200_000));
    let copy = rclone.folder.path().join("data/bucket/copy");
    let cut = proxy(rclone.address, |head| {
        head.starts_with("PUT /bucket/copy/replica/").then_some((403, "AccessDenied"))
    });
    let before = super::watching::files(&copy.join("containers"));
    let mut interrupted = source.command(&format!("replicate --store s {COPY}"));
    assert!(!interrupted.envs(S3Server::variables(cut)).output().unwrap().status.success());
    let new = super::watching::files(&copy.join("containers")).into_iter();
    let new = Vec::from_iter(new.filter(|file| !before.contains(file)));
    assert!(!new.is_empty());
    for file in new {
        let key = file.strip_prefix(rclone.folder.path().join("data")).unwrap().display();
        let mut stream = TcpStream::connect(rclone.address).unwrap();
        write!(stream, "PUT /{key} HTTP/1.0\r\nHost: a\r\nContent-Length: 4\r\n\r\nSEAL").unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(fs::read(file).unwrap(), b"SEAL");
    }
    source.ok(&format!("replicate --store s {COPY} --verify-every 0d"));
    assert!(source.ok(&format!("cat more --store {COPY}")).stdout == noise(2, 200_000));
}

#[test]
#[cfg_attr(not(minio), ignore = "needs SEALSTORE_MINIO")]
fn a_store_in_use_is_no_target_even_through_a_server_without_conditions() {
    let server = S3Server::start();
    let live = machine_at(proxy(server.address(), |head| judge_checksum(head)));
    live.feed("backup --store s3://bucket/live --name first -", b"first");
    live.ok("replicate --store s3://bucket/live older");
    let daemon = live.serve("--store s3://bucket/live --lease 3");
    live.feed(&format!("backup --name second - {}", daemon.as_owner()), b"second");
    let other = machine_at(proxy(server.address(), |head| {
        head.contains("if-none-match").then_some((501, "NotImplemented"))
    }));
    let line = format!("replicate --store {} s3://bucket/live", live.path("older").display());
    let refused = other.run(&line).exited(1);
    assert!(refused.stderr.contains("is being written by"), "{}", refused.stderr);
    live.feed(&format!("backup --name third - {}", daemon.as_owner()), b"third");
    daemon.stop();
    other.run(&line).failed(1, "has been in use as a store");
    let names = live.column("snapshots --store s3://bucket/live", "name");
    assert_eq!(names, ["first", "second", "third"]);
    live.ok("check --store s3://bucket/live");
}
