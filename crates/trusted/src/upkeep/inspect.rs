//! Reads objects whole, and finds the chunks that cannot be read.

use alloc::{collections::BTreeSet, format, vec, vec::Vec};

use hashbrown::HashSet;
use prost::Message;
use sealstore_proto::{
    internal::{Health, Inspection, ObjectKind, Part, StoredHeader},
    v1::{DamagedObject, ObjectState, UpkeepStage, reply},
};

use super::{
    keeper::Keeper,
    ledger::{Flag, Scan},
    pace::{Pace, READ_EFFORT},
};
use crate::{
    Result,
    container::Encoding,
    custody,
    host::object_name,
    ids::ObjectId,
    keys::sealing,
    read::{ReadAhead, unless_damaged},
    recipe::Sample,
    store::Store,
};

const LISTED_AT_ONCE: u32 = 4096;
/// Finding the chunks of containers without their tables takes a pass over the ledger.
const TABLELESS_AT_ONCE: usize = 1 << 16;

/// Counts an object, and names it unless it is sound.
async fn report(pace: &mut Pace, kind: ObjectKind, id: ObjectId, health: Health, bytes: u64) {
    let state = match health {
        Health::Sound => None,
        Health::Mendable => Some(ObjectState::Mendable),
        Health::Mended => Some(ObjectState::Mended),
        Health::Damaged => Some(ObjectState::Damaged),
        Health::Missing => Some(ObjectState::Missing),
    };
    pace.note(|found| {
        found.checked_objects += 1;
        found.checked_bytes = found.checked_bytes.saturating_add(bytes);
        found.mendable_objects += u64::from(health == Health::Mendable);
        found.mended_objects += u64::from(health == Health::Mended);
        found.damaged_objects += u64::from(matches!(health, Health::Damaged | Health::Missing));
    });
    if let Some(state) = state {
        let id = u128::from_be_bytes(id.0);
        let name = match kind {
            ObjectKind::KeyHeader => format!("key header {id:08x}"),
            ObjectKind::SealedKeys => format!("sealed keys {id:032x}"),
            ObjectKind::LogEntry => format!("log entry {id:08x}"),
            ObjectKind::Checkpoint => format!("checkpoint {id:08x}"),
            ObjectKind::Stripe => format!("stripe {id:032x}"),
            ObjectKind::Container | ObjectKind::Unspecified => format!("container {id:032x}"),
        };
        pace.tell(reply::Kind::DamagedObject(DamagedObject { name, state: state.into() })).await;
    }
    pace.advance(1);
    pace.spend(READ_EFFORT).await;
}

/// Inspects all that is in force, other than containers. Returns whether the log has a gap.
pub(super) async fn inspect_records(store: &Store, pace: &mut Pace) -> Result<bool> {
    let (mends, entries) = (!pace.is_dry_run, store.log.base().max(1)..=store.log.head().sequence);
    pace.begin(UpkeepStage::ReadingObjects, entries.clone().count() as u64).await;
    let mut has_gap = false;
    for id in entries.map(ObjectId::numbered) {
        let found = store.host.inspect(object_name(ObjectKind::LogEntry, id), mends)?;
        if matches!(found.health(), Health::Damaged | Health::Missing) {
            has_gap = true;
            store.suspect_records();
        }
        report(pace, ObjectKind::LogEntry, id, found.health(), found.bytes_read).await;
    }
    for (kind, id, health, bytes) in inspect_keys(store, mends)? {
        report(pace, kind, id, health, bytes).await;
    }
    for kind in [ObjectKind::Checkpoint, ObjectKind::Stripe] {
        let mut below = None;
        while let Some(ids) = store.host.next_listed(kind, &mut below, LISTED_AT_ONCE)? {
            for id in ids {
                if let Some((health, bytes)) = inspect_dispensable(store, kind, id, mends)? {
                    report(pace, kind, id, health, bytes).await;
                }
            }
        }
    }
    Ok(has_gap)
}

/// For an object that holds nothing which is not made again, and may have been superseded since
/// it was listed.
fn inspect_dispensable(
    store: &Store,
    kind: ObjectKind,
    id: ObjectId,
    mends: bool,
) -> Result<Option<(Health, u64)>> {
    let found = store.host.inspect(object_name(kind, id), mends)?;
    let health = match found.health() {
        Health::Missing => return Ok(None),
        Health::Damaged if !mends => Health::Mendable,
        Health::Damaged => {
            store.host.remove(vec![object_name(kind, id)]).map(|()| Health::Mended)?
        }
        health => health,
    };
    Ok(Some((health, found.bytes_read)))
}

fn inspect_keys(store: &Store, mends: bool) -> Result<Vec<(ObjectKind, ObjectId, Health, u64)>> {
    // So that no rotation replaces them meanwhile.
    let _writer = store.writer();
    let keys = store.keys();
    let header = &keys.header;
    let (kind, id) = (ObjectKind::KeyHeader, ObjectId::numbered(header.body().serial));
    let found = store.host.inspect(object_name(kind, id), mends)?;
    let stored = found.part.clone().and_then(|part| StoredHeader::decode(part.payload).ok());
    let is_in_force = stored.is_some_and(|stored| stored.header == header.encoded());
    let health = match judged(&found, is_in_force) {
        Health::Damaged | Health::Missing if mends => {
            store.host.remove(vec![object_name(kind, id)])?;
            custody::store_header(&store.host, &keys, store.log.anchor())?;
            Health::Mended
        }
        health @ (Health::Damaged | Health::Missing) => {
            store.suspect_records();
            health
        }
        health => health,
    };
    let mut all = vec![(kind, id, health, found.bytes_read)];
    for id in sealing::sealed_for(&store.host, header.body().serial)? {
        let found = inspect_dispensable(store, ObjectKind::SealedKeys, id, mends)?;
        all.extend(found.map(|(health, bytes)| (ObjectKind::SealedKeys, id, health, bytes)));
    }
    // Or the next start would need the owner.
    if !store.is_read_only && sealing::unseal(&store.host, header)?.is_none() {
        let health = match mends {
            true => sealing::seal(&store.host, &keys).map(|()| Health::Mended)?,
            false => Health::Mendable,
        };
        all.push((ObjectKind::SealedKeys, id, health, 0));
    }
    Ok(all)
}

/// The host's verdict, unless it has passed what is not authentic.
fn judged(found: &Inspection, is_authentic: bool) -> Health {
    if is_authentic || found.health() == Health::Missing { found.health() } else { Health::Damaged }
}

impl Keeper {
    /// Inspects the suspects and the containers in `sample`. Of the others it reads only the table.
    pub(super) async fn inspect_containers(&mut self, sample: Sample) -> Result<()> {
        let (mut scan, mut tableless) = (Scan::default(), HashSet::new());
        let suspicion = self.store.suspicion();
        while let Some(containers) = self.ledger.containers(&mut scan, |_| true)? {
            for (id @ ObjectId([a, b, c, d, ..]), _) in containers {
                let is_wanted = sample.includes(u32::from_be_bytes([a, b, c, d]))
                    || suspicion.containers.contains(&id);
                if is_wanted || unless_damaged(self.reader().table(id))?.is_none() {
                    tableless.extend((!self.inspect_container(id).await?).then_some(id));
                } else {
                    self.pace.advance(1);
                    self.pace.spend(4 * READ_EFFORT).await;
                }
                if tableless.len() >= TABLELESS_AT_ONCE {
                    self.give_up_contents(&mut tableless).await?;
                }
            }
        }
        self.give_up_contents(&mut tableless).await
    }

    /// Inspects those of `suspects` that are in force, unless this run has inspected them as suspects.
    pub(super) async fn inspect_suspects(&mut self, suspects: BTreeSet<ObjectId>) -> Result<()> {
        let mut tableless = HashSet::new();
        self.forget_what_was_read();
        for id in suspects {
            if self.ledger.container(id)?.is_some_and(|container| !container.is_inspected) {
                tableless.extend((!self.inspect_container(id).await?).then_some(id));
            }
        }
        self.give_up_contents(&mut tableless).await
    }

    /// Returns whether its table can be read.
    async fn inspect_container(&mut self, id: ObjectId) -> Result<bool> {
        let name = object_name(ObjectKind::Container, id);
        let was_suspect = self.store.suspicion().containers.contains(&id);
        let found = self.store.host.inspect(name, !self.pace.is_dry_run)?;
        let whole = found.part.clone().unwrap_or_default();
        let start = whole.payload.len().saturating_sub(found.tail_length as usize);
        let tail = Part { payload: whole.payload.slice(start..), ..whole.clone() };
        let table = unless_damaged(self.reader().open_table(id, &tail))?;
        let records = table.as_deref().map(|table| table.records()).unwrap_or_default();
        let (_frames, mut is_authentic) =
            (ReadAhead::within(&whole.payload, records), table.is_some());
        for record in records {
            if self.is_in_force(id, record)? {
                if unless_damaged(self.reader().verified(record))?.is_none() {
                    self.ledger.set(record.row.id, Flag::Unreadable)?;
                    self.has_lost_links |= record.row.encoding == Encoding::Node;
                    // Or else it is a base that has failed.
                    is_authentic &= self.reader().encoded(record).is_ok();
                }
                self.pace.spend(record.row.length as usize).await;
            }
        }
        let health = judged(&found, is_authentic);
        let is_damaged = matches!(health, Health::Damaged | Health::Missing);
        let has_sound = self.ledger.change(id, |container| {
            // If it becomes a suspect only later, it may have been damaged since.
            container.is_inspected = was_suspect || is_damaged;
            container.is_damaged = is_damaged;
            container.sound > 0
        })? == Some(true);
        // What a check could mend is noted too, so that the daemon does it.
        if has_sound && (is_damaged || health == Health::Mendable) {
            self.store.suspect_container(id);
        }
        self.has_lost_links |= has_sound && table.is_none();
        report(&mut self.pace, ObjectKind::Container, id, health, found.bytes_read).await;
        Ok(table.is_some())
    }

    /// Flags all chunks of these containers as unreadable.
    pub(super) async fn give_up_contents(
        &mut self,
        containers: &mut HashSet<ObjectId>,
    ) -> Result<()> {
        for page in (0..self.ledger.pages()).filter(|_| !containers.is_empty()) {
            for id in self.ledger.chunks(page, |_, home| containers.contains(&home.container))? {
                self.ledger.set(id, Flag::Unreadable)?;
            }
            self.pace.spend(READ_EFFORT).await;
        }
        containers.clear();
        Ok(())
    }
}
