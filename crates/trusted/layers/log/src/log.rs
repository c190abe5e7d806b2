//! The log of an open store, and what can be asked of it without reading an entry.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use sealstore_authority::{Digest, PublicKey};
use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, Generation, ObjectId, Result, TenantId};
use sealstore_keys::Keys;
use sealstore_proto::{
    internal::{ListHead, Losses, OpenMode, SavedEpoch, StoredSnapshot},
    v1::{self, StoreTotals},
};
use spin::Mutex;

use crate::{
    access::{Permissions, Policy},
    clock::Moment,
    directory::{Directory, SharedKeys},
    entry::{self, DigestPrefix, Position},
    list_block::BlockCache,
    list_head::{id_of, logical_bytes},
    state::LogState,
    suspects::{Suspects, Suspicion, is_read_only},
};

/// How far a log can be relied on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    /// Nothing has noticed a gap.
    Whole,
    /// It has a gap that the core cannot close by itself. The store still serves reads.
    NeedsOwner,
    /// It had a gap when the store was opened.
    Broken {
        /// How many entries after the last checkpoint are lost.
        unproven: u64,
    },
    /// It was broken, and its owner has asked for it to be written anew.
    Rebuilding {
        /// How many entries after the last checkpoint are lost.
        unproven: u64,
    },
}

/// Stays the same until more damage to chunks is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DamageVersion(u64, u64);

/// What the host opens a store for.
#[derive(Clone, Copy)]
pub struct LogOptions {
    /// Whether this core may write, and whether another does.
    pub mode: OpenMode,
    /// An earlier writer may still have an entry on its way, as to a bucket.
    pub takes_over: bool,
    /// An index that is far behind is left until the host asks for it to catch up.
    pub indexes_later: bool,
    /// The budget of the directory's cache. That of the snapshot lists' index is twice as much.
    pub directory_bytes: usize,
}

/// Reads the tags of containers for the host's index, which only the layer above can do.
pub trait TagSource: Send + Sync {
    /// The tags of each of these containers whose table can be read.
    fn tags(&self, keys: &Keys, ids: Vec<ObjectId>) -> Result<BTreeMap<ObjectId, Vec<u64>>>;
}

/// The log of an open store.
pub struct Log {
    /// Where its entries are stored.
    pub host: Host,
    /// Where each chunk lies.
    pub directory: Directory,
    /// Damage that the log does not record yet.
    pub suspects: Suspects,
    pub(crate) list_blocks: BlockCache,
    pub(crate) options: LogOptions,
    pub(crate) tags: Arc<dyn TagSource>,
    pub(crate) keys: SharedKeys,
    pub(crate) state: Mutex<LogState>,
    /// The last reading of its clock that the host has given.
    pub(crate) reading: Mutex<Option<i64>>,
    /// The writer holds this across appends. It is false once appending is no longer safe.
    pub(crate) writing: Mutex<bool>,
    /// An append has failed, and its entry may yet land.
    pub(crate) is_in_doubt: AtomicBool,
    pub(crate) applied: AtomicU64,
    /// Grows with each entry that records a loss, before the next entry can be appended.
    pub(crate) losses: AtomicU64,
    condition: Mutex<Condition>,
    is_client_encrypted: bool,
}

impl Log {
    pub(crate) fn new(
        host: &Host,
        keys: &Arc<Keys>,
        state: LogState,
        options: LogOptions,
        tags: &Arc<dyn TagSource>,
    ) -> Self {
        let (keys_in_force, head) = (Arc::new(Mutex::new(keys.clone())), state.head().sequence);
        Self {
            host: host.clone(),
            directory: Directory::new(host, &keys_in_force, head, options.directory_bytes),
            suspects: Suspects::new(host.clone(), options.mode),
            list_blocks: BlockCache::new(2 * options.directory_bytes),
            options,
            tags: tags.clone(),
            keys: keys_in_force,
            state: Mutex::new(state),
            reading: Mutex::new(None),
            writing: Mutex::new(true),
            is_in_doubt: AtomicBool::new(false),
            applied: AtomicU64::new(0),
            losses: AtomicU64::new(0),
            condition: Mutex::new(Condition::Whole),
            is_client_encrypted: keys.header.client_encryption().is_some(),
        }
    }

    /// The keys in force. They change only under the log's writer.
    pub fn keys(&self) -> Arc<Keys> {
        self.keys.lock().clone()
    }

    /// Whether this core may not change the store.
    pub fn is_read_only(&self) -> bool {
        is_read_only(self.options.mode)
    }

    /// Whether another core writes the log.
    pub fn is_follower(&self) -> bool {
        self.options.mode == OpenMode::ReadOnly
    }

    /// Whether the store's chunks are ciphertext that clients have made.
    pub fn is_client_encrypted(&self) -> bool {
        self.is_client_encrypted
    }

    /// How many entries have taken full effect since the log was opened.
    pub fn applied(&self) -> u64 {
        self.applied.load(Ordering::SeqCst)
    }

    /// What the holder of `key` may do now, acting for the tenant of that name.
    pub fn access(&self, key: &PublicKey, tenant: &str) -> Result<Permissions> {
        let policy = self.policy();
        match self.keys().header.owners().includes(key) {
            true => policy.owner_access(tenant),
            // The lost change of the policy may have revoked this identity.
            false if self.is_policy_outdated() => Err(ErrorCode::LogDamaged),
            false => policy.identity_access(key, tenant),
        }
    }

    /// What the log records of lost chunks, while there are any.
    pub fn lost_chunks(&self) -> Option<Losses> {
        self.state.lock().recorded.losses.clone()
    }

    /// Whether containers that the log does not name may hold snapshots that it has lost.
    pub fn keeps_orphans(&self) -> bool {
        self.state.lock().recorded.keeps_orphans
    }

    /// Whether a change of the policy is lost, and the owner has made none since.
    pub fn is_policy_outdated(&self) -> bool {
        self.state.lock().recorded.is_policy_outdated
    }

    /// The digest of one of the latest entries, from memory.
    pub fn remembered(&self, sequence: u64) -> Option<Digest> {
        self.state.lock().remembered(sequence)
    }

    /// The digest prefix of one of the latest entries. These reach a little further back.
    pub fn remembered_prefix(&self, sequence: u64) -> Option<DigestPrefix> {
        self.state.lock().remembered_prefix(sequence)
    }

    /// The last entry.
    pub fn head(&self) -> Position {
        self.state.lock().head()
    }

    /// Where the log ended when the key header in force was adopted.
    pub fn anchor(&self) -> Position {
        self.state.lock().anchor
    }

    /// The entry from which the log can be read; 0 if it has never been shortened.
    pub fn base(&self) -> u64 {
        self.state.lock().recorded.base
    }

    /// The policy in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.state.lock().policy.clone()
    }

    /// The privacy epoch that the last clean stop saved, unless it has been resumed since.
    pub fn saved_epoch(&self) -> Option<SavedEpoch> {
        self.state.lock().recorded.epoch.clone()
    }

    /// The runs of upkeep that have failed, and that no later run of their task has made good.
    pub fn failed_runs(&self) -> Vec<v1::UpkeepRun> {
        self.state.lock().recorded.failed_runs.clone()
    }

    /// The totals of all containers.
    pub fn totals(&self) -> StoreTotals {
        self.state.lock().totals
    }

    /// The head of the tenant's snapshot list.
    pub fn list(&self, tenant: TenantId) -> ListHead {
        self.state.lock().list(tenant)
    }

    /// The head of the log, with the totals and the heads of all lists as of it.
    pub fn totals_and_lists(&self) -> (Position, StoreTotals, Vec<ListHead>) {
        let state = self.state.lock();
        (state.head(), state.totals, state.lists.values().cloned().collect())
    }

    /// How many key generations, from the first on and before the newest, have no container.
    pub fn emptied_generations(&self, keys: &Keys) -> u32 {
        let containers = &self.state.lock().recorded.containers;
        let is_empty =
            |place: &u32| containers.get(*place as usize).is_none_or(|&count| count == 0);
        (0..keys.newest().0.saturating_sub(1)).take_while(is_empty).count() as u32
    }

    /// Whether any container is still under a key generation that is exposed and replaced.
    pub fn has_exposed_containers(&self) -> bool {
        let keys = self.keys();
        let is_exposed = |generation| keys.is_exposed_and_replaced(Generation(generation));
        let counts = &self.state.lock().recorded.containers;
        (1..).zip(counts).any(|(generation, &count)| count > 0 && is_exposed(generation))
    }

    /// The snapshots and logical bytes of all tenants.
    pub fn snapshot_totals(&self) -> (u64, u64) {
        self.state.lock().lists.values().fold((0, 0), |(snapshots, bytes), list| {
            (snapshots.saturating_add(list.snapshots), bytes.saturating_add(logical_bytes(list)))
        })
    }

    /// The tenant's volume with this id.
    pub fn volume(&self, tenant: TenantId, id: &[u8]) -> Option<StoredSnapshot> {
        let state = self.state.lock();
        let mut volumes = state.lists.get(&tenant)?.volumes.iter();
        volumes.find(|volume| id_of(volume).is_some_and(|own| own == id)).cloned()
    }

    /// How many volumes all tenants have.
    pub fn volume_count(&self) -> usize {
        self.state.lock().lists.values().map(|head| head.volumes.len()).sum()
    }

    /// How far the log can be relied on.
    pub fn condition(&self) -> Condition {
        *self.condition.lock()
    }

    /// Notes that a gap was found, or is being closed.
    pub fn set_condition(&self, condition: Condition) {
        *self.condition.lock() = condition;
    }

    /// Whether the store may serve only its owner's `check` and `repair`.
    pub fn is_broken(&self) -> bool {
        matches!(self.condition(), Condition::Broken { .. } | Condition::Rebuilding { .. })
    }

    /// The error for a session that cannot go on because the log has a gap.
    pub fn failure(&self) -> ErrorCode {
        // Clients of every release retry after `TooManySessions`, and by then the log is repaired.
        let is_passing = self.condition() == Condition::Whole && !self.is_read_only();
        if is_passing { ErrorCode::TooManySessions } else { ErrorCode::LogDamaged }
    }

    /// Whether the log may have entries that this core has not read.
    pub(crate) fn is_behind_writer(&self) -> bool {
        entry::last_sequence(&self.host) != Ok(self.head().sequence)
    }

    /// Takes a reading of the host's clock, which the next entry records.
    pub fn set_time(&self, reading: i64) {
        *self.reading.lock() = Some(reading);
    }

    /// The present, if the host's clock says `reading`.
    pub fn moment_at(&self, reading: i64) -> Moment {
        Moment::from(&self.state.lock().clock_at(reading))
    }

    /// Gives a snapshot the store's time, unless it is imported. The caller has the log's writer,
    /// so that the times are in the order of arrival.
    pub fn date(&self, stored: &mut StoredSnapshot, reading: i64) {
        if let Some(snapshot) = stored.snapshot.as_mut().filter(|snapshot| !snapshot.imported) {
            let Moment { reading, time, elapsed } = self.moment_at(reading);
            stored.elapsed = elapsed;
            (snapshot.time, snapshot.clock_time) = (time, (reading != time).then_some(reading));
        }
    }

    /// The version of what is known to be damaged. Read it before [`Suspects::current`], so that
    /// nothing found in between is missed.
    pub fn known_damage(&self) -> DamageVersion {
        DamageVersion(self.suspects.finds(), self.losses.load(Ordering::SeqCst))
    }

    /// Notes that a container could not be read.
    pub fn suspect_container(&self, id: ObjectId) {
        // A follower that is behind may be looking for what the writer has moved and deleted.
        let may_have_moved = || self.is_follower() && self.is_behind_writer();
        if !self.suspects.current().covers(id) && !may_have_moved() {
            self.suspects.add(&Suspicion { containers: [id].into(), ..Default::default() });
        }
    }

    /// Whether more may be damaged or missing than the log says.
    pub fn has_unrepaired_damage(&self) -> bool {
        self.look_for_damage(true).has_damage() || self.keeps_orphans()
    }

    /// Learns what the host and other processes have found. With `takes_inventory`, the host first
    /// looks for missing objects if that is due.
    pub fn look_for_damage(&self, takes_inventory: bool) -> Arc<Suspicion> {
        self.suspects.refresh(|| self.head().sequence, takes_inventory, false)
    }

    /// Like [`Log::look_for_damage`] with an inventory, which is due sooner before a deletion.
    pub fn look_before_deleting(&self) -> Arc<Suspicion> {
        self.suspects.refresh(|| self.head().sequence, true, true)
    }
}
