//! An upload that takes the place of an earlier snapshot.

use std::time::SystemTime;

use sealstore_proto::v1::{self, reply, request};

use super::{ChunkPath, Upload};
use crate::{
    Error, Result, Snapshot, SnapshotId,
    clock::unix_seconds,
    encryption::statement::{Described, check_description, first_description},
};

/// What a replacement takes over from the snapshot that it replaces.
pub(super) struct Original {
    id: SnapshotId,
    name: String,
    is_incomplete: bool,
    /// The description and the time for a writer to sign.
    statement: v1::Statement,
}

impl Upload {
    /// Says that this upload will commit with [`Description::replacing`](crate::Description::replacing).
    /// It fails at once if that would be refused. From then on the upload may use the room that
    /// `old` has in the quota.
    ///
    /// In a client-encrypted store, a [copy](Upload::copy) of part of a chunk keeps the whole chunk
    /// stored. So to be rid of some bytes, send the rest of their chunk again.
    pub async fn prepare_to_replace(&mut self, old: SnapshotId) -> Result<()> {
        self.replaces = Some(self.take_original(old).await?);
        Ok(())
    }

    pub(super) async fn commit_replacement(
        &mut self,
        old: SnapshotId,
        commit: v1::Commit,
    ) -> Result<Snapshot> {
        let Original { name, is_incomplete, statement, .. } = self.take_original(old).await?;
        let incomplete = commit.incomplete || is_incomplete;
        self.finish_as(statement, v1::Commit { name, incomplete, ..commit }).await
    }

    async fn take_original(&mut self, id: SnapshotId) -> Result<Original> {
        if self.replaces.as_ref().is_some_and(|original| original.id != id) {
            return Err(Error::invalid("an upload can replace only one snapshot"));
        }
        if let Some(original) = self.replaces.take() {
            return Ok(original);
        }
        let client_time = Some(unix_seconds(SystemTime::now()));
        let request = request::Kind::Replace(v1::Replace { snapshot: id.to_wire(), client_time });
        let found = match self.sender.call(request).await? {
            reply::Kind::Snapshot(found) if found.id == id.to_wire() => found,
            _ => return Err(Error::unexpected_reply()),
        };
        let (mut time, mut is_incomplete) = (found.time, found.incomplete);
        // This writer is about to sign the description, so it must not take the daemon's word for it.
        if let ChunkPath::Encrypted(encryptor) = &mut self.chunks {
            match encryptor.signer.statement_of(id, &mut self.sender).await? {
                Some(signed) if check_description(signed, &found)? == Described::AsSigned => {
                    time = signed.time
                }
                // A repair that recovers a snapshot cannot know whether it was incomplete.
                Some(signed) => is_incomplete |= signed.incomplete,
                None => encryptor.signer.accept_unsigned(id)?,
            }
        }
        let statement =
            v1::Statement { description: first_description(&found), time, ..Default::default() };
        Ok(Original { id, name: found.name, is_incomplete, statement })
    }
}
