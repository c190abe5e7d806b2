//! What the ledger knows of the chunks of one segment.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use sealstore_format::{
    ChunkId, Home, MAX_DELTA_DEPTH, MAX_SEGMENT_CHUNKS, Parser, Places, Result, SegmentId,
    WireWriter,
};

use super::{page_file::WRONG, paged::Value};

/// The first four last from run to run, and the others hold for one run.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// A delta that is counted among the dependants of its base.
    Linked,
    /// A recipe node whose children count its references to them.
    Held,
    /// The same, for the references of the newest snapshots.
    HeldAsNewest,
    /// `optimize` has dealt with it, since it last came into the newest snapshots or left them.
    /// For a recipe node, that goes for all beneath it.
    Settled,

    /// An upload may need it, even if no snapshot does.
    Pinned,
    /// A dry run takes it for dropped.
    Dropped,
    /// A recipe node that a rebuilt log knows to be in a snapshot.
    Marked,
    /// `optimize` has come to it.
    Reached,
    /// A newest snapshot builds on it where it lies.
    NewestBase,
    /// A running upload builds on it, so it must not become any deeper.
    BuiltOn,
    /// This run has failed to read it.
    Unreadable,
    /// A recipe node beneath which a recipe check has found nothing lost.
    Checked,
    /// A recipe node that the search for lost chunks has gone through.
    Searched,
}

const LASTING_FLAGS: u16 = (1 << Flag::Pinned as u8) - 1;

/// Whose references to a chunk are meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holders {
    /// All snapshots and volumes. These keep it from being dropped.
    All,
    /// The newest snapshots of each name, and the volumes. These keep it quick to read.
    Newest,
}

/// What the ledger knows of one chunk.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    flags: u16,
    /// The longest chain of deltas that ends in it.
    pub(crate) height: u8,
    /// How often roots and held nodes name it. A count that reaches its maximum stays there.
    references: u32,
    newest_references: u32,
}

impl Mark {
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.flags & 1 << flag as u8 != 0
    }

    /// Returns whether that was news.
    pub(crate) fn set(&mut self, flag: Flag) -> bool {
        let is_news = !self.has(flag);
        self.flags |= 1 << flag as u8;
        is_news
    }

    /// Returns whether it had the flag.
    pub(crate) fn clear(&mut self, flag: Flag) -> bool {
        let had_it = self.has(flag);
        self.flags &= !(1 << flag as u8);
        had_it
    }

    /// Whether a snapshot or a volume has it.
    pub(crate) fn is_live(self) -> bool {
        self.references > 0
    }

    pub(crate) fn is_newest(self) -> bool {
        self.newest_references > 0
    }

    /// Whether only older snapshots have it, and `optimize` has yet to look at it as such.
    pub(crate) fn is_outdated(self) -> bool {
        self.is_live() && !self.is_newest() && !self.has(Flag::Settled)
    }

    /// Whether it has its place in a newest snapshot, and another has it too. Both cannot have their way.
    pub(crate) fn is_laid_out_for_another(self) -> bool {
        self.has(Flag::Settled) && self.newest_references > 1
    }

    /// Adds 1 or -1 to the references of `holders`, and returns how many there are then.
    pub(super) fn count(&mut self, holders: Holders, step: i32) -> Result<u32> {
        let was_newest = self.is_newest();
        let count = match holders {
            Holders::All => &mut self.references,
            Holders::Newest => &mut self.newest_references,
        };
        if *count < u32::MAX {
            *count = count.checked_add_signed(step).ok_or(WRONG)?;
        }
        let count = *count;
        if was_newest != self.is_newest() {
            self.clear(Flag::Settled);
        }
        Ok(count)
    }
}

#[derive(Default)]
pub(super) struct Segment {
    pub(super) places: Arc<Places>,
    /// The entry that added the oldest container that has held any of its chunks.
    pub(super) first_entry: u64,
    /// The mark of each chunk, by ordinal.
    pub(super) marks: Vec<Mark>,
    /// By ordinal and height: how many deltas build on that chunk and make it so high. So a height
    /// falls again when they go.
    dependants: BTreeMap<(u16, u8), u32>,
    /// The segments that those deltas are in, and how many each has. They lead from a base back to
    /// what builds on it.
    pub(super) builders: BTreeMap<SegmentId, u32>,
    /// For some ordinals, a newer delta that was made against the chunk, or a lost one's duplicate.
    pub(super) relatives: BTreeMap<u32, ChunkId>,
    /// This run is about to look through its deltas.
    pub(super) is_wanted: bool,
}

/// Adds 1 or -1 to a count in a map that holds none that are 0.
pub(super) fn add_to<K: Ord + Copy>(
    counts: &mut BTreeMap<K, u32>,
    key: K,
    step: i32,
) -> Result<()> {
    match counts.get(&key).unwrap_or(&0).checked_add_signed(step).ok_or(WRONG)? {
        0 => counts.remove(&key),
        count => counts.insert(key, count),
    };
    Ok(())
}

impl Segment {
    /// The mark of a chunk, if that exists.
    pub(super) fn mark(&mut self, ordinal: u32) -> Option<&mut Mark> {
        self.places.of(ordinal)?;
        self.marks.get_mut(ordinal as usize)
    }

    /// The ordinal, the mark and the home of each chunk.
    pub(super) fn chunks(&self) -> impl Iterator<Item = (u32, Mark, Home)> {
        (0..).zip(&self.marks).filter_map(|(at, &mark)| Some((at, mark, self.places.of(at)?)))
    }

    /// Notes that a dependant of a chunk makes it `to` high instead of `from`, where 0 stands for
    /// not building on it. Returns the chunk's mark from before, and its height now.
    pub(super) fn move_dependant(
        &mut self,
        at: u32,
        from: u8,
        to: u8,
    ) -> Result<Option<(Mark, u8)>> {
        let Some(&mut before) = self.mark(at) else { return Ok(None) };
        let ordinal = at as u16;
        for (height, step) in [(from, -1), (to, 1)].into_iter().filter(|(height, _)| *height > 0) {
            add_to(&mut self.dependants, (ordinal, height), step)?;
        }
        let highest = self.dependants.range((ordinal, 0)..=(ordinal, u8::MAX)).next_back();
        let height = highest.map_or(0, |((_, height), _)| *height);
        self.mark(at).into_iter().for_each(|mark| mark.height = height);
        Ok(Some((before, height)))
    }

    /// Writes what a full pass must find to be the same: all that decides what is dropped.
    pub(super) fn write_counts(&self, out: &mut WireWriter) {
        for (ordinal, mark, home) in self.chunks() {
            out.number(ordinal);
            out.bytes(&home.container.0);
            out.bytes(&[mark.height, mark.has(Flag::Linked).into(), mark.has(Flag::Held).into()]);
            out.number(mark.references);
        }
        self.write_dependants(out);
    }

    fn write_dependants(&self, out: &mut WireWriter) {
        out.count(self.dependants.len());
        let mut previous = 0;
        for (&(ordinal, height), &count) in &self.dependants {
            out.number(ordinal - core::mem::replace(&mut previous, ordinal));
            out.number(height);
            out.number(count);
        }
        out.count(self.builders.len());
        for (builder, &count) in &self.builders {
            out.bytes(&builder.0);
            out.number(count);
        }
    }
}

impl Value for Segment {
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.places.bytes()
            + size_of_val(self.marks.as_slice())
            + 16 * self.dependants.len()
            + 40 * (self.builders.len() + self.relatives.len())
    }

    fn write(&self, out: &mut WireWriter) {
        self.places.write(out);
        out.number(self.first_entry);
        out.number(self.is_wanted);
        for same in self.marks.chunk_by(PartialEq::eq) {
            let mark = same.first().copied().unwrap_or_default();
            out.count(same.len() - 1);
            out.number(mark.flags);
            out.number(mark.height);
            out.number(mark.references);
            out.number(mark.newest_references);
        }
        self.write_dependants(out);
        out.count(self.relatives.len());
        for (&ordinal, &relative) in &self.relatives {
            out.number(ordinal);
            out.chunk_id(relative);
        }
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        let mut segment = Self {
            places: Arc::new(Places::parse(parser)?),
            first_entry: parser.number(u64::MAX)?,
            is_wanted: parser.flag()?,
            ..Default::default()
        };
        let (span, marks) = (segment.places.span() as usize, &mut segment.marks);
        marks.reserve_exact(span);
        while marks.len() < span {
            let end = marks.len() + 1 + parser.number(span - marks.len() - 1)?;
            let mark = Mark {
                flags: parser.number(u16::MAX)?,
                height: parser.number(MAX_DELTA_DEPTH)?,
                references: parser.number(u32::MAX)?,
                newest_references: parser.number(u32::MAX)?,
            };
            marks.resize(end, mark);
        }
        let mut ordinal = 0;
        for _ in 0..parser.number(u32::MAX)? {
            ordinal += parser.number(u16::MAX - ordinal)?;
            let key = (ordinal, parser.number(MAX_DELTA_DEPTH)?);
            segment.dependants.insert(key, parser.number(u32::MAX)?);
        }
        for _ in 0..parser.number(u32::MAX)? {
            segment.builders.insert(SegmentId(parser.bytes()?), parser.number(u32::MAX)?);
        }
        for _ in 0..parser.number(MAX_SEGMENT_CHUNKS)? {
            segment.relatives.insert(parser.number(MAX_SEGMENT_CHUNKS)?, parser.chunk_id()?);
        }
        Ok(segment)
    }

    fn forget_run(&mut self) {
        self.marks.iter_mut().for_each(|mark| mark.flags &= LASTING_FLAGS);
        self.relatives.clear();
        self.is_wanted = false;
    }
}
