//! Remembers what lies where in earlier snapshots, so that a backup can say "copy that range".
//!
//! Each backup writes one file of records in the order of its snapshot's bytes. Snapshots never
//! change and ids are never reused, so a file with a valid checksum stays correct, although its
//! snapshot may be gone. A failure here only costs time.

mod folder;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod reader;
mod record;
#[cfg(test)]
mod tests;
mod writer;

pub(crate) use folder::{CacheCandidate, CacheFolder};
pub(crate) use reader::CacheReader;
pub(crate) use record::{CacheKey, Record, RecordKind, key_of};
pub(crate) use writer::{CacheWriter, PendingHeader};
