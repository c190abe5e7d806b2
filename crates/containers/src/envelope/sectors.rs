//! Sectors: their content, then the geometry of their file, then a checksum.

use std::{iter::StepBy, ops::Range};

use super::{HEADER_BYTES, MAX_PAYLOAD_BYTES};
use crate::{
    ObjectName,
    encoding::{CHECKSUM_BYTES, checksum, strip_checksum},
};

pub(crate) const SECTOR_BYTES: usize = 4096;
const GEOMETRY_BYTES: usize = 4;
pub(super) const CONTENT_BYTES: usize = SECTOR_BYTES - GEOMETRY_BYTES - CHECKSUM_BYTES;
pub(crate) const MAX_PARITY_PERCENT: u8 = 50;
/// No object's file is as long as this.
pub const MAX_FILE_BYTES: usize = MAX_PAYLOAD_BYTES / 8 * 13;
/// The most sectors of data that are coded together.
const GROUP_SECTORS: usize = 8192;
const PARITY_BITS: u32 = 13;

/// The sectors that hold a range of the payload.
pub(super) fn holding(range: &Range<usize>) -> Range<usize> {
    if range.is_empty() {
        return 0..0;
    }
    (HEADER_BYTES + range.start) / CONTENT_BYTES..(HEADER_BYTES + range.end).div_ceil(CONTENT_BYTES)
}

/// How many sectors a file has. Every sector states it, so parity works without the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    pub(super) data: usize,
    /// The parity sectors in each group.
    pub(super) parity: usize,
}

type Numbers = StepBy<Range<usize>>;

impl Geometry {
    /// The parity sectors in each group, rounded down, for a content of `bytes`.
    pub(super) fn parity_for(bytes: usize, percent: u8) -> usize {
        let data = bytes.div_ceil(CONTENT_BYTES);
        data / data.div_ceil(GROUP_SECTORS) * usize::from(percent.min(MAX_PARITY_PERCENT)) / 100
    }

    pub(super) fn is_possible(self) -> bool {
        let most = (MAX_PAYLOAD_BYTES + 2 * HEADER_BYTES).div_ceil(CONTENT_BYTES);
        (1..=most).contains(&self.data)
            && self.parity <= Self::parity_for(self.data * CONTENT_BYTES, u8::MAX).max(1)
    }

    pub(super) fn sectors(self) -> usize {
        self.data + self.data.div_ceil(GROUP_SECTORS) * self.parity
    }

    /// The sectors of data and of parity in each group. Groups are interleaved through the whole
    /// file, so that a run of bad sectors is spread evenly over them.
    pub(super) fn groups(self) -> impl Iterator<Item = (Numbers, Numbers)> {
        let count = self.data.div_ceil(GROUP_SECTORS);
        let group = move |first: usize| {
            let parity = self.data + (first + count - self.data % count) % count;
            ((first..self.data).step_by(count), (parity..self.sectors()).step_by(count))
        };
        (0..count).map(group)
    }
}

/// Ties the checksum of a sector to its object and its number, so that a sector that was
/// written to the wrong place counts as damaged.
#[derive(Clone, Copy)]
pub(super) struct SectorChecksums(u32);

impl SectorChecksums {
    pub(super) fn of(name: ObjectName) -> Self {
        Self(u32::from_le_bytes(checksum(name.kind as u32, &name.id.0.to_be_bytes())))
    }

    /// Fills in what follows a sector's content.
    pub(super) fn finish(self, number: usize, geometry: Geometry, sector: &mut [u8]) {
        let (checked, stored) = sector.split_at_mut(sector.len() - CHECKSUM_BYTES);
        let word = (geometry.data << PARITY_BITS | geometry.parity) as u32;
        let content = checked.len() - GEOMETRY_BYTES;
        checked[content..].copy_from_slice(&word.to_le_bytes());
        stored.copy_from_slice(&checksum(self.0 ^ number as u32, checked));
    }

    /// The content of a sound sector, and the geometry that it states.
    pub(super) fn check(self, number: usize, sector: &[u8]) -> Option<(&[u8], Geometry)> {
        let (content, word) = strip_checksum(self.0 ^ number as u32, sector)?.split_last_chunk()?;
        let word = u32::from_le_bytes(*word) as usize;
        let geometry = Geometry { data: word >> PARITY_BITS, parity: word % (1 << PARITY_BITS) };
        geometry.is_possible().then_some((content, geometry))
    }
}
