//! The gRPC calls, to a remote daemon or to one in this process.

use std::sync::Arc;

use futures_util::{StreamExt, stream::BoxStream};
use prost::Message;
use rustls::{pki_types::CertificateDer, sign::CertifiedKey};
use sealstore_authority::{Digest, SigningKey, tls};
use sealstore_proto::{
    internal::Rpc,
    limits::IDLE_HEADER,
    v1::{
        AttestReply, AttestRequest, Claims, KeysReply, MaskedRequest, Tunnel, Warrant,
        sealstore_client::SealstoreClient,
    },
};
use tokio::sync::mpsc;
use tonic::{Status, transport::Channel};

use super::{credit::Credit, dial::Address, verify};
use crate::{Error, Result, owner::random_bytes};

pub(crate) type Incoming = BoxStream<'static, std::result::Result<Tunnel, Status>>;

#[derive(Clone)]
pub(crate) enum Link {
    Remote(Box<Remote>),
    #[cfg(feature = "embedded")]
    Embedded(sealstore_server::Daemon),
}

#[derive(Clone)]
pub(crate) struct Remote {
    grpc: SealstoreClient<Channel>,
    address: Address,
    authenticated: bool,
}

/// What [`Link::place`] would give for the daemon at `url`.
#[cfg(feature = "embedded")]
pub(crate) fn place_of(url: &str) -> Option<String> {
    Address::parse(url).ok().map(|address| address.place())
}

impl Link {
    /// With no `gate`, the outer TLS does not authenticate the server.
    pub(crate) fn remote(
        url: &str,
        key: &SigningKey,
        gate: Option<&CertificateDer<'_>>,
    ) -> Result<Self> {
        let address = Address::parse(url)?;
        let config = verify::outer_config(gate, tls::client_credentials(key)?)?;
        let grpc = SealstoreClient::new(address.channel(config));
        Ok(Self::Remote(Box::new(Remote { grpc, address, authenticated: gate.is_some() })))
    }

    /// To the key server whose outer TLS has this key.
    pub(crate) fn key_server(
        url: &str,
        host_key: Digest,
        credentials: Arc<CertifiedKey>,
    ) -> Result<Self> {
        let address = Address::parse(url)?;
        let grpc = SealstoreClient::new(
            address.channel(verify::key_server_config(host_key, credentials)?),
        );
        Ok(Self::Remote(Box::new(Remote { grpc, address, authenticated: true })))
    }

    /// What the far end says of itself now. Its evidence is not checked.
    pub(crate) async fn fresh_claims(&self) -> Result<(Claims, AttestReply)> {
        let nonce = random_bytes::<32>()?;
        let reply = self.attest(AttestRequest { nonce: nonce.to_vec().into() }).await?;
        let claims = Claims::decode(reply.claims.clone()).map_err(Error::protocol)?;
        if claims.nonce != nonce[..] {
            return Err(Error::protocol("the attestation is not fresh"));
        }
        Ok((claims, reply))
    }

    pub(crate) async fn masked_keys(&self, request: MaskedRequest) -> Result<KeysReply> {
        let reply = match self {
            Self::Remote(remote) => {
                remote.grpc.clone().masked_keys(request).await.map(|reply| reply.into_inner())
            }
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => daemon.masked_keys(request).await,
        };
        reply.map_err(|status| Error::from_status(&status))
    }

    pub(crate) async fn vouch(
        &self,
        attested: AttestReply,
    ) -> std::result::Result<Warrant, Status> {
        match self {
            Self::Remote(remote) => {
                remote.grpc.clone().vouch(attested).await.map(|reply| reply.into_inner())
            }
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => daemon.vouch(attested).await,
        }
    }

    async fn attest(&self, request: AttestRequest) -> Result<AttestReply> {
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
                    Rpc::Keys => grpc.keys(outgoing).await,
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

    /// Whether the daemon is in this process and only reads, so that unlocking it changes nothing.
    pub(crate) fn is_own_reader(&self) -> bool {
        match self {
            Self::Remote(_) => false,
            #[cfg(feature = "embedded")]
            Self::Embedded(daemon) => daemon.mode() == sealstore_server::Mode::ReadOnly,
        }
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
