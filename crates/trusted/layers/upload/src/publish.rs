//! The last stage of an upload: the log entry that puts its segments and its snapshot in force.

use alloc::{boxed::Box, collections::BTreeSet, vec};

use sealstore_format::{ErrorCode, ObjectId, Result, TenantId, add_totals, require};
use sealstore_log::{Change, Condition, SnapshotList, Suspicion, check_amendments, counted_bytes};
use sealstore_proto::{
    internal::{Action, ListRecord},
    v1::{Right, StoreTotals},
};
use sealstore_read::ChunkStore;
use sealstore_write::Written;

use crate::{
    commit::{Commit, CommitKind, JournalTerms},
    context::{UploadContext, Uploader},
    quota,
    shared::Shared,
    verify::{self, Verified},
    volume,
};

/// Another entry may take the place of this one, or more damage be found just before it.
const ATTEMPTS: usize = 8;
/// Looking for the duplicates of lost chunks reads every table. A larger store leaves that to its
/// daily garbage collection.
const MOST_CONTAINERS_TO_HEAL_AT_ONCE: u64 = 16 << 10;

/// What has become of the commit that went with some segments.
pub(crate) enum Publication {
    /// The log has it, if there was one.
    Done(Option<Box<Commit>>),
    /// Damage was found that may touch it, so its recipe has to be verified first.
    Withheld(Box<Commit>),
}

/// Appends the entry for `segments` and `commit`. The segments are published in any case.
pub(crate) fn publish(
    cx: &UploadContext,
    client: &dyn Uploader,
    shared: &Shared,
    segments: &[Written],
    mut gained: StoreTotals,
    mut commit: Option<Box<Commit>>,
) -> Result<Publication> {
    let (log, has_news) = (&*cx.log, !segments.is_empty() || gained.received_bytes > 0);
    if !has_news && commit.is_none() {
        return Ok(Publication::Done(None));
    }
    segments.iter().for_each(|segment| add_totals(&mut gained, &segment.totals));
    require(are_stored(&cx.chunks, segments)?, ErrorCode::Conflict)?;
    let is_backup = commit.as_ref().is_some_and(|commit| commit.kind == CommitKind::Backup);
    if is_backup {
        // The host holds the answer back until it has had any other gap in the log closed.
        log.look_for_damage(true);
        require(log.condition() == Condition::Whole, ErrorCode::LogDamaged)?;
    }
    let target = shared.replaces.get().filter(|_| is_backup);
    for _ in 0..ATTEMPTS {
        let original = target.map(|it| it.find(log, &client.access()?)).transpose()?;
        let known = log.known_damage();
        if shared.verified(log).bases != known {
            require(shared.kind.outlasts_new_damage(), ErrorCode::Conflict)?;
            require(verify::are_bases_readable(&cx.chunks, &shared.pins)?, ErrorCode::Conflict)?;
            shared.verified(log).bases = known;
        }
        // The rest is done under the writer, so that no snapshot follows its maker's revocation in
        // the log, and a repair that begins later sees this entry.
        let writer = log.writer();
        if log.known_damage() != known {
            continue;
        }
        let access = client.access()?;
        let tenant = access.tenant_with(&[Right::Write])?.id;
        if let Some(original) = &original {
            access.tenant_with(&[Right::Delete])?;
            // It was found without the writer, so that counts only if nothing was edited since.
            if log.list(tenant).edits != original.edits {
                continue;
            }
        }
        let is_verified = shared.verified(log).recipe == Some(known);
        let withheld = commit.take_if(|it| !is_verified && it.kind != CommitKind::NextVersion);
        let mut change = Change {
            added: segments.iter().flat_map(|segment| segment.placements.clone()).collect(),
            gained: Some(gained),
            leaves_reserve: true,
            ..Default::default()
        };
        match commit.as_deref_mut() {
            Some(Commit {
                kind: CommitKind::NewVolume | CommitKind::NextVersion,
                stored,
                journal,
            }) => {
                let now = log.moment_at(client.now());
                volume::commit(log, &access, stored, journal.as_ref(), now, &mut change)?
            }
            Some(Commit { stored, .. }) => {
                shared.check_quota(
                    log,
                    &access,
                    stored.snapshot.as_ref().map_or(0, counted_bytes),
                )?;
                let records = if let Some(original) = original {
                    let records = vec![original.give_way(stored, log.moment_at(client.now()))?];
                    check_amendments(&log.list(tenant), &records).map(|()| records)?
                } else {
                    log.date(stored, client.now());
                    vec![ListRecord { added: Some(stored.clone()), ..Default::default() }]
                };
                change.list = Some((tenant, records));
            }
            None => {}
        }
        let is_of_volume = change.volume.is_some();
        match if has_news || withheld.is_none() { writer.append(change) } else { Ok(()) } {
            Err(ErrorCode::Conflict) => {
                commit = commit.or(withheld);
                continue;
            }
            appended => appended?,
        }
        drop(writer);
        cx.counters().volume_commits += u64::from(is_of_volume);
        shared.verified(log).has_stored |= !segments.is_empty();
        match (commit.as_deref(), access.limits.quota_bytes) {
            (Some(Commit { kind: CommitKind::Backup, stored, .. }), _) => {
                ask_for_healing(cx, shared, tenant);
                let action = if target.is_some() { Action::Rewrite } else { Action::Backup };
                let ids = stored.snapshot.iter().flat_map(|it| [&it.replaces, &it.id]);
                let ids = ids.filter(|id| !id.is_empty());
                client.record(SnapshotList::of(log, tenant).event(action, ids));
            }
            (Some(Commit { journal: Some(JournalTerms { replaces: Some(old), .. }), .. }), _) => {
                client.record(SnapshotList::of(log, tenant).event(Action::Forget, [&old.id]))
            }
            // If this fails, the next partial snapshot tries again.
            (Some(Commit { kind: CommitKind::Partial, .. }), Some(bytes)) => {
                _ = quota::trim_partials(log, tenant, bytes)
            }
            _ => {}
        }
        if let Some(answer) = commit.as_mut().and_then(|it| it.stored.snapshot.as_mut()) {
            // The figure tells whether the tenant had some data, which only a reader may know.
            answer.added_bytes.take_if(|_| !access.has(Right::Read));
        }
        return Ok(withheld.map_or(Publication::Done(commit), Publication::Withheld));
    }
    Err(ErrorCode::Conflict)
}

/// Whether the containers of `segments` are still there. They may have been written long ago, and
/// no search for missing files covers them yet. The index is about to read their tables anyway.
fn are_stored(chunks: &ChunkStore, segments: &[Written]) -> Result<bool> {
    let names = segments.iter().flat_map(|it| &it.placements).flat_map(|it| &it.container);
    let mut missing: BTreeSet<ObjectId> =
        names.map(|it| (&it.id).try_into()).collect::<Result<_>>()?;
    chunks.reader().visit_tables(missing.clone(), |id, _| _ = missing.remove(&id))?;
    Ok(missing.is_empty())
}

/// Asks for a repair if the backup is likely to have brought chunks that older snapshots have lost.
/// One that only adds to a sound snapshot is not, and the daily garbage collection finds the rest.
fn ask_for_healing(cx: &UploadContext, shared: &Shared, tenant: TenantId) {
    let Verified { has_stored, has_copied, was_refused, .. } = *shared.verified(&cx.log);
    let has_damaged = || cx.jobs.of(tenant).is_ok_and(|jobs| jobs.damaged_snapshots > 0);
    if has_stored
        && (was_refused || !has_copied)
        && cx.log.totals().containers <= MOST_CONTAINERS_TO_HEAL_AT_ONCE
        && (cx.log.suspects.current().has_containers()
            || (cx.log.lost_chunks().is_some() && has_damaged()))
    {
        cx.log.suspects.add(&Suspicion { healable: true, ..Default::default() });
    }
}
