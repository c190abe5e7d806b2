//! What the ledger knows of one container.

use sealstore_format::{Generation, Home, ObjectId, Parser, Result, WireWriter};
use sealstore_proto::internal::ContainerName;

use super::paged::Value;

/// A container is rewritten once more of it is dead than this, unless a run says otherwise.
pub(crate) const DEFAULT_MAX_WASTE_PERCENT: u32 = 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Container {
    /// The entry that added it.
    pub(crate) sequence: u64,
    /// Its place in that entry.
    pub(super) rank: u32,
    pub(crate) generation: Generation,
    /// How many chunks have their place in it, by whether they are lost.
    pub(crate) sound: u32,
    pub(crate) lost: u32,
    /// It may hold dead chunks.
    pub(crate) has_waste: bool,
    /// How much of it a sweep has found dead, rounded up, if no chunk has left it since.
    pub(crate) waste_percent: Option<u8>,
    /// It holds a few blocks of a volume, and should be merged with others like it.
    pub(crate) is_tiny: bool,
    /// The deltas in its table are counted among the dependants of their bases.
    pub(crate) is_surveyed: bool,
    /// This run has read all of it since it became a suspect.
    pub(crate) is_inspected: bool,
    /// This run has found damage in it that cannot be mended.
    pub(crate) is_damaged: bool,
    /// This run has failed to read its table.
    pub(crate) is_tableless: bool,
}

impl Container {
    pub(crate) fn name(&self, id: ObjectId) -> ContainerName {
        ContainerName { id: id.into(), key_generation: self.generation.0 }
    }

    /// Sorts containers as they were written.
    pub(crate) fn order(&self) -> (u64, u32) {
        (self.sequence, self.rank)
    }

    /// Whether a sweep with this limit has to look at it.
    pub(crate) fn may_waste_over(&self, percent: u32) -> bool {
        self.has_waste && self.waste_percent.is_none_or(|known| u32::from(known) > percent)
    }

    pub(super) fn count(&mut self, home: Home) -> &mut u32 {
        if home.is_lost { &mut self.lost } else { &mut self.sound }
    }
}

impl Value for Container {
    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    fn write(&self, out: &mut WireWriter) {
        out.number(self.sequence);
        [self.rank, self.generation.0, self.sound, self.lost]
            .into_iter()
            .for_each(|it| out.number(it));
        out.number(self.has_waste);
        out.number(self.waste_percent.map_or(0, |percent| percent + 1));
        out.number(self.is_tiny);
        out.number(self.is_surveyed);
        out.number(self.is_inspected);
        out.number(self.is_damaged);
        out.number(self.is_tableless);
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        Ok(Self {
            sequence: parser.number(u64::MAX)?,
            rank: parser.number(u32::MAX)?,
            generation: Generation(parser.number(u32::MAX)?),
            sound: parser.number(u32::MAX)?,
            lost: parser.number(u32::MAX)?,
            has_waste: parser.flag()?,
            waste_percent: parser.number(101u8)?.checked_sub(1),
            is_tiny: parser.flag()?,
            is_surveyed: parser.flag()?,
            is_inspected: parser.flag()?,
            is_damaged: parser.flag()?,
            is_tableless: parser.flag()?,
        })
    }

    fn forget_run(&mut self) {
        (self.is_inspected, self.is_damaged, self.is_tableless) = (false, false, false);
    }
}
