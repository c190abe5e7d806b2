//! Opens the ports of `serve` and `key-server`.

use anyhow::{Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::TcpListener;

/// Raises the limit on open files, since each agent takes one and the usual soft limit is 1,024.
pub(super) fn allow_many_connections() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).ok();
}

/// `flag` is the option that the error tells the user to change.
pub(super) async fn bind(address: &str, flag: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.map_err(|error| {
        let address = sealstore_agent::escape(address);
        anyhow!("cannot listen on {address}: {error}; pass another HOST:PORT to {flag}")
    })
}
