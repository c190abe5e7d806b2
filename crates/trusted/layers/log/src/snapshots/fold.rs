//! Works out each snapshot's present state from the records of a list, which come latest first.

use alloc::{
    collections::{BTreeMap, VecDeque},
    string::String,
    sync::Arc,
    vec::Vec,
};
use core::mem;

use hashbrown::{HashMap, HashSet};
use sealstore_format::{Result, SnapshotId};
use sealstore_proto::{
    internal::{ForgottenSnapshot, ListRecord},
    v1::{Pin, Tags},
};

use super::{chain::PAGE_RECORDS, info::SnapshotInfo};
use crate::{clock::Moment, list_head::is_replacement};

/// What last happened to a snapshot after it was added.
#[derive(Clone, Copy)]
enum Fate {
    Forgotten { at: Moment, by_rule: bool, is_replaced: bool },
    Unforgotten,
    Purged,
}

/// What the records so far say of the snapshots that earlier records have added.
#[derive(Default)]
pub(super) struct ListFold {
    /// The snapshots whose state is settled, the latest to arrive first.
    pub(super) ready: VecDeque<SnapshotInfo>,
    fates: HashMap<SnapshotId, Fate>,
    /// A change is for the latest snapshot with its id that is not purged. So a fate that came
    /// after a purge is an earlier snapshot's, and waits here until the purged one has been met.
    waiting_fates: HashMap<SnapshotId, Vec<Fate>>,
    /// Whether each was last found to be damaged, or whole.
    verdicts: HashMap<SnapshotId, bool>,
    retired: HashSet<SnapshotId>,
    recurring: HashSet<SnapshotId>,
    pins: HashMap<SnapshotId, Pin>,
    tags: HashMap<SnapshotId, Arc<[String]>>,
    /// The snapshots that stand in the place of each, the last one to be made first.
    successors: BTreeMap<SnapshotId, Vec<SnapshotInfo>>,
}

impl ListFold {
    /// Takes in the record before those that it has had.
    pub(super) fn take(&mut self, mut record: ListRecord) -> Result<()> {
        let (is_replacement, added) = (is_replacement(&record), record.added.take());
        self.note_changes(record)?;
        let Some(added) = added.map(SnapshotInfo::new).transpose()? else { return Ok(()) };
        let mut family = self.successors.remove(&added.id).unwrap_or_default();
        if is_replacement {
            let replaced = SnapshotId::try_from(&added.snapshot.replaces)?;
            family.extend(self.settle(added));
            let mut later = self.successors.remove(&replaced).unwrap_or_default();
            if later.is_empty() {
                later = family
            } else {
                later.append(&mut family)
            }
            self.successors.insert(replaced, later);
        } else {
            family.iter_mut().for_each(|successor| successor.sources = added.sources.clone());
            // The original counts as the newer one, so bringing it back undoes the replacement.
            family.extend(self.settle(added));
            self.ready.extend(family.into_iter().rev());
        }
        Ok(())
    }

    /// Ends the list. Where a lost record had added a snapshot, its successors go last.
    pub(super) fn finish(&mut self) {
        self.ready.extend(mem::take(&mut self.successors).into_values().flatten());
    }

    /// Takes the next snapshots that are ready. One record can bring any number of replacements.
    pub(super) fn next_page(&mut self) -> Vec<SnapshotInfo> {
        self.ready.drain(..self.ready.len().min(PAGE_RECORDS as usize)).collect()
    }

    fn note_changes(&mut self, record: ListRecord) -> Result<()> {
        let fate = |it: &ForgottenSnapshot| Fate::Forgotten {
            at: it.into(),
            by_rule: it.by_rule,
            is_replaced: it.replaced_bytes.is_some(),
        };
        let forgotten = record.forgotten.iter().map(|it| (&it.id, fate(it)));
        let unforgotten = record.unforgotten.iter().map(|it| (&it.id, Fate::Unforgotten));
        for id in &record.purged {
            let id = SnapshotId::try_from(id)?;
            if let Some(later) = self.fates.insert(id, Fate::Purged) {
                self.waiting_fates.entry(id).or_default().push(later);
            }
        }
        for (id, fate) in forgotten.chain(unforgotten) {
            self.fates.entry(SnapshotId::try_from(id)?).or_insert(fate);
        }
        let damaged = record.damaged.iter().map(|id| (id, true));
        for (id, is_damaged) in damaged.chain(record.healed.iter().map(|id| (id, false))) {
            self.verdicts.entry(SnapshotId::try_from(id)?).or_insert(is_damaged);
        }
        for id in &record.retired {
            self.retired.insert(SnapshotId::try_from(id)?);
        }
        for id in &record.recurring {
            self.recurring.insert(SnapshotId::try_from(id)?);
        }
        if let Some(change) = record.pin {
            for id in &change.snapshots {
                self.pins.entry(SnapshotId::try_from(id)?).or_insert(change.pin());
            }
        }
        if let Some(change) = record.tags {
            let tags = Arc::<[String]>::from(change.tags);
            for id in &change.snapshots {
                self.tags.entry(SnapshotId::try_from(id)?).or_insert_with(|| tags.clone());
            }
        }
        Ok(())
    }

    /// Applies what later records have said of `info`. Nothing is left of one that was purged.
    fn settle(&mut self, mut info: SnapshotInfo) -> Option<SnapshotInfo> {
        let (id, snapshot) = (&info.id, &mut info.snapshot);
        snapshot.retired |= self.retired.remove(id);
        snapshot.recurs |= self.recurring.remove(id);
        snapshot.damaged = self.verdicts.remove(id).unwrap_or(snapshot.damaged);
        snapshot.set_pin(self.pins.remove(id).unwrap_or(snapshot.pin()));
        if let Some(edited) = self.tags.remove(id) {
            let tags = mem::replace(&mut snapshot.tags, edited.to_vec());
            snapshot.first_tags.get_or_insert(Tags { tags });
        }
        let own = self.fates.remove(id);
        self.fates.extend(self.waiting_fates.get_mut(id).and_then(Vec::pop).map(|it| (*id, it)));
        match own {
            Some(Fate::Purged) => return None,
            Some(Fate::Forgotten { at, by_rule, is_replaced }) => {
                (info.forgotten_at, info.is_forgotten_by_rule) = (Some(at), by_rule);
                info.is_replaced = is_replaced;
            }
            Some(Fate::Unforgotten) | None => {}
        }
        Some(info)
    }
}
