//! An open store: what all sessions share.

use alloc::sync::Arc;
use core::sync::atomic::AtomicU64;

use sealstore_authority::PublicKey;
use sealstore_proto::internal::{Open, OpenMode};
use spin::Mutex;

use crate::{
    ErrorCode, Result,
    access::Access,
    barrier::Barrier,
    container::Codecs,
    directory::Directory,
    frequency::FrequentChunks,
    host::Host,
    jobs::JobCache,
    keys::Keys,
    log::{Condition, HostClock, Log},
    privacy::Epoch,
    read::{Cache, unless_damaged},
    settings::Settings,
    suspects::Suspects,
};

const FOLLOWER_RETRIES: usize = 2;

/// What the host opens a store for.
#[derive(Clone, Copy)]
pub(crate) struct Opening {
    pub(crate) mode: OpenMode,
    settles_log: bool,
    indexes_later: bool,
    is_far: bool,
}

impl From<&Open> for Opening {
    fn from(open: &Open) -> Self {
        Self {
            mode: open.mode(),
            settles_log: open.settles_log,
            indexes_later: open.indexes_later,
            is_far: open.is_far,
        }
    }
}

pub(crate) struct Store {
    pub(crate) host: Host,
    pub(crate) settings: Settings,
    pub(crate) is_read_only: bool,
    /// Its chunks are ciphertext.
    pub(crate) is_client_encrypted: bool,
    /// Another core writes the log.
    pub(crate) is_follower: bool,
    pub(crate) indexes_later: bool,
    /// Each of the host's reads waits for a network.
    pub(crate) is_far: bool,
    pub(crate) log: Log,
    pub(crate) clock: HostClock,
    pub(crate) jobs: JobCache,
    pub(crate) directory: Directory,
    pub(crate) barrier: Barrier,
    pub(crate) suspects: Suspects,
    pub(crate) cache: Cache,
    pub(crate) codecs: Codecs,
    pub(crate) frequent: Mutex<FrequentChunks>,
    /// Held while a batch is counted, and taken before the log's writer.
    pub(crate) epoch: Mutex<Option<Epoch>>,
    pub(crate) counters: Counters,
    keys: Mutex<Arc<Keys>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) chunks: AtomicU64,
    pub(crate) first_phase_duplicates: AtomicU64,
    pub(crate) second_phase_duplicates: AtomicU64,
    pub(crate) backed_up_bytes: AtomicU64,
}

impl Store {
    /// Reads the log, and brings the host's caches up to it. If the log has lost entries that this
    /// needs, the store opens only for its owner to repair it.
    pub(crate) fn open(
        host: Host,
        settings: Settings,
        keys: Keys,
        anchor: &[u8],
        opening: Opening,
    ) -> Result<Arc<Self>> {
        let keys = Arc::new(keys);
        let with = |log| Self::new(host.clone(), settings.clone(), keys.clone(), log, opening);
        // A writer beside this core may be deleting the entries that it has set out to read.
        let retries = if opening.mode == OpenMode::ReadOnly { FOLLOWER_RETRIES } else { 0 };
        let mut unfollowed = None;
        for _ in 0..=retries {
            unfollowed = unless_damaged(Log::open(&host, &keys, anchor))?.map(with);
            let Some(store) = &unfollowed else { continue };
            if opening.settles_log {
                store.take_log_over()?;
            }
            if unless_damaged(store.catch_caches_up_fully())?.is_some() {
                // Before the first session, a writer's host has to know where the log ends, and what
                // damage an earlier opening has left to repair.
                if !store.is_read_only {
                    store.look_for_damage(false);
                }
                return Ok(store.clone());
            }
        }
        let store = match unfollowed {
            Some(store) => {
                store.log.set_condition(Condition::Broken { unproven: 0 });
                store
            }
            None => with(Log::salvage(&host, &keys, anchor)?),
        };
        store.suspect_records();
        Ok(store)
    }

    fn new(
        host: Host,
        mut settings: Settings,
        keys: Arc<Keys>,
        log: Log,
        opening: Opening,
    ) -> Arc<Self> {
        let is_client_encrypted = keys.header.client_encryption().is_some();
        if is_client_encrypted {
            settings.delta_depth = 0;
        }
        Arc::new(Self {
            is_client_encrypted,
            directory: Directory::new(log.head().sequence, settings.cache_bytes / 32),
            barrier: Barrier::default(),
            suspects: Suspects::default(),
            log,
            clock: HostClock::default(),
            jobs: JobCache::default(),
            cache: Cache::new(settings.cache_bytes),
            codecs: Codecs::default(),
            frequent: Mutex::new(FrequentChunks::new(settings.frequent_chunks)),
            epoch: Mutex::new(None),
            counters: Counters::default(),
            keys: Mutex::new(keys),
            host,
            settings,
            is_read_only: matches!(opening.mode, OpenMode::Rescue | OpenMode::ReadOnly),
            is_follower: opening.mode == OpenMode::ReadOnly,
            indexes_later: opening.indexes_later,
            is_far: opening.is_far,
        })
    }

    pub(crate) fn keys(&self) -> Arc<Keys> {
        self.keys.lock().clone()
    }

    /// Only the log's writer may call this.
    pub(crate) fn set_keys(&self, keys: Arc<Keys>) {
        *self.keys.lock() = keys;
    }

    /// What the holder of `key` may do now, acting for the tenant of that name.
    pub(crate) fn access(&self, key: &PublicKey, tenant: &str) -> Result<Access> {
        let policy = self.log.policy();
        match self.keys().header.owners().includes(key) {
            true => policy.owner_access(tenant),
            // The lost change may have revoked it.
            false if self.log.is_policy_outdated() => Err(ErrorCode::LogDamaged),
            false => policy.identity_access(key, tenant),
        }
    }
}
