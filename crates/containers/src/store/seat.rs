//! The local folder that holds the caches of one opening of a bucket.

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
pub(super) struct Seat {
    pub(super) folder: PathBuf,
    _lock: Box<dyn OpenFile>,
}

impl Seat {
    /// The first of the folders `ROLE-0`, `ROLE-1` and so on that is free, up to `count` of them.
    pub(super) fn take(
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

    /// The same for all that have had this folder, none of which can still be running.
    pub(super) fn id(&self, environment: &dyn Environment) -> u128 {
        let path = self.folder.join(ID_FILE);
        let kept =
            environment.files().read(&path, 0, 64).ok().and_then(|bytes| bytes.try_into().ok());
        kept.map(u128::from_le_bytes).unwrap_or_else(|| {
            // Without the file, a restart after a crash only waits for the lease.
            let id = environment.random();
            environment.files().write(&path, &id.to_le_bytes()).ok();
            id
        })
    }
}
