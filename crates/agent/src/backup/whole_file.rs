//! Reads a short file in one go, which any thread can do.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::buffer::spare_capacity;
use sealstore_chunking::Chunker;

use super::reading::{OpenFile, WalkEntry};
use super::small_files;
use crate::cache::{CacheKey, key_of};
use crate::disk::xattrs::XattrTarget;
use crate::disk::{FileSystem, NameAt, find_holes};
use crate::{Entry, Kind};

/// Thousands of files may wait at once, so one with more metadata than this is left for its turn.
const MAX_ENTRY_BYTES: usize = 16 << 10;

/// A regular file that was read with nothing to report.
pub(super) struct WholeFile {
    pub entry: Entry,
    pub content: Vec<u8>,
    /// Whether a later change is sure to show in its status, so that the cache may note it.
    pub is_settled: bool,
}

impl WholeFile {
    /// Reads the file in `dir` that the walk has `found`. It gives `None` if anything fails, or if
    /// the file has changed or has holes. The caller then saves it step by step, which reports why.
    pub(super) fn read(dir: BorrowedFd<'_>, found: &WalkEntry) -> Option<Self> {
        let place = NameAt { dir, name: found.path.name() };
        if found.file_system.kind() == FileSystem::Kernel {
            return None;
        }
        let mut opened = OpenFile::new(place, found).ok()?;
        let (status, size) = (opened.status, opened.status.size);
        let may_have_holes = status.may_have_holes && !small_files::is_small(size);
        if !status.is_same_version(&found.status)
            || (may_have_holes && !find_holes(&opened.file, size).is_empty())
        {
            return None;
        }
        opened.settle();
        // The spare byte shows whether the file has more than its size says.
        let mut content = Vec::with_capacity(size as usize + 1);
        rustix::io::read(&opened.file, spare_capacity(&mut content))
            .ok()
            .filter(|&len| len as u64 == size)?;
        if found.file_system.may_misreport() && rustix::io::read(&opened.file, &mut [0]) != Ok(0) {
            return None;
        }
        let flags = found.flags(&opened.file).ok()?;
        let xattrs = XattrTarget::Open(opened.file.as_fd()).read().ok()?;
        let entry = Entry { size, xattrs, flags, ..status.entry(found.path.clone(), Kind::File) };
        let is_fit = entry.memory_bytes() <= MAX_ENTRY_BYTES && !opened.has_changed();
        is_fit.then_some(Self {
            entry,
            content,
            is_settled: opened.is_settled && found.is_cacheable,
        })
    }
}

/// A file that has been read whole, with the length and the key of each of its chunks.
pub(super) struct CutFile {
    pub file: WholeFile,
    pub chunks: Vec<(usize, CacheKey)>,
}

impl CutFile {
    pub(super) fn new(file: WholeFile, chunker: &Chunker) -> Self {
        let content = &file.content[..];
        let chunks = chunker.cuts(content, true).scan(content, |rest, len| rest.split_off(..len));
        let chunks =
            chunks.map(|chunk| (chunk.len(), key_of(sealstore_blake3::hash(chunk)))).collect();
        Self { file, chunks }
    }
}
