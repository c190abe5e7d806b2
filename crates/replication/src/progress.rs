//! What one run leaves in the copy for the next, so that this need not look at everything.
//!
//! It only saves work. If it is lost or forged, a run verifies another share, or deletes later.

use prost::Message;
use sealstore_containers::copies::CopyNotes;

use crate::{error::Result, side::Side};

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Progress {
    /// The upper half of the container id at which verifying goes on.
    #[prost(fixed64, tag = "1")]
    pub(crate) verified_to: u64,
    /// When it got there, in seconds since 1970.
    #[prost(uint64, optional, tag = "2")]
    pub(crate) verified_at: Option<u64>,
    /// The base of the oldest restore point, when containers were last deleted.
    #[prost(uint64, optional, tag = "3")]
    pub(crate) pruned_base: Option<u64>,
    /// The last log entry of that point.
    #[prost(uint64, tag = "4")]
    pub(crate) pruned_head: u64,
    /// The number of a point after which a run was interrupted, and may have left part of a file.
    #[prost(uint64, optional, tag = "5")]
    pub(crate) interrupted_after: Option<u64>,
}

impl Progress {
    pub(crate) fn of(copy: &Side) -> Result<Self> {
        let bytes = copy.blame(CopyNotes(copy.storage()).progress())?;
        Ok(bytes.and_then(|bytes| Self::decode(bytes).ok()).unwrap_or_default())
    }

    /// Changes what the copy holds, and writes nothing if that is no change.
    pub(crate) fn change(copy: &Side, change: impl FnOnce(&mut Self)) -> Result<()> {
        let old = Self::of(copy)?;
        let mut new = old.clone();
        change(&mut new);
        if new == old {
            return Ok(());
        }
        copy.blame(CopyNotes(copy.storage()).set_progress(&new.encode_to_vec()))
    }
}
