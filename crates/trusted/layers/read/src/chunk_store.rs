//! The stored chunks, and how a read copes with upkeep moving them meanwhile.

use alloc::sync::Arc;
use core::sync::atomic::Ordering;

use sealstore_format::{Codecs, ErrorCode, Result, require};
use sealstore_log::Log;

use crate::table_loader::TableLoader;

/// How often a read is tried while the writer's upkeep keeps moving what it needs.
const ATTEMPTS: usize = 16;

/// All that reading chunks takes.
pub struct ChunkStore {
    /// It says which chunks exist, and where.
    pub log: Arc<Log>,
    /// It has the cache.
    pub tables: TableLoader,
    /// Shared with whoever writes frames.
    pub codecs: Codecs,
}

impl ChunkStore {
    /// Runs `read`, which upkeep may upset by moving what it reads. If so it runs once more, with
    /// the log held still, and if the catalog is still wrong then, after rebuilding that.
    pub fn retrying<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        if self.log.is_follower()
            && let Some(found) = self.behind_writer(&mut read)?
        {
            return Ok(found);
        }
        let version = self.log.directory.version();
        match read() {
            Err(error)
                if error == ErrorCode::StaleCatalog || version != self.log.directory.version() =>
            {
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

    /// Likewise for a read that goes on past damage, so that a chunk is not taken for lost that
    /// has only moved, or slipped out of the catalog, or is yet to reach it.
    pub fn retrying_past_damage<T>(
        &self,
        mut read: impl FnMut() -> Result<T>,
        has_gaps: impl Fn(&T) -> bool,
    ) -> Result<T> {
        let whole = || {
            read().and_then(|found| require(!has_gaps(&found), ErrorCode::Damaged).map(|()| found))
        };
        if self.log.is_follower()
            && let Some(found) = self.behind_writer(whole)?
        {
            return Ok(found);
        }
        self.retrying(|| {
            let (version, followed) = (self.log.directory.version(), self.log.directory.followed());
            let found = read()?;
            if has_gaps(&found) {
                require(version == self.log.directory.version(), ErrorCode::Damaged)?;
                let is_whole = self.log.directory.is_rebuilt.load(Ordering::SeqCst)
                    && followed == self.log.head().sequence;
                require(is_whole, ErrorCode::StaleCatalog)?;
            }
            Ok(found)
        })
    }

    /// Runs `read`, and again whenever it finds damage and the log then shows that chunks have
    /// moved. Nothing, if the damage has another cause.
    fn behind_writer<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<Option<T>> {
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
