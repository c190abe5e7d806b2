//! The layout of a run's file: pages of entries, then container ids, then a directory.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use crate::{Tag, encoding::CHECKSUM_BYTES};

pub(super) const FILE_PREFIX: &str = "tags.";
pub(super) const ENTRY_BYTES: usize = 10;
pub(super) const PAGE_ENTRIES: usize = 64;
pub(super) const PAGE_BYTES: usize = PAGE_ENTRIES * ENTRY_BYTES + CHECKSUM_BYTES;
pub(super) const CONTAINER_BYTES: usize = 16 + CHECKSUM_BYTES;
/// Caps a directory, which stays in memory, at 1 MiB.
pub(super) const MAX_DIRECTORY_BITS: u32 = 18;

/// A tag, and its container's position in the run's table.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub(super) tag: Tag,
    pub(super) container: u32,
}

impl Entry {
    pub(super) fn encode(self) -> [u8; ENTRY_BYTES] {
        let [a, b, c, d, e, f, _, _] = self.tag.bits().to_le_bytes();
        let [g, h, i, j] = self.container.to_le_bytes();
        [a, b, c, d, e, f, g, h, i, j]
    }

    /// Entry number `index` of some whole pages, which must hold it.
    pub(super) fn in_pages(pages: &[u8], index: usize) -> Self {
        let start = index / PAGE_ENTRIES * PAGE_BYTES + index % PAGE_ENTRIES * ENTRY_BYTES;
        let mut bytes = [0; ENTRY_BYTES];
        bytes.copy_from_slice(&pages[start..start + ENTRY_BYTES]);
        let [a, b, c, d, e, f, g, h, i, j] = bytes;
        Self {
            tag: Tag::new(u64::from_le_bytes([a, b, c, d, e, f, g, h])),
            container: u32::from_le_bytes([g, h, i, j]),
        }
    }
}

/// What the manifest says of a run. Every offset in its file follows from this.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// The number in its file's name.
    pub(super) number: u64,
    pub(super) entries: u32,
    pub(super) containers: u32,
    /// The directory counts the entries below each value of this many high bits of a tag.
    pub(super) directory_bits: u32,
}

impl Shape {
    pub(super) fn file_name(&self) -> String {
        format!("{FILE_PREFIX}{}.run", self.number)
    }

    pub(super) fn path(&self, dir: &Path) -> PathBuf {
        dir.join(self.file_name())
    }

    pub(super) fn pages(&self) -> usize {
        (self.entries as usize).div_ceil(PAGE_ENTRIES)
    }

    /// Where a page starts, or the last one ends. Only the last may be short.
    pub(super) fn page_offset(&self, page: usize) -> u64 {
        let entries = (page as u64 * PAGE_ENTRIES as u64).min(self.entries.into());
        entries * ENTRY_BYTES as u64 + page as u64 * CHECKSUM_BYTES as u64
    }

    pub(super) fn container_offset(&self, container: u32) -> u64 {
        self.page_offset(self.pages()) + u64::from(container) * CONTAINER_BYTES as u64
    }

    /// Where the directory is. It ends the file.
    pub(super) fn directory(&self) -> Range<u64> {
        let start = self.container_offset(self.containers);
        start..start + (4 << self.directory_bits) + CHECKSUM_BYTES as u64
    }

    pub(super) fn bucket_of(&self, tag: Tag) -> usize {
        (tag.bits() >> (Tag::BITS - self.directory_bits)) as usize
    }

    /// Ties the checksum of a block to this run and to the block's offset.
    pub(super) fn seed(&self, offset: u64) -> u32 {
        (self.number as u32).wrapping_mul(0x9e37_79b1) ^ offset as u32
    }
}
