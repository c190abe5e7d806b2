//! The settings of a store's caches.

use std::sync::Arc;

use crate::storage::disk::{Disk, RealDisk};

/// How much memory a store may use. None of it changes what is stored, or any answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreOptions {
    /// Bytes for the tag index; 128 MiB by default. A quarter buffers new tags, and the rest holds
    /// the newest runs, at 10 bytes a tag. Raise it when look-ups wait for the disk.
    pub index_memory: usize,
    /// Bytes for sled's page cache, which sled takes as a hint; 16 MiB by default. Raise it for
    /// more than about 100,000 snapshots and containers in active use.
    pub catalog_memory: usize,
    /// Bytes for the envelopes of objects read lately; 16 MiB by default. Each takes a thousandth
    /// of its object's size, and saves two reads for each later range.
    pub envelope_memory: usize,
    /// Lets sealstore's own tests choose the disk under the objects.
    #[doc(hidden)]
    pub disk: Arc<dyn Disk>,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            index_memory: 128 << 20,
            catalog_memory: 16 << 20,
            envelope_memory: 16 << 20,
            disk: Arc::new(RealDisk),
        }
    }
}
