//! Chunks from an [`io::Read`].

use std::io::{self, Read};

use crate::Chunker;

/// Lends the chunks of a reader one by one. Made by [`Chunker::reader`].
pub struct ChunkReader<R> {
    chunker: Chunker,
    source: R,
    buffer: Vec<u8>,
    /// How much of `buffer` has been handed out.
    taken: usize,
    at_end: bool,
}

impl<R: Read> ChunkReader<R> {
    /// The buffer holds this many chunks of the greatest length.
    const BUFFERED_CHUNKS: usize = 4;

    pub(crate) fn new(chunker: Chunker, source: R) -> Self {
        let buffer = Vec::with_capacity(Self::BUFFERED_CHUNKS * chunker.max_len());
        Self { chunker, source, buffer, taken: 0, at_end: false }
    }

    /// The next chunk, or `None` at the end of the stream.
    ///
    /// # Errors
    ///
    /// Any error of the reader but an interruption. No byte is lost, so the call may be repeated.
    pub fn next_chunk(&mut self) -> io::Result<Option<&[u8]>> {
        if !self.at_end && self.buffer.len() - self.taken < self.chunker.max_len() {
            self.refill()?;
        }
        let rest = &self.buffer[self.taken..];
        let len = self.chunker.cuts(rest, self.at_end).next();
        self.taken += len.unwrap_or(0);
        Ok(len.map(|len| &rest[..len]))
    }

    fn refill(&mut self) -> io::Result<()> {
        self.buffer.drain(..self.taken);
        self.taken = 0;
        let room = Self::BUFFERED_CHUNKS * self.chunker.max_len() - self.buffer.len();
        let read = self.source.by_ref().take(room as u64).read_to_end(&mut self.buffer)?;
        self.at_end = read < room;
        Ok(())
    }
}
