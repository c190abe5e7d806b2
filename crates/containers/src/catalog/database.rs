//! A key-value store in a folder. It is checked before it is trusted, and given up once it fails.

use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{OLDER_FOLDER, checksum, sum::SumCheck};
use crate::{
    Error,
    environment::{
        Changes, Environment, FileSystem, KeyValue, KeyValueError, TemporaryFolder, disk::Space,
    },
    io_errors::{AtPath, if_present},
};

/// With fewer bytes or inodes free than these, the catalog is kept elsewhere.
const MIN_FREE_BYTES: u64 = 8 << 20;
const MIN_FREE_FILES: u64 = 16;
/// A catalog up to this size is quick to verify, and to rebuild after a crash.
const SMALL_BYTES: u64 = 32 << 20;

pub(super) const FAILED: Error = Error::Damaged("the catalog has to be rebuilt");

/// Opens and creates databases.
pub(super) struct Databases {
    pub(super) environment: Arc<dyn Environment>,
    /// The memory that each database may use.
    pub(super) memory: usize,
}

impl Databases {
    /// Opens what is in `dir`, unless that is damaged or is better rebuilt.
    pub(super) fn open(&self, dir: &Path) -> Result<Database, Error> {
        self.resume(dir, None)
    }

    /// Like [`open`](Self::open), but opens a copy in a temporary folder and leaves `dir` as it is.
    pub(super) fn open_copy(&self, dir: &Path) -> Result<Database, Error> {
        let files = self.environment.files();
        let bytes = length_of(&*files, dir)?;
        require_worth_opening(checksum::is_present(&*files, dir), bytes)?;
        let folder = self.temporary_folder(bytes)?;
        // A writer may change the files meanwhile. The checksum or the sum of entries then shows
        // it.
        files.copy_folder(dir, &folder.path, OLDER_FOLDER)?;
        self.resume(&folder.path.clone(), Some(folder))
    }

    /// Replaces whatever is in `dir` with an empty database.
    pub(super) fn create(&self, dir: &Path) -> Result<Database, Error> {
        wipe(&*self.environment.files(), dir)?;
        self.check_room(dir)?;
        self.start(dir, None)
    }

    /// Makes an empty database in a temporary folder that has room for `bytes`.
    pub(super) fn create_temporary(&self, bytes: u64) -> Result<Database, Error> {
        let folder = self.temporary_folder(bytes)?;
        self.start(&folder.path.clone(), Some(folder))
    }

    /// Fails if the disk of `dir` is nearly full.
    pub(super) fn check_room(&self, dir: &Path) -> io::Result<()> {
        check_room(&*self.environment.files(), dir, 0)
    }

    fn resume(&self, dir: &Path, temporary: Option<TemporaryFolder>) -> Result<Database, Error> {
        let files = self.environment.files();
        let was_closed = checksum::check_and_remove(&*files, dir)?;
        let bytes = length_of(&*files, dir)?;
        require_worth_opening(was_closed, bytes)?;
        let database = self.start(dir, temporary)?;
        // The checksum cannot show damage that was done while the catalog was open.
        if !was_closed || bytes <= SMALL_BYTES {
            while !database.verify_some()? {}
        }
        Ok(database)
    }

    fn start(&self, dir: &Path, temporary: Option<TemporaryFolder>) -> Result<Database, Error> {
        let store = self.environment.open_key_value(dir, self.memory, temporary.is_some());
        Ok(Database {
            store: Some(store.map_err(into_error)?),
            files: self.environment.files(),
            dir: dir.to_owned(),
            failure: OnceLock::new(),
            sum: Mutex::default(),
            temporary,
        })
    }

    fn temporary_folder(&self, bytes: u64) -> io::Result<TemporaryFolder> {
        let files = self.environment.files();
        check_room(&*files, &files.temporary_root(), bytes)?;
        TemporaryFolder::create(files)
    }
}

/// An open database. Dropping it deletes its files, and [`Database::close`] keeps them.
pub(super) struct Database {
    /// It is absent once the database has been closed.
    store: Option<Box<dyn KeyValue>>,
    files: Arc<dyn FileSystem>,
    dir: PathBuf,
    failure: OnceLock<Failure>,
    sum: Mutex<SumCheck>,
    temporary: Option<TemporaryFolder>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Failure {
    /// The files are wrong, so new ones in the same place will do.
    Damage,
    /// The disk has refused a call, or the store hangs.
    Io,
}

impl Database {
    /// The value of each key that has one.
    pub(super) fn get(&self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Bytes>>, Error> {
        self.call(|store| store.get(keys))
    }

    /// The first `limit` entries whose keys are in a range.
    pub(super) fn range(
        &self,
        keys: Range<Vec<u8>>,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>, Error> {
        self.call(|store| {
            let entries = store.range(keys.start.clone(), Some(keys.end), limit)?;
            // A damaged store that returns earlier keys could make a scan go on for ever.
            let is_in_order = entries.iter().all(|(key, _)| *key >= keys.start);
            if is_in_order { Ok(entries) } else { Err(KeyValueError::Damaged) }
        })
    }

    /// Makes `changes` together or not at all. Nothing else may use the database meanwhile.
    pub(super) fn apply(&self, changes: Changes) -> Result<(), Error> {
        self.call(|store| self.sum.lock().apply(store, changes))
    }

    /// Verifies some more entries, and says whether those were the last.
    pub(super) fn verify_some(&self) -> Result<bool, Error> {
        self.call(|store| self.sum.lock().step(store))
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
        check_room(&*self.files, &self.dir, 0)
    }

    /// Keeps the files for the next opening, if they are sound and not temporary.
    pub(super) fn close(mut self) -> Result<(), Error> {
        match self.store.take_if(|_| self.failure.get().is_none() && self.temporary.is_none()) {
            Some(store) => {
                store.close().map_err(into_error)?;
                Ok(checksum::write(&*self.files, &self.dir)?)
            }
            None => Ok(()),
        }
    }

    /// Calls the store, unless it has ever failed.
    fn call<T>(
        &self,
        call: impl FnOnce(&dyn KeyValue) -> Result<T, KeyValueError>,
    ) -> Result<T, Error> {
        let store = self.store.as_deref().filter(|_| self.failure.get().is_none()).ok_or(FAILED)?;
        call(store).map_err(into_error).inspect_err(|error| {
            let is_damage = matches!(error, Error::Damaged(_));
            self.failure.get_or_init(|| if is_damage { Failure::Damage } else { Failure::Io });
            tracing::warn!(dir = %self.dir.display(), %error, "the catalog failed and has to be rebuilt");
        })
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let Some(store) = self.store.take() else { return };
        match self.failure.get() {
            Some(_) => store.abandon(),
            None => store.discard(),
        }
        wipe(&*self.files, &self.dir).ok();
    }
}

fn into_error(error: KeyValueError) -> Error {
    match error {
        KeyValueError::Damaged => FAILED,
        KeyValueError::Io(error) => error.into(),
    }
}

/// After a crash, a small catalog is rebuilt from the log, which is safer than recovering it.
fn require_worth_opening(was_closed: bool, bytes: u64) -> io::Result<()> {
    if was_closed || bytes > SMALL_BYTES {
        Ok(())
    } else {
        Err(io::Error::other("it was not closed"))
    }
}

/// Fails unless the disk has room for `bytes` and some more. sled cannot even be read once a
/// write has failed, and restores need the catalog.
fn check_room(files: &dyn FileSystem, dir: &Path, bytes: u64) -> io::Result<()> {
    let Some(folder) = dir.ancestors().find(|folder| files.exists(folder)) else { return Ok(()) };
    // Some file systems report no sizes at all.
    let is_short = |space: Option<Space>, needed| {
        space.is_some_and(|space| space.size > 0 && space.free < needed)
    };
    if is_short(files.space(folder), MIN_FREE_BYTES.saturating_add(bytes))
        || is_short(files.inodes(folder), MIN_FREE_FILES)
    {
        return Err(io::ErrorKind::StorageFull.into()).at(dir);
    }
    Ok(())
}

fn wipe(files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
    if files.is_file(dir) {
        return files.remove_if_present(dir).map(drop);
    }
    if !files.exists(&dir.join(OLDER_FOLDER)) {
        return if_present(files.remove_tree(dir)).map(drop);
    }
    own_paths(files, dir)?.iter().try_for_each(|path| match files.is_file(path) {
        true => files.remove_if_present(path).map(drop),
        false => if_present(files.remove_tree(path)).map(drop),
    })
}

/// The lengths of a database's files.
pub(super) fn length_of(files: &dyn FileSystem, dir: &Path) -> io::Result<u64> {
    own_paths(files, dir)?.iter().try_fold(0u64, |total, path| {
        Ok(total.saturating_add(match if_present(files.link_metadata(path))? {
            Some(found) if found.is_folder => files.total_length(path)?,
            found => found.map_or(0, |it| it.length),
        }))
    })
}

/// What is in `dir`, apart from the catalog's lower layer.
fn own_paths(files: &dyn FileSystem, dir: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = files.list(dir)?.collect::<io::Result<Vec<_>>>()?.into_iter();
    Ok(entries.filter(|it| it.name != OLDER_FOLDER).map(|it| dir.join(it.name)).collect())
}
