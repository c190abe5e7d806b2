//! The gRPC service.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use futures_util::StreamExt;
use sealstore_authority::{PublicKey, certificate};
use sealstore_proto::{
    internal::Rpc,
    v1::{AttestReply, AttestRequest, ErrorCode, Tunnel, sealstore_server::Sealstore},
};
use tonic::{Request, Response, Status, Streaming};

use crate::{Daemon, error::status, tunnel::Messages};

type Opened = Result<Response<Messages>, Status>;

pub(crate) struct Service {
    daemon: Daemon,
    /// Each stream holds a count of its identity's token.
    streams: Mutex<HashMap<PublicKey, Weak<()>>>,
}

impl Service {
    pub(crate) fn new(daemon: Daemon) -> Self {
        Self { daemon, streams: Mutex::default() }
    }

    fn open(&self, rpc: Rpc, request: Request<Streaming<Tunnel>>) -> Opened {
        let key =
            request.peer_certs().and_then(|chain| certificate::public_key(chain.first()?).ok());
        let token = self.count_stream(key.ok_or_else(|| status(ErrorCode::UnknownIdentity))?);
        // One identity must not take every session.
        if Arc::strong_count(&token) > self.daemon.shared.max_sessions / 4 {
            return Err(status(ErrorCode::TooManySessions));
        }
        let replies = self.daemon.tunnel(rpc, request.into_inner().boxed());
        Ok(Response::new(replies.inspect(move |_| drop(token.clone())).boxed()))
    }

    fn count_stream(&self, key: PublicKey) -> Arc<()> {
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        streams.retain(|_, token| token.strong_count() > 0);
        let token = streams.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        streams.insert(key, Arc::downgrade(&token));
        token
    }
}

#[tonic::async_trait]
impl Sealstore for Service {
    type UploadStream = Messages;
    type DownloadStream = Messages;
    type ListStream = Messages;
    type ManageStream = Messages;
    type MaintainStream = Messages;

    async fn attest(
        &self,
        request: Request<AttestRequest>,
    ) -> Result<Response<AttestReply>, Status> {
        self.daemon.attest(request.into_inner()).await.map(Response::new)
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
}
