//! An open store: the layers, put together.

use alloc::sync::Arc;

use sealstore_boundary::Host;
use sealstore_format::{Codecs, Result};
use sealstore_keys::Keys;
use sealstore_log::{JobCache, Log};

use sealstore_read::{Cache, ChunkStore, TableLoader};
use sealstore_upkeep::{UpkeepContext, UpkeepScheduler};
use sealstore_upload::UploadContext;
use sealstore_write::PinTable;

use crate::settings::Settings;

/// What all sessions share.
pub(crate) struct Store {
    pub(crate) log: Arc<Log>,
    pub(crate) jobs: Arc<JobCache>,
    pub(crate) chunks: Arc<ChunkStore>,
    pub(crate) uploads: Arc<UploadContext>,
    pub(crate) upkeep: UpkeepScheduler,
}

impl Store {
    pub(crate) fn open(
        host: &Host,
        settings: &Settings,
        keys: Keys,
        anchor: &[u8],
    ) -> Result<Arc<Self>> {
        let cache = Arc::new(Cache::new(settings.cache_bytes));
        let tables = TableLoader { host: host.clone(), is_remote: settings.is_remote, cache };
        let log = Arc::new(Log::open(host, keys, anchor, settings.log, Arc::new(tables.clone()))?);
        let jobs = Arc::new(JobCache::new(log.clone()));
        let chunks = Arc::new(ChunkStore { log: log.clone(), tables, codecs: Codecs::default() });
        let (pins, mut reduction) = (Arc::new(PinTable::new(log.clone())), settings.reduction);
        // Ciphertext resembles no other ciphertext.
        if log.is_client_encrypted() {
            reduction.delta_depth = 0;
        }
        let uploads = UploadContext::new(&chunks, &pins, &jobs, reduction, settings.uploads);
        let upkeep = UpkeepScheduler::new(UpkeepContext {
            log: log.clone(),
            chunks: chunks.clone(),
            pins,
            jobs: jobs.clone(),
            reduction,
            zstd_level: settings.upkeep_zstd_level,
            memory_bytes: settings.upkeep_bytes,
            side_work: Default::default(),
            is_gc_behind: Default::default(),
        });
        Ok(Arc::new(Self { log, jobs, chunks, uploads: Arc::new(uploads), upkeep }))
    }
}
