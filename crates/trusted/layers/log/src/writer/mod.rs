//! Appends to the log.

mod caches;
mod refresh;

use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, ObjectId, Result, TenantId, require};
use sealstore_keys::Keys;
use sealstore_proto::{
    internal::{
        ContainerName, ListRecord, LogEntry, LossChange, ObjectKind, Placement, Restatement,
        SavedEpoch, VolumeChange,
    },
    v1::{self, Signed, StoreTotals},
};
use spin::MutexGuard;

use crate::{
    clock::{DAY, Moment},
    entry::{self, Entry, Position},
    list_links::link,
    log::{Condition, Log},
    snapshots::index::store_filled_blocks,
};

const CHECKPOINT_EVERY: u64 = 256;
/// Each earlier writer has at most one entry on its way.
const TAKEOVER_ATTEMPTS: usize = 8;
const CHECKPOINTS_KEPT: usize = 2;

/// What one entry records. Its containers must be durable already.
#[derive(Default)]
pub struct Change {
    /// Containers of new chunks.
    pub added: Vec<Placement>,
    /// Chunks that now lie in another container, or are dropped or lost.
    pub moved: Vec<Placement>,
    /// Containers that hold no chunk any more, and may be deleted.
    pub retired: Vec<ContainerName>,
    /// What is added to the store's totals.
    pub gained: Option<StoreTotals>,
    /// What is taken from the store's totals.
    pub lost: Option<StoreTotals>,
    /// A new policy.
    pub policy: Option<Signed>,
    /// A privacy epoch to save. An empty one says that the saved one has been resumed.
    pub epoch: Option<SavedEpoch>,
    /// A volume's new state.
    pub volume: Option<VolumeChange>,
    /// An upkeep run that failed, or the first of its task to succeed since.
    pub upkeep_run: Option<v1::UpkeepRun>,
    /// A change in what is known of lost chunks.
    pub losses: LossChange,
    /// A new value for [`Log::keeps_orphans`].
    pub keeps_orphans: Option<bool>,
    /// Records for one tenant's snapshot list. The writer fills in their tenant and links.
    pub list: Option<(TenantId, Vec<ListRecord>)>,
    /// The entry frees nothing, so it must leave the end of the disk to those that do.
    pub leaves_reserve: bool,
    /// The entry is meant to become the base, so it sums up all before it.
    pub summarises: bool,
    /// What is repeated from entries that shortening the log will delete.
    pub restatement: Option<Restatement>,
    /// A new base, and the entries that hold its trail.
    pub base: Option<(u64, Vec<Position>)>,
}

/// The right to append. While it lives, the log, the policy and the keys change only through it.
pub struct Writer<'a> {
    log: &'a Log,
    may_append: MutexGuard<'a, bool>,
}

impl Log {
    /// Waits for the right to append.
    pub fn writer(&self) -> Writer<'_> {
        Writer { log: self, may_append: self.host.wait_for(&self.writing) }
    }

    /// Makes sure that no append that has failed so far can still land unnoticed.
    pub fn settle(&self) -> Result<()> {
        if !self.is_in_doubt.load(Ordering::SeqCst) {
            return Ok(());
        }
        self.writer().settled_head().map(drop)
    }

    /// Appends an entry after any that an earlier writer got in first, so that no more can land.
    pub fn take_over(&self) -> Result<()> {
        let writer = self.writer();
        let mut attempts = (0..TAKEOVER_ATTEMPTS).map(|_| writer.append(Change::default()));
        attempts.find(|it| *it != Err(ErrorCode::Conflict)).unwrap_or(Err(ErrorCode::Conflict))
    }

    /// Retries what an earlier append could not tell the host's caches. It waits for nobody:
    /// whoever has the writer does the same. A follower looks for new entries instead.
    pub fn catch_caches_up(&self) {
        if self.is_follower() {
            self.writer().refresh().ok();
        } else if self.directory.caches_lag()
            && let Some(may_append) = self.writing.try_lock()
        {
            // If this fails again, whatever needs the caches will say so.
            Writer { log: self, may_append }.follow_briefly().ok();
        }
    }

    /// Brings the host's caches all the way up, unless the index is left for later, and lets
    /// others append in between.
    pub fn catch_caches_up_fully(&self) -> Result<()> {
        // A host could report the same cursor for ever.
        for _ in 0..=self.head().sequence {
            if !self.writer().follow_briefly()? {
                break;
            }
            self.host.pause();
        }
        Ok(())
    }

    /// Brings the index up to the log even if it could be left for later, and lets others append in
    /// between.
    pub fn fill_index(&self) -> Result<()> {
        // A host could report the same cursor for ever.
        for _ in 0..=self.head().sequence {
            if !self.writer().follow()? {
                break;
            }
            self.host.pause();
        }
        Ok(())
    }

    /// Records the clock if it is far from the last one recorded. In a store that only collects
    /// garbage, nothing else would, and time would seem to stand still.
    pub fn record_leap(&self, now: Moment) -> Result<()> {
        let recorded = self.state.lock().recorded.clock.as_ref().map(|clock| clock.reading);
        if recorded.is_some_and(|it| it.abs_diff(now.reading) <= DAY.unsigned_abs()) {
            return Ok(());
        }
        let writer = self.writer();
        self.set_time(now.reading);
        writer.append(Change { leaves_reserve: true, ..Default::default() })
    }
}

impl Writer<'_> {
    /// Makes `change` durable. [`ErrorCode::Conflict`] means that another entry took its place,
    /// which is now applied, so what was checked for this one must be checked again.
    pub fn append(&self, change: Change) -> Result<()> {
        let log @ Log { host, .. } = self.log;
        require(!log.is_read_only(), ErrorCode::ReadOnly)?;
        require(*self.may_append, ErrorCode::StorageFailed)?;
        require(!matches!(log.condition(), Condition::Broken { .. }), ErrorCode::LogDamaged)?;
        let keys = log.keys();
        let list_records =
            change.list.map(|(tenant, records)| link(log.list(tenant), tenant, records));
        let (base, trail) = change.base.unwrap_or_else(|| (log.base(), Vec::new()));
        let (head, skip) = (log.head(), log.state.lock().next_skip());
        let recent_prefixes = log.state.lock().recent_prefixes();
        let reading = *log.reading.lock();
        let clock = reading.map(|reading| log.state.lock().clock_at(reading));
        let body = LogEntry {
            previous: Bytes::copy_from_slice(head.digest.as_bytes()),
            skip: Bytes::copy_from_slice(skip.as_bytes()),
            recent_prefixes,
            header_serial: keys.header.body().serial,
            added: change.added,
            moved: change.moved,
            retired: change.retired,
            gained: change.gained,
            lost: change.lost,
            policy: change.policy,
            epoch: change.epoch,
            volume: change.volume,
            clock,
            upkeep_run: change.upkeep_run,
            losses: change.losses.into(),
            policy_version: log.policy().body.version,
            keeps_orphans: change.keeps_orphans,
            list_records: list_records.transpose()?.unwrap_or_default(),
            base,
            summary: change.summarises.then(|| log.state.lock().checkpoint()),
            restatement: change.restatement,
            trail: trail.iter().map(|at| at.encode().into()).collect(),
        };
        let sequence = head.sequence.checked_add(1).ok_or(ErrorCode::Damaged)?;
        let (entry, mut object) = entry::encrypt(host, &keys, sequence, body)?;
        object.leaves_reserve = change.leaves_reserve;
        let own = entry.position;
        let entry = match host.create(vec![object]) {
            Ok(()) => Ok(entry),
            // An earlier append that seemed to fail has landed after all.
            Err(ErrorCode::Conflict) => entry::read(host, &keys, sequence),
            Err(error) => Err(error),
        };
        let entry = entry.inspect_err(|_| log.is_in_doubt.store(true, Ordering::SeqCst))?;
        self.apply(&keys, &entry)?;
        // The entry is the truth. Caches and checkpoints only save time, and are tried again.
        self.follow_briefly().ok();
        store_filled_blocks(log, &entry.body.list_records).ok();
        // A lost entry must not undo a revocation, and past a gap only checkpoints prove entries.
        let needs_checkpoint = entry.body.policy.is_some() || log.suspects.current().records;
        if (sequence % CHECKPOINT_EVERY == 0 || needs_checkpoint) && !log.is_broken() {
            self.checkpoint().ok();
        }
        require(entry.position == own, ErrorCode::Conflict)
    }

    /// The end of the log, once no append that seemed to fail can still land.
    pub fn settled_head(&self) -> Result<Position> {
        require(*self.may_append, ErrorCode::StorageFailed)?;
        match self.is_in_doubt().then(|| self.append(Change::default())) {
            None | Some(Ok(()) | Err(ErrorCode::Conflict)) => Ok(self.log.head()),
            Some(Err(error)) => Err(error),
        }
    }

    pub(crate) fn apply(&self, keys: &Keys, entry: &Entry) -> Result<()> {
        let log = self.log;
        log.state.lock().apply(keys, entry)?;
        if !entry.body.moved.is_empty() {
            log.directory.advance(entry.position.sequence);
        }
        log.losses.fetch_add(entry.records_losses().into(), Ordering::SeqCst);
        log.is_in_doubt.store(false, Ordering::SeqCst);
        log.applied.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    /// Whether an append has failed whose entry may yet land.
    pub fn is_in_doubt(&self) -> bool {
        self.log.is_in_doubt.load(Ordering::SeqCst)
    }

    /// Puts a key header in force that was anchored at the present head.
    pub fn switch_keys(&self, keys: Arc<Keys>) {
        let head = self.log.head();
        self.log.state.lock().anchor = head;
        *self.log.keys.lock() = keys;
    }

    /// Refuses all appends until the core is opened again.
    pub fn halt(mut self) {
        *self.may_append = false;
        self.log.host.halt();
    }

    /// Stores a checkpoint of the head, and removes all but the latest few.
    pub fn checkpoint(&self) -> Result<()> {
        let log @ Log { host, .. } = self.log;
        let (kind, id) = (ObjectKind::Checkpoint, ObjectId::numbered(log.head().sequence));
        let checkpoint = log.state.lock().checkpoint();
        let object = log.keys().encrypt_object(host, kind, id, checkpoint.encode_to_vec())?;
        host.create(vec![object])?;
        let earlier = host.newest(kind, 16)?.into_iter().filter(|&other| other <= id);
        host.remove(kind, earlier.skip(CHECKPOINTS_KEPT))
    }
}
