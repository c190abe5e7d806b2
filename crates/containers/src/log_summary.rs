//! The part of a log entry that can be read with no key.
//!
//! It says which containers the entry adds and retires, and which entry came before it. That is
//! enough to notice a missing container, and to copy a store. Nothing here is authenticated.

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::internal::{Outline, StoredEntry};

use crate::{ObjectId, Part};

/// What the host can see of one log entry.
#[derive(Clone, Debug)]
pub struct LogSummary {
    /// The entry's number.
    pub number: u64,
    /// The entry's digest, by which the next entry refers to it.
    pub digest: Digest,
    fields: Outline,
}

impl LogSummary {
    /// Reads the summary of entry `number` from all of its payload, unless that is malformed.
    pub fn parse(number: u64, entry: &Part) -> Option<Self> {
        let Part { key_generation, salt, payload } = entry;
        let digest =
            Digest::of(&[&number.to_be_bytes(), &key_generation.to_be_bytes(), salt, payload]);
        // Decoding from a slice copies the fields, so they do not keep the whole entry in memory.
        let fields =
            Outline::decode(&StoredEntry::decode(payload.clone()).ok()?.outline[..]).ok()?;
        let Outline { added, damaged, retired, restated, base, .. } = &fields;
        let has_ids =
            [added, damaged, retired, restated].into_iter().flatten().all(|id| id.len() == 16);
        (*base <= number && has_ids).then_some(Self { number, digest, fields })
    }

    /// The first entry that a reader of the log needs, as of this one. Earlier ones may be deleted.
    pub fn base(&self) -> u64 {
        self.fields.base
    }

    /// Whether the entry before this one has the digest `previous`.
    pub fn follows(&self, previous: &Digest) -> bool {
        self.fields.previous == previous.as_bytes()[..]
    }

    /// The containers that it adds, for a reader that has read the log from `base` on. The entries
    /// at a base also repeat the containers of those that were deleted before it.
    pub fn added(&self, base: Option<u64>) -> impl Iterator<Item = ObjectId> {
        let is_restating = base == Some(self.fields.restated_base);
        ids(&self.fields.added).chain(ids(&self.fields.restated).filter(move |_| is_restating))
    }

    /// The containers that are no longer needed after it.
    pub fn retired(&self) -> impl Iterator<Item = ObjectId> {
        ids(&self.fields.retired)
    }

    /// The containers that it records as damaged.
    pub fn damaged(&self) -> impl Iterator<Item = ObjectId> {
        ids(&self.fields.damaged)
    }

    /// Its share of the trail, which has the start of the digest of each entry before `base`.
    pub fn trail_page(&self, base: u64) -> &[u8] {
        if self.fields.restated_base == base { &self.fields.trail_page } else { &[] }
    }
}

/// The ids in a list of a protobuf message.
pub(crate) fn ids(list: &[Bytes]) -> impl Iterator<Item = ObjectId> {
    list.iter().filter_map(|id| Some(ObjectId(u128::from_be_bytes(id[..].try_into().ok()?))))
}
