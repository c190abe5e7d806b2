//! Keeps sled's errors, panics and background threads away from the rest of the process.

use std::{
    fs::{self, File, TryLockError},
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::{
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tempfile::TempDir;

use super::{
    seal,
    tally::{Audit, Changes},
};
use crate::{
    Error,
    files::{self, AtPath, if_present},
};

/// sled's file grows by whole segments and keeps several spare; its default is 512 KiB.
const SEGMENT_BYTES: usize = 16 << 10;
/// The file that sled locks.
const DATA_FILE: &str = "db";
/// With fewer bytes free than this, the catalog is kept elsewhere.
const MIN_ROOM: u64 = 8 << 20;
/// A catalog up to this size is quick to audit, and to rebuild after a crash.
const SMALL_BYTES: u64 = 32 << 20;
/// sled is taken to hang if opening takes this long, and a second more for each MiB.
const PATIENCE_TO_OPEN: Duration = Duration::from_secs(20);
const PATIENCE_TO_KEEP: Duration = Duration::from_secs(120);
const PATIENCE_TO_DISCARD: Duration = Duration::from_secs(2);

pub(super) const FAILED: Error = Error::Damaged("the catalog has to be rebuilt");

pub(super) struct Database {
    db: sled::Db,
    dir: PathBuf,
    failed: AtomicBool,
    audit: Mutex<Audit>,
    stand_in: Option<TempDir>,
}

impl Database {
    /// Opens what is in `dir`, or else starts anew.
    pub(super) fn open(dir: &Path, memory: usize) -> Result<Self, Error> {
        if let Err(cause) = check_room(dir) {
            return Self::stand_in(&cause.into(), memory);
        }
        if dir.exists() {
            match Self::resume(dir, memory) {
                Ok(database) => return Ok(database),
                Err(error) => tracing::info!(?dir, %error, "the catalog will be rebuilt"),
            }
        }
        Self::create(dir, memory)
    }

    fn resume(dir: &Path, memory: usize) -> Result<Self, Error> {
        let (was_closed, bytes) = (seal::check_and_break(dir)?, files::total_length(dir)?);
        if !was_closed && bytes <= SMALL_BYTES {
            return Err(io::Error::other("it was not closed").into());
        }
        // The seal cannot show damage that was done while the catalog was open.
        let audits = !was_closed || bytes <= SMALL_BYTES;
        let ((sender, outcome), owned_dir) = (mpsc::channel(), dir.to_owned());
        thread::Builder::new().name("catalog-open".into()).spawn(move || {
            let opened = start(&owned_dir, memory).and_then(|database| {
                loop {
                    match if audits { database.audit() } else { Ok(true) } {
                        Ok(false) => {}
                        Ok(true) => return Ok(database),
                        Err(error) => {
                            database.abandon();
                            return Err(error);
                        }
                    }
                }
            });
            let _ = sender.send(opened);
        })?;
        let patience = PATIENCE_TO_OPEN + Duration::from_secs(bytes >> 20);
        outcome.recv_timeout(patience).map_err(|_| io::Error::other("sled does not open it"))?
    }

    /// Replaces whatever is in `dir` with an empty database.
    pub(super) fn create(dir: &Path, memory: usize) -> Result<Self, Error> {
        // Measured before wiping: if the old database filled the disk, so would the new one.
        let room = check_room(dir);
        let ready = wipe(dir).and(room).map_err(Error::from);
        ready.and_then(|()| start(dir, memory)).or_else(|cause| Self::stand_in(&cause, memory))
    }

    fn stand_in(cause: &Error, memory: usize) -> Result<Self, Error> {
        tracing::warn!(%cause, "keeping the catalog in a temporary folder");
        let folder = files::private_folder()?;
        let database = start(folder.path(), memory)?;
        Ok(Self { stand_in: Some(folder), ..database })
    }

    /// Calls sled, unless it has ever failed: its state is then unknown.
    pub(super) fn with<T>(
        &self,
        call: impl FnOnce(&sled::Tree) -> sled::Result<T>,
    ) -> Result<T, Error> {
        if self.failed.load(Ordering::SeqCst) {
            return Err(FAILED);
        }
        contain(&self.dir, || call(&self.db)).inspect_err(|error| {
            self.failed.store(true, Ordering::SeqCst);
            tracing::warn!(dir = ?self.dir, %error, "the catalog failed and has to be rebuilt");
        })
    }

    /// Makes `changes` together or not at all. Nothing else may use the database meanwhile.
    pub(super) fn apply(&self, changes: Changes) -> Result<(), Error> {
        self.with(|tree| self.audit.lock().apply(tree, changes))
    }

    /// Verifies some more entries, and says whether those were the last.
    pub(super) fn audit(&self) -> Result<bool, Error> {
        self.with(|tree| self.audit.lock().step(tree))
    }

    pub(super) fn close(self) -> Result<(), Error> {
        let Self { db, dir, failed, stand_in, .. } = self;
        if failed.into_inner() || stand_in.is_some() {
            let _ = stop(db, &dir, PATIENCE_TO_DISCARD);
            return Ok(wipe(&dir)?);
        }
        stop(db, &dir, PATIENCE_TO_KEEP)?;
        Ok(seal::write(&dir)?)
    }

    /// Stops a database whose files are about to be deleted.
    pub(super) fn abandon(self) {
        let _ = stop(self.db, &self.dir, PATIENCE_TO_DISCARD);
    }
}

fn start(dir: &Path, memory: usize) -> Result<Database, Error> {
    // With no timer, sled writes when a segment fills, and an idle store leaves its disk alone.
    let config = sled::Config::new()
        .path(dir)
        .segment_size(SEGMENT_BYTES)
        .cache_capacity(memory.max(1 << 20) as u64)
        .flush_every_ms(None);
    let db = contain(dir, || config.open())?;
    let (failed, audit) = Default::default();
    Ok(Database { db, dir: dir.to_owned(), failed, audit, stand_in: None })
}

/// Stops sled on a thread of its own, so that a database in a bad state cannot stall its caller.
fn stop(db: sled::Db, dir: &Path, patience: Duration) -> Result<(), Error> {
    let (sender, outcome) = mpsc::channel();
    let owned_dir = dir.to_owned();
    thread::Builder::new().name("catalog-close".into()).spawn(move || {
        let dir = &owned_dir;
        let flushed = contain(dir, || db.flush());
        // Its `flush` is no fsync, but its destructor is, and panics if that fails.
        let dropped = contain(dir, || {
            drop(db);
            Ok(())
        });
        let released = wait_for_release(&dir.join(DATA_FILE)).map_err(Error::from);
        let _ = sender.send(flushed.and(dropped).and(released));
    })?;
    outcome.recv_timeout(patience).map_err(|_| io::Error::other("sled does not stop")).at(dir)?
}

/// Fails if the disk is nearly full. sled cannot even be read once a write has failed, and
/// restores need the catalog.
fn check_room(dir: &Path) -> io::Result<()> {
    match dir.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok()) {
        // Some file systems report no sizes at all.
        Some(disk)
            if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_ROOM =>
        {
            Err(io::ErrorKind::StorageFull.into()).at(dir)
        }
        _ => Ok(()),
    }
}

/// sled's threads may write for a moment after it is dropped. Its lock goes with the last of them.
fn wait_for_release(path: &Path) -> io::Result<()> {
    let file = File::options().write(true).open(path).at(path)?;
    for _ in 0..20_000 {
        match file.try_lock() {
            Ok(()) => return file.unlock().at(path),
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_micros(250)),
            Err(TryLockError::Error(error)) => return Err(error).at(path),
        }
    }
    Err(io::Error::other("sled does not release its file")).at(path)
}

fn contain<T>(dir: &Path, call: impl FnOnce() -> sled::Result<T>) -> Result<T, Error> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(sled::Error::Io(error))) => Ok(Err(error).at(dir)?),
        Ok(Err(_)) | Err(_) => Err(FAILED),
    }
}

fn wipe(dir: &Path) -> io::Result<()> {
    if dir.is_file() {
        return files::remove_file(dir).map(drop);
    }
    if_present(fs::remove_dir_all(dir)).at(dir).map(drop)
}
