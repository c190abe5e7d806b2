//! Tells systemd how the daemon is doing, so that a unit can have `Type=notify`.

use std::{
    env, io,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use sd_notify::NotifyState;

use crate::output::logging;

/// Does nothing unless a service manager has asked for it.
pub(crate) fn notify(state: NotifyState) {
    let socket = env::var_os("NOTIFY_SOCKET").unwrap_or_default();
    let sent = match socket.as_encoded_bytes() {
        [] => return,
        // The library would take the name of an abstract socket for a path.
        [b'@', name @ ..] => send_to_abstract_socket(name, &state),
        _ => sd_notify::notify(&[state]),
    };
    if let Err(error) = sent {
        logging::warning(format!("cannot reach the service manager at $NOTIFY_SOCKET: {error}"));
    }
}

fn send_to_abstract_socket(name: &[u8], state: &NotifyState) -> io::Result<()> {
    let address = SocketAddr::from_abstract_name(name)?;
    UnixDatagram::unbound()?.send_to_addr(format!("{state}\n").as_bytes(), &address).map(drop)
}
