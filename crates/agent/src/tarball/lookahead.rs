//! A buffered reader that can show a whole block before it is read, even from a pipe.

use std::io::{self, BufRead, Read};

use super::BLOCK_BYTES;
use crate::Error;

const BUFFER_BYTES: usize = 128 << 10;

pub(super) struct Lookahead<R> {
    inner: R,
    buffer: Box<[u8]>,
    /// The bytes between these two places in the buffer have not been consumed.
    start: usize,
    end: usize,
    has_ended: bool,
}

impl<R: Read> Lookahead<R> {
    pub(super) fn new(inner: R) -> Self {
        Self { inner, buffer: vec![0; BUFFER_BYTES].into(), start: 0, end: 0, has_ended: false }
    }

    /// Gives up the buffer, so call it only at the end of the input.
    pub(super) fn into_inner(self) -> R {
        self.inner
    }

    /// The next block, which is short only at the end of the input. It consumes nothing.
    pub(super) fn peek(&mut self) -> io::Result<&[u8]> {
        self.fill(BLOCK_BYTES).map(|bytes| &bytes[..bytes.len().min(BLOCK_BYTES)])
    }

    /// Buffers at least `wanted` bytes if there are that many, and returns all that are buffered.
    fn fill(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.end - self.start < wanted {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        while self.end - self.start < wanted && !self.has_ended {
            match self.inner.read(&mut self.buffer[self.end..]) {
                Ok(0) => self.has_ended = true,
                Ok(len) => self.end += len,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                // The wrapping tells a failure of the input apart from a decoder's complaint.
                Err(cause) => {
                    return Err(io::Error::other(cause.downcast().unwrap_or_else(Error::Input)));
                }
            }
        }
        Ok(&self.buffer[self.start..self.end])
    }
}

impl<R: Read> Read for Lookahead<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(out)?;
        self.consume(len);
        Ok(len)
    }
}

impl<R: Read> BufRead for Lookahead<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.fill(1)
    }

    fn consume(&mut self, len: usize) {
        self.start = self.end.min(self.start + len);
    }
}
