//! Keeps the ledger up with the log, and with what uploads are still doing.

use alloc::vec::Vec;
use core::mem;

use prost::Message;
use sealstore_authority::Digest;
use sealstore_format::{
    ChunkId, ErrorCode, Link, ObjectId, Result, Run, SnapshotId, for_each_move, require, runs_of,
};
use sealstore_log::{Entry, History, SnapshotInfo};
use sealstore_proto::internal::{ListRecord, Staging};
use sealstore_write::Pin;

use super::{
    Phase, Purpose, RunState,
    chains::{flag_with_bases, unlink},
    references::hold_roots,
    survey::survey,
};
use crate::{
    ledger::{Flag, Key, Root, STALE},
    progress::READ_EFFORT,
};

/// No restatement counts for a reader that starts at this base.
const NO_BASE: u64 = u64::MAX;

impl RunState {
    /// After this, the ledger knows all that any upload relies on among the reserved chunks.
    /// Returns the containers that uploads have announced since the last call.
    pub(crate) async fn catch_up(&mut self) -> Result<Vec<ObjectId>> {
        // Pins come first, since an upload lets go of one only once the log has what replaces it.
        let is_running = self.phase == Phase::Running;
        let unread_pins = || if is_running { self.cx.pins.unread_pins() } else { Vec::new() };
        let mut pins = unread_pins();
        if !self.progress.is_dry_run {
            self.cx.log.settle()?;
        }
        // A copy from a volume pins its version under the writer. So with the writer held here, no
        // version before the head's is in use without a pin that this run has seen.
        let head = {
            let _writer =
                (is_running && self.purpose == Purpose::Collect).then(|| self.cx.log.writer());
            pins.extend(unread_pins());
            self.cx.log.head()
        };
        while self.position.sequence < head.sequence {
            self.read_entry()?;
            self.progress.spend(READ_EFFORT).await;
        }
        require(self.position == head, ErrorCode::Damaged)?;

        // Earlier versions need no keeping, since whoever still copies from one has pinned it.
        // Keeping each would make a run fall behind a volume that is flushed often.
        for (link, is_damaged) in mem::take(&mut self.changed_volumes).into_values() {
            self.add_loose(link, is_damaged)?;
        }
        let (mut announced, purpose) = (Vec::new(), self.purpose);
        for pin in pins.into_iter().filter(|_| purpose != Purpose::Check) {
            match pin {
                Pin::Container(id) => announced.push(id),
                _ if purpose == Purpose::Rebuild => {}
                // Its snapshot may have been found damaged since it was pinned.
                Pin::Tree(link) if purpose == Purpose::Collect => {
                    _ = self.add_loose(*link, true)?
                }
                Pin::Tree(_) => {}
                Pin::Chunks(run) => self.keep(run)?,
                Pin::Base(run) => {
                    self.keep(run)?;
                    flag_with_bases(self, run, Flag::BuiltOn)?;
                }
            }
            self.progress.spend(READ_EFFORT / 32).await;
        }
        if is_running && purpose.counts() {
            let done = self.progress.report().stage_done;
            survey(self).await?;
            // To `optimize`, a snapshot that has only just come would look like an older one.
            if purpose == Purpose::Collect {
                hold_roots(self, false).await?;
                self.note_growth();
            }
            self.progress.report().stage_done = done;
        }
        Ok(announced)
    }

    /// Takes in the next entry. What it adds is only queued, and counted later.
    pub(crate) fn read_entry(&mut self) -> Result<Entry> {
        let entry = History(&self.cx.log).entry_after(self.position)?;
        let target = self.bookmark.full_pass.map_or(0, |pass| pass.target.sequence);
        if self.purpose.counts() && entry.position.sequence > target {
            self.follow(&entry)?;
        } else {
            self.ledger.apply(&entry, self.log_usage.base)?;
        }
        self.log_usage.add(&entry);
        if self.purpose == Purpose::Rebuild {
            self.log_usage.prefixes.extend(entry.position.prefix());
        }
        self.position = entry.position;
        Ok(entry)
    }

    /// Applies an entry to a ledger that has the counts of all before it.
    fn follow(&mut self, entry: &Entry) -> Result<()> {
        let (body, sequence) = (&entry.body, entry.position.sequence);
        // A repair that records losses, or writes the log anew, changes what exists in ways that
        // counts cannot follow. It takes the place of a run, so it comes only between two.
        let may_be_rebuilt =
            body.summary.is_some() && self.bookmark.shortening != Some(entry.position);
        let needs_full_pass = may_be_rebuilt || body.moved.iter().any(|it| it.is_lost);
        require(!needs_full_pass || self.phase != Phase::Unproven, STALE)?;
        // This run has already counted the new bases of the chunks that it has moved itself.
        let moved = body.moved.iter().filter(|_| sequence != self.own_entry);
        for_each_move(moved, |segment, home, spans| {
            for id in runs_of(segment, spans)?.into_iter().flat_map(Run::ids) {
                unlink(self, id)?;
                let mark = self.ledger.find(id)?.unwrap_or_default();
                let is_needed = mark.is_live() || mark.is_newest() || mark.height > 0;
                require(home.is_some() || !is_needed, STALE)?;
            }
            Ok(())
        })?;
        self.ledger.apply(entry, NO_BASE)?;
        for name in &body.retired {
            self.bookmark.undeleted.push(ObjectId::try_from(&name.id)?);
        }

        for encoded in &body.list_records {
            let record = ListRecord::decode(encoded.clone()).map_err(|_| ErrorCode::Damaged)?;
            // Staged records repeat what the list says already, and so do those after a restart.
            if record.restarts {
                break;
            }
            if record.staging() == Staging::None {
                self.follow_record(record, sequence)?;
            }
        }
        if self.phase == Phase::Running && self.purpose == Purpose::Collect {
            // An upload's pins on its own chunks may have been read before the log had those.
            for_each_move(body.added.iter(), |segment, _, spans| {
                runs_of(segment, spans)?.into_iter().try_for_each(|run| self.keep(run))
            })?;
            if let Some(volume) = body.volume.as_ref().and_then(|change| change.volume.clone()) {
                let info = SnapshotInfo::new(volume)?;
                self.changed_volumes
                    .extend(info.root.map(|it| (info.id.0, (it, info.snapshot.damaged))));
            }
        }
        Ok(())
    }

    fn follow_record(&mut self, record: ListRecord, sequence: u64) -> Result<()> {
        if let Some(info) = record.added.map(SnapshotInfo::new).transpose()? {
            self.add_snapshot(&info, sequence, false)?;
        }
        for id in &record.damaged {
            self.ledger.roots.change(SnapshotId::try_from(id)?.0, |root| root.is_damaged = true)?;
        }
        record.purged.iter().try_for_each(|id| self.purge(SnapshotId::try_from(id)?))
    }

    /// Keeps a snapshot's recipe. An empty snapshot has no root, so the caller says if it has met
    /// one with the same id.
    ///
    /// After a repair two snapshots can have one id, and a purge then does not say which is meant.
    /// So both are kept, and each run is a full pass until the lists have only one.
    pub(crate) fn add_snapshot(
        &mut self,
        info: &SnapshotInfo,
        order: u64,
        has_empty_twin: bool,
    ) -> Result<()> {
        let (id, is_damaged) = (info.id.0, info.snapshot.damaged);
        let is_shared = has_empty_twin || self.ledger.roots.has(id)?;
        if is_shared {
            require(self.phase != Phase::Unproven, STALE)?;
            self.ledger.stop_keeping();
            self.shared_ids.insert(id);
        }
        let Some(link) = info.root else { return Ok(()) };
        let key = if is_shared { key_of(&id, link) } else { id };
        self.ledger.roots.add(key, Root::new(link, order, is_damaged))
    }

    /// Lets go of a snapshot's recipe.
    pub(crate) fn purge(&self, id: SnapshotId) -> Result<()> {
        if self.shared_ids.contains(&id.0) { Ok(()) } else { self.ledger.roots.purge(id.0) }
    }

    /// Keeps a recipe that is no snapshot's, until a later run finds that nothing needs it.
    pub(crate) fn add_loose(&mut self, link: Link, is_damaged: bool) -> Result<Key> {
        let key = key_of(&[], link);
        self.bookmark.loose_roots.insert(key);
        self.ledger.roots.add(key, Root::new(link, self.position.sequence, is_damaged))?;
        self.ledger.roots.change(key, |root| root.is_damaged |= is_damaged).map(|()| key)
    }

    /// Keeps chunks from being dropped in this run. What they build on stays for their sake.
    pub(crate) fn keep(&self, run: Run) -> Result<()> {
        match self.purpose {
            // A lost delta is not counted among the dependants of its base.
            Purpose::Collect if self.ledger.has_lost_chunks() => {
                flag_with_bases(self, run, Flag::Pinned)
            }
            Purpose::Collect => {
                run.ids().try_for_each(|id| self.ledger.try_set(id, Flag::Pinned).map(drop))
            }
            _ => Ok(()),
        }
    }
}

/// The key of a root that has no id to itself.
fn key_of(id: &[u8], link: Link) -> Key {
    let ChunkId { segment, ordinal } = link.id;
    Digest::of(&[id, &segment.0, &ordinal.to_le_bytes()]).prefix()
}
