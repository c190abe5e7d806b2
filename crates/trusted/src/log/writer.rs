//! Appends to the log.

use alloc::{sync::Arc, vec, vec::Vec};
use core::sync::atomic::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_proto::{
    internal::{
        ContainerName, LogEntry, LossChange, ObjectKind, Placement, Restatement, SavedEpoch,
        ShelfChange, VolumeChange,
    },
    v1::{Signed, StoreTotals, UpkeepRun},
};
use spin::MutexGuard;

use super::{
    Condition,
    entry::{self, Entry, Position},
};
use crate::{
    ErrorCode, Result,
    host::object_name,
    ids::{ObjectId, TenantId},
    keys::Keys,
    require,
    store::Store,
};

const CHECKPOINT_EVERY: u64 = 256;
/// Each earlier writer has at most one entry on its way.
const TAKEOVER_ATTEMPTS: usize = 8;
const CHECKPOINTS_KEPT: usize = 2;

/// What one entry records. Its containers must be durable already.
#[derive(Default)]
pub(crate) struct Change {
    pub(crate) added: Vec<Placement>,
    pub(crate) moved: Vec<Placement>,
    pub(crate) retired: Vec<ContainerName>,
    pub(crate) gained: Option<StoreTotals>,
    pub(crate) lost: Option<StoreTotals>,
    pub(crate) policy: Option<Signed>,
    pub(crate) epoch: Option<SavedEpoch>,
    pub(crate) volume: Option<VolumeChange>,
    pub(crate) upkeep_run: Option<UpkeepRun>,
    pub(crate) losses: LossChange,
    pub(crate) keeps_strays: Option<bool>,
    /// The writer fills in the tenant and the links.
    pub(crate) shelf: Option<(TenantId, Vec<ShelfChange>)>,
    /// The entry frees nothing, so it must leave the end of the disk to those that do.
    pub(crate) spares_reserve: bool,
    /// The entry is meant to become the base, so it sums up all before it.
    pub(crate) summarises: bool,
    pub(crate) restatement: Option<Restatement>,
    /// A new base, and the entries that hold its trail.
    pub(crate) base: Option<(u64, Vec<Position>)>,
}

/// While it lives, the log, the policy and the keys change only through it.
pub(crate) struct Writer<'a> {
    pub(super) store: &'a Store,
    may_append: MutexGuard<'a, bool>,
}

impl Store {
    pub(crate) fn writer(&self) -> Writer<'_> {
        Writer { store: self, may_append: self.host.wait_for(&self.log.writing) }
    }

    /// Sees to it that no append that has failed so far can still land unnoticed.
    pub(crate) fn settle_log(&self) -> Result<()> {
        if !self.log.is_in_doubt.load(Ordering::SeqCst) {
            return Ok(());
        }
        self.writer().settled_head().map(drop)
    }

    /// Appends an entry, after any that an earlier writer got in first. None of theirs can land then.
    pub(crate) fn take_log_over(&self) -> Result<()> {
        let writer = self.writer();
        let mut attempts = (0..TAKEOVER_ATTEMPTS).map(|_| writer.append(Change::default()));
        attempts.find(|it| *it != Err(ErrorCode::Conflict)).unwrap_or(Err(ErrorCode::Conflict))
    }

    /// Retries what an earlier append could not tell the host's caches. It waits for nobody:
    /// whoever has the writer does the same. A follower looks for new entries instead.
    pub(crate) fn catch_caches_up(&self) {
        if self.is_follower {
            self.writer().refresh().ok();
        } else if self.log.caches_lag()
            && let Some(may_append) = self.log.writing.try_lock()
        {
            // If this fails again, whatever needs the caches will say so.
            Writer { store: self, may_append }.follow_briefly().ok();
        }
    }

    /// Brings the host's caches all the way up, unless the index is left for later, and lets
    /// others append in between.
    pub(crate) fn catch_caches_up_fully(&self) -> Result<()> {
        // A host could report the same cursor for ever.
        for _ in 0..=self.log.head().sequence {
            if !self.writer().follow_briefly()? {
                break;
            }
            self.host.pause();
        }
        Ok(())
    }
}

impl Writer<'_> {
    /// Makes `change` durable. [`ErrorCode::Conflict`] means that another entry took its place,
    /// which is now applied, so what was checked for this one must be checked again.
    pub(crate) fn append(&self, change: Change) -> Result<()> {
        let Store { host, log, .. } = self.store;
        require(!self.store.is_read_only, ErrorCode::ReadOnly)?;
        require(*self.may_append, ErrorCode::StorageFailed)?;
        require(!matches!(log.condition(), Condition::Broken { .. }), ErrorCode::LogDamaged)?;
        let keys = self.store.keys();
        let shelf_changes = change.shelf.map(|(tenant, changes)| {
            let mut head = log.shelf(tenant);
            let link = |change| {
                let (tenant, place, previous) = (tenant.into(), head.records, head.digest.clone());
                let encoded = ShelfChange { tenant, place, previous, ..change }.encode_to_vec();
                (head.records, head.digest) = (place + 1, super::shelf::record_digest(&encoded));
                Bytes::from(encoded)
            };
            changes.into_iter().map(link).collect()
        });
        let (base, trail) = change.base.unwrap_or_else(|| (log.base(), Vec::new()));
        let (head, skip) = (log.head(), log.state.lock().next_skip());
        let recent_prints = log.state.lock().recent_prints();
        let body = LogEntry {
            previous: Bytes::copy_from_slice(head.digest.as_bytes()),
            skip: Bytes::copy_from_slice(skip.as_bytes()),
            recent_prints,
            header_serial: keys.header.body().serial,
            added: change.added,
            moved: change.moved,
            retired: change.retired,
            gained: change.gained,
            lost: change.lost,
            policy: change.policy,
            epoch: change.epoch,
            volume: change.volume,
            clock: self.store.clock_to_record(),
            upkeep_run: change.upkeep_run,
            losses: change.losses.into(),
            policy_version: log.policy().body.version,
            keeps_strays: change.keeps_strays,
            shelf_changes: shelf_changes.unwrap_or_default(),
            base,
            summary: change.summarises.then(|| log.state.lock().checkpoint()),
            restatement: change.restatement,
            trail: trail.iter().map(|at| at.encode().into()).collect(),
        };
        let sequence = head.sequence.checked_add(1).ok_or(ErrorCode::Damaged)?;
        let (entry, mut object) = entry::seal(host, &keys, sequence, body)?;
        object.spares_reserve = change.spares_reserve;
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
        // A lost entry must not undo a revocation, and past a gap only a checkpoint proves an entry.
        let is_precious = entry.body.policy.is_some() || self.store.suspicion().records;
        if (sequence % CHECKPOINT_EVERY == 0 || is_precious) && !log.is_broken() {
            self.checkpoint().ok();
        }
        require(entry.position == own, ErrorCode::Conflict)
    }

    /// The end of the log, once no append that seemed to fail can still land.
    pub(crate) fn settled_head(&self) -> Result<Position> {
        require(*self.may_append, ErrorCode::StorageFailed)?;
        match self.is_in_doubt().then(|| self.append(Change::default())) {
            None | Some(Ok(()) | Err(ErrorCode::Conflict)) => Ok(self.store.log.head()),
            Some(Err(error)) => Err(error),
        }
    }

    pub(super) fn apply(&self, keys: &Keys, entry: &Entry) -> Result<()> {
        let Store { log, directory, barrier, .. } = self.store;
        log.state.lock().apply(keys, entry)?;
        if !entry.body.moved.is_empty() {
            directory.advance(entry.position.sequence);
        }
        log.losses.fetch_add(entry.records_losses().into(), Ordering::SeqCst);
        log.is_in_doubt.store(false, Ordering::SeqCst);
        barrier.settle();
        Ok(())
    }

    pub(crate) fn is_in_doubt(&self) -> bool {
        self.store.log.is_in_doubt.load(Ordering::SeqCst)
    }

    /// Puts a key header in force that was anchored at the present head.
    pub(crate) fn switch_keys(&self, keys: Arc<Keys>) {
        let head = self.store.log.head();
        self.store.log.state.lock().anchor = head;
        self.store.set_keys(keys);
    }

    /// Refuses all appends until the core is opened again.
    pub(crate) fn halt(mut self) {
        *self.may_append = false;
        self.store.host.halt();
    }

    pub(crate) fn checkpoint(&self) -> Result<()> {
        let Store { host, log, .. } = self.store;
        let (id, checkpoint) =
            (ObjectId::numbered(log.head().sequence), log.state.lock().checkpoint());
        host.create(vec![self.store.keys().seal_object(
            host,
            ObjectKind::Checkpoint,
            id,
            checkpoint.encode_to_vec(),
        )?])?;
        let stale = host
            .newest(ObjectKind::Checkpoint, 16)?
            .into_iter()
            .filter(|&other| other <= id)
            .skip(CHECKPOINTS_KEPT);
        host.remove(stale.map(|id| object_name(ObjectKind::Checkpoint, id)).collect())
    }
}
