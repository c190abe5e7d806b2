//! The encoding of an ECall, which all three enclaves share.

use alloc::vec::Vec;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result};
use sealstore_proto::{
    internal::{CoreReply, CoreRequest, core_reply::Reply, core_request::Call},
    v1::Failure,
};

/// Decodes `request`, has `answer` answer it, and encodes the reply. Any bytes get a reply.
pub fn serve(request: Vec<u8>, answer: impl FnOnce(Call) -> Result<Reply>) -> Vec<u8> {
    let call = CoreRequest::decode(Bytes::from(request)).ok().and_then(|request| request.call);
    let reply = call.ok_or(ErrorCode::BadRequest).and_then(answer);
    let reply = reply.unwrap_or_else(|code| Reply::Failure(Failure { code: code.into() }));
    CoreReply { reply: Some(reply) }.encode_to_vec()
}
