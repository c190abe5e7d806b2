//! What an operator may tune.

use std::{
    fmt::Display, num::NonZeroUsize, ops::RangeInclusive, path::PathBuf, thread, time::Duration,
};

use bytesize::ByteSize;
use sealstore_authority::KeyHeader;
use sealstore_containers::{BucketOptions, StoreOptions, Striping};
use sealstore_proto::internal;

use crate::{error::DaemonError, schedule::Schedule};

/// The most memory that one upload or download may use.
const TRANSFER_BYTES: u64 = 32 << 20;
/// An enclave is built with room for this many threads.
const MAX_THREADS: usize = 32;
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = HOUR.saturating_mul(24);

/// How frames are compressed. A store may hold frames of every kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// zstd at a level from 1 to 19. Above 3 it gains little for much time.
    Zstd(u8),
    /// LZ4: quicker, and about a third larger.
    Lz4,
    /// None, for data that is known not to compress.
    None,
}

/// How similar chunks are recognised. Chunks sketched one way are not found the other way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Similarity {
    /// Content-defined sampling, after Odess. It finds the most.
    Odess,
    /// Features of fixed sub-chunks, after Finesse, as ShieldReduce uses.
    Finesse,
}

/// When an upload reads bases to make deltas. What it defers is stored whole until the store is
/// optimized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deltas {
    /// Defers only while reading bases keeps missing the cache, beyond the locality threshold.
    Adaptive,
    /// Defers each batch whose bases are scattered beyond the threshold, as ShieldReduce does.
    Threshold,
    /// Never defers.
    Forward,
    /// Reads only containers with three or more of a batch's bases, after MeGA, and never defers.
    Selective,
}

/// A daemon's settings. None of them changes who can read what, and all may differ at each start.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The signed enclave to run the core in. Without one it runs in this process, unshielded.
    pub enclave: Option<PathBuf>,
    /// How frames are compressed.
    pub compression: Compression,
    /// How similar chunks are recognised.
    pub similarity: Similarity,
    /// The plaintext in a frame, 128 KiB to 1 MiB. Larger compresses better; smaller suits small reads.
    pub frame_size: ByteSize,
    /// The longest chain of deltas, at most 8. Deeper stores less and restores slower; 0 turns deltas off.
    pub delta_depth: u8,
    /// When an upload reads bases.
    pub deltas: Deltas,
    /// The containers that a chunk's bases may cost on average, from 0 to 1. Lower keeps uploads
    /// quick on a slow disk, and leaves more to optimize.
    pub locality_threshold: f64,
    /// The most that may wait to be optimized. Beyond it uploads make their deltas at any cost.
    pub backlog: ByteSize,
    /// When a serving daemon runs upkeep by itself; daily at noon, UTC, by default.
    pub upkeep_schedule: Option<Schedule>,
    /// The share of one thread that upkeep takes while transfers run, from 1 to 100.
    pub upkeep_share_percent: u8,
    /// The zstd level for what is optimized, from 1 to 19. It costs upkeep time, not restores.
    pub upkeep_zstd_level: u8,
    /// The memory for what upkeep knows of the store, at about 15 bytes a chunk. The rest is paged.
    pub upkeep_memory: ByteSize,
    /// The parity inside each new object, from 0 to 50 percent of its size. It survives the loss of
    /// that share of its sectors, and of at least one.
    pub parity_percent: u8,
    /// Changes the store's protection against whole lost containers, which it then remembers.
    /// Worth its space where the disk under the store has no redundancy of its own.
    pub striping: Option<Striping>,
    /// What a serving daemon may read in a day to verify and mend the store, at least 1 MiB.
    /// Without it the daemon does not scrub.
    pub scrub_budget: Option<ByteSize>,
    /// The budget is raised as far as it takes to go round the whole store in this time, which is
    /// at least a day. Without it the budget is fixed.
    pub scrub_period: Option<Duration>,
    /// The core's cache of containers. Deltas are quickest when it holds one backup's changed data.
    pub cache_size: ByteSize,
    /// The memory of the tag index. It pays to raise it once the store has some millions of chunks.
    pub index_memory: ByteSize,
    /// The memory that all transfers share. Each takes 32 MiB while it runs, and the others queue.
    pub transfer_memory: ByteSize,
    /// How many of the most frequent chunks are deduplicated inside the core, at about 200 bytes each.
    pub frequent_chunks: u32,
    /// The most open sessions, running or queued, of which one tenant may have half.
    /// Beyond that clients are told to try again.
    pub max_sessions: u32,
    /// How long a client may be silent, or take no replies, before it is dropped. sealstore's own
    /// keeps its sessions alive, so this need not allow for slow sources, only for slow networks.
    pub idle_timeout: Duration,
    /// The threads that run the core, at most 32. A few more than the cores cover waits for the disk.
    pub threads: usize,
    /// Names for the daemon's certificate besides loopback and those in the store's key header.
    pub hosts: Vec<String>,
    /// For a store in a bucket: the local disk for the frames that were used lately. Raise it until
    /// it holds what a night's deltas build on.
    pub bucket_cache: ByteSize,
    /// For a store in a bucket: how long its writer may be silent before another takes over. A
    /// shorter one fails over sooner, and costs more requests.
    pub lease: Duration,
    /// The file that the audit log is appended to, as JSON lines. It goes to `tracing` in any case.
    pub audit_log: Option<PathBuf>,
    /// How long running sessions may go on once a serving daemon is told to stop. Whatever stops
    /// it must wait some seconds longer than this before it kills.
    pub shutdown_grace: Duration,
    /// Lets a benchmark measure the speculative channel without its precomputed masks.
    #[doc(hidden)]
    pub precomputes_masks: bool,
    /// Lets a test look at damage that the daemon would otherwise repair at once.
    #[doc(hidden)]
    pub repairs_itself: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            precomputes_masks: true,
            repairs_itself: true,
            enclave: None,
            compression: Compression::Zstd(3),
            similarity: Similarity::Odess,
            frame_size: ByteSize::kib(256),
            delta_depth: 3,
            deltas: Deltas::Adaptive,
            locality_threshold: 0.03,
            backlog: ByteSize::gib(4),
            upkeep_schedule: Some(Schedule { every: DAY, offset: 12 * HOUR }),
            upkeep_share_percent: 25,
            upkeep_zstd_level: 9,
            upkeep_memory: ByteSize::mib(128),
            parity_percent: StoreOptions::default().parity_percent,
            striping: None,
            scrub_budget: Some(ByteSize::gib(256)),
            scrub_period: Some(30 * DAY),
            cache_size: ByteSize::mib(256),
            index_memory: ByteSize::mib(128),
            transfer_memory: ByteSize::mib(384),
            frequent_chunks: 1 << 16,
            max_sessions: 1024,
            idle_timeout: Duration::from_secs(300),
            threads: (thread::available_parallelism().map_or(1, NonZeroUsize::get) + 2)
                .min(MAX_THREADS),
            hosts: Vec::new(),
            bucket_cache: ByteSize(BucketOptions::default().cache_size),
            lease: BucketOptions::default().lease,
            audit_log: None,
            shutdown_grace: Duration::from_secs(5),
        }
    }
}

impl Settings {
    /// The defaults for a store in a bucket, where threads mostly wait, the server mends its own
    /// disks, and reading all of it may cost money. It scrubs a thousandth of the store a day.
    pub fn for_bucket() -> Self {
        let local = Self::default();
        Self {
            threads: (local.threads + 12).min(MAX_THREADS),
            scrub_budget: Some(ByteSize::mib(16)),
            scrub_period: Some(1000 * DAY),
            ..local
        }
    }

    pub(crate) fn check(&self) -> Result<(), DaemonError> {
        if let Compression::Zstd(level) = self.compression {
            within("the zstd level", level, 1..=19)?;
        }
        within("the frame size", self.frame_size, ByteSize::kib(128)..=ByteSize::mib(1))?;
        within("the delta depth", self.delta_depth, 0..=8)?;
        within("the locality threshold", self.locality_threshold, 0.0..=1.0)?;
        if let Some(schedule) = self.upkeep_schedule {
            within("the seconds between upkeep", schedule.every.as_secs(), 1..=u32::MAX.into())?;
        }
        within("the upkeep share", self.upkeep_share_percent, 1..=100)?;
        within("the upkeep level", self.upkeep_zstd_level, 1..=19)?;
        within("the upkeep memory", self.upkeep_memory, ByteSize::kib(4)..=ByteSize::tib(1))?;
        within("the parity", self.parity_percent, 0..=StoreOptions::MAX_PARITY_PERCENT)?;
        if let Some(Striping::On { containers, parity }) = self.striping {
            within("the containers of a stripe", containers, 1..=Striping::MAX_CONTAINERS)?;
            within("the parity objects of a stripe", parity, 1..=Striping::MAX_PARITY)?;
        }
        if let Some(budget) = self.scrub_budget {
            within("the scrub budget", budget, ByteSize::mib(1)..=ByteSize::pib(1))?;
        }
        if let Some(period) = self.scrub_period {
            within("the days of a scrub", period.as_secs() / DAY.as_secs(), 1..=100_000)?;
        }
        within("the cache size", self.cache_size, ByteSize::mib(8)..=ByteSize::tib(1))?;
        within("the index memory", self.index_memory, ByteSize::mib(1)..=ByteSize::tib(1))?;
        within(
            "the transfer memory",
            self.transfer_memory,
            ByteSize(TRANSFER_BYTES)..=ByteSize::tib(1),
        )?;
        within("the number of frequent chunks", self.frequent_chunks, 1024..=1 << 22)?;
        within("the most sessions", self.max_sessions, 16..=1 << 20)?;
        within("the idle timeout in seconds", self.idle_timeout.as_secs(), 1..=7 * 86_400)?;
        within("the shutdown grace in seconds", self.shutdown_grace.as_secs(), 0..=86_400)?;
        within("the lease in seconds", self.lease.as_secs(), 1..=3600)?;
        within("the number of threads", self.threads, 1..=MAX_THREADS)?;
        KeyHeader::check_hosts(&self.hosts).map_err(|rule| DaemonError::Setting(rule.to_string()))
    }

    pub(crate) fn transfers(&self) -> usize {
        (self.transfer_memory.as_u64() / TRANSFER_BYTES) as usize
    }

    pub(crate) fn for_core(&self) -> internal::Settings {
        let (compression, zstd_level) = match self.compression {
            Compression::Zstd(level) => (internal::Compression::Zstd, level),
            Compression::Lz4 => (internal::Compression::Lz4, 1),
            Compression::None => (internal::Compression::None, 1),
        };
        let sketch = match self.similarity {
            Similarity::Odess => internal::SketchMethod::Odess,
            Similarity::Finesse => internal::SketchMethod::Finesse,
        };
        let delta_mode = match self.deltas {
            Deltas::Adaptive => internal::DeltaMode::Adaptive,
            Deltas::Threshold => internal::DeltaMode::Threshold,
            Deltas::Forward => internal::DeltaMode::Forward,
            Deltas::Selective => internal::DeltaMode::Selective,
        };
        internal::Settings {
            compression: compression.into(),
            zstd_level: zstd_level.into(),
            sketch: sketch.into(),
            frame_bytes: self.frame_size.as_u64() as u32,
            delta_depth: self.delta_depth.into(),
            cache_bytes: self.cache_size.as_u64(),
            frequent_chunks: self.frequent_chunks,
            max_sessions: self.max_sessions,
            delta_mode: delta_mode.into(),
            locality_threshold: self.locality_threshold,
            backlog_bytes: self.backlog.as_u64(),
            upkeep_zstd_level: self.upkeep_zstd_level.into(),
            upkeep_bytes: self.upkeep_memory.as_u64(),
        }
    }
}

fn within<T: PartialOrd + Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<(), DaemonError> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(DaemonError::Setting(format!(
        "{name} must be from {} to {}, not {value}",
        range.start(),
        range.end()
    )))
}
