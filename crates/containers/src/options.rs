//! The settings of a store.

use std::{path::PathBuf, sync::Arc, time::Duration};

use crate::{
    Striping, envelope,
    environment::{Environment, RealEnvironment, disk::Disk},
};

/// How much memory a store may use, and how much redundancy it writes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreOptions {
    /// Bytes for the tag index; 128 MiB by default. A quarter buffers new tags, and the rest holds
    /// the newest runs, at 10 bytes a tag. Raise it when look-ups wait for the disk.
    pub index_memory: usize,
    /// Bytes for the catalog; 16 MiB by default. sled takes it as a hint for its page cache, and
    /// holds changes of up to a 32nd of it before they move to sorted files.
    pub catalog_memory: usize,
    /// Bytes for the headers of objects read lately; 4 MiB by default. Each takes about 200, and
    /// saves a read for each later range.
    pub envelope_memory: usize,
    /// Where the store gets its clocks, random numbers, threads and files. Only a simulator needs
    /// to change it.
    pub environment: Arc<dyn Environment>,
    /// Lets sealstore's own tests put a writer's objects on another disk than its caches and locks.
    #[doc(hidden)]
    pub object_disk: Option<Arc<dyn Disk>>,
    /// The parity inside new objects, as a share of their size; 2 by default. An object survives
    /// the loss of that share of its sectors, and of at least one. 0 writes none.
    pub parity_percent: u8,
    /// Changes how containers are striped, for this and all later openings. By default the store
    /// keeps its setting, and a new one has none.
    pub striping: Option<Striping>,
    /// Upkeep keeps 32+1 stripes in a folder with no setting, once its containers come to more
    /// bytes than this; 1 GiB by default. In a smaller one they would cost well over 3%.
    pub striped_above: u64,
    /// A store with more containers than this is large; 8,192 by default. A folder is then fanned
    /// out, an inventory covers only a share, and upkeep does not list the stripes.
    pub large_above: u64,
    /// A folder on another disk for notes of damage, in case a store in a folder is full or mounted
    /// read-only. The next writer that is given the same folder takes them in.
    pub fallback_notes: Option<PathBuf>,
    /// Whether this process ends by itself, as a backup does and a daemon does not. Other writers
    /// are then told that they can wait for it.
    pub is_brief: bool,
    /// What applies only to a store in a bucket.
    pub bucket: BucketOptions,
}

/// How a store in a bucket is cached, and shared with other machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BucketOptions {
    /// Bytes of local disk for the frames that were used lately; 2 GiB by default. Raise it until
    /// it holds what a night's deltas build on.
    pub cache_size: u64,
    /// How long a writer may be silent before another takes over; 30 s by default. A shorter one
    /// fails over sooner, and costs more requests. Safety does not depend on it.
    pub lease: Duration,
    /// What to do if the bucket has a writer.
    pub takeover: Takeover,
}

/// When a process takes a bucket over from another writer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Takeover {
    /// If that writer is silent for its lease, or is a command that ends. Otherwise opening fails.
    #[default]
    IfAbandoned,
    /// Whenever that writer stops or falls silent, however long it takes.
    Standby,
    /// At once.
    Now,
    /// Never. Opening fails at once.
    Never,
}

impl Default for BucketOptions {
    fn default() -> Self {
        Self { cache_size: 2 << 30, lease: Duration::from_secs(30), takeover: Takeover::default() }
    }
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
            environment: Arc::new(RealEnvironment),
            object_disk: None,
            parity_percent: 2,
            striping: None,
            striped_above: 1 << 30,
            large_above: 8 << 10,
            fallback_notes: None,
            is_brief: false,
            bucket: BucketOptions::default(),
        }
    }
}
