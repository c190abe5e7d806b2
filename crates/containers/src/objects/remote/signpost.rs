//! Tells a reader where the log goes on, after shortening has deleted the entries that it knew.
//!
//! It saves the reader two listings, which would have to pass the delete markers of a versioned
//! bucket. It is only a hint: the reader checks that the entry is there, and a checkpoint that is
//! gone makes the trusted core start from the log's base instead.

use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    encoding::{Fields, append_checksum, strip_checksum},
};

/// Lease records are numbered from 1, so this name is free.
const NAME: ObjectName = ObjectName { kind: ObjectKind::Lease, id: ObjectId(0) };
const CHECKPOINTS: usize = 4;
const MAX_BYTES: usize = 4096;

pub(crate) struct Signpost {
    /// An entry that the shortening leaves.
    pub(super) entry: ObjectId,
    /// The newest checkpoints of that time, greatest first.
    pub(super) checkpoints: Vec<ObjectId>,
}

impl Signpost {
    pub(crate) fn write(storage: &dyn Storage, entry: ObjectId) -> Result<(), Error> {
        let checkpoints = storage.list(ObjectKind::Checkpoint, None, CHECKPOINTS)?;
        let ids = [entry].into_iter().chain(checkpoints);
        let mut bytes = Vec::from_iter(ids.flat_map(|id| id.0.to_le_bytes()));
        append_checksum(0, &mut bytes);
        storage.replace(NAME, &[&bytes])
    }

    /// Gives nothing if it is missing or damaged.
    pub(super) fn read(storage: &dyn Storage) -> Result<Option<Self>, Error> {
        let bytes = match storage.read(NAME, 0, MAX_BYTES) {
            Err(Error::NotFound) => return Ok(None),
            read => read?,
        };
        let mut fields = Fields(strip_checksum(0, &bytes).unwrap_or_default());
        let mut ids = std::iter::from_fn(|| fields.array().map(u128::from_le_bytes).map(ObjectId));
        Ok(ids.next().map(|entry| Self { entry, checkpoints: ids.collect() }))
    }
}
