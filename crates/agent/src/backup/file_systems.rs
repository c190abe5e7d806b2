//! Judges how far the status of each file that a walk finds can be believed.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use super::reading::WalkEntry;
use crate::Timestamp;
use crate::disk::{ChangeTimes, FileStatus, FileSystemType, NameAt, writably_mapped_inodes};

/// What a walk has learned about the file systems that it has met.
pub(super) struct FileSystems {
    /// By device number.
    known: HashMap<(u32, u32), (FileSystemType, ChangeTimes)>,
    /// Only the first write to a mapped page moves a file's times, so the later ones do not show.
    mapped_inodes: HashSet<u64>,
    /// A file that has changed since this may have a mapping that is not among those.
    started: Timestamp,
    trusts_times: bool,
}

impl FileSystems {
    /// If the walk is a `dry_run`, it has no use for the cache.
    pub(super) fn new(trusts_times: bool, dry_run: bool) -> Self {
        let started = SystemTime::now().into();
        let mapped_inodes = if dry_run { HashSet::new() } else { writably_mapped_inodes() };
        Self { known: HashMap::new(), mapped_inodes, started, trusts_times }
    }

    /// Fills in what `found`, which is at `place`, says about its file system and the cache.
    pub(super) fn judge(&mut self, place: NameAt<'_>, found: &mut WalkEntry) {
        let FileStatus { inode, mtime, ctime, .. } = found.status;
        let (file_system, times) = match self.known.get_mut(&inode.file_system) {
            Some(known) => known,
            None => {
                let Ok(new) = FileSystemType::at(place) else { return };
                self.known.entry(inode.file_system).or_insert((new, new.change_times()))
            }
        };
        if *times == ChangeTimes::Unknown && ctime > mtime {
            *times = ChangeTimes::Kept;
        }
        let shows_changes = match times {
            ChangeTimes::Kept => true,
            ChangeTimes::Unknown | ChangeTimes::NotKept => self.trusts_times,
            ChangeTimes::Meaningless => false,
        };
        found.file_system = *file_system;
        found.is_cacheable =
            shows_changes && ctime <= self.started && !self.mapped_inodes.contains(&inode.number);
    }
}
