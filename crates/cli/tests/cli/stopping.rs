//! What a signal does to a daemon and to its clients.

use std::{
    io::Write,
    net::TcpStream,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    time::Duration,
};

use rustix::process::Signal;

use crate::harness::{Machine, Running, Server, noise, until};

/// A backup that the daemon is receiving, and that goes on until its input is closed.
fn backing_up(machine: &Machine, server: &Server) -> Running {
    let line = format!("backup --name n - --retries 0 {}", server.as_owner());
    let mut backup = Running::start(&mut machine.command(&line));
    backup.0.stdin.as_mut().unwrap().write_all(&noise(1, 3_000_000)).unwrap();
    until(|| server.metric("chunks_total") > Some(0));
    backup
}

#[test]
fn a_running_backup_ends_within_the_grace_period_while_nobody_new_gets_in() {
    let machine = Machine::with_store();
    let manager = UnixDatagram::bind(machine.path("notify")).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let told = || {
        let mut state = [0; 64];
        let length = manager.recv(&mut state).unwrap();
        String::from_utf8(state[..length].into()).unwrap()
    };
    let options = "--store s --metrics 127.0.0.1:0 --shutdown-grace 3600";
    let mut server = machine.serve_with(options, &[("NOTIFY_SOCKET", machine.path("notify"))]);
    assert_eq!(told(), "READY=1\n");
    let mut backup = backing_up(&machine, &server);

    server.process.signal(Signal::TERM);
    assert_eq!(told(), "STOPPING=1\n");
    until(|| server.get("/readyz") == (503, "stopping\n".into()));
    until(|| TcpStream::connect(server.address()).is_err());
    assert_eq!((server.get("/healthz").0, server.metric("ready")), (200, Some(0)));
    drop(backup.0.stdin.take());
    assert_eq!((backup.wait(), server.process.wait()), (Some(0), Some(0)));
    assert!(machine.ok("cat n --store s").stdout == noise(1, 3_000_000));
}

#[test]
fn a_service_manager_that_does_not_read_holds_nothing_up() {
    let machine = Machine::with_store();
    let socket = machine.path("notify");
    let _manager = UnixDatagram::bind(&socket).unwrap();
    // One sender's buffer may be smaller than the queue, so send until a fresh one is refused.
    let send = || {
        let sender = UnixDatagram::unbound()?;
        sender.set_nonblocking(true)?;
        sender.send_to(b"filler", &socket)
    };
    while send().is_ok() {}
    let server = machine.serve_with("--store s", &[("NOTIFY_SOCKET", socket)]);
    until(|| server.log().contains("cannot reach the service manager"));
    server.stop();
}

#[test]
fn a_service_manager_is_also_told_at_an_abstract_socket() {
    let machine = Machine::with_store();
    // The machine's folder makes the name unique.
    let name = machine.path("notify").display().to_string();
    let manager = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    manager.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    let server = machine.serve_with("--store s", &[("NOTIFY_SOCKET", format!("@{name}").into())]);
    let mut state = [0; 64];
    let length = manager.recv(&mut state).unwrap();
    assert_eq!(&state[..length], b"READY=1\n");
    server.stop();
}

#[test]
fn the_end_of_the_grace_period_or_a_second_signal_ends_a_backup_and_leaves_no_snapshot() {
    let machine = Machine::with_store();
    for (grace, signals) in [(0, &[Signal::TERM][..]), (3600, &[Signal::TERM, Signal::INT])] {
        let mut server =
            machine.serve(&format!("--store s --metrics 127.0.0.1:0 --shutdown-grace {grace}"));
        let mut backup = backing_up(&machine, &server);
        signals.iter().for_each(|&signal| server.process.signal(signal));
        assert_eq!((server.process.wait(), backup.wait()), (Some(0), Some(1)));
        assert!(server.log().contains("rpc=upload result=interrupted"), "{}", server.log());
    }
    assert!(machine.column("snapshots --store s", "id").is_empty());
    machine.ok("check --store s");
}
