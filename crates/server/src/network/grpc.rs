//! The `Sealstore` gRPC service, which hands each RPC to the part that serves it.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt};
use sealstore_common::tunnel::{IDLE_HEADER, PLAIN_HEADER};
use sealstore_proto::{
    internal::Rpc,
    v1::{
        AttestReply, AttestRequest, ErrorCode, KeysReply, MaskedRequest, Tunnel, Warrant,
        sealstore_server::Sealstore,
    },
};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    background::AutoRepair,
    error::status,
    fairness::Admission,
    tunnel::{Messages, Tunnels},
    unary::UnaryRpcs,
};

type StreamResponse = Result<Response<Messages>, Status>;

/// Clones share what they serve.
#[derive(Clone)]
pub(crate) struct GrpcService {
    pub(crate) tunnels: Arc<Tunnels>,
    pub(crate) unary: Arc<UnaryRpcs>,
    /// A key server has no store, and so nothing to repair.
    pub(crate) repair: Option<Arc<AutoRepair>>,
    /// Clients are told this, so that they know how often to show that they are alive.
    pub(crate) idle_timeout: Duration,
}

impl GrpcService {
    fn open(&self, rpc: Rpc, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        let admission = admission(&request)?;
        // The key is the one that the client has proved in the outer TLS.
        let plain_client =
            request.metadata().contains_key(PLAIN_HEADER).then_some(admission.peer.key);
        let admission = Some(admission);
        let (tunnels, repair) = (self.tunnels.clone(), self.repair.clone());
        let input = request.into_inner().boxed();
        let replies = async move {
            let Some(repair) = repair else {
                return tunnels.open(admission, rpc, plain_client, input);
            };
            repair.wait_before_remote_session(rpc).await;
            let replies = tunnels.open(admission, rpc, plain_client, input);
            if rpc != Rpc::Upload {
                return replies;
            }
            let delay = move |reply| {
                let repair = repair.clone();
                async move { repair.wait_for_whole_log().map(|()| reply).await }
            };
            replies.then(delay).boxed()
        };
        let mut response = Response::new(replies.flatten_stream().boxed());
        let idle_milliseconds = self.idle_timeout.as_millis() as u64;
        response.metadata_mut().insert(IDLE_HEADER, idle_milliseconds.into());
        Ok(response)
    }
}

fn admission<T>(request: &Request<T>) -> Result<Admission, Status> {
    request.extensions().get().cloned().ok_or_else(|| status(ErrorCode::UnknownIdentity))
}

#[tonic::async_trait]
impl Sealstore for GrpcService {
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
        self.unary
            .attest(admission(&request)?.peer.party, request.into_inner())
            .await
            .map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        self.open(Rpc::Upload, request)
    }

    async fn download(&self, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        self.open(Rpc::Download, request)
    }

    async fn list(&self, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        self.open(Rpc::List, request)
    }

    async fn manage(&self, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        self.open(Rpc::Manage, request)
    }

    async fn maintain(&self, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        self.open(Rpc::Maintain, request)
    }

    async fn keys(&self, request: Request<Streaming<Tunnel>>) -> StreamResponse {
        self.open(Rpc::Keys, request)
    }

    async fn masked_keys(
        &self,
        request: Request<MaskedRequest>,
    ) -> Result<Response<KeysReply>, Status> {
        let party = admission(&request)?.peer.party;
        self.unary.masked_keys(party, request.into_inner()).await.map(Response::new)
    }

    async fn vouch(&self, request: Request<AttestReply>) -> Result<Response<Warrant>, Status> {
        let party = admission(&request)?.peer.party;
        self.unary.vouch(party, request.into_inner()).await.map(Response::new)
    }
}
