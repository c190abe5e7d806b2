//! A key server on loopback, for a site's store.

use sealstore_server::{KeyServer, KeyServerOptions};
use tokio::{net::TcpListener, sync::oneshot, task::JoinHandle};

use crate::Site;

pub struct RunningKeys {
    pub server: KeyServer,
    /// What the owner knows it by.
    pub named: sealstore_client::KeyServer,
    stop: oneshot::Sender<()>,
    served: JoinHandle<()>,
}

impl Site {
    pub fn key_server(&self, folder: &str) -> KeyServerOptions {
        KeyServerOptions::new(self.path(folder)).owner(self.key.public_key())
    }
}

impl RunningKeys {
    /// On the address that an `earlier` one had, or on any.
    pub async fn start(
        options: KeyServerOptions,
        earlier: Option<&sealstore_client::KeyServer>,
    ) -> Self {
        let address = earlier.map_or("127.0.0.1:0", |it| it.url.trim_start_matches("https://"));
        let (server, listener) =
            (KeyServer::open(options).unwrap(), TcpListener::bind(address).await.unwrap());
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (named, own, (stop, stopped)) = (
            sealstore_client::KeyServer::new(url, server.host_key()),
            server.clone(),
            oneshot::channel(),
        );
        let served = tokio::spawn(async move {
            own.serve(listener, async { stopped.await.unwrap_or_default() }).await.unwrap();
        });
        Self { server, named, stop, served }
    }

    pub async fn stop(self) -> sealstore_client::KeyServer {
        self.stop.send(()).unwrap();
        self.served.await.unwrap();
        self.named
    }
}
