//! Keeps backward chains from growing with every run.
//!
//! When a former newest chunk becomes a delta, all that builds on it gets one deeper, and at the
//! limit it has to stay whole. So its dependants first move on to the new newest chunks, where that
//! costs little.

use alloc::{sync::Arc, vec::Vec};

use super::{
    encode::Encoder,
    keeper::{Keeper, weight},
    ledger::{Container, Mark, Scan},
    pace::READ_EFFORT,
};
use crate::{
    Result,
    container::{MAX_DELTA_DEPTH, Record, Tier},
    ids::Run,
};

/// Chains that are lower than this may as well grow.
const MIN_HEIGHT: u8 = 2;

impl Keeper {
    /// Returns what the copies that it has replaced weigh.
    pub(super) async fn rebase_older(
        &mut self,
        encoder: &mut Encoder,
        is_newest: fn(Mark) -> bool,
    ) -> Result<u64> {
        self.commit().await?;
        let (mut scan, mut replaced_bytes, began) = (Scan::default(), 0, self.position.sequence);
        let wanted = |each: &Container| each.sequence <= began && each.sound > 0;
        while let Some(containers) = self.ledger.containers(&mut scan, wanted)? {
            for (id, _) in containers {
                let (table, mut due, mut limits) =
                    (self.reader().table(id)?, Vec::new(), Vec::new());
                for record in table.records().iter().filter(|it| it.frame.lane.tier == Tier::Older)
                {
                    if self.is_in_force(id, record)?
                        && let Some(limit) = self.worth(record, is_newest)?
                    {
                        due.push(Arc::new(record.clone()));
                        limits.push(limit);
                    }
                }
                self.pace.spend(READ_EFFORT + 256 * table.records().len()).await;
                let _read_ahead =
                    if due.is_empty() { None } else { Some(self.reserve(&due).await?) };
                for (record, limit) in due.into_iter().zip(limits) {
                    if self.rebase(encoder, &record, limit, is_newest)? {
                        replaced_bytes += weight(&record);
                        self.pace.report().rewritten_chunks += 1;
                    }
                    self.pace.spend(record.row.length as usize).await;
                }
                self.commit_if_full().await?;
            }
        }
        self.commit().await?;
        if replaced_bytes > 0 {
            // A height only ever rises while its chunk has any dependant.
            for page in 0..self.ledger.pages() {
                self.ledger.clear_chains(page)?;
                self.pace.spend(READ_EFFORT / 8).await;
            }
            self.survey().await?;
        }
        Ok(replaced_bytes)
    }

    /// How long a delta may become to get off a base that is about to become a delta itself.
    fn worth(&self, record: &Record, is_newest: fn(Mark) -> bool) -> Result<Option<usize>> {
        let (mut height, row) = (0, &record.row);
        for id in row.encoding.base().into_iter().flat_map(Run::ids) {
            if !is_newest(self.ledger.mark(id)?)
                && self.reader().record(id)?.frame.lane.tier != Tier::Older
            {
                height = self.ledger.mark(row.id)?.height + 1;
            }
        }
        // The nearer the limit, the likelier it is that the base would otherwise stay whole.
        let allowance = row.length >> (3 + MAX_DELTA_DEPTH.saturating_sub(height));
        Ok((height >= MIN_HEIGHT).then_some((row.encoded_length + allowance) as usize))
    }
}
