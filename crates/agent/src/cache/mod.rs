//! Remembers what lies where in earlier snapshots, so that a backup can say "copy that range".
//!
//! Each backup writes one file of records in the order of its snapshot's bytes. Snapshots never
//! change and ids are never reused, so a file whose checksum holds is true for ever; only its
//! snapshot may be gone. Every failure here costs time and nothing else.

mod earlier;
mod folder;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod journal;
mod record;
#[cfg(test)]
mod tests;

pub(crate) use earlier::Earlier;
pub(crate) use folder::{Candidate, Folder};
pub(crate) use journal::{Journal, Seal};
pub(crate) use record::{Key, Record, Role, key_of};
