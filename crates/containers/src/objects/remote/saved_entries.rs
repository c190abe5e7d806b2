//! Keeps the newest log entries on the local disk, so that the next process need not fetch them.
//!
//! Opening a store reads all entries since the last checkpoint. A saved entry may be damaged, or of
//! a store that was at the same address before. So it counts only if the entry after it names its
//! digest, and the newest always comes from the bucket.

use std::sync::Arc;

use bytes::Bytes;

use super::{FIRST_READ_BYTES, frames::FrameCache};
use crate::{LogSummary, ObjectId, Part, encoding::Fields};

/// The trusted core writes a checkpoint at least this often.
pub(super) const SAVED_ENTRIES: u128 = 256;
/// A file starts with the payload's length, the key generation and the salt.
const HEAD_BYTES: usize = 4 + 4 + 32;

/// The entries share the cache of containers, whose random ids never equal an entry's number.
pub(super) struct SavedEntries(pub(super) Arc<FrameCache>);

impl SavedEntries {
    /// Saves an entry, and drops the one that it makes too old.
    pub(super) fn save(&self, id: ObjectId, Part { key_generation, salt, payload }: &Part) {
        if let Some(old) = id.0.checked_sub(SAVED_ENTRIES + 1) {
            self.0.forget(ObjectId(old));
        }
        if payload.len() <= FIRST_READ_BYTES {
            let length = (payload.len() as u32).to_le_bytes();
            self.0.write(
                id,
                0,
                &[&length[..], &key_generation.to_le_bytes(), salt, payload].concat(),
            );
        }
    }

    /// Whether something is saved under this number. It may still be of no use.
    pub(super) fn has(&self, id: ObjectId) -> bool {
        self.0.read(id, &(0..HEAD_BYTES)).is_some()
    }

    /// The entry before `next`, if that very entry is saved.
    pub(super) fn before(&self, next: &LogSummary) -> Option<(Part, LogSummary)> {
        let number = next.number.checked_sub(1)?;
        let id = ObjectId(number.into());
        let head = self.0.read(id, &(0..HEAD_BYTES))?;
        let mut fields = Fields(&head);
        let length = fields.u32().map(|it| it as usize).filter(|&it| it <= FIRST_READ_BYTES)?;
        let (key_generation, salt) = (fields.u32()?, fields.array()?);
        let payload = Bytes::from(self.0.read(id, &(HEAD_BYTES..HEAD_BYTES + length))?);
        let part = Part { key_generation, salt, payload };
        let summary = LogSummary::parse(number, &part).filter(|it| next.follows(&it.digest))?;
        Some((part, summary))
    }
}
