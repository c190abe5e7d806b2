//! What upkeep uses of a store.

use alloc::sync::Arc;
use core::sync::atomic::AtomicBool;

use sealstore_log::{JobCache, Log};
use sealstore_read::ChunkStore;
use sealstore_write::{PinTable, Reduction};

use crate::side_work::SideWork;

/// All that upkeep uses of a store.
pub struct UpkeepContext {
    /// The truth, which upkeep reads and appends to.
    pub log: Arc<Log>,
    /// The chunks that it moves.
    pub chunks: Arc<ChunkStore>,
    /// What running uploads rely on.
    pub pins: Arc<PinTable>,
    /// The tenants' jobs, which a purge must not make look new.
    pub jobs: Arc<JobCache>,
    /// How frames and deltas are made.
    pub reduction: Reduction,
    /// The level for the frames that upkeep lays out anew.
    pub zstd_level: i32,
    /// The budget of one run.
    pub memory_bytes: usize,
    /// What other threads can do for the present run.
    pub side_work: SideWork,
    /// See [`UpkeepScheduler::is_gc_behind`](crate::UpkeepScheduler::is_gc_behind).
    pub is_gc_behind: AtomicBool,
}

impl UpkeepContext {
    /// The part of the budget that is for the ledger.
    pub(crate) fn ledger_bytes(&self) -> usize {
        self.memory_bytes / 4 * 3
    }
}
