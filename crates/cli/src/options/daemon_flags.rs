//! The daemon's settings, as flags and as the config file's `[daemon]` table.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use merge::Merge;
use sealstore_server::{Deltas, Settings, Similarity};
use serde::Deserialize;

use super::values::{CompressionArg, ScheduleArg, Size, SizeLimit, StripeArg, whole_percent};
use crate::output::logging::{LogFormat, LogLevel};

#[derive(Debug, Default, Args, Deserialize, Merge)]
#[merge(strategy = merge::option::overwrite_none)]
#[command(next_help_heading = "Daemon settings, for serve and --store", next_display_order = 200)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct DaemonFlags {
    /// Run the trusted core in this signed enclave, or not at all
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    pub enclave: Option<PathBuf>,
    /// How frames are compressed: zstd, zstd:LEVEL (1 to 19), lz4 or none
    #[arg(long, global = true, value_name = "CODEC", hide_short_help = true)]
    compression: Option<CompressionArg>,
    /// How similar chunks are recognised
    #[arg(long, global = true, value_name = "METHOD", hide_short_help = true)]
    similarity: Option<SimilarityName>,
    /// How much is compressed together, 128KiB to 1MiB
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    frame_size: Option<Size>,
    /// The longest chain of deltas, at most 8; 0 turns deltas off
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    delta_depth: Option<u8>,
    /// When uploads read bases to make deltas
    #[arg(long, global = true, value_name = "MODE", hide_short_help = true)]
    deltas: Option<DeltaModeName>,
    /// The containers that a chunk's bases may cost on average before deltas are deferred
    #[arg(long, global = true, value_name = "T", hide_short_help = true)]
    locality_threshold: Option<f64>,
    /// The most deferred data that may wait for optimize
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    backlog: Option<Size>,
    /// When serve runs gc and optimize: a time of day in UTC (12:00), a span like 6h, or off
    #[arg(long, global = true, value_name = "WHEN", hide_short_help = true)]
    upkeep: Option<ScheduleArg>,
    /// The share of a thread that upkeep takes while transfers run
    #[arg(long, global = true, value_name = "PERCENT", hide_short_help = true)]
    #[arg(value_parser = whole_percent)]
    upkeep_share: Option<u8>,
    /// The zstd level of optimize, 1 to 19
    #[arg(long, global = true, value_name = "LEVEL", hide_short_help = true)]
    upkeep_level: Option<u8>,
    /// The memory for what upkeep knows of the store; the rest is paged
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    upkeep_memory: Option<Size>,
    /// The parity inside each new object, which mends bad sectors; 0 for none
    #[arg(long, global = true, value_name = "PERCENT", hide_short_help = true)]
    #[arg(value_parser = whole_percent)]
    parity: Option<u8>,
    /// Survive M lost files of each K containers, or off; the store remembers it
    #[arg(long, global = true, value_name = "K+M", hide_short_help = true)]
    stripe: Option<StripeArg>,
    /// What serve reads in a day to verify and mend the store, or off; by default it follows the store's size
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    scrub: Option<SizeLimit>,
    /// The memory of the container cache
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    cache_size: Option<Size>,
    /// The memory of the tag index
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    index_memory: Option<Size>,
    /// The memory that all transfers share; each takes 32MiB, and the others queue
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    transfer_memory: Option<Size>,
    /// How many of the most frequent chunks are deduplicated inside the core
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    frequent_chunks: Option<u32>,
    /// The most open sessions, running or queued; one tenant may have half
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    max_sessions: Option<u32>,
    /// How long a client may be silent, or take no replies, before it is dropped
    #[arg(long, global = true, value_name = "SECONDS", hide_short_help = true)]
    idle_timeout: Option<u64>,
    /// The threads that run the core, at most 32
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    threads: Option<usize>,
    /// For a bucket: the local disk for the frames that were used lately
    #[arg(long, global = true, value_name = "SIZE", hide_short_help = true)]
    bucket_cache: Option<Size>,
    /// For a bucket: how long its writer may be silent before another takes over
    #[arg(long, global = true, value_name = "SECONDS", hide_short_help = true)]
    lease: Option<u64>,
    /// How long running sessions may go on after SIGTERM
    #[arg(long, global = true, value_name = "SECONDS", hide_short_help = true)]
    shutdown_grace: Option<u64>,
    /// Append backups, restores, deletions and changes of the policy to this file, as JSON lines
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    pub audit_log: Option<PathBuf>,
    /// How serve writes its log to standard error
    #[arg(long, global = true, value_name = "FORMAT", hide_short_help = true)]
    pub log_format: Option<LogFormat>,
    /// The least that serve logs
    #[arg(long, global = true, value_name = "LEVEL", hide_short_help = true)]
    pub log_level: Option<LogLevel>,
    // The flags for these three belong to `serve`.
    #[arg(skip)]
    pub listen: Option<String>,
    #[arg(skip)]
    pub metrics: Option<String>,
    #[arg(skip)]
    #[merge(strategy = merge::vec::overwrite_empty)]
    hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum SimilarityName {
    Odess,
    Finesse,
}

#[derive(Clone, Copy, Debug, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DeltaModeName {
    Adaptive,
    Threshold,
    Forward,
    Selective,
}

impl DaemonFlags {
    pub(super) fn into_settings(self, mut settings: Settings) -> Settings {
        fn set<T>(setting: &mut T, given: Option<impl Into<T>>) {
            if let Some(given) = given {
                *setting = given.into();
            }
        }
        (settings.enclave, settings.hosts) = (self.enclave, self.hosts);
        set(&mut settings.compression, self.compression.map(|codec| codec.0));
        set(&mut settings.similarity, self.similarity);
        set(&mut settings.frame_size, self.frame_size.map(|size| size.0));
        set(&mut settings.delta_depth, self.delta_depth);
        set(&mut settings.deltas, self.deltas);
        set(&mut settings.locality_threshold, self.locality_threshold);
        set(&mut settings.backlog, self.backlog.map(|size| size.0));
        set(&mut settings.upkeep_schedule, self.upkeep.map(|timetable| timetable.0));
        set(&mut settings.upkeep_share_percent, self.upkeep_share);
        set(&mut settings.upkeep_zstd_level, self.upkeep_level);
        set(&mut settings.upkeep_memory, self.upkeep_memory.map(|size| size.0));
        set(&mut settings.parity_percent, self.parity);
        set(&mut settings.striping, self.stripe.map(|stripe| stripe.0));
        set(&mut settings.scrub_budget, self.scrub.map(|budget| budget.0));
        set(&mut settings.scrub_period, self.scrub.map(|_| None));
        set(&mut settings.cache_size, self.cache_size.map(|size| size.0));
        set(&mut settings.index_memory, self.index_memory.map(|size| size.0));
        set(&mut settings.transfer_memory, self.transfer_memory.map(|size| size.0));
        set(&mut settings.frequent_chunks, self.frequent_chunks);
        set(&mut settings.max_sessions, self.max_sessions);
        set(&mut settings.idle_timeout, self.idle_timeout.map(Duration::from_secs));
        set(&mut settings.threads, self.threads);
        set(&mut settings.shutdown_grace, self.shutdown_grace.map(Duration::from_secs));
        set(&mut settings.bucket_cache, self.bucket_cache.map(|size| size.0));
        set(&mut settings.lease, self.lease.map(Duration::from_secs));
        settings.audit_log = self.audit_log;
        settings
    }
}

impl From<SimilarityName> for Similarity {
    fn from(method: SimilarityName) -> Self {
        match method {
            SimilarityName::Odess => Self::Odess,
            SimilarityName::Finesse => Self::Finesse,
        }
    }
}

impl From<DeltaModeName> for Deltas {
    fn from(mode: DeltaModeName) -> Self {
        match mode {
            DeltaModeName::Adaptive => Self::Adaptive,
            DeltaModeName::Threshold => Self::Threshold,
            DeltaModeName::Forward => Self::Forward,
            DeltaModeName::Selective => Self::Selective,
        }
    }
}
