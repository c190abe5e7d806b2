//! What the log amounts to, and its checkpoints.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};
use core::cmp::Ordering;

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::{
    internal::{
        Checkpoint, Clock, ContainerName, LogEntry, ObjectKind, SavedEpoch, ShelfChange, ShelfHead,
    },
    v1::{Signed, StoreTotals, UpkeepRun},
};

use super::{
    entry::{Entry, Position},
    shelf,
    totals::{add_totals, subtract_totals},
};
use crate::{
    ErrorCode, Result,
    access::Policy,
    host::Host,
    ids::{ObjectId, TenantId},
    keys::Keys,
    require,
};

pub(super) struct State {
    sequence: u64,
    origin: Digest,
    /// The head's digest, after those of the entries that its skip links lead to: one for each
    /// set bit of its number.
    digests: Vec<Digest>,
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
}

impl State {
    pub(super) fn new(keys: &Keys, anchor: Position) -> Result<Self> {
        Ok(Self {
            sequence: 0,
            origin: Position::origin(keys).digest,
            anchor,
            digests: Vec::new(),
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
        })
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
        let sequence = entry.position.sequence;
        require(
            entry.previous()? == self.head() && entry.skipped()?.digest == self.next_skip(),
            ErrorCode::Damaged,
        )?;
        // The anchor pins the log up to the key header. Beyond it only the newest key counts, so
        // whoever learned an older one can forge nothing.
        let is_vouched_for = match sequence.cmp(&self.anchor.sequence) {
            Ordering::Less => true,
            Ordering::Equal => entry.position == self.anchor,
            Ordering::Greater => entry.generation == keys.newest(),
        };
        require(is_vouched_for, ErrorCode::Damaged)?;
        let policy =
            entry.body.policy.clone().map(|signed| parse_policy(keys, signed)).transpose()?;
        let follows =
            policy.as_ref().is_none_or(|policy| policy.check_follows(&self.policy).is_ok());
        require(follows, ErrorCode::Damaged)?;
        let mut shelf = None;
        for encoded in &entry.body.shelf_changes {
            shelf = Some(self.changed_shelf(shelf, encoded)?);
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
        if let Some(policy) = policy {
            self.policy = policy;
        }
        Ok(())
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
    ) -> Result<(TenantId, ShelfHead)> {
        let change = ShelfChange::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
        let tenant = TenantId::try_from(&change.tenant)?;
        let (same, mut head) = so_far
            .unwrap_or_else(|| (tenant, self.shelves.get(&tenant).cloned().unwrap_or_default()));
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
            // With the manifest, since the client says how long that is.
            head.kept_bytes = head.kept_bytes.saturating_add(snapshot.length);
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
            trail: self.trail.iter().map(|at| at.encode().into()).collect(),
        }
    }

    pub(super) fn read_checkpoint(
        host: &Host,
        keys: &Keys,
        anchor: Position,
        id: ObjectId,
    ) -> Result<Self> {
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
        } = checkpoint;
        require(
            digests.len() == sequence.count_ones() as usize && sequence < u64::MAX,
            ErrorCode::Damaged,
        )?;
        Ok(Self {
            sequence,
            digests: digests
                .iter()
                .map(|digest| Ok(Position::new(0, digest)?.digest))
                .collect::<Result<_>>()?,
            header_serial,
            containers,
            base,
            trail: parse_trail(&trail)?,
            epoch,
            clock,
            failed_runs,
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
