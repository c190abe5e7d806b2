//! Writes that the store may not have yet.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;

/// Roughly the memory that a patch takes besides its content.
const PATCH_BYTES: usize = 128;

/// One write to a range of the volume.
#[derive(Clone)]
pub(super) struct Patch {
    pub(super) range: Range<u64>,
    /// The bytes that were written, or `None` for zeros.
    pub(super) content: Option<Bytes>,
}

impl Patch {
    /// The part of it that lies in `range`, which may be empty.
    pub(super) fn within(&self, range: &Range<u64>) -> Self {
        let start = range.start.clamp(self.range.start, self.range.end);
        let end = range.end.clamp(start, self.range.end);
        let own = (start - self.range.start) as usize..(end - self.range.start) as usize;
        Self { range: start..end, content: self.content.as_ref().map(|all| all.slice(own)) }
    }

    /// Writes itself over `bytes`, which begin at `offset`.
    pub(super) fn apply_to(&self, offset: u64, bytes: &mut [u8]) {
        let Self { range, content } = self.within(&(offset..offset + bytes.len() as u64));
        if !range.is_empty() {
            let target = &mut bytes[(range.start - offset) as usize..(range.end - offset) as usize];
            match content {
                Some(content) => target.copy_from_slice(&content),
                None => target.fill(0),
            }
        }
    }
}

/// Patches that do not overlap, keyed by their start offsets.
#[derive(Default)]
pub(super) struct Overlay {
    patches: BTreeMap<u64, Patch>,
    /// The memory of all patches that were ever inserted. Overwritten ones still count, because any
    /// remaining slice keeps its whole buffer alive.
    memory_bytes: usize,
}

impl Overlay {
    pub(super) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.patches.is_empty()
    }

    pub(super) fn insert(&mut self, patch: Patch) {
        if patch.range.is_empty() {
            return;
        }
        let covered: Vec<_> = self.overlapping(&patch.range).map(|it| it.range.start).collect();
        for start in covered {
            let Some(old) = self.patches.remove(&start) else { continue };
            let rests = [0..patch.range.start, patch.range.end..u64::MAX].map(|it| old.within(&it));
            let rests = rests.into_iter().filter(|rest| !rest.range.is_empty());
            self.patches.extend(rests.map(|rest| (rest.range.start, rest)));
        }
        self.memory_bytes += PATCH_BYTES + patch.content.as_ref().map_or(0, Bytes::len);
        self.patches.insert(patch.range.start, patch);
    }

    /// The patches that overlap `range`, in order.
    pub(super) fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Patch> + use<'_> {
        let before = self.patches.range(..range.start).next_back();
        let before = before.filter(|(_, patch)| patch.range.end > range.start);
        before.into_iter().chain(self.patches.range(range.clone())).map(|(_, patch)| patch)
    }
}
