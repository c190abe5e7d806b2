//! What can be read of a log entry with no key.

use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::internal::{Outline, StoredEntry};

use crate::{ObjectId, Part};

/// What shows of a log entry.
pub(crate) struct Link {
    pub(crate) number: u64,
    pub(crate) digest: Digest,
    pub(crate) outline: Outline,
}

impl Link {
    pub(crate) fn parse(number: u64, entry: &Part) -> Option<Self> {
        let Part { key_generation, salt, payload } = entry;
        let digest =
            Digest::of(&[&number.to_be_bytes(), &key_generation.to_be_bytes(), salt, payload]);
        // From a slice, so that the outline does not keep the whole entry in memory.
        let outline =
            Outline::decode(&StoredEntry::decode(payload.clone()).ok()?.outline[..]).ok()?;
        let Outline { added, damaged, retired, restated, base, .. } = &outline;
        let has_ids =
            [added, damaged, retired, restated].into_iter().flatten().all(|id| id.len() == 16);
        (*base <= number && has_ids).then_some(Self { number, digest, outline })
    }

    /// The containers that it names, for a reader that started at `base`.
    pub(crate) fn named(&self, base: Option<u64>) -> impl Iterator<Item = ObjectId> {
        let restates = base == Some(self.outline.restated_base);
        ids(&self.outline.added).chain(ids(&self.outline.restated).filter(move |_| restates))
    }
}

/// The containers in a list of an outline.
pub(crate) fn ids(list: &[bytes::Bytes]) -> impl Iterator<Item = ObjectId> {
    list.iter().filter_map(|id| Some(ObjectId(u128::from_be_bytes(id[..].try_into().ok()?))))
}
