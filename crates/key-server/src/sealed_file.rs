//! The OCalls with which a key server keeps sealed files on its host's disk.

use bytes::Bytes;
use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, Result};
use sealstore_proto::internal::{KeepSealed, SealedFile, host_reply::Reply, host_request::Call};

pub(crate) fn write(host: &Host, file: SealedFile, sealed: Bytes) -> Result<()> {
    host.command(Call::KeepSealed(KeepSealed { file: file.into(), sealed }))
}

/// What the host says is in `file`, if it exists.
pub(crate) fn read(host: &Host, file: SealedFile) -> Result<Option<Bytes>> {
    match host.call(Call::ReadSealed(file.into()))? {
        Reply::Records(mut found) => Ok(found.records.pop()),
        _ => Err(ErrorCode::Damaged),
    }
}
