//! Lets a restore go on inside a long file.
//!
//! While such a file is written, it is synced now and then. After each sync its temporary name says
//! which file of which snapshot it is, and how much of it is on disk.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::thread::{self, JoinHandle};

use rustix::fs::{FileType, Mode, OFlags};
use sealstore_client::SnapshotId;

use super::create::{self, NewInode};
use super::listing::Listing;
use super::names::TEMPORARY_PREFIX;
use crate::Entry;
use crate::disk::FileStatus;

/// The least that is written between two syncs. Less than this is not worth keeping.
const CHECKPOINT_BYTES: u64 = 32 << 20;

/// What the names of one snapshot's partial files start with.
pub(super) fn snapshot_prefix(snapshot: SnapshotId) -> String {
    format!("{TEMPORARY_PREFIX}{:.16}-", snapshot.to_string())
}

/// The same for one file, if that is long enough to have checkpoints.
fn file_prefix(snapshot: SnapshotId, entry: &Entry) -> Option<String> {
    (entry.stored_len() > CHECKPOINT_BYTES).then(|| {
        let place = [&entry.content.offset.to_le_bytes(), entry.path.name()].concat();
        format!("{}{:.16}-", snapshot_prefix(snapshot), blake3::hash(&place).to_hex().as_str())
    })
}

/// The start of a file, open and locked.
pub(super) struct Partial {
    pub file: File,
    pub name: Vec<u8>,
    /// How many of the entry's stored bytes it has.
    pub len: u64,
}

impl Partial {
    pub(super) fn find(
        (dir, listing): (BorrowedFd<'_>, &Listing),
        snapshot: SnapshotId,
        entry: &Entry,
    ) -> Option<Self> {
        let prefix = file_prefix(snapshot, entry)?;
        let name = listing.starting_with(prefix.as_bytes()).last()?.clone();
        let len = u64::from_str_radix(str::from_utf8(&name[prefix.len()..]).ok()?, 16).ok()?;
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(dir, &name[..], flags, Mode::empty()).ok()?);
        let status = FileStatus::of(&file).ok()?;
        // In a shared directory, somebody else may have put a file of that name.
        let is_ours = (status.file_type, status.mode, status.names)
            == (FileType::RegularFile, 0o600, 1)
            && status.uid == rustix::process::geteuid().as_raw();
        let fits = (len..=entry.size).contains(&status.size) && len <= entry.stored_len();
        (is_ours && fits && create::try_lock(&file)).then_some(Self { file, name, len })
    }
}

/// Syncs a file while it is written, on another thread so that the writing goes on.
pub(super) struct Checkpoints {
    prefix: String,
    written: u64,
    /// How much had been written when the last sync began.
    syncing: u64,
    running: Option<JoinHandle<io::Result<()>>>,
}

impl Checkpoints {
    /// Returns `None` for a short file.
    pub(super) fn new(snapshot: SnapshotId, entry: &Entry, written: u64) -> Option<Self> {
        let prefix = file_prefix(snapshot, entry)?;
        Some(Self { prefix, written, syncing: written, running: None })
    }

    /// Call this after each write of `len` bytes.
    pub(super) fn wrote(
        &mut self,
        len: u64,
        file: &File,
        inode: &mut NewInode<'_>,
    ) -> io::Result<()> {
        self.written += len;
        if self.running.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()?;
            inode.rename(self.name(self.syncing))?;
        }
        if self.running.is_none() && self.written - self.syncing >= CHECKPOINT_BYTES {
            let (file, thread) = (file.try_clone()?, thread::Builder::new());
            self.syncing = self.written;
            self.running =
                thread.name("sealstore-sync".into()).spawn(move || file.sync_data()).ok();
        }
        Ok(())
    }

    /// Waits for the sync that is running, if there is one.
    pub(super) fn wait(&mut self) -> io::Result<()> {
        let joined = self.running.take().map_or(Ok(Ok(())), JoinHandle::join);
        joined.unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
    }

    /// Leaves what has been written for the next restore, if that is enough.
    pub(super) fn suspend(mut self, file: &File, mut inode: NewInode<'_>) {
        if self.written >= CHECKPOINT_BYTES
            && self.wait().and_then(|()| file.sync_data()).is_ok()
            && inode.rename(self.name(self.written)).is_ok()
        {
            inode.leave();
        }
    }

    fn name(&self, len: u64) -> Vec<u8> {
        format!("{}{len:016x}", self.prefix).into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;
    use crate::restore::directory::open_target;
    use crate::{Kind, TreePath};

    #[test]
    fn a_killed_restore_goes_on_from_what_its_last_finished_sync_covered() {
        let (target, snapshot) = (tempfile::tempdir().unwrap(), SnapshotId::from_bytes([1; 16]));
        let size = 3 * CHECKPOINT_BYTES;
        let entry = Entry { size, ..Entry::new(TreePath::new("image"), Kind::File, 0o644) };
        let resumes_at = || {
            let dir = open_target(target.path()).unwrap();
            let listing = Listing::read(dir.as_fd()).unwrap();
            assert_eq!(listing.names.len(), 1);
            Partial::find((dir.as_fd(), &listing), snapshot, &entry).map(|partial| partial.len)
        };
        let dir = open_target(target.path()).unwrap();
        let (mut inode, file) = NewInode::make(dir.as_fd(), create::file).unwrap();
        let mut checkpoints = Checkpoints::new(snapshot, &entry, 0).unwrap();
        let (first, second) = (CHECKPOINT_BYTES, 2 * CHECKPOINT_BYTES + 5);
        for (written, expected) in [
            (first - 1, None),
            (first, None),
            (first + 5, Some(first)),
            (second, Some(first)),
            (second + 1, Some(second)),
        ] {
            file.set_len(written).unwrap();
            checkpoints.wrote(written - checkpoints.written, &file, &mut inode).unwrap();
            while checkpoints.running.as_ref().is_some_and(|sync| !sync.is_finished()) {
                thread::yield_now();
            }
            assert_eq!(resumes_at(), expected, "after {written} bytes");
        }
    }
}
