//! Whether a source has only gone on from what its copy shows.

use std::num::NonZeroUsize;

use super::{
    ReplicaError, RestorePoint, Result,
    side::{Side, batches},
};

/// What the trail keeps of each digest.
const PRINT_BYTES: usize = 6;

impl Side {
    /// Fails unless `earlier` is in the history of `now`, which is this side's state.
    pub(super) fn check_succession(
        &self,
        earlier: &RestorePoint,
        now: &RestorePoint,
        jobs: NonZeroUsize,
    ) -> Result<()> {
        if now.store != earlier.store {
            return Err(ReplicaError::OtherStore);
        }
        if now.header < earlier.header || now.head < earlier.head {
            return Err(ReplicaError::RolledBack);
        }
        // A run would write over entries that earlier points need.
        if now.base < earlier.base {
            return Err(ReplicaError::Forked);
        }
        let digest = earlier.head_digest.as_bytes();
        let has_entry = if earlier.head == now.head {
            earlier.head_digest == now.head_digest
        } else if earlier.head == 0 {
            true
        } else if earlier.head + 1 >= now.base {
            self.entry(earlier.head + 1)?.0.outline.previous == digest[..]
        } else {
            self.print_of(earlier.head, now, jobs)?.is_some_and(|print| digest.starts_with(&print))
        };
        let has_header = now.header > earlier.header || now.header_digest == earlier.header_digest;
        if has_entry && has_header { Ok(()) } else { Err(ReplicaError::Forked) }
    }

    /// Looks an entry before the base up in the trail, whose pages follow the base in order.
    fn print_of(
        &self,
        number: u64,
        now: &RestorePoint,
        jobs: NonZeroUsize,
    ) -> Result<Option<Vec<u8>>> {
        let (mut before, mut print) = (number - 1, None);
        for batch in batches(now.entries()) {
            self.follow(batch[0]..=batch[batch.len() - 1], jobs, |link| {
                if print.is_none() && link.outline.restated_base == now.base {
                    let mut page = link.outline.trail_page.chunks_exact(PRINT_BYTES);
                    let length = page.len() as u64;
                    print = page.nth(before.min(length) as usize).map(<[u8]>::to_vec);
                    before = before.saturating_sub(length);
                }
                Ok(())
            })?;
            if print.is_some() {
                break;
            }
        }
        Ok(print)
    }
}
