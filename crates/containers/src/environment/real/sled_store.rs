//! sled as a key-value store, with its panics and hangs kept away from the rest of the process.
//!
//! When sled cannot make the file for a large page, it forgets to end that write. Any later flush
//! waits for it for ever, while holding a lock that all databases in the process share. Dropping a
//! database flushes it. So a database that has failed is never called again, and never dropped.

use std::{
    fs::File,
    io, mem,
    ops::Bound,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use bytes::Bytes;

use super::{RealDisk, watchdog};
use crate::{
    environment::{Changes, FileSystem, KeyValue, KeyValueError, LockKind, OpenMode},
    io_errors::{AtPath, if_present},
};

/// sled's file grows by whole segments and keeps several unused. Its default is 512 KiB.
const SEGMENT_BYTES: usize = 16 << 10;
/// The file that sled locks.
const DATA_FILE: &str = "db";
/// Opening may take this long, and a second more for each MiB of files.
const TIMEOUT_TO_OPEN: Duration = Duration::from_secs(20);
const TIMEOUT_OF_CALL: Duration = Duration::from_secs(60);
const TIMEOUT_TO_CLOSE: Duration = Duration::from_secs(120);
const TIMEOUT_TO_DISCARD: Duration = Duration::from_secs(2);

pub(super) struct SledStore {
    db: Arc<sled::Db>,
    dir: PathBuf,
}

impl SledStore {
    pub(super) fn open(
        dir: &Path,
        cache_bytes: usize,
        is_temporary: bool,
    ) -> Result<Self, KeyValueError> {
        let bytes = <dyn FileSystem>::total_length(&RealDisk, dir).map_err(KeyValueError::Io)?;
        // With no timer, sled writes when a segment fills, and an idle store leaves its disk alone.
        let config = sled::Config::new()
            .path(dir)
            .temporary(is_temporary)
            .segment_size(SEGMENT_BYTES)
            .cache_capacity(cache_bytes.max(1 << 20) as u64)
            .flush_every_ms(None);
        let timeout = TIMEOUT_TO_OPEN + Duration::from_secs(bytes >> 20);
        let db = guarded(dir, timeout, move || config.open())?;
        Ok(Self { db: Arc::new(db), dir: dir.to_owned() })
    }

    /// The call must do a bounded amount of work, or the timeout would cut it short.
    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&sled::Tree) -> sled::Result<T> + Send + 'static,
    ) -> Result<T, KeyValueError> {
        let db = self.db.clone();
        guarded(&self.dir, TIMEOUT_OF_CALL, move || call(&db))
    }

    fn stop(self, timeout: Duration) -> Result<(), KeyValueError> {
        let (db, data_file) = (self.db, self.dir.join(DATA_FILE));
        guarded(&self.dir, timeout, move || {
            if let Err(error) = db.flush() {
                mem::forget(db);
                return Err(error);
            }
            // sled's `flush` does not sync the file. Its destructor does, and panics if that fails.
            drop(db);
            Ok(wait_for_release(&data_file)?)
        })
    }
}

impl KeyValue for SledStore {
    fn get(&self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Bytes>>, KeyValueError> {
        self.call(move |tree| {
            keys.iter().map(|key| Ok(tree.get(key)?.map(Bytes::from_owner))).collect()
        })
    }

    fn range(
        &self,
        start: Vec<u8>,
        end: Option<Vec<u8>>,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>, KeyValueError> {
        let keys = (Bound::Included(start), end.map_or(Bound::Unbounded, Bound::Excluded));
        self.call(move |tree| {
            let entries = tree.range(keys).take(limit);
            entries
                .map(|it| it.map(|(key, value)| (key.to_vec(), Bytes::from_owner(value))))
                .collect()
        })
    }

    fn apply(&self, changes: Changes) -> Result<(), KeyValueError> {
        let mut batch = sled::Batch::default();
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(key, &value[..]),
                None => batch.remove(key),
            }
        }
        self.call(move |tree| tree.apply_batch(batch))
    }

    fn close(self: Box<Self>) -> Result<(), KeyValueError> {
        self.stop(TIMEOUT_TO_CLOSE)
    }

    fn discard(self: Box<Self>) {
        self.stop(TIMEOUT_TO_DISCARD).ok();
    }

    fn abandon(self: Box<Self>) {
        mem::forget(self.db);
        // sled keeps this file open, so deleting it would free no space.
        File::options().write(true).truncate(true).open(self.dir.join(DATA_FILE)).ok();
    }
}

/// sled's threads may write for a moment after it is dropped. Its lock goes with the last of them.
fn wait_for_release(path: &Path) -> io::Result<()> {
    let Some(file) = if_present(RealDisk.open(path, OpenMode::Update))? else { return Ok(()) };
    for _ in 0..20_000 {
        if file.try_lock(LockKind::Exclusive)? {
            return Ok(());
        }
        thread::sleep(Duration::from_micros(250));
    }
    Err(io::Error::other("sled does not release its file")).at(path)
}

/// Every call into sled goes through here, which turns a hang or a panic into an error.
fn guarded<T: Send + 'static>(
    dir: &Path,
    timeout: Duration,
    call: impl FnOnce() -> sled::Result<T> + Send + 'static,
) -> Result<T, KeyValueError> {
    match watchdog::run(timeout, call).at(dir).map_err(KeyValueError::Io)? {
        Some(Ok(value)) => Ok(value),
        Some(Err(sled::Error::Io(error))) => Err(error).at(dir).map_err(KeyValueError::Io),
        Some(Err(_)) | None => Err(KeyValueError::Damaged),
    }
}
