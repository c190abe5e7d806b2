//! Asks where a volume's holes are.

use std::{ops::Range, sync::Arc};

use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use super::Extent;
use crate::{
    Error, Result, SnapshotId,
    channel::{Connection, session::Session},
    encryption::{
        hash_tree::{Pages, is_hole},
        statement::{KnownSnapshots, Notary, check_version},
    },
};

pub(super) struct Mapper {
    session: Session,
    /// Present if the store is client-encrypted.
    notary: Option<Notary>,
    known: Arc<KnownSnapshots>,
}

impl Mapper {
    pub(super) async fn open(connection: &Connection) -> Result<Self> {
        let (core, header) = connection.attest_ready().await?;
        let session = connection.session_with(&core, Rpc::Manage).await?;
        let notary = connection.notary(header, &session, Rpc::Manage)?;
        Ok(Self { session, notary, known: connection.known_snapshots.clone() })
    }

    pub(super) async fn map(&mut self, id: SnapshotId, map: v1::MapVolume) -> Result<Vec<Extent>> {
        let (v1::Range { offset, length }, known) =
            (map.range.unwrap_or_default(), self.known.version(id));
        let reply::Kind::VolumeMap(map) = self.session.call(request::Kind::MapVolume(map)).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let Some(notary) = &self.notary else {
            let extent = |v1::Span { length, is_hole }| Extent { length, is_hole };
            return Ok(map.spans.into_iter().map(extent).collect());
        };
        // A program that copies the disk does not read a hole, so the daemon's word is not enough.
        let (mut pages, mut root) = (Pages::default(), None);
        if let Some(evidence) = map.authentication {
            let statement = notary.verify(evidence.statement)?;
            check_version(Some(&statement), known)?;
            root = statement.root.filter(|_| statement.id == id.to_wire());
            pages.add(evidence.pages);
        }
        Ok(signed_extents(&pages, root.as_ref(), offset..offset + length))
    }
}

/// As far as `pages` tell. If they tell nothing, all of `range` counts as data.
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
