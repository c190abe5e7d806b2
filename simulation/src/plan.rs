//! What the seed chooses for a whole run: the product's settings, and the shape of the work.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use sealstore_containers::{StoreOptions, Striping};
use sealstore_proto::{
    internal::Settings,
    v1::{Privacy, privacy::Scheme},
};

use crate::world::{
    dice::{chance, one_of, range},
    tally::Fault,
};

const LITTLE_UPKEEP_BYTES: u64 = 4 << 10;

/// How much a backup holds.
#[derive(Clone, Debug)]
pub(crate) struct Scale {
    pub(crate) chunk_bytes: RangeInclusive<usize>,
    pub(crate) most_chunks: usize,
}

/// What the owner puts into the policy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) undo_seconds: u64,
    pub(crate) privacy: Option<Privacy>,
    /// The first two tenants may build deltas on each other's chunks.
    pub(crate) has_sharing_group: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) is_bucket: bool,
    pub(crate) bucket_width: usize,
    pub(crate) reports_inodes: bool,
    pub(crate) has_replica: bool,
    /// Damage may go beyond redundancy.
    pub(crate) may_lose_data: bool,
    pub(crate) settings: Settings,
    pub(crate) options: StoreOptions,
    pub(crate) threads: usize,
    pub(crate) terms: Terms,
    pub(crate) scale: Scale,
    /// The clients that back up at the same time.
    pub(crate) clients: usize,
    pub(crate) rounds: usize,
}

impl Plan {
    pub(crate) fn draw() -> Self {
        // Most runs are small, since the faults that a second of work can test matter most. The
        // others reach several frames and segments in an upload, and recipes of several levels.
        let (chunk_bytes, most_chunks, rounds) = match range(0..200) {
            0 => (30_000..=65_536, 200, 1),
            1..=4 => (16..=200, 3000, 2),
            5..=12 => (4000..=20_000, 40, 3),
            13..=80 => (1000..=5000, 16, range(2..=10)),
            _ => (50..=3000, 6, range(2..=12)),
        };
        Self {
            is_bucket: chance(0.3),
            bucket_width: one_of([1, 8]),
            reports_inodes: chance(0.3),
            has_replica: chance(0.4),
            may_lose_data: chance(0.2),
            settings: draw_settings(),
            options: draw_options(),
            threads: one_of([1, 2, 4]),
            terms: Terms {
                undo_seconds: one_of([0, 3600, 14 * 24 * 3600]),
                privacy: chance(0.25).then(draw_privacy),
                has_sharing_group: chance(0.5),
            },
            scale: Scale { chunk_bytes, most_chunks },
            clients: range(2..=4),
            rounds,
        }
    }

    /// Whether upkeep has too little memory for even the smallest store.
    pub(crate) fn pages(&self) -> bool {
        self.settings.upkeep_bytes == LITTLE_UPKEEP_BYTES
    }

    /// How many files of a stripe may be lost.
    pub(crate) fn stripe_parity(&self) -> usize {
        match self.options.striping {
            Some(Striping::On { parity, .. }) => parity.into(),
            _ => 0,
        }
    }

    /// A few kinds of fault for one round, each with its chance where it can strike.
    pub(crate) fn draw_faults(&self) -> BTreeMap<Fault, f64> {
        let usual = |fault| match fault {
            Fault::RequestError | Fault::Outage | Fault::Takeover if !self.is_bucket => 0.0,
            Fault::AmbiguousRequest | Fault::LateRequest if !self.is_bucket => 0.0,
            Fault::BadSector if self.is_bucket => 0.0,
            Fault::ReplicaPowerCut | Fault::ReplicaError if !self.has_replica => 0.0,
            Fault::DataLoss if !self.may_lose_data => 0.0,
            Fault::Disaster => 0.0,
            Fault::Outage => 0.002,
            Fault::ReadError | Fault::RequestError | Fault::Kill => 0.005,
            Fault::PowerCut | Fault::Disconnect | Fault::ReplicaPowerCut => 0.01,
            Fault::WriteError | Fault::AmbiguousWrite | Fault::ReplicaError => 0.02,
            Fault::FolderSyncError | Fault::CatalogFailure | Fault::DataLoss => 0.03,
            Fault::Takeover => 0.03,
            Fault::AmbiguousRequest | Fault::LateRequest | Fault::FileSyncError => 0.06,
            Fault::ClockAhead | Fault::ClockBack | Fault::FullDisk | Fault::DamagedCache => 0.04,
            Fault::RottenFile | Fault::BadSector | Fault::LostFile => 0.1,
            Fault::StaleLedger => 0.3,
            Fault::ForgedLedger => 0.02,
        };
        let (share, mut chances) = (one_of([0.1, 0.25, 0.5]), BTreeMap::new());
        while chances.is_empty() {
            for &fault in Fault::ALL.iter().filter(|&&fault| usual(fault) > 0.0) {
                // Most mistakes show only once the power has failed as well.
                if chance(if fault == Fault::PowerCut { 0.6 } else { share }) {
                    chances.insert(fault, usual(fault) * one_of([0.3, 1.0, 3.0]));
                }
            }
        }
        chances
    }
}

fn draw_settings() -> Settings {
    Settings {
        compression: range(0..3),
        zstd_level: 1,
        sketch: range(0..2),
        frame_bytes: one_of([128 << 10, 512 << 10]),
        delta_depth: one_of([0, 1, 4, 4, 8]),
        cache_bytes: 8 << 20,
        frequent_chunks: 1024,
        max_sessions: 64,
        delta_mode: range(0..4),
        locality_threshold: one_of([0.03, 0.5, 1.0]),
        backlog_bytes: one_of([0, 1 << 30]),
        upkeep_zstd_level: 1,
        // With little, upkeep works in many batches and pages to the host.
        upkeep_bytes: one_of([LITTLE_UPKEEP_BYTES, 128 << 20]),
    }
}

fn draw_options() -> StoreOptions {
    let mut options = StoreOptions::default();
    // With little, the tag index writes and merges many runs.
    options.index_memory = one_of([1 << 10, 16 << 10, 1 << 20]);
    options.envelope_memory = one_of([1 << 10, 1 << 20]);
    options.parity_percent = one_of([0, 2, 2, 2, 20]);
    options.striping =
        chance(0.4).then(|| Striping::On { containers: range(1..=6), parity: one_of([1, 1, 2]) });
    options.bucket.cache_size = one_of([64 << 10, 1 << 30]);
    options.bucket.lease = Duration::from_secs(one_of([1, 3]));
    options
}

fn draw_privacy() -> Privacy {
    let mut privacy = Privacy { frame_padding: one_of([0, 4096]), ..Default::default() };
    privacy.set_scheme(one_of([Scheme::PerTenant, Scheme::Epoch, Scheme::Bounded]));
    match privacy.scheme() {
        Scheme::Epoch => privacy.epoch_chunks = Some(one_of([50, 5000])),
        Scheme::Bounded => (privacy.max_references, privacy.counters) = (3, 1024),
        _ => {}
    }
    privacy
}
