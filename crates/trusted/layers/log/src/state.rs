//! What the log amounts to, and its checkpoints.

use alloc::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    vec::Vec,
};
use core::cmp::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_boundary::Host;
use sealstore_format::{
    ErrorCode, ObjectId, Result, TenantId, add_totals, require, subtract_totals,
};
use sealstore_keys::Keys;
use sealstore_proto::{
    internal::{
        Checkpoint, Clock, ContainerName, ListHead, ListRecord, LogEntry, LossChange, Losses,
        ObjectKind, SavedEpoch,
    },
    limits::SNAPSHOT_TIMES,
    v1::{self, Signed, StoreTotals},
};

use crate::{
    clock::{advance_clock, first_clock},
    entry::{self, DigestPrefix, Entry, Position, prefix_of},
    list_head::{apply_record, apply_volume},
    policy::Policy,
};

const CHECKPOINTS_TRIED: u32 = 4;
/// Most clients were last here within so many entries.
const REMEMBERED_DIGESTS: usize = 16 << 10;
/// An entry names so many of those before it, so the chain holds across a gap of one fewer.
const LINKED_PREFIXES: usize = 16;
/// Stands for the digest of an entry that is lost.
pub const UNKNOWN_DIGEST: [u8; 32] = [0; 32];

pub(crate) struct State {
    sequence: u64,
    origin: Digest,
    /// The head's digest, after those of the entries that its skip links lead to: one for each
    /// set bit of its number.
    digests: Vec<Digest>,
    /// Those of the latest entries, the head's first, back to the checkpoint that this core began from.
    recent: VecDeque<Digest>,
    /// The prefixes that this checkpoint had of the entries before those, the latest first.
    before_recent: Vec<DigestPrefix>,
    /// Where the log ended when the key header was adopted.
    pub(crate) anchor: Position,
    pub(crate) header_serial: u64,
    pub(crate) totals: StoreTotals,
    pub(crate) policy: Arc<Policy>,
    pub(crate) lists: BTreeMap<TenantId, ListHead>,
    /// How many containers each key generation has.
    pub(crate) containers: Vec<u64>,
    pub(crate) base: u64,
    pub(crate) trail: Vec<Position>,
    pub(crate) epoch: Option<SavedEpoch>,
    pub(crate) clock: Option<Clock>,
    pub(crate) failed_runs: Vec<v1::UpkeepRun>,
    pub(crate) losses: Option<Losses>,
    pub(crate) keeps_strays: bool,
    pub(crate) is_policy_outdated: bool,
}

impl State {
    pub(crate) fn new(keys: &Keys, anchor: Position) -> Result<Self> {
        Ok(Self {
            sequence: 0,
            origin: Position::origin(keys).digest,
            anchor,
            digests: Vec::new(),
            recent: VecDeque::new(),
            before_recent: Vec::new(),
            header_serial: 0,
            totals: StoreTotals::default(),
            policy: Arc::new(Policy::parse(Signed::default())?),
            lists: BTreeMap::new(),
            containers: Vec::new(),
            base: 0,
            trail: Vec::new(),
            epoch: None,
            clock: None,
            failed_runs: Vec::new(),
            losses: None,
            keeps_strays: false,
            is_policy_outdated: false,
        })
    }

    /// Reads the log from its latest checkpoint to its end. It fails at a gap.
    pub(crate) fn load(host: &Host, keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let anchor = Position::decrypt_anchor(keys, anchor)?;
        // The newest entry is not believed yet: whatever it says, the chain has to lead up to it.
        let last = entry::last_sequence(host)?;
        let base = entry::newest_readable(host, keys, last)?.map_or(0, |newest| newest.body.base);
        let mut state = Self::restore(host, keys, anchor, base)?;
        // A missing entry fails here, so that the log is never continued from before a gap.
        for sequence in state.head().sequence + 1..=last {
            state.apply(keys, &entry::read(host, keys, sequence)?)?;
        }
        let is_current = state.head().sequence >= anchor.sequence
            && state.header_serial <= keys.header.body().serial;
        require(is_current, ErrorCode::Damaged)?;
        Ok(state)
    }

    /// The latest state that is stored whole, of a log that can be read from `base` on.
    pub(crate) fn restore(host: &Host, keys: &Keys, anchor: Position, base: u64) -> Result<Self> {
        let checkpoints = host.newest(ObjectKind::Checkpoint, CHECKPOINTS_TRIED)?.into_iter();
        let restored = checkpoints
            .filter(|&id| id >= ObjectId::numbered(base))
            .find_map(|id| Self::read_checkpoint(host, keys, anchor, id).ok());
        match (restored, base.checked_sub(1)) {
            (Some(state), _) => Ok(state),
            (None, None) => Self::new(keys, anchor),
            (None, Some(before)) => {
                let summary = entry::read(host, keys, base)?.body.summary;
                Self::from_checkpoint(keys, anchor, before, summary.ok_or(ErrorCode::Damaged)?)
            }
        }
    }

    pub(crate) fn remembered(&self, sequence: u64) -> Option<Digest> {
        self.recent.get(usize::try_from(self.sequence.checked_sub(sequence)?).ok()?).copied()
    }

    pub(crate) fn remembered_prefix(&self, sequence: u64) -> Option<DigestPrefix> {
        let age = usize::try_from(self.sequence.checked_sub(sequence)?).ok()?;
        match age.checked_sub(self.recent.len()) {
            Some(place) => self.before_recent.get(place).copied(),
            None => self.recent.get(age).map(prefix_of),
        }
    }

    /// What the next entry says of those before it.
    pub(crate) fn recent_prefixes(&self) -> Bytes {
        let latest = (1..=self.sequence).rev().take(LINKED_PREFIXES);
        latest.map_while(|sequence| self.remembered_prefix(sequence)).flatten().collect()
    }

    /// Takes the entries up to `sequence` for lost.
    pub(crate) fn skip_to(&mut self, sequence: u64) {
        // Both numbers' skip links end in the same entries, as far as their bits start alike.
        let differing = u64::BITS - (self.sequence ^ sequence).leading_zeros();
        self.digests.truncate(sequence.checked_shr(differing).unwrap_or(0).count_ones() as usize);
        self.digests.resize(sequence.count_ones() as usize, UNKNOWN_DIGEST.into());
        self.recent.clear();
        self.before_recent.clear();
        self.sequence = sequence;
    }

    /// Applies an entry that comes after lost ones, and takes its word for what those led to.
    pub(crate) fn apply_past_gap(&mut self, keys: &Keys, entry: &Entry) -> Result<()> {
        let (previous, skipped) = (entry.previous()?, entry.skipped()?);
        self.skip_to(previous.sequence);
        for Position { sequence, digest } in [previous, skipped] {
            let known = self.digests.get_mut((sequence.count_ones() as usize).wrapping_sub(1));
            known
                .filter(|it| **it == UNKNOWN_DIGEST.into())
                .into_iter()
                .for_each(|it| *it = digest);
        }
        if let Some(summary) =
            entry.body.summary.clone().filter(|_| self.is_vouched_for(keys, entry))
        {
            *self = Self::from_checkpoint(keys, self.anchor, previous.sequence, summary)?;
        }
        self.apply_with(keys, entry, true)
    }

    /// The anchor pins the log up to the key header. Beyond it only the newest key counts, so
    /// whoever learned an older one can forge nothing.
    fn is_vouched_for(&self, keys: &Keys, entry: &Entry) -> bool {
        match entry.position.sequence.cmp(&self.anchor.sequence) {
            Ordering::Less => true,
            Ordering::Equal => entry.position == self.anchor,
            Ordering::Greater => entry.generation == keys.newest(),
        }
    }

    pub(crate) fn head(&self) -> Position {
        Position { sequence: self.sequence, digest: *self.digests.last().unwrap_or(&self.origin) }
    }

    /// The digest that the next entry's skip link must hold.
    pub(crate) fn next_skip(&self) -> Digest {
        let kept = (self.sequence & self.sequence.wrapping_add(1)).count_ones() as usize;
        *self.digests.get(kept.wrapping_sub(1)).unwrap_or(&self.origin)
    }

    /// Applies the next entry, or fails and changes nothing.
    pub(crate) fn apply(&mut self, keys: &Keys, entry: &Entry) -> Result<()> {
        self.apply_with(keys, entry, false)
    }

    fn apply_with(&mut self, keys: &Keys, entry: &Entry, is_past_gap: bool) -> Result<()> {
        let sequence = entry.position.sequence;
        require(
            entry.previous()? == self.head() && entry.skipped()?.digest == self.next_skip(),
            ErrorCode::Damaged,
        )?;
        require(self.is_vouched_for(keys, entry), ErrorCode::Damaged)?;
        let policy =
            entry.body.policy.clone().map(|signed| parse_policy(keys, signed)).transpose()?;
        let follows = policy.as_ref().is_none_or(|policy| match is_past_gap {
            true => policy.body.version > self.policy.body.version,
            false => policy.check_follows(&self.policy).is_ok(),
        });
        require(follows, ErrorCode::Damaged)?;
        let mut list = None;
        for encoded in &entry.body.list_records {
            list = Some(self.changed_list(list, encoded, is_past_gap)?);
        }
        if let Some(change) = &entry.body.volume {
            let tenant = TenantId::try_from(&change.tenant)?;
            let known = || (tenant, self.lists.get(&tenant).cloned().unwrap_or_default());
            let (same, head) = list.get_or_insert_with(known);
            require(*same == tenant, ErrorCode::Damaged)?;
            apply_volume(head, change)?;
        }
        require((self.base..=sequence).contains(&entry.body.base), ErrorCode::Damaged)?;
        if entry.body.base != self.base {
            (self.trail, self.base) = (parse_trail(&entry.body.trail)?, entry.body.base);
        }

        self.digests.truncate(sequence.count_ones() as usize - 1);
        self.digests.push(entry.position.digest);
        if self.recent.len() == REMEMBERED_DIGESTS {
            self.recent.pop_back();
            self.before_recent.clear();
        }
        self.recent.push_front(entry.position.digest);
        self.sequence = sequence;
        self.header_serial = self.header_serial.max(entry.body.header_serial);
        add_totals(&mut self.totals, &entry.body.gained.unwrap_or_default());
        subtract_totals(&mut self.totals, &entry.body.lost.unwrap_or_default());
        self.count_containers(keys, &entry.body);
        self.lists.extend(list);
        if let Some(epoch) = &entry.body.epoch {
            self.epoch = (!epoch.realm.is_empty()).then(|| epoch.clone());
        }
        if let Some(clock) = &entry.body.clock {
            self.clock = Some(clock.clone());
        }
        if let Some(run) = entry.body.upkeep_run {
            self.failed_runs.retain(|failed| failed.task() != run.task());
            self.failed_runs.extend(run.failure.map(|_| run));
        }
        self.follow_losses(&entry.body);
        self.keeps_strays = entry.body.keeps_strays.unwrap_or(self.keeps_strays);
        self.is_policy_outdated |= entry.body.policy_version > self.policy.body.version;
        if let Some(policy) = policy {
            (self.policy, self.is_policy_outdated) = (policy, false);
        }
        Ok(())
    }

    fn follow_losses(&mut self, entry: &LogEntry) {
        match entry.losses() {
            LossChange::LinksLost => {
                self.losses = Some(Losses { links_lost_at: self.clock.clone() })
            }
            LossChange::GivenUp => self.losses = Some(Losses::default()),
            LossChange::Ended => self.losses = None,
            LossChange::None if entry.moved.iter().any(|each| each.is_lost) => {
                self.losses.get_or_insert_default();
            }
            LossChange::None => {}
        }
    }

    fn count_containers(&mut self, keys: &Keys, entry: &LogEntry) {
        self.containers.resize(keys.newest().0 as usize, 0);
        let sound = entry.added.iter().chain(&entry.moved).filter(|each| !each.is_lost);
        let new = sound.flat_map(|each| &each.container);
        let changes = new.map(|name| (name, 1)).chain(entry.retired.iter().map(|name| (name, -1)));
        for (ContainerName { key_generation, .. }, change) in changes {
            if let Some(count) = self.containers.get_mut((*key_generation as usize).wrapping_sub(1))
            {
                *count = count.saturating_add_signed(change);
            }
        }
    }

    /// `so_far` is what the entry's earlier records made of the snapshot list.
    fn changed_list(
        &self,
        so_far: Option<(TenantId, ListHead)>,
        encoded: &Bytes,
        is_past_gap: bool,
    ) -> Result<(TenantId, ListHead)> {
        let change = ListRecord::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
        let tenant = TenantId::try_from(&change.tenant)?;
        let (same, mut head) = so_far
            .unwrap_or_else(|| (tenant, self.lists.get(&tenant).cloned().unwrap_or_default()));
        if is_past_gap && (head.records + 1..1 << 63).contains(&change.place) {
            (head.records, head.digest) = (change.place, change.previous.clone());
        }
        require(
            same == tenant && change.place == head.records && change.previous == head.digest,
            ErrorCode::Damaged,
        )?;
        apply_record(&mut head, change, encoded);
        Ok((tenant, head))
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            digests: self
                .digests
                .iter()
                .map(|digest| Bytes::copy_from_slice(digest.as_bytes()))
                .collect(),
            header_serial: self.header_serial,
            totals: Some(self.totals),
            policy: Some(self.policy.signed.clone()),
            lists: self.lists.values().cloned().collect(),
            containers: self.containers.clone(),
            base: self.base,
            epoch: self.epoch.clone(),
            clock: self.clock.clone(),
            failed_runs: self.failed_runs.clone(),
            losses: self.losses.clone(),
            keeps_strays: self.keeps_strays,
            is_policy_outdated: self.is_policy_outdated,
            recent_prefixes: self.recent_prefixes(),
            trail: self.trail.iter().map(|at| at.encode().into()).collect(),
        }
    }

    fn read_checkpoint(host: &Host, keys: &Keys, anchor: Position, id: ObjectId) -> Result<Self> {
        let part = host.read_whole(ObjectKind::Checkpoint, id)?;
        // Nothing else vouches for a checkpoint, so an older key is not enough.
        require(part.key_generation == keys.newest().0, ErrorCode::Damaged)?;
        let checkpoint =
            Checkpoint::decode(keys.decrypt_object(ObjectKind::Checkpoint, id, &part)?);
        Self::from_checkpoint(
            keys,
            anchor,
            id.number()?,
            checkpoint.map_err(|_| ErrorCode::Damaged)?,
        )
    }

    pub(crate) fn from_checkpoint(
        keys: &Keys,
        anchor: Position,
        sequence: u64,
        checkpoint: Checkpoint,
    ) -> Result<Self> {
        let Checkpoint {
            digests,
            header_serial,
            totals,
            policy,
            lists,
            containers,
            base,
            trail,
            epoch,
            clock,
            failed_runs,
            losses,
            keeps_strays,
            is_policy_outdated,
            recent_prefixes,
        } = checkpoint;
        require(
            digests.len() == sequence.count_ones() as usize && sequence < u64::MAX,
            ErrorCode::Damaged,
        )?;
        let digests = digests.iter().map(|digest| Ok(Position::new(0, digest)?.digest));
        let digests: Vec<_> = digests.collect::<Result<_>>()?;
        Ok(Self {
            sequence,
            recent: digests.last().copied().into_iter().collect(),
            before_recent: recent_prefixes.as_chunks().0.iter().skip(1).copied().collect(),
            digests,
            header_serial,
            containers,
            base,
            trail: parse_trail(&trail)?,
            epoch,
            clock,
            failed_runs,
            losses,
            keeps_strays,
            is_policy_outdated,
            totals: totals.unwrap_or_default(),
            policy: parse_policy(keys, policy.unwrap_or_default())?,
            lists: lists.into_iter().map(parse_list).collect::<Result<_>>()?,
            ..Self::new(keys, anchor)?
        })
    }

    /// The store's clock, if the host's says `reading`.
    pub(crate) fn clock_at(&self, reading: i64) -> Clock {
        let reading = reading.clamp(*SNAPSHOT_TIMES.start(), *SNAPSHOT_TIMES.end());

        // Until an entry has recorded the clock, the last backup is all that is known of it.
        let last_backup = || self.lists.values().filter_map(|list| list.last_backup).max();
        let known =
            self.clock.clone().unwrap_or_else(|| first_clock(last_backup().unwrap_or(reading)));
        advance_clock(known, reading)
    }
}

/// The log's key is not enough: a host that once held it could have written itself a policy.
fn parse_policy(keys: &Keys, signed: Signed) -> Result<Arc<Policy>> {
    if !signed.body.is_empty() {
        keys.header.owners().check_stored_policy(&signed).map_err(|_| ErrorCode::Damaged)?;
    }
    Policy::parse(signed).map(Arc::new).map_err(|_| ErrorCode::Damaged)
}

/// Entries add to these counts, which no log is long enough to bring near their end.
fn parse_list(head: ListHead) -> Result<(TenantId, ListHead)> {
    require(head.records.max(head.edits).max(head.snapshots) < 1 << 63, ErrorCode::Damaged)?;
    Ok((TenantId::try_from(&head.tenant)?, head))
}

fn parse_trail(encoded: &[Bytes]) -> Result<Vec<Position>> {
    encoded.iter().map(|at| Position::decode(at).ok_or(ErrorCode::Damaged)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkpoint_whose_counts_could_overflow_is_refused() {
        let head = ListHead { tenant: alloc::vec![0; 16].into(), ..Default::default() };
        let bad = [
            ListHead { records: u64::MAX, ..head.clone() },
            ListHead { edits: u64::MAX, ..head.clone() },
            ListHead { snapshots: u64::MAX, ..head.clone() },
        ];
        assert!(bad.into_iter().all(|head| parse_list(head).is_err()));
        assert!(parse_list(head).is_ok());
    }
}
