//! The stored chunks, and how a read copes with upkeep moving them meanwhile.

use alloc::sync::Arc;

use sealstore_format::{Codecs, ErrorCode, Result, require};
use sealstore_log::Log;

use crate::table_loader::TableLoader;

/// How often a read is tried while the writer's upkeep keeps moving what it needs.
const ATTEMPTS: usize = 16;

/// All that reading chunks takes.
pub struct ChunkStore {
    /// The log, which says which chunks exist, and where.
    pub log: Arc<Log>,
    /// The source of tables, which has the cache.
    pub tables: TableLoader,
    /// The compressors, which are shared with whoever writes frames.
    pub codecs: Codecs,
}

impl ChunkStore {
    /// Runs `read`, which upkeep may upset by moving what it reads. If so it runs once more, with
    /// the log held still, and if the catalog is still wrong then, after rebuilding that.
    pub fn retrying<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        if self.log.is_follower()
            && let Some(found) = self.retrying_as_follower(&mut read)?
        {
            return Ok(found);
        }
        let version = self.log.directory.version();
        let has_moved = || version != self.log.directory.version();
        match read() {
            Err(error) if error == ErrorCode::StaleCatalog || has_moved() => {
                let writer = self.log.writer();
                writer.follow()?;
                match read() {
                    Err(ErrorCode::StaleCatalog) => writer.rebuild_catalog().and_then(|()| read()),
                    outcome => outcome,
                }
            }
            outcome => outcome,
        }
    }

    /// Like [`ChunkStore::retrying`], for a read that reports damage as gaps. A chunk must not
    /// count as lost if it has only moved, or is missing from the catalog.
    pub fn retrying_past_damage<T>(
        &self,
        mut read: impl FnMut() -> Result<T>,
        has_gaps: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let whole = || {
            read().and_then(|found| require(!has_gaps(&found), ErrorCode::Damaged).map(|()| found))
        };
        if self.log.is_follower()
            && let Some(found) = self.retrying_as_follower(whole)?
        {
            return Ok(found);
        }
        let directory = &self.log.directory;
        self.retrying(|| {
            let (version, followed) = (directory.version(), directory.followed());
            let found = read()?;
            if has_gaps(&found) {
                require(version == directory.version(), ErrorCode::Damaged)?;
                let is_whole = directory.is_rebuilt() && followed == self.log.head().sequence;
                require(is_whole, ErrorCode::StaleCatalog)?;
            }
            Ok(found)
        })
    }

    /// Runs `read` in a follower, and again whenever it finds damage and the log then shows that
    /// chunks have moved. Returns `None` if the damage has another cause.
    fn retrying_as_follower<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<Option<T>> {
        for _ in 0..ATTEMPTS {
            let version = self.log.directory.version();
            match read() {
                Err(ErrorCode::Damaged | ErrorCode::StaleCatalog) => self.log.writer().refresh()?,
                outcome => return outcome.map(Some),
            }
            if self.log.directory.version() == version {
                break;
            }
        }
        Ok(None)
    }
}
