//! Asks where a volume's holes are.

use std::{ops::Range, sync::Arc};

use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use super::Extent;
use crate::{
    Error, Result, SnapshotId,
    connection::Connection,
    encryption::{
        hash_tree::{Pages, is_hole},
        statement::{Authenticator, KnownSnapshots, check_version},
    },
    transport::session::Session,
};

pub(super) struct ExtentMapper {
    session: Session,
    /// Present if the store is client-encrypted.
    authenticator: Option<Authenticator>,
    known: Arc<KnownSnapshots>,
}

impl ExtentMapper {
    pub(super) async fn open(connection: &Connection) -> Result<Self> {
        let (core, header) = connection.attest_ready().await?;
        let session = connection.session_with(&core, Rpc::Manage).await?;
        let authenticator = connection.authenticator(header, &session, Rpc::Manage)?;
        Ok(Self { session, authenticator, known: connection.known_snapshots.clone() })
    }

    pub(super) async fn map(&mut self, id: SnapshotId, map: v1::MapVolume) -> Result<Vec<Extent>> {
        let (v1::Range { offset, length }, known) =
            (map.range.unwrap_or_default(), self.known.version(id));
        let reply::Kind::VolumeMap(map) = self.session.call(request::Kind::MapVolume(map)).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let Some(authenticator) = &self.authenticator else {
            let extent = |v1::Span { length, is_hole }| Extent { length, is_hole };
            return Ok(map.spans.into_iter().map(extent).collect());
        };
        // A program that copies the disk skips holes without reading them, so a false hole would
        // lose data unnoticed. Take the holes from the signed tree.
        let (mut pages, mut root) = (Pages::default(), None);
        if let Some(evidence) = map.authentication {
            let statement = authenticator.verify(evidence.statement)?;
            check_version(Some(&statement), known)?;
            root = statement.root.filter(|_| statement.id == id.to_wire());
            pages.add(evidence.pages);
        }
        Ok(signed_extents(&pages, root.as_ref(), offset..offset + length))
    }
}

/// The extents of `range`, as far as `pages` cover it. If they cover none of it, all counts as
/// data.
fn signed_extents(
    pages: &Pages,
    root: Option<&v1::PageLink>,
    mut range: Range<u64>,
) -> Vec<Extent> {
    let mut extents = Vec::<Extent>::new();
    while !range.is_empty() {
        let (length, is_hole) = match root.and_then(|root| pages.entry_at(root, range.start)) {
            Some(entry) => (entry.length.min(range.end - range.start), is_hole(&entry)),
            None if extents.is_empty() => (range.end - range.start, false),
            None => break,
        };
        range.start += length;
        match extents.last_mut() {
            Some(last) if last.is_hole == is_hole => last.length += length,
            _ => extents.push(Extent { length, is_hole }),
        }
    }
    extents
}
