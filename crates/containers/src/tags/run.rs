//! Reads a run, checking each block that it touches.

use std::{
    io::{self, ErrorKind},
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;

use super::{
    format::{CONTAINER_BYTES, MAX_DIRECTORY_BITS, PAGE_BYTES, Shape},
    search::Searcher,
};
use crate::{
    ObjectId, Tag,
    encoding::{Fields, strip_checksum},
    environment::{FileSystem, OpenFile, OpenMode},
    io_errors::AtPath,
};

/// An immutable file of entries, sorted by tag.
pub(super) struct Run {
    pub(super) shape: Shape,
    pub(super) path: PathBuf,
    file: Box<dyn OpenFile>,
    /// Where each bucket's entries start, and lastly where they all end.
    bucket_starts: Vec<u32>,
    residence: Mutex<Residence>,
    damaged: AtomicBool,
}

#[derive(Default)]
struct Residence {
    /// All the pages, already verified, if the run is kept in memory.
    pages: Option<Arc<Vec<u8>>>,
    look_ups: usize,
}

impl Run {
    pub(super) fn open(files: &dyn FileSystem, dir: &Path, shape: Shape) -> io::Result<Self> {
        let path = shape.path(dir);
        let file = files.open(&path, OpenMode::Read)?;
        let length = file.metadata()?.length;
        // The kernel would take sorted look-ups for a scan, and fill its cache by reading ahead.
        file.expect_random_reads();
        let (residence, damaged) = Default::default();
        let mut run = Self { shape, path, file, bucket_starts: Vec::new(), residence, damaged };
        if shape.directory_bits > MAX_DIRECTORY_BITS || length != shape.directory().end {
            return run.damage("its length is wrong");
        }
        let mut bytes = Vec::new();
        run.read_blocks(shape.directory(), usize::MAX, &mut bytes)?;
        let starts = bytes.as_chunks().0.iter().take(1 << shape.directory_bits);
        run.bucket_starts =
            starts.map(|at| u32::from_le_bytes(*at)).chain([shape.entries]).collect();
        if !run.bucket_starts.is_sorted() {
            return run.damage("its directory is out of order");
        }
        Ok(run)
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::SeqCst)
    }

    pub(super) fn mark_damaged(&self, error: &io::Error) {
        if !self.damaged.swap(true, Ordering::SeqCst) {
            tracing::warn!(%error, "the tag index is damaged and has to be rebuilt");
        }
    }

    pub(super) fn has_its_file(&self, files: &dyn FileSystem) -> bool {
        files.metadata(&self.path).is_ok_and(|file| file.length == self.shape.directory().end)
    }

    /// Checks every block, a few at a time.
    pub(super) fn verify(&self) -> io::Result<()> {
        const AT_ONCE: usize = 1024;
        let (pages, containers) = (self.shape.pages(), self.shape.containers);
        let mut bytes = Vec::new();
        for first in (0..pages).step_by(AT_ONCE) {
            self.read_pages(first..pages.min(first + AT_ONCE), &mut bytes)?;
        }
        for first in (0..containers).step_by(AT_ONCE) {
            self.read_containers(first..containers.min(first.saturating_add(AT_ONCE as u32)))?;
        }
        self.read_blocks(self.shape.directory(), usize::MAX, &mut bytes)
    }

    /// Prepares for some look-ups. The run may stay in memory if it fits in `room`, which it then
    /// takes from.
    pub(super) fn searcher(&self, look_ups: usize, room: &mut usize) -> Searcher<'_> {
        let size = self.shape.pages().saturating_mul(PAGE_BYTES);
        let mut residence = self.residence.lock();
        let Some(left) = room.checked_sub(size).filter(|_| !self.is_damaged()) else {
            *residence = Residence::default();
            return Searcher::new(self, None);
        };
        *room = left;
        // A run is loaded only once single reads have cost as much as loading it would, so that a
        // short command does not pay for it.
        residence.look_ups = residence.look_ups.saturating_add(look_ups);
        if residence.pages.is_none() && residence.look_ups > self.shape.pages() / 2 {
            let mut pages = Vec::new();
            match self.read_pages(0..self.shape.pages(), &mut pages) {
                Ok(()) => residence.pages = Some(Arc::new(pages)),
                Err(error) => self.mark_damaged(&error),
            }
        }
        Searcher::new(self, residence.pages.clone())
    }

    /// The entries that share the high bits of `tag`.
    pub(super) fn bucket(&self, tag: Tag) -> Range<usize> {
        let bucket = self.shape.bucket_of(tag);
        self.bucket_starts[bucket] as usize..self.bucket_starts[bucket + 1] as usize
    }

    pub(super) fn read_pages(&self, pages: Range<usize>, into: &mut Vec<u8>) -> io::Result<()> {
        let range = self.shape.page_offset(pages.start)..self.shape.page_offset(pages.end);
        self.read_blocks(range, PAGE_BYTES, into)
    }

    /// Like [`Run::read_pages`] if the kernel has them. Otherwise it asks for them,
    /// and returns false.
    pub(super) fn read_pages_if_cached(
        &self,
        pages: Range<usize>,
        into: &mut Vec<u8>,
    ) -> io::Result<bool> {
        let range = self.shape.page_offset(pages.start)..self.shape.page_offset(pages.end);
        into.resize((range.end - range.start) as usize, 0);
        if !self.file.read_if_cached(into, range.start)? {
            return Ok(false);
        }
        self.check_blocks(range.start, PAGE_BYTES, into).map(|()| true)
    }

    pub(super) fn read_containers(&self, positions: Range<u32>) -> io::Result<Vec<ObjectId>> {
        let mut bytes = Vec::new();
        let range = self.shape.container_offset(positions.start)
            ..self.shape.container_offset(positions.end);
        self.read_blocks(range, CONTAINER_BYTES, &mut bytes)?;
        let ids = bytes.chunks(CONTAINER_BYTES).filter_map(|block| Fields(block).array());
        Ok(ids.map(|id| ObjectId(u128::from_be_bytes(id))).collect())
    }

    pub(super) fn check_container(&self, position: u32) -> io::Result<u32> {
        if position < self.shape.containers {
            Ok(position)
        } else {
            self.damage("it lacks a container")
        }
    }

    fn read_blocks(&self, range: Range<u64>, size: usize, into: &mut Vec<u8>) -> io::Result<()> {
        into.resize((range.end - range.start) as usize, 0);
        self.file.read_exact_at(into, range.start)?;
        self.check_blocks(range.start, size, into)
    }

    fn check_blocks(&self, mut offset: u64, size: usize, blocks: &[u8]) -> io::Result<()> {
        for block in blocks.chunks(size) {
            if strip_checksum(self.shape.seed(offset), block).is_none() {
                return self.damage("a block fails its checksum");
            }
            offset += block.len() as u64;
        }
        Ok(())
    }

    fn damage<T>(&self, cause: &str) -> io::Result<T> {
        Err(io::Error::new(ErrorKind::InvalidData, cause)).at(&self.path)
    }
}
