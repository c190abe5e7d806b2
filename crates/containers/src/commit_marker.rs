//! The commit marker and the restore points of a copy of a store.
//!
//! A copy shows one [`RestorePoint`] of its source. The **commit marker** is the object that says
//! which, and it hides all that an update has written beyond that point. So one write takes a copy
//! from one point to the next. The crate `sealstore-replication` writes the marker. It is defined
//! here because whoever opens a copy as a store has to respect it.

mod restore_point;
mod view;

use std::io;

pub use self::{restore_point::RestorePoint, view::committed_view};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    copy_notes::CopyNotes,
    encoding::Fields,
    envelope::{self, MAX_FILE_BYTES, Restored},
};

/// The id of the commit marker. Ids from 1 are the numbers of restore points.
const MARKER: u64 = 0;
/// The id of the object that says that a writer has opened the copy. It makes any marker void.
const OPENED: u64 = u64::MAX;
const REMOVED_AT_ONCE: usize = 1024;

/// Why a copy that has been rewound refuses to be changed, and what to do about it.
pub const REWOUND_ADVICE: &str = "the copy was rewound, and changing it would lose its later \
    restore points: rewind it to a later time, or give them up";

/// The commit marker and the restore points on one storage.
#[derive(Clone, Copy)]
pub struct RestorePoints<'a>(pub &'a dyn Storage);

impl RestorePoints<'_> {
    /// The point that the copy shows. There is none if the storage is no copy, or if a writer has
    /// opened it since its last update.
    pub fn marker(self) -> Result<Option<RestorePoint>, Error> {
        let marker = self.read(MARKER)?;
        // This is checked second, since a writer creates it before it writes anything else.
        match self.0.size(name(OPENED)) {
            Err(Error::NotFound) if marker.is_none() => self.newest_readable(),
            Err(Error::NotFound) => Ok(marker),
            found => found.map(|_| None),
        }
    }

    /// Makes the copy show a point, also if a writer has opened it.
    pub fn set_marker(self, point: &RestorePoint) -> Result<(), Error> {
        self.write(MARKER, point)?;
        self.0.remove(name(OPENED))?;
        self.0.settle(ObjectKind::Replica)
    }

    /// Makes the copy show a new point, whose objects must all be durable.
    pub fn commit(self, point: &RestorePoint) -> Result<(), Error> {
        // The marker goes first, since a point beyond the marker would make the copy look rewound.
        self.write(MARKER, point)?;
        self.keep(point)
    }

    /// Stores a point under its own number, so that it remains when the marker moves on.
    pub fn keep(self, point: &RestorePoint) -> Result<(), Error> {
        if point.number == 0 || self.read(point.number)? == Some(*point) {
            return Ok(());
        }
        self.write(point.number, point)
    }

    /// The point with the greatest number, unless that is damaged.
    pub fn last(self) -> Result<Option<RestorePoint>, Error> {
        match self.last_number()? {
            MARKER => Ok(None),
            number => self.read(number),
        }
    }

    /// All the points that can be read, oldest first.
    pub fn all(self) -> Result<Vec<RestorePoint>, Error> {
        self.numbers()?.into_iter().filter_map(|number| self.read(number).transpose()).collect()
    }

    /// The numbers of all points, oldest first.
    pub fn numbers(self) -> Result<Vec<u64>, Error> {
        let ids = self.0.list(ObjectKind::Replica, Some(name(OPENED).id), usize::MAX)?;
        Ok(ids.into_iter().rev().map(|id| id.0 as u64).filter(|&id| id != MARKER).collect())
    }

    /// Whether the copy has later points than `point`. Only rewinding it leads to that.
    pub fn is_rewound_to(self, point: &RestorePoint) -> Result<bool, Error> {
        Ok(self.last_number()? > point.number)
    }

    /// Deletes all that lies beyond `point`, and makes the rest durable, whoever wrote it.
    pub fn discard_beyond(self, point: &RestorePoint) -> Result<(), Error> {
        // Later points are deleted first, so that no point outlasts the objects that it needs.
        let others = ObjectKind::ALL.iter().copied().filter(|&kind| kind != ObjectKind::Replica);
        for kind in [ObjectKind::Replica].into_iter().chain(others) {
            while let Some(limit) = point.limit(kind)
                && self.0.list(kind, None, 1)?.first().is_some_and(|id| id.0 > limit)
            {
                let ids = self.0.list(kind, None, REMOVED_AT_ONCE)?.into_iter();
                let hidden = ids.filter(|id| id.0 > limit).map(|id| ObjectName { kind, id });
                self.0.remove_all(&Vec::from_iter(hidden))?;
            }
            self.0.settle(kind)?;
        }
        Ok(())
    }

    /// Whether the storage is a copy that no writer has opened since its last update.
    pub fn is_copy(self) -> Result<bool, Error> {
        Ok(self.marker()?.is_some())
    }

    /// Prepares a storage for a writer. If it is a copy, it then holds just what it showed, and
    /// has no commit marker.
    pub(crate) fn open_for_writing(self) -> Result<(), Error> {
        if self.0.list(ObjectKind::Replica, None, 1)?.is_empty() {
            return Ok(());
        }
        let marker = self.usable_marker()?;
        match &marker {
            Some(point) if self.is_rewound_to(point)? => {
                return Err(io::Error::other(REWOUND_ADVICE).into());
            }
            Some(point) => self.discard_beyond(point)?,
            None if self.0.list(ObjectKind::Replica, Some(ObjectId(1)), 1)?.is_empty() => {
                return Ok(());
            }
            None => {}
        }
        CopyNotes(self.0).remove_own()?;
        // Deleting the marker is not enough. If it came back, after a power cut or from a backup,
        // it would hide all later work.
        self.write(OPENED, &marker.unwrap_or(RestorePoint::origin([0; 32].into())))?;
        self.0.remove(name(MARKER))
    }

    /// Like [`marker`](Self::marker), but fails if the copy has nothing to show yet.
    fn usable_marker(self) -> Result<Option<RestorePoint>, Error> {
        let advice = "it is a first copy that was interrupted, which the next replication finishes";
        match self.marker()? {
            Some(point) if point.header == 0 => Err(Error::Io(io::Error::other(advice))),
            marker => Ok(marker),
        }
    }

    fn last_number(self) -> Result<u64, Error> {
        let newest = self.0.list(ObjectKind::Replica, Some(name(OPENED).id), 1)?;
        Ok(newest.first().map_or(MARKER, |id| id.0 as u64))
    }

    /// The point that takes the place of a marker that is lost.
    fn newest_readable(self) -> Result<Option<RestorePoint>, Error> {
        let mut below = name(OPENED).id;
        while let Some(id) = self.0.list(ObjectKind::Replica, Some(below), 1)?.pop() {
            if let Some(point) = self.read(id.0 as u64)? {
                return Ok(Some(point));
            }
            below = id;
        }
        Ok(None)
    }

    /// The point with a number. A damaged one counts as absent. That is safe, because the trusted
    /// core verifies the log's chain of digests anyway.
    pub fn read(self, id: u64) -> Result<Option<RestorePoint>, Error> {
        let file = self.0.read(name(id), 0, MAX_FILE_BYTES);
        match file.and_then(|file| Restored::from_file(name(id), &file)) {
            Ok(object) => Ok(decode(&object)),
            Err(error) if error.is_loss() => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn write(self, id: u64, point: &RestorePoint) -> Result<(), Error> {
        self.0.replace(name(id), &[&file_of(name(id), point)?])
    }
}

/// The file that holds a point under a name.
pub(crate) fn file_of(name: ObjectName, point: &RestorePoint) -> Result<Vec<u8>, Error> {
    envelope::keyless_file(name, &point.encode())
}

/// The point in a file, if that is whole.
#[cfg(feature = "s3")]
pub(crate) fn point_in(name: ObjectName, file: &[u8]) -> Option<RestorePoint> {
    decode(&Restored::from_file(name, file).ok()?)
}

fn decode(object: &Restored) -> Option<RestorePoint> {
    RestorePoint::decode(Fields(&object.payload)).filter(|_| object.is_whole())
}

fn name(id: u64) -> ObjectName {
    ObjectName::numbered(ObjectKind::Replica, id)
}
