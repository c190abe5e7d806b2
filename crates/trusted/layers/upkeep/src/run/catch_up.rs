//! Keeps the ledger up with what uploads have done since the run began, and are still doing.

use alloc::vec::Vec;

use prost::Message;
use sealstore_format::{ErrorCode, ObjectId, Result, Run, require};
use sealstore_log::SnapshotInfo;
use sealstore_proto::internal::ListRecord;
use sealstore_write::Pin;

use super::{Purpose, RunState};
use crate::{ledger::Flag, progress::READ_EFFORT, walk::RecipeWalk};

impl RunState {
    /// After this, the ledger knows all that any upload relies on among the reserved chunks.
    /// Returns the containers that uploads have announced since the last call.
    pub(crate) async fn catch_up(&mut self) -> Result<Vec<ObjectId>> {
        // Pins come first, since an upload lets go of one only once the log has what replaces it.
        let pins = self.cx.pins.unread_pins();
        if !self.progress.is_dry_run {
            self.cx.log.settle()?;
        }
        let head = self.cx.log.head();
        while self.position.sequence < head.sequence {
            self.follow_entry().await?;
        }
        require(self.position == head, ErrorCode::Damaged)?;

        let (mut announced, purpose) = (Vec::new(), self.purpose);
        for pin in pins.into_iter().filter(|_| purpose != Purpose::Check) {
            match pin {
                Pin::Container(id) => announced.push(id),
                _ if purpose == Purpose::Rebuild => {}
                Pin::Tree(link) => self.keep_tree(RecipeWalk::pinned(*link)).await?,
                Pin::Chunks(run) => self.keep(run)?,
                Pin::Base(run) => {
                    self.keep(run)?;
                    self.flag_with_bases(run, Flag::BuiltOn)?;
                }
            }
            self.progress.spend(READ_EFFORT / 32).await;
        }
        Ok(announced)
    }

    async fn follow_entry(&mut self) -> Result<()> {
        let entry = self.read_entry()?;
        if matches!(self.purpose, Purpose::Check | Purpose::Rebuild) {
            return Ok(());
        }
        for name in entry.body.added.iter().flat_map(|placement| &placement.container) {
            for record in self.reader().table(ObjectId::try_from(&name.id)?)?.records() {
                self.keep(record.row.id.into())?;
                if let Some(base) = record.row.encoding.base() {
                    self.count_dependant(base, self.ledger.mark(record.row.id)?.height + 1)?;
                }
            }
            self.progress.spend(READ_EFFORT).await;
        }
        for encoded in entry.body.list_records {
            let added = ListRecord::decode(encoded).map_err(|_| ErrorCode::Damaged)?.added;
            if let Some(added) = added.map(SnapshotInfo::new).transpose()? {
                self.keep_tree(RecipeWalk::of(&added)).await?;
            }
        }
        if let Some(volume) = entry.body.volume.and_then(|change| change.volume) {
            self.keep_tree(RecipeWalk::of(&SnapshotInfo::new(volume)?)).await?;
        }
        self.progress.spend(READ_EFFORT).await;
        Ok(())
    }

    async fn keep_tree(&mut self, mut recipe: RecipeWalk) -> Result<()> {
        while self.purpose == Purpose::Collect
            && let Some(ids) = self.next_node(&mut recipe, Flag::Marked)?
        {
            ids.into_iter().try_for_each(|id| self.keep(id.into()))?;
            self.progress.spend(READ_EFFORT).await;
        }
        Ok(())
    }

    /// Marks chunks live with all that they build on, since it is too late to fold that away.
    pub(crate) fn keep(&self, run: Run) -> Result<()> {
        if self.purpose == Purpose::Collect {
            self.flag_with_bases(run, Flag::Live)?;
        }
        Ok(())
    }

    /// Flags `run` and all that it builds on. Chunks that the log does not have yet are passed
    /// over, since their bases are pinned too.
    fn flag_with_bases(&self, run: Run, flag: Flag) -> Result<()> {
        let mut flagged = Vec::new();
        for id in run.ids() {
            flagged.extend(self.ledger.try_set(id, flag)?.then_some(id));
        }
        while let Some(id) = flagged.pop() {
            for part in self.base_of(id)?.into_iter().flat_map(Run::ids) {
                flagged.extend(self.ledger.set(part, flag)?.then_some(part));
            }
        }
        Ok(())
    }
}
