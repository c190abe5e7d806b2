//! Tells systemd how the daemon is doing, so that a unit can have `Type=notify`.

use std::{
    env, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::mpsc,
    thread,
    time::Duration,
};

use sd_notify::NotifyState;

use crate::output::logging;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Does nothing unless a service manager has asked for it.
pub(crate) fn notify(state: NotifyState<'static>) {
    let Some(socket) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    let send = move || match socket.as_encoded_bytes() {
        // The library would take the name of an abstract socket for a path.
        [b'@', name @ ..] => send_to_abstract_socket(name, &state),
        _ => sd_notify::notify(&[state]),
    };
    // A send blocks while the manager's queue is full, and the library has no timeout.
    let (done, outcome) = mpsc::channel();
    let sent = thread::Builder::new()
        .spawn(move || done.send(send()))
        .and_then(|_| outcome.recv_timeout(TIMEOUT).unwrap_or(Err(io::ErrorKind::TimedOut.into())));
    if let Err(error) = sent {
        logging::warning(format!("cannot reach the service manager at $NOTIFY_SOCKET: {error}"));
    }
}

fn send_to_abstract_socket(name: &[u8], state: &NotifyState) -> io::Result<()> {
    let address = SocketAddr::from_abstract_name(name)?;
    UnixDatagram::unbound()?.send_to_addr(format!("{state}\n").as_bytes(), &address).map(drop)
}
