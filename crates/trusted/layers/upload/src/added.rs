//! Measures how many bytes a backup adds for its tenant.
//!
//! Whether the store already had a chunk depends on other tenants, and so do the ids of chunks and
//! the shape of recipes. So this goes only by what the client has sent, and by the fingerprints in
//! its tenant's own latest snapshots. What the client copies is not new.

use alloc::vec::Vec;

use sealstore_format::{Fingerprint, Result, SnapshotId, TenantId};
use sealstore_log::{IndexRow, JobName, ListSearch, Log, SearchKey, again_if_restated};
use sealstore_read::Extent;

/// The sample is thinned out whenever it reaches this many chunks, of 8 bytes each.
const MAX_SAMPLE: usize = 16 << 10;
/// An entry of the sample is the start of a fingerprint, followed by a length of this many bits.
const LENGTH_BITS: u32 = 17;
const LENGTH_MASK: u64 = (1 << LENGTH_BITS) - 1;
/// A backup is compared with at most so many snapshots.
const MAX_COMPARED: usize = 8;
/// Those of other jobs, and its own job's latest, are each looked for among so many.
const MAX_SEARCHED: usize = 1024;
/// Even the smallest backup is compared with so many of their chunks.
const MIN_ALLOWANCE: u64 = 16 << 10;
/// Shares of a checkpoint are counted in units of this fraction.
const SHARE_UNITS: u128 = 1 << 32;

/// What an upload has brought that may be new to its tenant.
#[derive(Default)]
pub(crate) struct AddedBytes {
    /// The chunks whose fingerprints start with `halvings` zero bits.
    sample: Vec<u64>,
    halvings: u32,
    sent_chunks: u64,
    sent_bytes: u64,
    /// What it has taken over from checkpoints, in `SHARE_UNITS` of a byte.
    resumed: u128,
}

fn key(fingerprint: &Fingerprint) -> u64 {
    u64::from_be_bytes(fingerprint.0.first_chunk().copied().unwrap_or_default()) & !LENGTH_MASK
}

impl AddedBytes {
    /// Counts a chunk that the client has sent.
    pub(crate) fn count_sent(&mut self, fingerprint: &Fingerprint, length: u32) {
        self.sent_chunks = self.sent_chunks.saturating_add(1);
        self.sent_bytes = self.sent_bytes.saturating_add(length.into());
        if key(fingerprint).leading_zeros() < self.halvings {
            return;
        }
        self.sample.push(key(fingerprint) | u64::from(length).min(LENGTH_MASK));
        if self.sample.len() >= MAX_SAMPLE {
            self.sort();
            while self.sample.len() > MAX_SAMPLE / 4 * 3 && self.halvings < u64::BITS - 1 {
                self.halvings += 1;
                self.sample.retain(|entry| entry.leading_zeros() >= self.halvings);
            }
        }
    }

    /// Counts bytes that were copied from the checkpoint of an interrupted backup, which had `added`
    /// so many of its `length`.
    pub(crate) fn count_resumed(&mut self, copied: u64, added: u64, length: u64) {
        let share = (u128::from(added.min(length)) * SHARE_UNITS).div_ceil(length.max(1).into());
        self.resumed = self.resumed.saturating_add(u128::from(copied) * share);
    }

    /// Drops repeats. This must come between the last chunk and [`Self::discount`].
    pub(crate) fn sort(&mut self) {
        self.sample.sort_unstable();
        self.sample.dedup_by_key(|entry| *entry >> LENGTH_BITS);
    }

    /// How many chunks of earlier snapshots are worth looking at. It grows with what was sent, and
    /// not with what is stored.
    pub(crate) fn allowance(&self) -> u64 {
        self.sent_chunks.saturating_mul(4).max(MIN_ALLOWANCE)
    }

    /// Notes that the tenant already has the chunk of `extent`.
    pub(crate) fn discount(&mut self, extent: &Extent) {
        let Some(key) = extent.chunk.as_ref().map(|it| key(&it.row.fingerprint)) else { return };
        let place = self.sample.binary_search_by_key(&key, |entry| entry & !LENGTH_MASK);
        if let Some(entry) = place.ok().and_then(|place| self.sample.get_mut(place)) {
            *entry = key;
        }
    }

    /// Whether any chunk of the sample still counts as new.
    pub(crate) fn has_news(&self) -> bool {
        self.sample.iter().any(|entry| entry & LENGTH_MASK > 0)
    }

    /// The bytes that count as new. It is an estimate once the sample has been thinned out.
    pub(crate) fn total(&mut self) -> u64 {
        self.sort();
        let sampled: u64 = self.sample.iter().map(|entry| entry & LENGTH_MASK).sum();
        let sent = (u128::from(sampled) << self.halvings).min(self.sent_bytes.into());
        (sent + self.resumed / SHARE_UNITS).try_into().unwrap_or(u64::MAX)
    }
}

/// The snapshots to compare a new one called `name` with, the most promising last: the latest of
/// its job, and before that the tenant's latest.
pub(crate) fn comparable(
    log: &Log,
    tenant: TenantId,
    name: &str,
    now: i64,
) -> Result<Vec<SnapshotId>> {
    let job = JobName::of(name, now);
    let (name_key, job_key) = (SearchKey::of_name(name), SearchKey::of_job(&job));
    again_if_restated(|| {
        let (mut of_job, mut others, mut search) = (None, Vec::new(), ListSearch::new(log, tenant));
        for searched in 0..2 * MAX_SEARCHED {
            let wants_others = others.len() < MAX_COMPARED - 1 && searched < MAX_SEARCHED;
            if of_job.is_some() && !wants_others {
                break;
            }
            let is_wanted = |row: &IndexRow| {
                !row.is_partial && (wants_others || row.name == name_key || row.job == job_key)
            };
            let Some(info) = search.next(is_wanted)? else { break };
            if !info.is_listed() || info.snapshot.damaged {
                continue;
            }
            let is_of_job =
                || info.snapshot.name == name || JobName::of_snapshot(&info.snapshot) == job;
            if of_job.is_none() && is_of_job() {
                of_job = Some(info.id);
            } else if wants_others {
                others.push(info.id);
            }
        }
        Ok(others.into_iter().rev().chain(of_job).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total(chunks: impl Iterator<Item = u32>) -> u64 {
        let mut added = AddedBytes::default();
        chunks.for_each(|it| added.count_sent(&Fingerprint::of(&it.to_le_bytes()), 1000));
        assert!(added.sample.capacity() <= MAX_SAMPLE);
        added.total()
    }

    #[test]
    fn few_chunks_are_counted_exactly_and_many_in_bounded_memory() {
        assert_eq!(total((0..12_000).chain(0..12_000)), 12_000_000);
        let estimate = total((0..200_000).chain(0..100_000));
        assert!(estimate.abs_diff(200_000_000) < 6_000_000, "{estimate}");
    }
}
