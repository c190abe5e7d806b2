//! The settings of a store.

use std::sync::Arc;

use crate::{
    Striping, envelope,
    storage::disk::{Disk, RealDisk},
};

/// How much memory a store may use, and how much redundancy it writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreOptions {
    /// Bytes for the tag index; 128 MiB by default. A quarter buffers new tags, and the rest holds
    /// the newest runs, at 10 bytes a tag. Raise it when look-ups wait for the disk.
    pub index_memory: usize,
    /// Bytes for sled's page cache, which sled takes as a hint; 16 MiB by default. Raise it for
    /// more than about 100,000 snapshots and containers in active use.
    pub catalog_memory: usize,
    /// Bytes for the headers of objects read lately; 4 MiB by default. Each takes about 200, and
    /// saves a read for each later range.
    pub envelope_memory: usize,
    /// Lets sealstore's own tests choose the disk under the objects.
    #[doc(hidden)]
    pub disk: Arc<dyn Disk>,
    /// The parity inside new objects, as a share of their size; 2 by default. An object survives
    /// the loss of that share of its sectors, and of at least one. 0 writes none.
    pub parity_percent: u8,
    /// Changes how containers are striped, for this and all later openings. By default the store
    /// keeps its setting, and a new one has no stripes.
    pub striping: Option<Striping>,
}

impl StoreOptions {
    /// More [`parity_percent`](Self::parity_percent) than this counts as this.
    pub const MAX_PARITY_PERCENT: u8 = envelope::MAX_PARITY_PERCENT;
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            index_memory: 128 << 20,
            catalog_memory: 16 << 20,
            envelope_memory: 4 << 20,
            disk: Arc::new(RealDisk),
            parity_percent: 2,
            striping: None,
        }
    }
}
