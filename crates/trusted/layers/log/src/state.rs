//! The state that a log's entries add up to, its checkpoints, and the rules for each entry.

use alloc::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    vec::Vec,
};
use core::{cmp::Ordering, mem};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_format::{ErrorCode, Result, TenantId, add_totals, require, subtract_totals};
use sealstore_keys::Keys;
use sealstore_proto::{
    internal::{Checkpoint, Clock, ListHead, ListRecord, LogEntry, LossChange, Losses},
    limits::SNAPSHOT_TIMES,
    v1::{Signed, StoreTotals},
};

use crate::{
    access::Policy,
    clock::{advance_clock, first_clock},
    entry::{DigestPrefix, Entry, Position, prefix_of},
    list_head::apply_volume,
    list_links,
};

/// Most clients' witnesses are at most this many entries old, so checking them reads no entry.
const REMEMBERED_DIGESTS: usize = 16 << 10;
/// An entry has the digest prefixes of this many before it, so the chain holds across shorter gaps.
const LINKED_PREFIXES: usize = 16;
/// Stands for the digest of an entry that is lost.
pub const UNKNOWN_DIGEST: [u8; 32] = [0; 32];

type TenantList = (TenantId, ListHead);

pub(crate) struct LogState {
    sequence: u64,
    origin: Digest,
    /// The head's digest, after those of the entries that its skip links lead to: one for each
    /// set bit of its number.
    digests: Vec<Digest>,
    /// The digests of the latest entries, the head's first, back to the checkpoint that was loaded.
    recent: VecDeque<Digest>,
    /// That checkpoint's digest prefixes of the entries before `recent`, the latest first.
    before_recent: Vec<DigestPrefix>,
    /// Where the log ended when the key header was adopted.
    pub(crate) anchor: Position,
    pub(crate) totals: StoreTotals,
    pub(crate) policy: Arc<Policy>,
    pub(crate) lists: BTreeMap<TenantId, ListHead>,
    pub(crate) trail: Vec<Position>,
    /// The fields of a checkpoint that need no parsing. Those that are parsed above are empty here.
    pub(crate) recorded: Checkpoint,
}

impl LogState {
    /// The state of the empty log.
    pub(crate) fn new(keys: &Keys, anchor: Position) -> Result<Self> {
        Self::from_checkpoint(keys, anchor, 0, Checkpoint::default())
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

    /// The digest prefixes that the next entry must hold.
    pub(crate) fn recent_prefixes(&self) -> Bytes {
        let latest = (1..=self.sequence).rev().take(LINKED_PREFIXES);
        latest.map_while(|sequence| self.remembered_prefix(sequence)).flatten().collect()
    }

    /// Treats the entries up to `sequence` as lost.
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
            if let Some(unknown) = known.filter(|it| **it == UNKNOWN_DIGEST.into()) {
                *unknown = digest;
            }
        }
        if let Some(summary) = &entry.body.summary
            && self.is_vouched_for(keys, entry)
        {
            *self = Self::from_checkpoint(keys, self.anchor, previous.sequence, summary.clone())?;
        }
        self.apply_with(keys, entry, true)
    }

    /// The anchor fixes the log up to the key header's adoption. Beyond it only the newest key
    /// counts, so whoever has learned an older key can forge nothing.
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
        let Entry { position: Position { sequence, digest }, body, .. } = entry;
        require(entry.previous()? == self.head(), ErrorCode::Damaged)?;
        require(entry.skipped()?.digest == self.next_skip(), ErrorCode::Damaged)?;
        require(self.is_vouched_for(keys, entry), ErrorCode::Damaged)?;
        let policy = body.policy.clone().map(|signed| parse_policy(keys, signed)).transpose()?;
        let follows = policy.as_ref().is_none_or(|policy| match is_past_gap {
            true => policy.body.version > self.policy.body.version,
            false => policy.check_follows(&self.policy).is_ok(),
        });
        require(follows, ErrorCode::Damaged)?;
        let list = self.changed_list(body, is_past_gap)?;
        require((self.recorded.base..=*sequence).contains(&body.base), ErrorCode::Damaged)?;
        if body.base != self.recorded.base {
            (self.trail, self.recorded.base) = (parse_trail(&body.trail)?, body.base);
        }

        self.digests.truncate(sequence.count_ones() as usize - 1);
        self.digests.push(*digest);
        if self.recent.len() == REMEMBERED_DIGESTS {
            self.recent.pop_back();
            self.before_recent.clear();
        }
        self.recent.push_front(*digest);
        self.sequence = *sequence;
        add_totals(&mut self.totals, &body.gained.unwrap_or_default());
        subtract_totals(&mut self.totals, &body.lost.unwrap_or_default());
        self.count_containers(keys, body);
        self.lists.extend(list);
        self.record(body);
        self.recorded.is_policy_outdated |= body.policy_version > self.policy.body.version;
        if let Some(policy) = policy {
            (self.policy, self.recorded.is_policy_outdated) = (policy, false);
        }
        Ok(())
    }

    /// Takes over what `entry` says that needs no check.
    fn record(&mut self, entry: &LogEntry) {
        let recorded = &mut self.recorded;
        recorded.header_serial = recorded.header_serial.max(entry.header_serial);
        recorded.keeps_orphans = entry.keeps_orphans.unwrap_or(recorded.keeps_orphans);
        recorded.clock = entry.clock.clone().or(recorded.clock.take());
        if let Some(epoch) = &entry.epoch {
            recorded.epoch = (!epoch.realm.is_empty()).then(|| epoch.clone());
        }
        if let Some(run) = entry.upkeep_run {
            recorded.failed_runs.retain(|failed| failed.task() != run.task());
            recorded.failed_runs.extend(run.failure.map(|_| run));
        }
        let loses_chunks = entry.moved.iter().any(|each| each.is_lost);
        recorded.losses = match entry.losses() {
            LossChange::LinksLost => Some(Losses { links_lost_at: recorded.clock.clone() }),
            LossChange::GivenUp => Some(Losses::default()),
            LossChange::Ended => None,
            LossChange::None => recorded.losses.take().or(loses_chunks.then(Losses::default)),
        };
    }

    fn count_containers(&mut self, keys: &Keys, entry: &LogEntry) {
        let counts = &mut self.recorded.containers;
        counts.resize(keys.newest().0 as usize, 0);
        let sound = entry.added.iter().chain(&entry.moved).filter(|each| !each.is_lost);
        let new = sound.flat_map(|each| &each.container);
        let changes = new.map(|name| (name, 1)).chain(entry.retired.iter().map(|name| (name, -1)));
        for (name, change) in changes {
            if let Some(count) = counts.get_mut((name.key_generation as usize).wrapping_sub(1)) {
                *count = count.saturating_add_signed(change);
            }
        }
    }

    /// The new head of the one snapshot list that `entry` changes, if it changes any.
    fn changed_list(&self, entry: &LogEntry, is_past_gap: bool) -> Result<Option<TenantList>> {
        let mut list = None;
        for encoded in &entry.list_records {
            let record = ListRecord::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
            let head = self.only_list(&mut list, &record.tenant)?;
            list_links::extend(head, record, encoded, is_past_gap)?;
        }
        if let Some(change) = &entry.volume {
            apply_volume(self.only_list(&mut list, &change.tenant)?, change)?;
        }
        Ok(list)
    }

    /// The head in `list`, which starts as a copy of the tenant's. It fails for a second tenant.
    fn only_list<'a>(
        &self,
        list: &'a mut Option<TenantList>,
        tenant: &Bytes,
    ) -> Result<&'a mut ListHead> {
        let tenant = TenantId::try_from(tenant)?;
        let (first, head) = list.get_or_insert_with(|| (tenant, self.list(tenant)));
        require(*first == tenant, ErrorCode::Damaged).map(|()| head)
    }

    pub(crate) fn list(&self, tenant: TenantId) -> ListHead {
        self.lists.get(&tenant).cloned().unwrap_or_default()
    }

    pub(crate) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            digests: self.digests.iter().map(|it| Bytes::copy_from_slice(it.as_bytes())).collect(),
            totals: Some(self.totals),
            policy: Some(self.policy.signed.clone()),
            lists: self.lists.values().cloned().collect(),
            recent_prefixes: self.recent_prefixes(),
            trail: self.trail.iter().map(|at| at.encode().into()).collect(),
            ..self.recorded.clone()
        }
    }

    pub(crate) fn from_checkpoint(
        keys: &Keys,
        anchor: Position,
        sequence: u64,
        mut recorded: Checkpoint,
    ) -> Result<Self> {
        let digests = mem::take(&mut recorded.digests);
        require(digests.len() == sequence.count_ones() as usize, ErrorCode::Damaged)?;
        require(sequence < u64::MAX, ErrorCode::Damaged)?;
        let digests = digests.iter().map(|digest| Ok(Position::new(0, digest)?.digest));
        let digests: Vec<_> = digests.collect::<Result<_>>()?;
        let prefixes = mem::take(&mut recorded.recent_prefixes);
        Ok(Self {
            sequence,
            origin: Position::origin(keys).digest,
            anchor,
            recent: digests.last().copied().into_iter().collect(),
            before_recent: prefixes.as_chunks().0.iter().skip(1).copied().collect(),
            digests,
            trail: parse_trail(&mem::take(&mut recorded.trail))?,
            totals: recorded.totals.take().unwrap_or_default(),
            policy: parse_policy(keys, recorded.policy.take().unwrap_or_default())?,
            lists: recorded.lists.drain(..).map(parse_list).collect::<Result<_>>()?,
            recorded,
        })
    }

    /// The store's clock, if the host's says `reading`.
    pub(crate) fn clock_at(&self, reading: i64) -> Clock {
        let reading = reading.clamp(*SNAPSHOT_TIMES.start(), *SNAPSHOT_TIMES.end());

        // Until an entry has recorded the clock, the last backup is all that is known of it.
        let last_backup = || self.lists.values().filter_map(|list| list.last_backup).max();
        let first = || first_clock(last_backup().unwrap_or(reading));
        advance_clock(self.recorded.clock.clone().unwrap_or_else(first), reading)
    }
}

/// Checks the owner's signature, since a host that once held the log's key could write a policy.
fn parse_policy(keys: &Keys, signed: Signed) -> Result<Arc<Policy>> {
    if !signed.body.is_empty() {
        keys.header.owners().check_stored_policy(&signed).map_err(|_| ErrorCode::Damaged)?;
    }
    Policy::parse(signed).map(Arc::new).map_err(|_| ErrorCode::Damaged)
}

/// Refuses counts that later entries could overflow. No real log is long enough to reach them.
fn parse_list(head: ListHead) -> Result<TenantList> {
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
