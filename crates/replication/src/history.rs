//! Checks that a source has only moved forward from what its copy shows.

use std::num::NonZeroUsize;

use sealstore_containers::commit_marker::RestorePoint;

use crate::{
    error::{ReplicaError, Result},
    side::{Side, batches},
};

/// The trail keeps this many bytes of the digest of each deleted log entry.
const PREFIX_BYTES: usize = 6;

/// The states that a source has been through, as far as its log proves them.
pub(crate) struct History<'a> {
    pub(crate) source: &'a Side,
    /// The state that the source is in.
    pub(crate) now: &'a RestorePoint,
    pub(crate) jobs: NonZeroUsize,
}

impl History<'_> {
    /// Fails unless the source was once in the state `earlier`.
    pub(crate) fn check_includes(&self, earlier: &RestorePoint) -> Result<()> {
        let now = self.now;
        if now.store != earlier.store {
            return Err(ReplicaError::OtherStore);
        }
        if now.header < earlier.header || now.head < earlier.head {
            return Err(ReplicaError::RolledBack);
        }
        // With an earlier base, an update would write over entries that older points need.
        if now.base < earlier.base {
            return Err(ReplicaError::Forked);
        }
        let has_entry = if earlier.head == now.head {
            earlier.head_digest == now.head_digest
        } else if earlier.head == 0 {
            true
        } else if earlier.head + 1 >= now.base {
            self.source.entry(earlier.head + 1)?.0.follows(&earlier.head_digest)
        } else {
            let prefix = self.digest_prefix(earlier.head)?;
            prefix.is_some_and(|prefix| earlier.head_digest.as_bytes().starts_with(&prefix))
        };
        let has_header = now.header > earlier.header || now.header_digest == earlier.header_digest;
        if has_entry && has_header { Ok(()) } else { Err(ReplicaError::Forked) }
    }

    /// The start of the digest of a deleted entry. It is in the trail, whose pages are in the
    /// entries from the base on, in order.
    fn digest_prefix(&self, number: u64) -> Result<Option<Vec<u8>>> {
        let (mut before, mut prefix) = (number - 1, None);
        for batch in batches(self.now.entries()) {
            self.source.follow(batch[0]..=batch[batch.len() - 1], self.jobs, |summary| {
                if prefix.is_none() {
                    let mut page = summary.trail_page(self.now.base).chunks_exact(PREFIX_BYTES);
                    let length = page.len() as u64;
                    prefix = page.nth(before.min(length) as usize).map(<[u8]>::to_vec);
                    before = before.saturating_sub(length);
                }
                Ok(())
            })?;
            if prefix.is_some() {
                break;
            }
        }
        Ok(prefix)
    }
}
