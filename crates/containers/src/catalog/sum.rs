//! A sum of the checksums of all the catalog's entries, which is stored among them.
//!
//! sled's own checksums find a damaged page, but its recovery may then quietly drop that page.
//! Adding up all entries again and comparing the two sums finds such a loss.

use std::mem;

use bytes::Bytes;

use crate::environment::{Changes, KeyValue, KeyValueError};

const SUM_KEY: &[u8] = b"t";
/// An update waits for no more than this many entries to be verified.
const VERIFIED_AT_ONCE: usize = 4096;

/// Keeps the stored sum right, and verifies it in steps between which updates may come.
#[derive(Default)]
pub(super) struct SumCheck {
    /// The entries before this key have been added to `partial_sum`.
    next_key: Vec<u8>,
    partial_sum: u64,
}

impl SumCheck {
    /// Applies `changes` together with the new sum. No other update may run meanwhile.
    pub(super) fn apply(
        &mut self,
        store: &dyn KeyValue,
        mut changes: Changes,
    ) -> Result<(), KeyValueError> {
        let mut old_values =
            store.get(changes.keys().cloned().chain([SUM_KEY.into()]).collect())?;
        let mut sum = decode(old_values.pop().flatten())?;
        for ((key, new), old) in changes.iter().zip(&old_values) {
            let [new, old] = [new, old].map(|value| value.as_ref().map_or(0, |it| term(key, it)));
            let change = new.wrapping_sub(old);
            sum = sum.wrapping_add(change);
            if *key < self.next_key {
                self.partial_sum = self.partial_sum.wrapping_add(change);
            }
        }
        changes.insert(SUM_KEY.into(), Some(Bytes::copy_from_slice(&sum.to_le_bytes())));
        store.apply(changes)
    }

    /// Adds up some more entries, and says whether those were the last. A wrong sum is an error.
    pub(super) fn step(&mut self, store: &dyn KeyValue) -> Result<bool, KeyValueError> {
        let entries = store.range(self.next_key.clone(), None, VERIFIED_AT_ONCE)?;
        let is_last = entries.len() < VERIFIED_AT_ONCE;
        for (mut key, value) in entries {
            // A damaged store that returns keys out of order could make this go on for ever.
            if key < self.next_key {
                return Err(KeyValueError::Damaged);
            }
            if key != SUM_KEY {
                self.partial_sum = self.partial_sum.wrapping_add(term(&key, &value));
            }
            key.push(0);
            self.next_key = key;
        }
        if is_last {
            let stored = decode(store.get(vec![SUM_KEY.into()])?.pop().flatten())?;
            if mem::take(self).partial_sum != stored {
                return Err(KeyValueError::Damaged);
            }
        }
        Ok(is_last)
    }
}

fn decode(stored: Option<Bytes>) -> Result<u64, KeyValueError> {
    let Some(stored) = stored else { return Ok(0) };
    stored[..].try_into().map(u64::from_le_bytes).map_err(|_| KeyValueError::Damaged)
}

/// What one entry adds to the sum. The upper half counts the entries.
fn term(key: &[u8], value: &[u8]) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    1 << 32 | u64::from(hasher.finalize())
}
