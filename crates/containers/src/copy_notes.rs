//! The notes that replication leaves in a store and in its copies.
//!
//! Replication has no key, so nothing here is authenticated, and nothing is deleted on its word.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::v1::CopyStatus;

use crate::{Error, ObjectId, ObjectKind, ObjectName, Objects, Span, Storage, envelope};

const KIND: ObjectKind = ObjectKind::CopyNote;
/// In a copy: how far verifying and deleting have come. It is no `CopyStatus`.
const PROGRESS: ObjectName = ObjectName { kind: KIND, id: ObjectId(0) };
/// In a copy: its own status. The greater ids are digests of the names of a store's copies.
pub(crate) const OWN: ObjectName = ObjectName { kind: KIND, id: ObjectId(1) };
/// No more notes than this are read.
const MAX_COPIES: usize = 64;
const MAX_NOTE_BYTES: usize = 64 << 10;
/// The name that stands for the notes that cannot be read. The trusted core uses the same.
const UNREADABLE: &str = "(unreadable note)";
/// A bucket is asked this seldom for the metrics, since each request costs money.
const REMOTE_PAUSE: Duration = Duration::from_secs(600);

/// The notes on one storage.
#[derive(Clone, Copy)]
pub struct CopyNotes<'a>(pub &'a dyn Storage);

impl CopyNotes<'_> {
    /// Notes a good run. A status with no name is that of the copy on this storage.
    pub fn record(self, status: &CopyStatus) -> Result<(), Error> {
        self.write(name_of(&status.name), &status.encode_to_vec())
    }

    /// Notes a renewal of the lock, if the copy called `name` has a note that can be read.
    pub fn record_lock(self, name: &str, until: SystemTime) -> Result<(), Error> {
        let locked_until = Some(seconds(until));
        match self.read(name_of(name))?.and_then(|note| CopyStatus::decode(note).ok()) {
            Some(old) if old.name == name && old.locked_until != locked_until => {
                self.record(&CopyStatus { locked_until, ..old })
            }
            _ => Ok(()),
        }
    }

    /// Whether there is a note of the copy called `name`.
    pub fn has(self, name: &str) -> Result<bool, Error> {
        match self.0.size(name_of(name)) {
            Err(Error::NotFound) => Ok(false),
            size => size.map(|_| true),
        }
    }

    /// Removes the note of the copy called `name`.
    pub fn remove(self, name: &str) -> Result<(), Error> {
        self.0.remove(name_of(name))
    }

    /// What the last run has left for the next, unless that is missing or damaged.
    pub fn progress(self) -> Result<Option<Bytes>, Error> {
        self.read(PROGRESS)
    }

    fn read(self, name: ObjectName) -> Result<Option<Bytes>, Error> {
        let file = self.0.read(name, 0, MAX_NOTE_BYTES);
        match file.and_then(|file| envelope::extract_whole(name, file)) {
            Ok(part) => Ok(Some(part.payload)),
            Err(error) if error.is_loss() || matches!(error, Error::NewerFormat) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Leaves `progress` for the next run.
    pub fn set_progress(self, progress: &[u8]) -> Result<(), Error> {
        self.write(PROGRESS, progress)
    }

    /// The file to show in place of a copy's own note, if that tells of a later point than the one
    /// that it shows, which was made at `time` and ends at `entry`.
    pub(crate) fn own_if_rewound(
        self,
        time: SystemTime,
        entry: u64,
    ) -> Result<Option<Vec<u8>>, Error> {
        let note = self.read(OWN)?.and_then(|note| CopyStatus::decode(note).ok());
        let rewound = CopyStatus {
            updated: seconds(time),
            log_entry: entry,
            rewound: true,
            ..Default::default()
        };
        let is_rewound = note.is_some_and(|note| note.log_entry > entry);
        is_rewound.then(|| envelope::keyless_file(OWN, &rewound.encode_to_vec())).transpose()
    }

    /// Removes what only a copy has.
    pub(crate) fn remove_own(self) -> Result<(), Error> {
        self.0.remove_all(&[PROGRESS, OWN])
    }

    fn write(self, name: ObjectName, payload: &[u8]) -> Result<(), Error> {
        self.0.replace(name, &[&envelope::keyless_file(name, payload)?])
    }
}

fn seconds(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since.as_secs().try_into().unwrap_or(i64::MAX)
}

fn name_of(copy: &str) -> ObjectName {
    if copy.is_empty() {
        return OWN;
    }
    let id = u128::from_be_bytes(Digest::of(&[copy.as_bytes()]).prefix());
    ObjectName { kind: KIND, id: ObjectId(id) }
}

/// The status of a store's copies, for a caller that asks often.
#[derive(Debug, Default)]
pub struct RecentCopies {
    read_at: Option<Instant>,
    all: Vec<CopyStatus>,
}

impl RecentCopies {
    /// Reads the notes of a folder, and those of a bucket unless that was done in the last ten
    /// minutes. If that fails, the notes that were read last are given. What cannot be read
    /// counts as a copy that was never updated, so that its alert fires.
    pub fn get(&mut self, objects: &Objects) -> Vec<CopyStatus> {
        let is_fresh = self.read_at.is_some_and(|at| at.elapsed() < REMOTE_PAUSE);
        if !(is_fresh && objects.width() > 1)
            && let Ok(all) = read_all(objects)
        {
            (self.read_at, self.all) = (Some(Instant::now()), all);
        }
        if self.read_at.is_some() { self.all.clone() } else { vec![unreadable()] }
    }
}

fn unreadable() -> CopyStatus {
    CopyStatus { name: UNREADABLE.into(), ..Default::default() }
}

fn read_all(objects: &Objects) -> Result<Vec<CopyStatus>, Error> {
    let mut all = Vec::new();
    for id in objects.list(KIND, None, MAX_COPIES)?.into_iter().filter(|&id| id != PROGRESS.id) {
        match objects.read(ObjectName { kind: KIND, id }, Span::Whole) {
            Ok(part) => all.push(CopyStatus::decode(part.payload).ok()),
            Err(error) if error.is_loss() => all.push(None),
            Err(error) => return Err(error),
        }
    }
    let lost = all.contains(&None).then(unreadable);
    Ok(all.into_iter().flatten().chain(lost).collect())
}
