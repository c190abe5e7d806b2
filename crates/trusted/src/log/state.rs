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
use sealstore_proto::{
    internal::{
        Checkpoint, Clock, ContainerName, LogEntry, LossChange, Losses, ObjectKind, SavedEpoch,
        ShelfChange, ShelfHead,
    },
    v1::{Signed, StoreTotals, UpkeepRun},
};

use super::{
    entry::{self, Entry, Position},
    shelf,
    totals::{add_totals, subtract_totals},
    trail::{Print, print_of},
};
use crate::{
    ErrorCode, Result,
    access::Policy,
    host::Host,
    ids::{ObjectId, TenantId},
    keys::Keys,
    require,
};

const CHECKPOINTS_TRIED: u32 = 4;
/// Most clients were last here within so many entries.
const REMEMBERED_DIGESTS: usize = 16 << 10;
/// An entry names so many of those before it, so the chain holds across a gap of one fewer.
const LINKED_PRINTS: usize = 16;
/// Stands for the digest of an entry that is lost.
pub(crate) const UNKNOWN_DIGEST: [u8; 32] = [0; 32];

pub(super) struct State {
    sequence: u64,
    origin: Digest,
    /// The head's digest, after those of the entries that its skip links lead to: one for each
    /// set bit of its number.
    digests: Vec<Digest>,
    /// Those of the latest entries, the head's first, back to the checkpoint that this core began from.
    recent: VecDeque<Digest>,
    /// The prints that this checkpoint had of the entries before those, the latest first.
    before_recent: Vec<Print>,
    /// Where the log ended when the key header was adopted.
    pub(super) anchor: Position,
    pub(super) header_serial: u64,
    pub(super) totals: StoreTotals,
    pub(super) policy: Arc<Policy>,
    pub(super) shelves: BTreeMap<TenantId, ShelfHead>,
    /// How many containers each key generation has.
    pub(super) containers: Vec<u64>,
    pub(super) base: u64,
    pub(super) trail: Vec<Position>,
    pub(super) epoch: Option<SavedEpoch>,
    pub(super) clock: Option<Clock>,
    pub(super) failed_runs: Vec<UpkeepRun>,
    pub(super) losses: Option<Losses>,
    pub(super) keeps_strays: bool,
    pub(super) is_policy_outdated: bool,
}

impl State {
    pub(super) fn new(keys: &Keys, anchor: Position) -> Result<Self> {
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
            shelves: BTreeMap::new(),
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

    /// The latest state that is stored whole, of a log that can be read from `base` on.
    pub(super) fn restore(host: &Host, keys: &Keys, anchor: Position, base: u64) -> Result<Self> {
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

    pub(super) fn remembered(&self, sequence: u64) -> Option<Digest> {
        self.recent.get(usize::try_from(self.sequence.checked_sub(sequence)?).ok()?).copied()
    }

    pub(super) fn remembered_print(&self, sequence: u64) -> Option<Print> {
        let age = usize::try_from(self.sequence.checked_sub(sequence)?).ok()?;
        match age.checked_sub(self.recent.len()) {
            Some(place) => self.before_recent.get(place).copied(),
            None => self.recent.get(age).map(print_of),
        }
    }

    /// What the next entry says of those before it.
    pub(super) fn recent_prints(&self) -> Bytes {
        let latest = (1..=self.sequence).rev().take(LINKED_PRINTS);
        latest.map_while(|sequence| self.remembered_print(sequence)).flatten().collect()
    }

    /// Takes the entries up to `sequence` for lost.
    pub(super) fn skip_to(&mut self, sequence: u64) {
        // Both numbers' skip links end in the same entries, as far as their bits start alike.
        let differing = u64::BITS - (self.sequence ^ sequence).leading_zeros();
        self.digests.truncate(sequence.checked_shr(differing).unwrap_or(0).count_ones() as usize);
        self.digests.resize(sequence.count_ones() as usize, UNKNOWN_DIGEST.into());
        self.recent.clear();
        self.before_recent.clear();
        self.sequence = sequence;
    }

    /// Applies an entry that comes after lost ones, and takes its word for what those led to.
    pub(super) fn apply_past_gap(&mut self, keys: &Keys, entry: &Entry) -> Result<()> {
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

    pub(super) fn head(&self) -> Position {
        Position { sequence: self.sequence, digest: *self.digests.last().unwrap_or(&self.origin) }
    }

    /// The digest that the next entry's skip link must hold.
    pub(super) fn next_skip(&self) -> Digest {
        let kept = (self.sequence & self.sequence.wrapping_add(1)).count_ones() as usize;
        *self.digests.get(kept.wrapping_sub(1)).unwrap_or(&self.origin)
    }

    /// Applies the next entry, or fails and changes nothing.
    pub(super) fn apply(&mut self, keys: &Keys, entry: &Entry) -> Result<()> {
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
        let mut shelf = None;
        for encoded in &entry.body.shelf_changes {
            shelf = Some(self.changed_shelf(shelf, encoded, is_past_gap)?);
        }
        if let Some(change) = &entry.body.volume {
            let tenant = TenantId::try_from(&change.tenant)?;
            let known = || (tenant, self.shelves.get(&tenant).cloned().unwrap_or_default());
            let (same, head) = shelf.get_or_insert_with(known);
            require(*same == tenant, ErrorCode::Damaged)?;
            super::volumes::apply(head, change)?;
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
        self.shelves.extend(shelf);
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

    /// `so_far` is what the entry's earlier records made of the shelf.
    fn changed_shelf(
        &self,
        so_far: Option<(TenantId, ShelfHead)>,
        encoded: &Bytes,
        is_past_gap: bool,
    ) -> Result<(TenantId, ShelfHead)> {
        let change = ShelfChange::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
        let tenant = TenantId::try_from(&change.tenant)?;
        let (same, mut head) = so_far
            .unwrap_or_else(|| (tenant, self.shelves.get(&tenant).cloned().unwrap_or_default()));
        if is_past_gap && (head.records + 1..1 << 63).contains(&change.place) {
            (head.records, head.digest) = (change.place, change.previous.clone());
        }
        require(
            same == tenant && change.place == head.records && change.previous == head.digest,
            ErrorCode::Damaged,
        )?;
        head.tenant = tenant.into();
        head.records += 1;
        head.edits += u64::from(change.added.is_none() || change.restarts);
        if change.restarts {
            (head.first, head.snapshots) = (change.place, 0);
            (head.logical_bytes, head.kept_bytes) = (0, 0);
        }
        head.digest = shelf::record_digest(encoded);
        super::volumes::apply_verdicts(&mut head, &change);
        if let Some(snapshot) =
            change.added.filter(|added| !added.partial).and_then(|added| added.snapshot)
        {
            head.snapshots += 1;
            head.logical_bytes = head.logical_bytes.saturating_add(shelf::content_size(&snapshot));
            head.kept_bytes = head.kept_bytes.saturating_add(shelf::counted_bytes(&snapshot));
            if !snapshot.imported && !change.is_restated {
                head.last_backup = Some(snapshot.clock_time.unwrap_or(snapshot.time));
                head.refusal.take_if(|refusal| snapshot.length > refusal.room);
                if let Some(refusal) = &mut head.refusal {
                    refusal.backups_since = refusal.backups_since.saturating_add(1);
                }
            }
        }
        head.refusal = change.refusal.or(head.refusal);
        head.kept_bytes = head.kept_bytes.saturating_sub(change.purged_bytes);
        for forgotten in change.forgotten {
            head.snapshots = head.snapshots.saturating_sub(1);
            head.logical_bytes = head.logical_bytes.saturating_sub(forgotten.size);
        }
        for unforgotten in change.unforgotten {
            head.snapshots += 1;
            head.logical_bytes = head.logical_bytes.saturating_add(unforgotten.size);
        }
        Ok((tenant, head))
    }

    pub(super) fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            digests: self
                .digests
                .iter()
                .map(|digest| Bytes::copy_from_slice(digest.as_bytes()))
                .collect(),
            header_serial: self.header_serial,
            totals: Some(self.totals),
            policy: Some(self.policy.signed.clone()),
            shelves: self.shelves.values().cloned().collect(),
            containers: self.containers.clone(),
            base: self.base,
            epoch: self.epoch.clone(),
            clock: self.clock.clone(),
            failed_runs: self.failed_runs.clone(),
            losses: self.losses.clone(),
            keeps_strays: self.keeps_strays,
            is_policy_outdated: self.is_policy_outdated,
            recent_prints: self.recent_prints(),
            trail: self.trail.iter().map(|at| at.encode().into()).collect(),
        }
    }

    fn read_checkpoint(host: &Host, keys: &Keys, anchor: Position, id: ObjectId) -> Result<Self> {
        let part = host.read_whole(ObjectKind::Checkpoint, id)?;
        // Nothing else vouches for a checkpoint, so an older key is not enough.
        require(part.key_generation == keys.newest().0, ErrorCode::Damaged)?;
        let checkpoint = Checkpoint::decode(keys.open_object(ObjectKind::Checkpoint, id, &part)?);
        Self::from_checkpoint(
            keys,
            anchor,
            id.number()?,
            checkpoint.map_err(|_| ErrorCode::Damaged)?,
        )
    }

    pub(super) fn from_checkpoint(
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
            shelves,
            containers,
            base,
            trail,
            epoch,
            clock,
            failed_runs,
            losses,
            keeps_strays,
            is_policy_outdated,
            recent_prints,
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
            before_recent: recent_prints.as_chunks().0.iter().skip(1).copied().collect(),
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
            shelves: shelves.into_iter().map(parse_shelf).collect::<Result<_>>()?,
            ..Self::new(keys, anchor)?
        })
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
fn parse_shelf(head: ShelfHead) -> Result<(TenantId, ShelfHead)> {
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
        let head = ShelfHead { tenant: alloc::vec![0; 16].into(), ..Default::default() };
        let bad = [
            ShelfHead { records: u64::MAX, ..head.clone() },
            ShelfHead { edits: u64::MAX, ..head.clone() },
            ShelfHead { snapshots: u64::MAX, ..head.clone() },
        ];
        assert!(bad.into_iter().all(|head| parse_shelf(head).is_err()));
        assert!(parse_shelf(head).is_ok());
    }
}
