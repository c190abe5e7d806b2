//! The gRPC calls, to a remote daemon or to one in this process.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use rustls::pki_types::CertificateDer;
use sealstore_authority::{SigningKey, certificate, tls};
use sealstore_proto::{
    internal::Rpc,
    limits::IDLE_HEADER,
    v1::{AttestReply, AttestRequest, Tunnel, sealstore_client::SealstoreClient},
};
use tokio::sync::mpsc;
use tonic::{Status, transport::Channel};

use super::{credit::Credit, dial::Address, verify};
use crate::{Error, Result};

pub(crate) type Incoming = BoxStream<'static, std::result::Result<Tunnel, Status>>;

pub(crate) enum Link {
    Remote(Box<Remote>),
    #[cfg(feature = "embedded")]
    Embedded(sealstore_server::Daemon),
}

pub(crate) struct Remote {
    grpc: SealstoreClient<Channel>,
    address: Address,
    authenticated: bool,
}

impl Link {
    /// With no `gate`, the outer TLS does not authenticate the server.
    pub(crate) fn remote(
        url: &str,
        key: &SigningKey,
        gate: Option<&CertificateDer<'_>>,
    ) -> Result<Self> {
        let address = Address::parse(url)?;
        let config =
            verify::outer_config(gate, tls::certified_key(certificate::client(key)?, key)?)?;
        let grpc = SealstoreClient::new(address.channel(config));
        Ok(Self::Remote(Box::new(Remote { grpc, address, authenticated: gate.is_some() })))
    }

    pub(crate) async fn attest(&self, request: AttestRequest) -> Result<AttestReply> {
        let reply = match self {
            Self::Remote(remote) => {
                remote.grpc.clone().attest(request).await.map(|reply| reply.into_inner())
            }
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => daemon.attest(request).await,
        };
        reply.map_err(|status| Error::from_status(&status))
    }

    /// A daemon in this process needs no credit.
    pub(super) async fn open(
        &self,
        rpc: Rpc,
        outgoing: mpsc::Receiver<Tunnel>,
    ) -> Result<(Incoming, Option<Arc<Credit>>)> {
        match self {
            Self::Remote(remote) => {
                let (mut grpc, credit) = (remote.grpc.clone(), Credit::new());
                let outgoing = credit.clone().keep_alive(outgoing);
                let opened = match rpc {
                    Rpc::Upload => grpc.upload(outgoing).await,
                    Rpc::Download => grpc.download(outgoing).await,
                    Rpc::List => grpc.list(outgoing).await,
                    Rpc::Maintain => grpc.maintain(outgoing).await,
                    Rpc::Manage | Rpc::Unspecified => grpc.manage(outgoing).await,
                };
                let opened = opened.map_err(|status| Error::from_status(&status))?;
                let idle_timeout = opened.metadata().get(IDLE_HEADER);
                credit.set_idle_timeout(idle_timeout.and_then(|it| it.to_str().ok()?.parse().ok()));
                Ok((opened.into_inner().boxed(), Some(credit)))
            }
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => {
                let mut outgoing = outgoing;
                let outgoing =
                    futures_util::stream::poll_fn(move |context| outgoing.poll_recv(context));
                Ok((daemon.tunnel(rpc, outgoing.map(Ok).boxed()), None))
            }
        }
    }

    pub(crate) async fn close(&self) -> Result<()> {
        match self {
            Self::Remote(_) => Ok(()),
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => Ok(daemon.close().await?),
        }
    }

    /// Where the store is, as text that is the same in every run.
    pub(crate) fn place(&self) -> String {
        match self {
            Self::Remote(remote) => remote.address.place(),
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => daemon.location().to_string(),
        }
    }

    pub(crate) fn is_embedded(&self) -> bool {
        !matches!(self, Self::Remote(_))
    }

    pub(crate) fn is_on_this_machine(&self) -> bool {
        !matches!(self, Self::Remote(remote) if !remote.address.is_loopback())
    }

    pub(crate) fn is_authenticated(&self) -> bool {
        !matches!(self, Self::Remote(remote) if !remote.authenticated)
    }

    /// Whether the caller itself opened the store without an enclave, for reading.
    pub(crate) fn is_rescue(&self) -> bool {
        match self {
            Self::Remote(_) => false,
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => daemon.mode() == sealstore_server::Mode::Rescue,
        }
    }
}
