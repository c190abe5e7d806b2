//! Reads the parts of a file that are not holes, up to where the file really ends.

use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::FileType;

use super::reading::OpenFile;
use crate::disk::FileSystem;

/// A long read checks this often whether the file has changed, so that it can start over early.
const BYTES_BETWEEN_CHECKS: usize = 8 << 20;
/// A file that gives this much more than its size says is taken to have no end.
const MAX_EXCESS_MIB: u64 = 1024;
const MAX_KERNEL_EXCESS_MIB: u64 = 64;

/// Reads the given extents of a file, joined. It ends early if the file does, and goes on if the
/// file has more than its size says, as many in `/proc` and on FUSE do.
pub(super) struct ExtentReader<'a, I> {
    opened: &'a OpenFile,
    extents: I,
    current: Range<u64>,
    /// The extents have been read, and `current` is what lies beyond the file's size.
    is_past_size: bool,
    max_excess_mib: u64,
    can_start_over: bool,
    bytes_since_check: usize,
}

impl<'a, I: Iterator<Item = Range<u64>>> ExtentReader<'a, I> {
    /// If `can_start_over`, it also ends early soon after the file has changed.
    pub(super) fn new(
        opened: &'a OpenFile,
        extents: I,
        file_system: FileSystem,
        can_start_over: bool,
    ) -> Self {
        let is_kernel = file_system == FileSystem::Kernel;
        Self {
            opened,
            extents,
            current: 0..0,
            is_past_size: false,
            max_excess_mib: if is_kernel { MAX_KERNEL_EXCESS_MIB } else { MAX_EXCESS_MIB },
            can_start_over,
            bytes_since_check: 0,
        }
    }

    /// The file's length as it has been read.
    pub(super) fn end(&self) -> u64 {
        if self.current.is_empty() { self.opened.status.size } else { self.current.start }
    }

    /// Moves on to the next range to read, and says whether there is one.
    fn advance(&mut self) -> io::Result<bool> {
        let status = &self.opened.status;
        if let Some(next) = self.extents.next() {
            self.current = next;
        } else if self.is_past_size {
            let limit = self.max_excess_mib;
            return Err(io::Error::other(format!("it gives {limit} MiB more than its size says")));
        } else if status.file_type != FileType::RegularFile || self.opened.has_changed() {
            // A file that grows is not chased, since its writer may be the faster.
            return Ok(false);
        } else {
            // No offset is greater than this.
            let end = status.size.saturating_add(self.max_excess_mib << 20).min(i64::MAX as u64);
            (self.current, self.is_past_size) = (status.size..end, true);
        }
        Ok(!self.current.is_empty())
    }
}

impl<I: Iterator<Item = Range<u64>>> Read for ExtentReader<'_, I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() && !self.advance()? {
            return Ok(0);
        }
        if self.bytes_since_check >= BYTES_BETWEEN_CHECKS {
            if (self.can_start_over || self.is_past_size) && self.opened.has_changed() {
                return Ok(0);
            }
            self.bytes_since_check = 0;
        }
        let wanted = (self.current.end - self.current.start).min(buffer.len() as u64) as usize;
        let (mut file, buffer) = (&self.opened.file, &mut buffer[..wanted]);
        let len = match file.read_at(buffer, self.current.start) {
            // Such a file has no holes, so its own position is the right one.
            Err(error) if error.kind() == io::ErrorKind::NotSeekable => file.read(buffer)?,
            len => len?,
        };
        self.current.start += len as u64;
        self.bytes_since_check += len;
        Ok(len)
    }
}
