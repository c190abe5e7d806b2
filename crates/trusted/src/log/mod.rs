//! The log, which alone says what exists: a hash chain of encrypted entries, with checkpoints.

mod clock;
mod entry;
mod follow;
#[cfg(any(fuzzing, clippy))]
pub(crate) mod fuzzing;
mod outline;
mod refresh;
mod salvage;
mod shelf;
mod state;
mod totals;
mod trail;
mod volumes;
mod writer;

use alloc::{sync::Arc, vec::Vec};
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use sealstore_authority::Digest;
use sealstore_proto::{
    internal::{Losses, SavedEpoch, ShelfHead},
    v1::{StoreTotals, UpkeepRun},
};
use spin::Mutex;

use self::state::State;
pub(crate) use self::{
    clock::{HostClock, Moment},
    entry::{Entry, Position},
    follow::Cursor,
    salvage::{Condition, Counts},
    shelf::{ShelfScan, Shelved, again_if_restated, counted_bytes},
    state::UNKNOWN_DIGEST,
    totals::add_totals,
    trail::{PAGE_PRINTS, Print, TRAIL_PAGE_BYTES, UNKNOWN_PRINT, print_of},
    volumes::{kept_bytes, volume_lengths},
    writer::Change,
};
use crate::{
    ErrorCode, Result,
    access::Policy,
    host::Host,
    ids::TenantId,
    keys::{Keys, Token},
    require,
    store::Store,
};

pub(crate) struct Log {
    state: Mutex<State>,
    /// Held across appends, which wait for the disk. False once appending is no longer safe.
    writing: Mutex<bool>,
    caches_lag: AtomicBool,
    /// An append has failed, and its entry may yet land.
    is_in_doubt: AtomicBool,
    losses: AtomicU64,
    condition: Mutex<Condition>,
}

impl Log {
    pub(crate) fn open(host: &Host, keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let anchor = Position::open_anchor(keys, anchor)?;
        // The newest entry is not believed yet: whatever it says, the chain has to lead up to it.
        let last = entry::last_sequence(host)?;
        let base = entry::newest_readable(host, keys, last)?.map_or(0, |newest| newest.body.base);
        let mut state = State::restore(host, keys, anchor, base)?;
        // A missing entry fails here, so that the log is never continued from before a gap.
        for sequence in state.head().sequence + 1..=last {
            state.apply(keys, &entry::read(host, keys, sequence)?)?;
        }
        let is_current = state.head().sequence >= anchor.sequence
            && state.header_serial <= keys.header.body().serial;
        require(is_current, ErrorCode::Damaged)?;
        Ok(Self::with(state))
    }

    fn with(state: State) -> Self {
        Self {
            state: Mutex::new(state),
            writing: Mutex::new(true),
            caches_lag: AtomicBool::new(false),
            is_in_doubt: AtomicBool::new(false),
            losses: AtomicU64::new(0),
            condition: Mutex::new(Condition::Whole),
        }
    }

    /// Has the host's caches checked against the log when the next session starts.
    pub(crate) fn suspect_caches(&self) {
        self.caches_lag.store(true, Ordering::Relaxed);
    }

    pub(crate) fn caches_lag(&self) -> bool {
        self.caches_lag.load(Ordering::Relaxed)
    }

    /// Grows with each entry that records a loss, before the next entry can be appended.
    pub(crate) fn losses(&self) -> u64 {
        self.losses.load(Ordering::SeqCst)
    }

    /// Present while any chunk is recorded as lost.
    pub(crate) fn lost_chunks(&self) -> Option<Losses> {
        self.state.lock().losses.clone()
    }

    /// Whether containers that the log does not name may hold snapshots that it has lost.
    pub(crate) fn keeps_strays(&self) -> bool {
        self.state.lock().keeps_strays
    }

    /// Whether a change of the policy is lost, and the owner has made none since.
    pub(crate) fn is_policy_outdated(&self) -> bool {
        self.state.lock().is_policy_outdated
    }

    /// The digest of one of the latest entries, which does not depend on its file.
    pub(crate) fn remembered(&self, sequence: u64) -> Option<Digest> {
        self.state.lock().remembered(sequence)
    }

    /// Likewise its print, which is also known of a few entries before the core's start.
    pub(crate) fn remembered_print(&self, sequence: u64) -> Option<Print> {
        self.state.lock().remembered_print(sequence)
    }

    pub(crate) fn head(&self) -> Position {
        self.state.lock().head()
    }

    /// Where the log ended when the key header in force was adopted.
    pub(crate) fn anchor(&self) -> Position {
        self.state.lock().anchor
    }

    /// The entry from which the log can be read; 0 if it has never been shortened.
    pub(crate) fn base(&self) -> u64 {
        self.state.lock().base
    }

    pub(crate) fn policy(&self) -> Arc<Policy> {
        self.state.lock().policy.clone()
    }

    /// What the last clean stop saved, unless that has been taken since.
    pub(crate) fn saved_epoch(&self) -> Option<SavedEpoch> {
        self.state.lock().epoch.clone()
    }

    /// The runs of upkeep that have failed, and that no later run of their task has made good.
    pub(crate) fn failed_runs(&self) -> Vec<UpkeepRun> {
        self.state.lock().failed_runs.clone()
    }

    pub(crate) fn totals(&self) -> StoreTotals {
        self.state.lock().totals
    }

    pub(crate) fn shelf(&self, tenant: TenantId) -> ShelfHead {
        self.state.lock().shelves.get(&tenant).cloned().unwrap_or_default()
    }

    /// The head of the log, with the totals and the heads of all shelves as of it.
    pub(crate) fn moment(&self) -> (Position, StoreTotals, Vec<ShelfHead>) {
        let state = self.state.lock();
        (state.head(), state.totals, state.shelves.values().cloned().collect())
    }

    /// How many key generations, from the first on and before the newest, have no container.
    pub(crate) fn emptied_generations(&self, keys: &Keys) -> u32 {
        let containers = &self.state.lock().containers;
        let is_empty =
            |place: &u32| containers.get(*place as usize).is_none_or(|&count| count == 0);
        (0..keys.newest().0.saturating_sub(1)).take_while(is_empty).count() as u32
    }

    /// The snapshots and logical bytes of all tenants.
    pub(crate) fn all_shelves(&self) -> (u64, u64) {
        self.state.lock().shelves.values().fold((0, 0), |(snapshots, bytes), shelf| {
            (snapshots.saturating_add(shelf.snapshots), bytes.saturating_add(shelf.logical_bytes))
        })
    }
}

impl Store {
    /// A token for the head of the log. It is opaque, so it tells a tenant nothing of the others.
    /// It is empty while nothing proves the head.
    pub(crate) fn witness(&self) -> Result<Bytes> {
        if self.log.is_broken() {
            return Ok(Bytes::new());
        }
        self.keys().seal_token(&self.host, Token::Witness, &self.log.head().encode())
    }

    /// Checks that the log still holds the state that `witness` stands for. If a gap keeps that from
    /// being proven, it fails too, unless the session `repairs` the log: then it returns false.
    pub(crate) fn check_witness(&self, witness: &[u8], repairs: bool) -> Result<bool> {
        let position = self.keys().open_token(Token::Witness, witness).ok();
        let position =
            position.and_then(|bytes| Position::decode(&bytes)).ok_or(ErrorCode::RolledBack)?;
        match self.log_contains(position) {
            Ok(true) => return Ok(true),
            Err(ErrorCode::Damaged) if !repairs => return Err(self.log_failure()),
            Err(ErrorCode::Damaged) if self.may_contain(position)? => return Ok(false),
            Ok(false) | Err(ErrorCode::Damaged) => {}
            Err(error) => return Err(error),
        }
        if !self.is_follower || !self.is_behind_writer() {
            self.suspect_end();
        }
        Err(ErrorCode::RolledBack)
    }

    /// An entry that the log must have. If that has lost it, a repair gets to know.
    pub(super) fn entry(&self, sequence: u64) -> Result<Entry> {
        entry::read(&self.host, &self.keys(), sequence).inspect_err(|&error| {
            if error == ErrorCode::Damaged && sequence >= self.log.base() {
                self.suspect_records();
            }
        })
    }

    /// The position before the log's base. Nothing vouches for it but the entries that follow.
    pub(crate) fn log_start(&self) -> Result<Position> {
        match self.log.base() {
            0 => Ok(Position::origin(&self.keys())),
            base => self.entry(base)?.previous(),
        }
    }

    /// The entry after `position`. Only reaching a known position proves that it is this log's.
    pub(crate) fn entry_after(&self, position: Position) -> Result<Entry> {
        let entry = self.entry(position.sequence.saturating_add(1))?;
        require(entry.previous()? == position, ErrorCode::Damaged)?;
        Ok(entry)
    }
}
