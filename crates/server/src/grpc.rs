//! The gRPC service.

use futures_util::StreamExt;
use sealstore_proto::{
    internal::Rpc,
    v1::{AttestReply, AttestRequest, Tunnel, sealstore_server::Sealstore},
};
use tonic::{Request, Response, Status, Streaming};

use crate::{Daemon, tunnel::Messages};

type Opened = Result<Response<Messages>, Status>;

pub(crate) struct Service(pub(crate) Daemon);

impl Service {
    fn open(&self, rpc: Rpc, request: Request<Streaming<Tunnel>>) -> Response<Messages> {
        Response::new(self.0.tunnel(rpc, request.into_inner().boxed()))
    }
}

#[tonic::async_trait]
impl Sealstore for Service {
    type UploadStream = Messages;
    type DownloadStream = Messages;
    type ListStream = Messages;
    type ManageStream = Messages;

    async fn attest(
        &self,
        request: Request<AttestRequest>,
    ) -> Result<Response<AttestReply>, Status> {
        self.0.attest(request.into_inner()).await.map(Response::new)
    }

    async fn upload(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        Ok(self.open(Rpc::Upload, request))
    }

    async fn download(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        Ok(self.open(Rpc::Download, request))
    }

    async fn list(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        Ok(self.open(Rpc::List, request))
    }

    async fn manage(&self, request: Request<Streaming<Tunnel>>) -> Opened {
        Ok(self.open(Rpc::Manage, request))
    }
}
