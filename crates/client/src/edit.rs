//! Changes to the tags and pins of snapshots, which keep their ids.

use bytes::Bytes;
use sealstore_authority::tags;
use sealstore_proto::{
    internal::Rpc,
    limits::{MAX_LIST_ITEMS, are_tags},
    v1::{self, request},
};

use crate::{Client, Error, Result, SnapshotId};

/// A change to the tags of snapshots; see [`Client::edit_tags`]. The default changes nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TagEdit(v1::EditTags);

impl TagEdit {
    /// Puts `tags` in the place of all that a snapshot has.
    pub fn set(tags: Vec<String>) -> Self {
        Self(v1::EditTags { clears: true, add: tags, ..Default::default() })
    }

    /// Also adds `tags`, unless a snapshot has them.
    pub fn adding(mut self, tags: Vec<String>) -> Self {
        self.0.add.extend(tags);
        self
    }

    /// Also removes `tags`, after any have been added. Removing `a` from the tag `a,b` leaves `b`.
    pub fn removing(mut self, tags: Vec<String>) -> Self {
        self.0.remove.extend(tags);
        self
    }

    /// Checks the limits of the edit itself.
    pub fn check(&self) -> Result<()> {
        let is_valid = are_tags(&self.0.add) && are_tags(&self.0.remove);
        is_valid.then_some(()).ok_or_else(|| {
            Error::invalid(
                "at most 64 tags can be added or removed at once, of 1 to 255 bytes each",
            )
        })
    }

    /// What it would make of `tags`.
    pub fn applied_to(&self, tags: &[String]) -> Result<Vec<String>> {
        Some(tags::edited(tags, &self.0)).filter(|tags| are_tags(tags)).ok_or(Error::TooManyTags)
    }
}

impl Client {
    /// Edits the tags of listed snapshots. It takes the right to delete, since tags decide what
    /// retention rules forget. Each batch of 4,096 is changed atomically.
    ///
    /// A writer's signature goes on covering the tags that a snapshot was made with, and not these.
    pub async fn edit_tags(&self, snapshots: &[SnapshotId], edit: &TagEdit) -> Result<()> {
        edit.check()?;
        let request =
            |snapshots| request::Kind::EditTags(v1::EditTags { snapshots, ..edit.0.clone() });
        self.change_snapshots(snapshots, request).await
    }

    /// Pins listed snapshots, so that no rule and no [`Client::forget`] removes them. It takes the
    /// right to delete. Each batch of 4,096 is pinned atomically.
    pub async fn pin(&self, snapshots: &[SnapshotId]) -> Result<()> {
        self.change_snapshots(snapshots, |snapshots| set_pinned(snapshots, true)).await
    }

    /// Takes pins away. It takes the right to delete, and for the owner's pins the owner's key.
    pub async fn unpin(&self, snapshots: &[SnapshotId]) -> Result<()> {
        self.change_snapshots(snapshots, |snapshots| set_pinned(snapshots, false)).await
    }

    /// Sends the request that `change` makes of each batch of ids.
    pub(crate) async fn change_snapshots(
        &self,
        snapshots: &[SnapshotId],
        change: impl Fn(Vec<Bytes>) -> request::Kind,
    ) -> Result<()> {
        let mut session = self.connection.session(Rpc::Manage).await?;
        for batch in snapshots.chunks(MAX_LIST_ITEMS) {
            session.change(change(batch.iter().map(|id| id.to_wire()).collect())).await?;
        }
        Ok(())
    }
}

fn set_pinned(snapshots: Vec<Bytes>, pinned: bool) -> request::Kind {
    request::Kind::SetPinned(v1::SetPinned { snapshots, pinned })
}
