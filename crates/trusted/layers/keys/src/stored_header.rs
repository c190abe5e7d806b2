//! Reads the key header, which says who owns the store and which keys it has.

use bytes::Bytes;
use prost::Message;
use sealstore_authority::KeyHeader;
use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, Result, require};
use sealstore_proto::internal::{ObjectKind, StoredHeader};

/// The newest header that the host lists, and its anchor: where the log then ended, encrypted.
pub fn newest_header(host: &Host) -> Result<Option<(KeyHeader, Bytes)>> {
    let Some(id) = host.newest(ObjectKind::KeyHeader, 1)?.pop() else { return Ok(None) };
    let stored = StoredHeader::decode(host.read_whole(ObjectKind::KeyHeader, id)?.payload);
    let StoredHeader { header, anchor } = stored.map_err(|_| ErrorCode::Damaged)?;
    let header = KeyHeader::verify(header).map_err(|_| ErrorCode::Damaged)?;
    require(id.number() == Ok(header.body().serial), ErrorCode::Damaged)?;
    Ok(Some((header, anchor)))
}
