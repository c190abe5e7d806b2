//! Tells new, changed and unchanged files apart, by a record that the cache keeps for each path.
//!
//! The record also holds the file's flags, which could otherwise only be learned by opening it.
//! Changing them moves the file's ctime, so they are right for as long as the record matches.

use super::packer::Packer;
use super::reading::FileIdentity;
use crate::cache::{Record, RecordKind, key_of};
use crate::disk::{FileStatus, flags};
use crate::{Action, Entry};

/// The flags that the last backup found on this same version of a file.
pub(super) fn last_flags(packer: &mut Packer, entry: &Entry, status: &FileStatus) -> Option<u32> {
    let now = record(entry, status);
    let last = packer.parents.last_version(&now.key).filter(|last| last.offset == now.offset);
    last.map(|last| flags::unpack(last.len as u16))
}

/// Notes this version of a file in the cache, and says how it compares with the last backup's.
pub(super) fn note(packer: &mut Packer, entry: &Entry, status: &FileStatus) -> Action {
    let now = record(entry, status);
    packer.record(&now);
    match packer.parents.last_version(&now.key) {
        None => Action::New,
        Some(last) if last == now => Action::Unchanged,
        Some(_) => Action::Changed,
    }
}

fn record(entry: &Entry, status: &FileStatus) -> Record {
    let mut identity = FileIdentity::default();
    identity.add(&entry.path, status, &entry.content.holes);
    // A file whose status does not show its changes has been read, so its digest does.
    let (identity, digest) = (identity.key(), entry.content.digest);
    Record {
        key: key_of(blake3::hash(entry.path.as_bytes())),
        kind: RecordKind::Version,
        offset: u64::from_le_bytes(std::array::from_fn(|index| identity[index] ^ digest[index])),
        len: flags::pack(entry.flags).into(),
    }
}
