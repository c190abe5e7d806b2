//! What upkeep uses of a store.

use alloc::sync::Arc;

use sealstore_log::{JobCache, Log};
use sealstore_read::ChunkStore;
use sealstore_write::{PinTable, Reduction};

/// All that upkeep uses of a store.
pub struct UpkeepContext {
    /// The truth, which upkeep reads whole and appends to.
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
}
