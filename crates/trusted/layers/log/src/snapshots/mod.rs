//! A tenant's snapshot list: its snapshots and forgets, as a hash chain in the host's catalog.
//!
//! The core keeps only each chain's head. Reading backwards from it proves every record at once,
//! so the host can neither drop a snapshot from a listing nor bring one back.

pub(crate) mod chain;
mod changes;
mod family;
mod fold;
pub(crate) mod index;
pub(crate) mod info;
pub(crate) mod remains;
pub(crate) mod scan;
pub(crate) mod search;

use alloc::{string::String, vec::Vec};

use bytes::Bytes;
use sealstore_format::{ErrorCode, Link, Result, TenantId, require};
use sealstore_proto::{
    internal::{Action, AuditEvent},
    v1::{Select, Snapshot, VolumeState},
};

use self::{chain::again_if_restated, info::SnapshotInfo, search::ListSearch};
use crate::{
    list_block::{IndexRow, SearchKey},
    log::Log,
};

/// As much of a snapshot's id as a listing shows.
const SHORT_ID_BYTES: usize = 6;

/// The snapshots and volumes of one tenant.
pub struct SnapshotList<'a> {
    log: &'a Log,
    tenant: TenantId,
}

impl<'a> SnapshotList<'a> {
    /// The list of `tenant`.
    pub fn of(log: &'a Log, tenant: TenantId) -> Self {
        Self { log, tenant }
    }

    /// The tenant's volume or snapshot with this id, which may be partial. It is not forgotten,
    /// unless it was a journal.
    pub fn find(&self, id: &[u8]) -> Result<Option<SnapshotInfo>> {
        if let Some(volume) = self.log.volume(self.tenant, id) {
            return SnapshotInfo::new(volume).map(Some);
        }
        again_if_restated(|| {
            let (mut search, key) = (ListSearch::new(self.log, self.tenant), SearchKey::of_id(id));
            while let Some(info) = search.next(|row| row.id == key)? {
                if info.id.0 == id {
                    return Ok(Some(info).filter(|found| !found.is_forgotten_snapshot()));
                }
            }
            Ok(None)
        })
    }

    /// The snapshot or volume that a client names by its name, its id or the start of its id.
    pub fn select(&self, select: &Select) -> Result<SnapshotInfo> {
        let id = hex::decode(&select.snapshot).ok().filter(|_| select.by_id);
        match id.and_then(|id| self.log.volume(self.tenant, &id)) {
            Some(volume) => SnapshotInfo::new(volume),
            None if !select.writer.is_empty() => Err(ErrorCode::VolumeNotFound),
            None => again_if_restated(|| self.select_once(select)),
        }
    }

    fn select_once(&self, select: &Select) -> Result<SnapshotInfo> {
        let prefix: String = select.snapshot.to_ascii_lowercase();
        let id = SearchKey::of_id_prefix(&prefix).filter(|_| !select.by_name);
        let (mut named, mut is_name_settled) = (None::<SnapshotInfo>, select.by_id);
        let (mut prefixed, mut is_id_settled) = (Vec::new(), id.is_none());
        let name = SearchKey::of_name(&select.snapshot);
        let mut search = ListSearch::new(self.log, self.tenant);
        while !(is_name_settled && is_id_settled) {
            let newest = named.as_ref().map(|it| it.snapshot.time);
            let is_wanted = |row: &IndexRow| {
                let may_be_newest = || !row.is_imported || Some(row.time) > newest;
                let is_named = !is_name_settled && row.name == name && may_be_newest();
                (is_named || (!is_id_settled && Some(row.id) == id))
                    && !row.is_partial
                    && select.before.is_none_or(|before| row.time < before)
            };
            let Some(info) = search.next(is_wanted)? else { break };
            let Snapshot { time, imported, .. } = info.snapshot;
            let is_readable = info.is_listed() || (select.by_id && info.snapshot.is_journal);
            if !is_readable || select.before.is_some_and(|before| time >= before) {
                continue;
            }
            if !is_id_settled && hex::encode(info.id.0).starts_with(&prefix) {
                prefixed.push(info.clone());
                is_id_settled = prefixed.len() > 1 || prefix.len() == 2 * info.id.0.len();
            }
            if !is_name_settled && info.snapshot.name == select.snapshot {
                // An import may be older than what arrived before it; any other snapshot is newer.
                is_name_settled = !imported;
                if named.as_ref().is_none_or(|newest| time > newest.snapshot.time) {
                    named = Some(info);
                }
            }
        }
        let mut matches = named.into_iter().chain(prefixed);
        let found = matches.next().ok_or(ErrorCode::SnapshotNotFound)?;
        require(matches.all(|other| other.id == found.id), ErrorCode::AmbiguousSnapshot)?;
        Ok(found)
    }

    /// The volume as it is now.
    pub fn volume(&self, id: &[u8]) -> Result<SnapshotInfo> {
        SnapshotInfo::new(self.log.volume(self.tenant, id).ok_or(ErrorCode::VolumeNotFound)?)
    }

    /// A volume's root and length, for a reader that has `seen` this state of it.
    pub fn volume_root(&self, id: &[u8], seen: &VolumeState) -> Result<(Link, u64)> {
        let volume = self.volume(id)?;
        let now = volume_state(&volume.snapshot)?;
        // A host could hold this core back, while another takes the commits.
        require(now.version >= seen.version, ErrorCode::RolledBack)?;
        require(seen.writer.is_empty() || now.writer == seen.writer, ErrorCode::Fenced)?;
        Ok((volume.root.ok_or(ErrorCode::Damaged)?, volume.snapshot.length))
    }

    /// An event for the audit log about some of these snapshots.
    pub fn event<'b>(
        &self,
        action: Action,
        ids: impl IntoIterator<Item = &'b Bytes>,
    ) -> AuditEvent {
        let (policy, is_shielded) = (self.log.policy(), self.log.keys().header.is_shielded());
        let label = policy.tenant(&self.tenant.0).map(|tenant| policy.label(tenant, is_shielded));
        let short = |id: &Bytes| id.iter().copied().take(SHORT_ID_BYTES).collect();
        let (tenant, snapshots) = (label.unwrap_or_default(), ids.into_iter().map(short).collect());
        AuditEvent { action: action.into(), tenant, snapshots, ..Default::default() }
    }
}

/// The state of a snapshot that must be a volume.
pub fn volume_state(volume: &Snapshot) -> Result<&VolumeState> {
    volume.volume.as_ref().ok_or(ErrorCode::Damaged)
}
