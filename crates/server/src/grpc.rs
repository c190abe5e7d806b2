//! The gRPC service.

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use sealstore_proto::{
    internal::Rpc,
    limits::IDLE_HEADER,
    v1::{
        AttestReply, AttestRequest, ErrorCode, KeysReply, MaskedRequest, Tunnel, Warrant,
        sealstore_server::Sealstore,
    },
};
use tonic::{Request, Response, Status, Streaming};

use crate::{Daemon, admit::Admission, error::status, shared::Shared, tunnel::Messages};

type Opened = Result<Response<Messages>, Status>;

/// A key server has no store, and so no daemon.
pub(crate) struct Service(pub(crate) Arc<Shared>, pub(crate) Option<Daemon>);

impl Service {
    fn open(&self, rpc: Rpc, request: Request<Streaming<Tunnel>>) -> Opened {
        let admission = Some(admission(&request)?);
        let (shared, daemon, input) =
            (self.0.clone(), self.1.clone(), request.into_inner().boxed());
        let replies = async move {
            let Some(daemon) = daemon else { return shared.tunnel_for(admission, rpc, input) };
            daemon.wait_for_repair(rpc).await;
            let replies = shared.tunnel_for(admission, rpc, input);
            if rpc != Rpc::Upload {
                return replies;
            }
            let hold = move |reply| {
                let daemon = daemon.clone();
                async move { daemon.wait_for_log().map(|()| reply).await }
            };
            replies.then(hold).boxed()
        };
        let mut response = Response::new(replies.flatten_stream().boxed());
        let idle_milliseconds = self.0.limits.idle_timeout.as_millis() as u64;
        response.metadata_mut().insert(IDLE_HEADER, idle_milliseconds.into());
        Ok(response)
    }
}

fn admission<T>(request: &Request<T>) -> Result<Admission, Status> {
    request.extensions().get().cloned().ok_or_else(|| status(ErrorCode::UnknownIdentity))
}

#[tonic::async_trait]
impl Sealstore for Service {
    type UploadStream = Messages;
    type DownloadStream = Messages;
    type ListStream = Messages;
    type ManageStream = Messages;
    type MaintainStream = Messages;
    type KeysStream = Messages;

    async fn attest(
        &self,
        request: Request<AttestRequest>,
    ) -> Result<Response<AttestReply>, Status> {
        self.0
            .attest_for(admission(&request)?.peer.party, request.into_inner())
            .await
            .map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        self.open(Rpc::Upload, request)
    }

    async fn download(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        self.open(Rpc::Download, request)
    }

    async fn list(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        self.open(Rpc::List, request)
    }

    async fn manage(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        self.open(Rpc::Manage, request)
    }

    async fn maintain(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        self.open(Rpc::Maintain, request)
    }

    async fn keys(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        self.open(Rpc::Keys, request)
    }

    async fn masked_keys(
        &self,
        request: Request<MaskedRequest>,
    ) -> Result<Response<KeysReply>, Status> {
        let party = admission(&request)?.peer.party;
        self.0.masked_keys_for(party, request.into_inner()).await.map(Response::new)
    }

    async fn vouch(&self, request: Request<AttestReply>) -> Result<Response<Warrant>, Status> {
        let party = admission(&request)?.peer.party;
        self.0.vouch_for(party, request.into_inner()).await.map(Response::new)
    }
}
