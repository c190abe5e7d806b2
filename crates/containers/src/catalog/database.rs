//! Keeps sled's errors, panics and hangs away from the rest of the process.
//!
//! When sled cannot make the file for a large page, it forgets to end that write. Any later flush
//! waits for it for ever, while holding a lock that all databases in the process share. Dropping a
//! database flushes it. So one that has failed is never called again, and never dropped.

use std::{
    fs::{self, File, TryLockError},
    io, mem,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::{
    seal,
    tally::{Audit, Changes},
    watchdog,
};
use crate::{
    Error,
    files::{self, AtPath, if_present},
    storage::disk::{Disk, RealDisk, Space},
};

/// sled's file grows by whole segments and keeps several spare; its default is 512 KiB.
const SEGMENT_BYTES: usize = 16 << 10;
/// The file that sled locks.
const DATA_FILE: &str = "db";
/// With fewer bytes or inodes free than these, the catalog is kept elsewhere.
const MIN_FREE_BYTES: u64 = 8 << 20;
const MIN_FREE_FILES: u64 = 16;
/// A catalog up to this size is quick to audit, and to rebuild after a crash.
const SMALL_BYTES: u64 = 32 << 20;
/// sled is taken to hang if opening takes this long, and a second more for each MiB.
const TIMEOUT_TO_OPEN: Duration = Duration::from_secs(20);
const TIMEOUT_OF_CALL: Duration = Duration::from_secs(60);
const TIMEOUT_TO_KEEP: Duration = Duration::from_secs(120);
const TIMEOUT_TO_DISCARD: Duration = Duration::from_secs(2);

const FAILED: Error = Error::Damaged("the catalog has to be rebuilt");

/// Dropping it deletes its files; [`Database::close`] keeps them.
pub(super) struct Database {
    /// Absent once it has been stopped.
    db: Option<Arc<sled::Db>>,
    dir: PathBuf,
    failure: OnceLock<Failure>,
    audit: Arc<Mutex<Audit>>,
    temporary: Option<TempDir>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Failure {
    /// The files are wrong, so new ones in the same place will do.
    Damage,
    /// The disk has refused a call, or sled hangs.
    Io,
}

impl Database {
    /// Opens what is in `dir`, unless that is damaged or is better rebuilt.
    pub(super) fn open(dir: &Path, memory: usize) -> Result<Self, Error> {
        Self::resume(dir, None, memory)
    }

    /// Likewise, but opens a copy in a temporary folder, and leaves `dir` as it is.
    pub(super) fn open_copy(dir: &Path, memory: usize) -> Result<Self, Error> {
        let bytes = files::total_length(dir)?;
        require_worth_opening(seal::is_present(dir), bytes)?;
        let folder = temporary_folder(bytes)?;
        // A writer may change the files meanwhile. The seal or the audit then shows it.
        files::copy_folder(dir, folder.path())?;
        let copy = folder.path().to_owned();
        Self::resume(&copy, Some(folder), memory)
    }

    /// Replaces whatever is in `dir` with an empty database.
    pub(super) fn create(dir: &Path, memory: usize) -> Result<Self, Error> {
        wipe(dir)?;
        check_room(dir, 0)?;
        Self::start(dir, None, memory, TIMEOUT_TO_OPEN)
    }

    /// Makes an empty database in a temporary folder that has room for `bytes`.
    pub(super) fn create_temporary(bytes: u64, memory: usize) -> Result<Self, Error> {
        let folder = temporary_folder(bytes)?;
        let dir = folder.path().to_owned();
        Self::start(&dir, Some(folder), memory, TIMEOUT_TO_OPEN)
    }

    fn resume(dir: &Path, temporary: Option<TempDir>, memory: usize) -> Result<Self, Error> {
        let (was_closed, bytes) = (seal::check_and_break(dir)?, files::total_length(dir)?);
        require_worth_opening(was_closed, bytes)?;
        let timeout = TIMEOUT_TO_OPEN + Duration::from_secs(bytes >> 20);
        let database = Self::start(dir, temporary, memory, timeout)?;
        // The seal cannot show damage that was done while the catalog was open.
        if !was_closed || bytes <= SMALL_BYTES {
            while !database.audit()? {}
        }
        Ok(database)
    }

    fn start(
        dir: &Path,
        temporary: Option<TempDir>,
        memory: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        // With no timer, sled writes when a segment fills, and an idle store leaves its disk alone.
        let config = sled::Config::new()
            .path(dir)
            .temporary(temporary.is_some())
            .segment_size(SEGMENT_BYTES)
            .cache_capacity(memory.max(1 << 20) as u64)
            .flush_every_ms(None);
        let db = Some(Arc::new(contain(dir, timeout, move || config.open())?));
        let (failure, audit) = Default::default();
        Ok(Self { db, dir: dir.to_owned(), failure, audit, temporary })
    }

    /// Calls sled, unless it has ever failed. The call must do a bounded amount of work.
    pub(super) fn with<T: Send + 'static>(
        &self,
        call: impl FnOnce(&sled::Tree) -> sled::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let db = self.db.clone().filter(|_| self.failure.get().is_none()).ok_or(FAILED)?;
        contain(&self.dir, TIMEOUT_OF_CALL, move || call(&db)).inspect_err(|error| {
            let is_damage = matches!(error, Error::Damaged(_));
            self.failure.get_or_init(|| if is_damage { Failure::Damage } else { Failure::Io });
            tracing::warn!(dir = ?self.dir, %error, "the catalog failed and has to be rebuilt");
        })
    }

    /// Makes `changes` together or not at all. Nothing else may use the database meanwhile.
    pub(super) fn apply(&self, changes: Changes) -> Result<(), Error> {
        let audit = self.audit.clone();
        self.with(move |tree| audit.lock().apply(tree, changes))
    }

    /// Verifies some more entries, and says whether those were the last.
    pub(super) fn audit(&self) -> Result<bool, Error> {
        let audit = self.audit.clone();
        self.with(move |tree| audit.lock().step(tree))
    }

    pub(super) fn is_temporary(&self) -> bool {
        self.temporary.is_some()
    }

    /// Whether it has failed in a way that a new database in the same place would too.
    pub(super) fn has_io_failure(&self) -> bool {
        self.failure.get() == Some(&Failure::Io)
    }

    /// Fails if its disk is nearly full.
    pub(super) fn check_room(&self) -> io::Result<()> {
        check_room(&self.dir, 0)
    }

    /// Keeps the files for the next opening, if they are sound and not temporary.
    pub(super) fn close(mut self) -> Result<(), Error> {
        match self.db.take_if(|_| self.failure.get().is_none() && self.temporary.is_none()) {
            Some(db) => {
                stop(db, &self.dir, TIMEOUT_TO_KEEP)?;
                Ok(seal::write(&self.dir)?)
            }
            None => Ok(()),
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let Some(db) = self.db.take() else { return };
        if self.failure.get().is_some() {
            mem::forget(db);
            // It keeps this file open, so deleting alone would free no space.
            File::options().write(true).truncate(true).open(self.dir.join(DATA_FILE)).ok();
        } else {
            stop(db, &self.dir, TIMEOUT_TO_DISCARD).ok();
        }
        wipe(&self.dir).ok();
    }
}

fn require_worth_opening(was_closed: bool, bytes: u64) -> io::Result<()> {
    if was_closed || bytes > SMALL_BYTES {
        Ok(())
    } else {
        Err(io::Error::other("it was not closed"))
    }
}

fn stop(db: Arc<sled::Db>, dir: &Path, timeout: Duration) -> Result<(), Error> {
    let data_file = dir.join(DATA_FILE);
    contain(dir, timeout, move || {
        if let Err(error) = db.flush() {
            mem::forget(db);
            return Err(error);
        }
        // Its `flush` is no fsync, but its destructor is, and panics if that fails.
        drop(db);
        Ok(wait_for_release(&data_file)?)
    })
}

/// Fails unless the disk has room for `bytes` and some more. sled cannot even be read once a
/// write has failed, and restores need the catalog.
pub(super) fn check_room(dir: &Path, bytes: u64) -> io::Result<()> {
    let Some(folder) = dir.ancestors().find(|folder| folder.exists()) else { return Ok(()) };
    // Some file systems report no sizes at all.
    let is_short = |space: Option<Space>, needed| {
        space.is_some_and(|space| space.size > 0 && space.free < needed)
    };
    if is_short(RealDisk.space(folder), MIN_FREE_BYTES.saturating_add(bytes))
        || is_short(RealDisk.inodes(folder), MIN_FREE_FILES)
    {
        return Err(io::ErrorKind::StorageFull.into()).at(dir);
    }
    Ok(())
}

fn temporary_folder(bytes: u64) -> io::Result<TempDir> {
    check_room(&std::env::temp_dir(), bytes)?;
    files::private_folder()
}

/// sled's threads may write for a moment after it is dropped. Its lock goes with the last of them.
fn wait_for_release(path: &Path) -> io::Result<()> {
    let Some(file) = if_present(File::options().write(true).open(path)).at(path)? else {
        return Ok(());
    };
    for _ in 0..20_000 {
        match file.try_lock() {
            Ok(()) => return file.unlock().at(path),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(250)),
            Err(TryLockError::Error(error)) => return Err(error).at(path),
        }
    }
    Err(io::Error::other("sled does not release its file")).at(path)
}

/// The one way into sled.
fn contain<T: Send + 'static>(
    dir: &Path,
    timeout: Duration,
    call: impl FnOnce() -> sled::Result<T> + Send + 'static,
) -> Result<T, Error> {
    match watchdog::run(timeout, call).at(dir)? {
        Some(Ok(value)) => Ok(value),
        Some(Err(sled::Error::Io(error))) => Ok(Err(error).at(dir)?),
        Some(Err(_)) | None => Err(FAILED),
    }
}

fn wipe(dir: &Path) -> io::Result<()> {
    if dir.is_file() {
        return files::remove_file(dir).map(drop);
    }
    if_present(fs::remove_dir_all(dir)).at(dir).map(drop)
}
