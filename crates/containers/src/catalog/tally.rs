//! A sum over all the catalog's entries, kept among them.
//!
//! sled's checksums find a damaged page, but its recovery may then quietly drop it. Walking the
//! tree and comparing the sum finds that.

use std::{collections::BTreeMap, ops::Bound};

const TALLY_KEY: &[u8] = b"t";
/// Updates wait for no more than this many entries of an audit.
const AUDITED_AT_ONCE: usize = 4096;

/// New values by key; `None` removes.
pub(super) type Changes = BTreeMap<Vec<u8>, Option<bytes::Bytes>>;

/// A walk through the tree that updates may interrupt.
#[derive(Default)]
pub(super) struct Audit {
    /// The keys up to this one are in `sum`.
    reached: Vec<u8>,
    sum: u64,
}

impl Audit {
    /// Applies `changes` atomically, with the tally. No other update may run meanwhile.
    pub(super) fn apply(&mut self, tree: &sled::Tree, changes: Changes) -> sled::Result<()> {
        let (mut batch, mut tally) = (sled::Batch::default(), stored_tally(tree)?);
        for (key, value) in changes {
            let old = tree.get(&key)?.map_or(0, |old| term(&key, &old));
            let change = value.as_ref().map_or(0, |new| term(&key, new)).wrapping_sub(old);
            tally = tally.wrapping_add(change);
            if key <= self.reached {
                self.sum = self.sum.wrapping_add(change);
            }
            match value {
                Some(value) => batch.insert(key, &value[..]),
                None => batch.remove(key),
            }
        }
        batch.insert(TALLY_KEY, &tally.to_le_bytes());
        tree.apply_batch(batch)
    }

    /// Walks on, and says whether the end was reached. A wrong sum is an error.
    pub(super) fn step(&mut self, tree: &sled::Tree) -> sled::Result<bool> {
        let mut entries = tree.range((Bound::Excluded(self.reached.clone()), Bound::Unbounded));
        for _ in 0..AUDITED_AT_ONCE {
            let Some((key, value)) = entries.next().transpose()? else {
                let is_right = std::mem::take(self).sum == stored_tally(tree)?;
                return if is_right { Ok(true) } else { Err(inconsistent()) };
            };
            // Else a damaged tree could lead the walk in circles.
            if *key <= *self.reached {
                return Err(inconsistent());
            }
            if key != TALLY_KEY {
                self.sum = self.sum.wrapping_add(term(&key, &value));
            }
            self.reached = key.to_vec();
        }
        Ok(false)
    }
}

fn stored_tally(tree: &sled::Tree) -> sled::Result<u64> {
    let Some(stored) = tree.get(TALLY_KEY)? else { return Ok(0) };
    stored[..].try_into().map(u64::from_le_bytes).map_err(|_| inconsistent())
}

/// The upper half counts entries.
fn term(key: &[u8], value: &[u8]) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    1 << 32 | u64::from(hasher.finalize())
}

fn inconsistent() -> sled::Error {
    sled::Error::Unsupported("the entries do not match their tally".into())
}
