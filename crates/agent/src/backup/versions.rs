//! Tells new, changed and unchanged files apart, by a record that the cache keeps for each path.
//!
//! The record also holds the file's flags, which could otherwise only be learned by opening it.
//! Changing them moves the file's ctime, so they are right for as long as the record matches.

use super::packer::Packer;
use super::reading::version_numbers;
use crate::cache::{Record, RecordKind, key_of};
use crate::disk::{FileStatus, flags};
use crate::{Action, Entry};

/// A regular file as it is now, and as the last backup found it.
pub(super) struct Versions {
    now: Record,
    last: Option<Record>,
}

impl Versions {
    /// `entry` has been made from `status`, and has its content. Its flags are not looked at.
    pub(super) fn of(entry: &Entry, status: &FileStatus, packer: &mut Packer) -> Self {
        // A file whose status does not show its changes has been read, so its digest does.
        let (status, digest) =
            (version_numbers(status).map(u64::to_le_bytes), entry.content.digest);
        let hash = blake3::hash(&[status.as_flattened(), &digest].concat());
        let offset = hash.as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes);
        let key = key_of(blake3::hash(entry.path.as_bytes()));
        let now = Record { key, kind: RecordKind::Version, offset, len: 0 };
        Self { now, last: packer.parents.last_version(&key) }
    }

    /// The file's flags, if it is as the last backup found it.
    pub(super) fn known_flags(&self) -> Option<u32> {
        let same = self.last.filter(|last| last.offset == self.now.offset);
        same.map(|last| flags::unpack(last.len as u16))
    }

    /// Notes the file with these flags in the cache, and says what has become of it.
    pub(super) fn record(self, file_flags: u32, packer: &mut Packer) -> Action {
        let now = Record { len: flags::pack(file_flags).into(), ..self.now };
        packer.record(&now);
        match self.last {
            None => Action::New,
            Some(last) if last == now => Action::Unchanged,
            Some(_) => Action::Changed,
        }
    }
}
