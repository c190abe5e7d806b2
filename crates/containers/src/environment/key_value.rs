//! The ordered key-value store that the catalog is kept in.

use std::{collections::BTreeMap, io};

use bytes::Bytes;

/// New values by key. `None` removes the key.
pub type Changes = BTreeMap<Vec<u8>, Option<Bytes>>;

/// Why a call to a [`KeyValue`] store failed.
#[derive(Debug)]
pub enum KeyValueError {
    /// Its files are wrong, so a new store in the same place will work.
    Damaged,
    /// The disk refused a call, or the store did not answer in time.
    Io(io::Error),
}

/// Byte strings in the order of their keys. Every call returns within a bounded time.
///
/// After any call has failed, the only call that follows is [`abandon`](Self::abandon).
pub trait KeyValue: Send + Sync {
    /// The value of each key that has one.
    fn get(&self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Bytes>>, KeyValueError>;

    /// The first `limit` entries from the key `start` on, and before `end` if there is one.
    fn range(
        &self,
        start: Vec<u8>,
        end: Option<Vec<u8>>,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>, KeyValueError>;

    /// Makes all of `changes` or none. A crash may undo the latest calls, each as a whole.
    fn apply(&self, changes: Changes) -> Result<(), KeyValueError>;

    /// Makes everything durable. Its files no longer change once this has returned.
    fn close(self: Box<Self>) -> Result<(), KeyValueError>;

    /// Lets go of a working store whose files are about to be deleted.
    fn discard(self: Box<Self>) {}

    /// Lets go of a store that has failed, and whose files are about to be deleted.
    fn abandon(self: Box<Self>) {}
}
