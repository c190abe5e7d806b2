//! What a backup is told about its job's previous snapshot, so that it can notice a source that has
//! become empty.

use sealstore_proto::v1;

use crate::{Description, SnapshotId};

/// Where a job's latest complete snapshot found data, or its latest if none is complete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Baseline {
    /// The hashes given to [`Description::sources`]. There are none if the job is new.
    Sources(Vec<u64>),
    /// The snapshot is a tree with content, but has no hashes. Only an identity that may read it is
    /// told its id.
    Undescribed(Option<SnapshotId>),
}

impl Baseline {
    /// The most hashes that a snapshot can keep.
    pub const MAX_SOURCES: usize = sealstore_proto::limits::MAX_SOURCE_HASHES;

    pub(super) fn from_wire(wire: v1::Baseline) -> Self {
        if wire.is_undescribed {
            Self::Undescribed(wire.snapshot[..].try_into().ok().map(SnapshotId::from_bytes))
        } else {
            Self::Sources(wire.sources.unwrap_or_default().hashes)
        }
    }
}

impl Description {
    /// Keeps hashes of the places in which the backup found data, as the next one's [`Baseline`].
    /// Any identity of the tenant that may write can ask for them.
    pub fn sources(mut self, hashes: Option<Vec<u64>>) -> Self {
        self.commit.sources = hashes.map(|hashes| v1::Sources { hashes });
        self
    }
}
