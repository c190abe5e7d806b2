//! Writes a file's stored bytes into its extents.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub(super) struct ExtentWriter<'a, I> {
    file: &'a File,
    extents: I,
    current: Range<u64>,
    /// The ranges of the file that were skipped.
    pub missing: Vec<Range<u64>>,
}

impl<'a, I: Iterator<Item = Range<u64>>> ExtentWriter<'a, I> {
    pub(super) fn new(file: &'a File, extents: I) -> Self {
        Self { file, extents, current: 0..0, missing: Vec::new() }
    }

    pub(super) fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let range = self.take(bytes.len() as u64)?;
            let (part, rest) = bytes.split_at((range.end - range.start) as usize);
            self.file.write_all_at(part, range.start)?;
            bytes = rest;
        }
        Ok(())
    }

    /// Moves past `len` bytes that the file has already.
    pub(super) fn pass(&mut self, mut len: u64) -> io::Result<()> {
        while len > 0 {
            let range = self.take(len)?;
            len -= range.end - range.start;
        }
        Ok(())
    }

    pub(super) fn skip(&mut self, mut len: u64) -> io::Result<()> {
        while len > 0 {
            let range = self.take(len)?;
            len -= range.end - range.start;
            match self.missing.last_mut() {
                Some(last) if last.end == range.start => last.end = range.end,
                _ => self.missing.push(range),
            }
        }
        Ok(())
    }

    pub(super) fn into_missing(self) -> Vec<Range<u64>> {
        self.missing
    }

    /// Where the next bytes go, up to `most` of them.
    fn take(&mut self, most: u64) -> io::Result<Range<u64>> {
        if self.current.is_empty() {
            self.current = self.extents.next().ok_or(io::ErrorKind::InvalidData)?;
        }
        let start = self.current.start;
        self.current.start += (self.current.end - start).min(most);
        Ok(start..self.current.start)
    }
}
