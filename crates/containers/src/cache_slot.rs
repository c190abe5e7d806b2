//! A cache slot: a local folder for the caches of a bucket, which one process at a time may use.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    environment::{Environment, LockKind, OpenFile, OpenMode},
    folder::lock_soon,
};

const ID_FILE: &str = "seat";

/// A folder that this process has locked.
pub(crate) struct CacheSlot {
    pub(crate) folder: PathBuf,
    _lock: Box<dyn OpenFile>,
}

impl CacheSlot {
    /// The first of the folders `ROLE-0`, `ROLE-1` and so on that is free, up to `count` of them.
    pub(crate) fn take(
        environment: &dyn Environment,
        parent: &Path,
        role: &str,
        count: usize,
    ) -> io::Result<Option<Self>> {
        let (files, kind) = (environment.files(), LockKind::Exclusive);
        for number in 0..count {
            let folder = parent.join(format!("{role}-{number}"));
            files.create_private_folders(&folder)?;
            let lock = files.open(&folder, OpenMode::Read)?;
            let is_ours =
                if count == 1 { lock_soon(environment, &*lock, kind) } else { lock.try_lock(kind) };
            if is_ours? {
                return Ok(Some(Self { folder, _lock: lock }));
            }
        }
        Ok(None)
    }

    /// The slot's random id. Every earlier process that had this slot had the same id, and none of
    /// them can still be running, since this process holds the lock.
    pub(crate) fn id(&self, environment: &dyn Environment) -> u128 {
        let path = self.folder.join(ID_FILE);
        let kept =
            environment.files().read(&path, 0, 64).ok().and_then(|bytes| bytes.try_into().ok());
        kept.map(u128::from_le_bytes).unwrap_or_else(|| {
            // If the file cannot be written, a restart after a crash just has to wait for the
            // lease.
            let id = environment.random();
            environment.files().write(&path, &id.to_le_bytes()).ok();
            id
        })
    }
}
