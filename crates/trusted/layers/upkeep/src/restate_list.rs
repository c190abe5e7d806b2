//! Writes a snapshot list anew, however long it is and whatever its tenant does meanwhile.
//!
//! A short list that holds still takes one entry. Any other is staged over several, and only the
//! last of those changes the list. So it is whole wherever this is interrupted.

use alloc::{sync::Arc, vec, vec::Vec};
use core::mem;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Result, TenantId};
use sealstore_log::{Chain, Change, Log, SnapshotInfo};
use sealstore_proto::internal::{ListHead, ListRecord, Staging};

use crate::{
    run::RunState,
    stack::{Stack, StackUse},
};

/// An entry is appended once its records come to this much, so that backups never wait for long.
const ENTRY_BYTES: usize = 1 << 20;

/// The snapshots that a tenant's list is to have. They are read from the latest on, but have to be
/// written from the earliest on.
pub(crate) struct NewList {
    tenant: TenantId,
    snapshots: Stack,
    /// The records for the next entry, and their bytes.
    records: Vec<ListRecord>,
    bytes: usize,
    has_begun: bool,
}

impl NewList {
    pub(crate) fn new(log: &Arc<Log>, tenant: TenantId) -> Self {
        let snapshots = Stack::new(log, StackUse::Snapshots);
        Self { tenant, snapshots, records: Vec::new(), bytes: 0, has_begun: false }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.snapshots.is_empty()
    }

    /// Adds a snapshot that has arrived before all that it has.
    pub(crate) fn add_earlier(&mut self, info: &SnapshotInfo) -> Result<()> {
        self.snapshots.push(&info.restated().encode_to_vec())
    }

    /// Makes these snapshots stand for the list up to the head at which it was `read`.
    pub(crate) async fn replace(mut self, run: &mut RunState, read: &ListHead) -> Result<()> {
        let log = run.cx.log.clone();
        while let Some(record) = self.snapshots.pop()? {
            if self.add(record)? {
                // An entry that landed unnoticed would take the place of this one.
                let writer = log.writer();
                writer.settled_head().and_then(|_| writer.append(self.staged(false)))?;
                drop(writer);
                run.progress.spend(usize::MAX).await;
            }
        }
        let writer = log.writer();
        writer.settled_head()?;
        let head = log.list(self.tenant);
        // Only the end of a staged chain clears away one that an interrupted run has left.
        if !self.has_begun && head.records == read.records && head.staged.is_none() {
            self.records.insert(0, ListRecord { restarts: true, ..Default::default() });
            let list = Some((self.tenant, self.records));
            return writer.append(Change { list, ..Default::default() });
        }
        // What the list has gained meanwhile means the same after the new records as after the old.
        let mut chain = Chain::since(self.tenant, &head, read.records);
        let mut later = Stack::new(&log, StackUse::LaterRecords);
        while chain.remaining() > 0 {
            chain.next_page(&log)?.iter().try_for_each(|it| later.push(&it.encode_to_vec()))?;
        }
        while let Some(record) = later.pop()? {
            if self.add(record)? {
                writer.append(self.staged(false))?;
            }
        }
        writer.append(self.staged(true))
    }

    /// Adds a record to the next entry, and returns whether that is full.
    fn add(&mut self, record: Bytes) -> Result<bool> {
        self.bytes += record.len();
        self.records.push(ListRecord::decode(record).map_err(|_| ErrorCode::Internal)?);
        Ok(self.bytes >= ENTRY_BYTES)
    }

    /// The next entry of the staged chain.
    fn staged(&mut self, ends: bool) -> Change {
        let with = |staging: Staging, record| ListRecord { staging: staging.into(), ..record };
        let mut records = match mem::replace(&mut self.has_begun, true) {
            false => vec![with(Staging::Begins, ListRecord::default())],
            true => Vec::new(),
        };
        records.extend(self.records.drain(..).map(|record| with(Staging::GoesOn, record)));
        records.extend(ends.then(|| with(Staging::Ends, ListRecord::default())));
        self.bytes = 0;
        Change { list: Some((self.tenant, records)), ..Default::default() }
    }
}
