//! What one opening of a store may do, and the lock that gives it that right.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;

use crate::{
    Error,
    cache_slot::CacheSlot,
    environment::{Environment, FileSystem, TemporaryFolder},
    folder::{self, Lock},
    io_errors::AtPath,
    storage::INDEX_FOLDER,
};

/// What keeps other processes out of the caches, until it is dropped.
pub(crate) enum Guard {
    Folder(Lock),
    CacheSlot { _slot: CacheSlot },
    Temporary { _folder: TemporaryFolder },
}

pub(crate) struct Access {
    pub(crate) environment: Arc<dyn Environment>,
    pub(crate) files: Arc<dyn FileSystem>,
    /// The store's folder, or the local folder for the caches of a bucket.
    pub(crate) dir: PathBuf,
    pub(crate) is_bucket: bool,
    pub(crate) is_writer: bool,
    /// The device and inode that `dir` had when the store was opened.
    identity: Option<(u64, u64)>,
    guard: Mutex<Option<Guard>>,
    is_closed: AtomicBool,
}

impl Access {
    /// Access to a store in a folder. Whoever has its `lock` is its writer.
    pub(crate) fn to_folder(
        environment: Arc<dyn Environment>,
        dir: PathBuf,
        lock: Option<Lock>,
    ) -> Self {
        let files = environment.files();
        Self {
            identity: identity_of(&*files, &dir),
            environment,
            files,
            dir,
            is_bucket: false,
            is_writer: lock.is_some(),
            guard: Mutex::new(lock.map(Guard::Folder)),
            is_closed: AtomicBool::new(false),
        }
    }

    /// Access to a store in a bucket, whose caches are in `dir`.
    pub(crate) fn to_bucket(
        environment: Arc<dyn Environment>,
        dir: PathBuf,
        guard: Option<Guard>,
        is_writer: bool,
    ) -> Self {
        Self {
            files: environment.files(),
            environment,
            dir,
            is_bucket: true,
            is_writer,
            identity: None,
            guard: Mutex::new(guard),
            is_closed: AtomicBool::new(false),
        }
    }

    pub(crate) fn index_folder(&self) -> PathBuf {
        self.dir.join(INDEX_FOLDER)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Fails unless this opening may write, and is still open.
    pub(crate) fn check_writer(&self) -> Result<(), Error> {
        match (self.is_writer, self.is_closed()) {
            (true, false) => Ok(()),
            (true, true) => Err(Error::closed()),
            (false, _) => Err(Error::BadRequest("the store was opened without its lock")),
        }
    }

    /// Fails if the store's path now leads to another folder. After its disk is unmounted, all
    /// would seem lost, and a repair or a backup would write into the bare mount point.
    pub(crate) fn check_folder(&self) -> Result<(), Error> {
        if !self.is_bucket && identity_of(&*self.files, &self.dir) != self.identity {
            let cause = "it is not the folder that was opened; check that its disk is mounted";
            Err(io::Error::other(cause)).at(&self.dir)?;
        }
        Ok(())
    }

    /// Whether the file that marks the folder as a store is sound. A bucket needs none.
    pub(crate) fn has_sound_marker(&self) -> bool {
        self.is_bucket || folder::has_sound_marker(&*self.files, &self.dir)
    }

    /// Writes that file again, and says whether it could.
    pub(crate) fn mend_marker(&self) -> bool {
        match &mut *self.guard.lock() {
            Some(Guard::Folder(lock)) => lock.mend_marker(&*self.files, &self.dir).is_ok(),
            _ => false,
        }
    }

    /// See [`Lock::raise_format`]. It does not wait, since closing waits for its caller.
    pub(crate) fn raise_format(&self) -> io::Result<()> {
        match self.guard.try_lock().as_deref_mut() {
            Some(Some(Guard::Folder(lock))) => lock.raise_format(&*self.files, &self.dir),
            _ => Err(io::Error::other("its format marker is in use")).at(&self.dir),
        }
    }

    /// Marks the store closed, runs `finish`, and then gives up the lock. `finish` is told whether
    /// the store was still open. A second caller waits until the first is done.
    pub(crate) fn close<T>(&self, finish: impl FnOnce(bool) -> T) -> T {
        let mut guard = self.guard.lock();
        let finished = finish(!self.is_closed.swap(true, SeqCst));
        *guard = None;
        finished
    }
}

fn identity_of(files: &dyn FileSystem, dir: &Path) -> Option<(u64, u64)> {
    files.metadata(dir).ok().map(|found| found.identity)
}
