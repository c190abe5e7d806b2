//! The local folder that holds the caches of one opening of a bucket.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use crate::{fence, files::AtPath, folder::lock_soon};

const ID_FILE: &str = "seat";

/// A folder that this process has locked.
pub(super) struct Seat {
    pub(super) folder: PathBuf,
    lock: File,
}

impl Seat {
    /// The first of the folders `ROLE-0`, `ROLE-1` and so on that is free, up to `count` of them.
    pub(super) fn take(parent: &Path, role: &str, count: usize) -> io::Result<Option<Self>> {
        for number in 0..count {
            let folder = parent.join(format!("{role}-{number}"));
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).at(&folder)?;
            let lock = File::open(&folder).at(&folder)?;
            match if count == 1 { lock_soon(|| lock.try_lock()) } else { lock.try_lock() } {
                Ok(()) => return Ok(Some(Self { folder, lock })),
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error).at(&folder),
            }
        }
        Ok(None)
    }

    /// The same for all that have had this folder, none of which can still be running.
    pub(super) fn id(&self) -> u128 {
        let path = self.folder.join(ID_FILE);
        let kept = fs::read(&path).ok().and_then(|bytes| bytes.try_into().ok());
        kept.map(u128::from_le_bytes).unwrap_or_else(|| {
            // Without the file, a restart after a crash only waits for the lease.
            let id = fence::random_id();
            fs::write(path, id.to_le_bytes()).ok();
            id
        })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec shares the descriptor.
        let _ = self.lock.unlock();
    }
}
