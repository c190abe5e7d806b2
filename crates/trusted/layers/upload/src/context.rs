//! What the uploads of one store share.

use alloc::sync::Arc;

use sealstore_format::Result;
use sealstore_log::{JobCache, Log, Permissions};
use sealstore_proto::internal::{AuditEvent, Counters, DeltaMode};
use sealstore_read::ChunkStore;
use sealstore_write::{PinTable, Reduction};
use spin::{Mutex, MutexGuard};

use crate::epochs::Epochs;

/// The host's choices for uploads.
#[derive(Clone, Copy)]
pub struct UploadSettings {
    /// How many of the most frequent chunks are deduplicated inside the core.
    pub frequent_chunks: usize,
    /// When bases are worth reading.
    pub delta_mode: DeltaMode,
    /// The containers that an upload may read for each of its chunks.
    pub locality_threshold: f64,
    /// Past this many bytes of deferred chunks, no more are deferred.
    pub backlog_bytes: u64,
}

/// All that an upload uses of a store.
pub struct UploadContext {
    pub(crate) log: Arc<Log>,
    pub(crate) chunks: Arc<ChunkStore>,
    pub(crate) pins: Arc<PinTable>,
    pub(crate) jobs: Arc<JobCache>,
    pub(crate) reduction: Reduction,
    pub(crate) settings: UploadSettings,
    /// The counts of the privacy scheme.
    pub epochs: Epochs,
    counters: Mutex<Counters>,
}

impl UploadContext {
    /// A context in which nothing has been uploaded yet.
    pub fn new(
        chunks: &Arc<ChunkStore>,
        pins: &Arc<PinTable>,
        jobs: &Arc<JobCache>,
        reduction: Reduction,
        settings: UploadSettings,
    ) -> Self {
        let (chunks, pins, jobs) = (chunks.clone(), pins.clone(), jobs.clone());
        let (log, counters) = (chunks.log.clone(), Mutex::default());
        let epochs = Epochs::new(log.clone(), settings.frequent_chunks);
        Self { log, chunks, pins, jobs, reduction, settings, epochs, counters }
    }

    /// The chunks, duplicates and bytes that uploads have brought since the core started.
    pub fn counters(&self) -> MutexGuard<'_, Counters> {
        self.counters.lock()
    }
}

/// The client of an upload, at the moment of one job.
pub trait Uploader {
    /// What it may do now. Each call asks the policy again, so a revocation ends the upload.
    fn access(&self) -> Result<Permissions>;
    /// The time by the host's clock.
    fn now(&self) -> i64;
    /// Adds what it has done to the audit log.
    fn record(&self, event: AuditEvent);
}
