//! Starts the gRPC call of a session, with the bodies of [`sealstore_common::grpc`] in place of tonic's.

use sealstore_common::{
    grpc::{SESSION_METHODS, check_status},
    tunnel::{LONG_MESSAGES_HEADER, PLAIN_HEADER},
};
use sealstore_proto::{internal::Rpc, v1::sealstore_server::SERVICE_NAME};
use tonic::{
    Status,
    body::Body,
    codegen::http::{Request, Response, StatusCode, Version, header},
    metadata::GRPC_CONTENT_TYPE,
    transport::Channel,
};
use tower::ServiceExt;

/// Returns once the daemon has sent the headers of its response.
pub(super) async fn call(
    channel: Channel,
    rpc: Rpc,
    is_plain: bool,
    body: Body,
) -> Result<Response<Body>, Status> {
    let method = SESSION_METHODS.into_iter().find(|&(each, _)| each == rpc);
    let (_, method) = method.ok_or_else(|| Status::unimplemented("there is no such session"))?;
    let mut request = Request::post(format!("/{SERVICE_NAME}/{method}"))
        .version(Version::HTTP_2)
        .header(header::TE, "trailers")
        .header(header::CONTENT_TYPE, GRPC_CONTENT_TYPE)
        .header(LONG_MESSAGES_HEADER, 1);
    if is_plain {
        request = request.header(PLAIN_HEADER, 1);
    }
    let request = request.body(body).map_err(|error| Status::from_error(error.into()))?;
    let response =
        channel.oneshot(request).await.map_err(|error| Status::from_error(error.into()))?;
    check_status(response.headers())?;
    match response.status() {
        status if status.is_success() => Ok(response),
        StatusCode::NOT_FOUND => Err(Status::unimplemented("it does not serve sealstore's calls")),
        status => Err(Status::unavailable(format!("it answered with HTTP status {status}"))),
    }
}
