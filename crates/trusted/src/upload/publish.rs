//! The last stage of an upload: the log entry that puts its segments and its snapshot in force.

use alloc::{collections::BTreeSet, vec};

use sealstore_proto::{
    internal::{ShelfChange, StoredSnapshot},
    v1::{Right, StoreTotals},
};

use super::{
    Shared, quota,
    vet::{self, Vetted},
};
use crate::{
    ErrorCode, Result,
    container::Written,
    ids::{ObjectId, TenantId},
    log::{Change, Condition, add_totals, counted_bytes},
    read::Reader,
    require,
    session::Caller,
    store::Store,
    suspects::Suspicion,
};

/// Another entry may take the place of this one, or more damage be found just before it.
const ATTEMPTS: usize = 8;
/// Looking for the twins of lost chunks reads every table. A larger store leaves that to its daily
/// garbage collection.
const MOST_CONTAINERS_TO_HEAL_AT_ONCE: u64 = 16 << 10;

pub(super) fn is_volume(stored: &StoredSnapshot) -> bool {
    stored.snapshot.as_ref().is_some_and(|snapshot| snapshot.volume.is_some())
}

/// Whether `stored` is a volume's next version, which a disk's user is waiting for.
fn is_next_version(stored: &StoredSnapshot) -> bool {
    let mut states = stored.snapshot.iter().flat_map(|snapshot| &snapshot.volume);
    states.any(|state| state.version > 1)
}

/// Returns whether it has withheld `stored`, because damage was found that may touch it. The
/// segments are published in any case.
pub(super) fn publish(
    caller: &Caller<'_>,
    shared: &Shared,
    segments: &[Written],
    mut gained: StoreTotals,
    mut stored: Option<&mut StoredSnapshot>,
) -> Result<bool> {
    let has_news = !segments.is_empty() || gained.received_bytes > 0;
    if !has_news && stored.is_none() {
        return Ok(false);
    }
    segments.iter().for_each(|segment| add_totals(&mut gained, &segment.totals));
    let store = caller.access()?.0;
    require(are_stored(&store, segments)?, ErrorCode::Conflict)?;
    let is_backup = stored.as_deref().is_some_and(|it| !it.partial && !is_volume(it));
    if is_backup {
        // The host holds the answer back until it has had any other gap in the log closed.
        store.look_for_damage(true);
        require(store.log.condition() == Condition::Whole, ErrorCode::LogDamaged)?;
    }
    for _ in 0..ATTEMPTS {
        let known = store.known_damage();
        if shared.vetted(&store).bases != known {
            // A volume's client sends its blocks again sooner than a whole disk could be vetted.
            let may_go_on = !shared.is_volume() && vet::are_bases_readable(&store, &shared.holds)?;
            require(may_go_on, ErrorCode::Conflict)?;
            shared.vetted(&store).bases = known;
        }
        // Under the writer, so that no snapshot follows its maker's revocation in the log, and a
        // repair that begins later sees this entry.
        let writer = store.writer();
        if store.known_damage() != known {
            continue;
        }
        let access = caller.access()?.1;
        let tenant = access.tenant_with(&[Right::Write])?;
        let is_withheld = stored.as_deref().is_some_and(|stored| {
            shared.vetted(&store).recipe != Some(known) && !is_next_version(stored)
        });
        let (snapshot, volume) = match stored.as_deref_mut().filter(|_| !is_withheld) {
            Some(next) if is_volume(next) => (None, store.commit_volume(&access, next)?),
            snapshot => (snapshot.map(|it| &*store.dated(it, caller.now)), None),
        };
        if let Some(snapshot) = snapshot.and_then(|stored| stored.snapshot.as_ref()) {
            quota::check(&store, &access, counted_bytes(snapshot))?;
        }
        if is_withheld && !has_news {
            return Ok(true);
        }
        let added = |snapshot: &StoredSnapshot| ShelfChange {
            added: Some(snapshot.clone()),
            ..Default::default()
        };
        let change = Change {
            added: segments.iter().flat_map(|segment| segment.placements.clone()).collect(),
            gained: Some(gained),
            shelf: snapshot.map(|snapshot| (tenant.id, vec![added(snapshot)])),
            volume,
            spares_reserve: true,
            ..Default::default()
        };
        match writer.append(change) {
            Err(ErrorCode::Conflict) => continue,
            appended => appended?,
        }
        drop(writer);
        shared.vetted(&store).has_stored |= !segments.is_empty();
        if is_backup && !is_withheld {
            ask_for_healing(&store, shared, tenant.id);
        }
        return Ok(is_withheld);
    }
    Err(ErrorCode::Conflict)
}

/// Whether the containers of `segments` are still there. They may have been written long ago, and no
/// census knows them yet. The index is about to read their tables anyway.
fn are_stored(store: &Store, segments: &[Written]) -> Result<bool> {
    let names = segments.iter().flat_map(|it| &it.placements).flat_map(|it| &it.container);
    let mut missing: BTreeSet<ObjectId> =
        names.map(|it| (&it.id).try_into()).collect::<Result<_>>()?;
    Reader::new(store).visit_tables(missing.clone(), |id, _| _ = missing.remove(&id))?;
    Ok(missing.is_empty())
}

/// Asks for a repair if the backup is likely to have brought chunks that older snapshots have lost.
/// One that only adds to a sound snapshot is not, and the daily garbage collection finds the rest.
fn ask_for_healing(store: &Store, shared: &Shared, tenant: TenantId) {
    let Vetted { has_stored, has_copied, was_refused, .. } = *shared.vetted(store);
    let has_damaged = || store.jobs_of(tenant).is_ok_and(|jobs| jobs.damaged_snapshots > 0);
    if has_stored
        && (was_refused || !has_copied)
        && store.log.totals().containers <= MOST_CONTAINERS_TO_HEAL_AT_ONCE
        && (store.suspicion().has_containers()
            || (store.log.lost_chunks().is_some() && has_damaged()))
    {
        store.suspect(&Suspicion { healable: true, ..Default::default() });
    }
}
