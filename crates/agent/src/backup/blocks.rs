//! Reads an input in blocks that are ready to be cut, and a long input ahead on a thread of its own.

use std::io::{self, Read};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// A block is small enough to stay in the CPU's cache until it is hashed.
pub(super) const BLOCK_BYTES: usize = 512 << 10;
/// No upload takes a longer chunk, so its chunker leaves less than this unfinished.
const MAX_CHUNK_BYTES: usize = 64 << 10;
const BLOCKS_AHEAD: usize = 2;

/// The next bytes of an input.
pub(super) struct Block {
    /// Room for the start of a chunk that the block before left unfinished, and then the bytes.
    buffer: Vec<u8>,
    filled: usize,
    /// How the input ended, if it did so with this block.
    pub end: Option<io::Result<()>>,
    /// The longest that one of its reads took.
    pub longest_wait: Duration,
}

impl Block {
    pub(super) fn new() -> Self {
        let buffer = vec![0; MAX_CHUNK_BYTES + BLOCK_BYTES];
        Self { buffer, filled: MAX_CHUNK_BYTES, end: None, longest_wait: Duration::ZERO }
    }

    /// Replaces its bytes with the next ones of `input`.
    pub(super) fn fill(&mut self, input: &mut impl Read) {
        (self.filled, self.end, self.longest_wait) = (MAX_CHUNK_BYTES, None, Duration::ZERO);
        while self.filled < self.buffer.len() && self.end.is_none() {
            let start = Instant::now();
            match input.read(&mut self.buffer[self.filled..]) {
                Ok(0) => self.end = Some(Ok(())),
                Ok(len) => self.filled += len,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => self.end = Some(Err(error)),
            }
            self.longest_wait = self.longest_wait.max(start.elapsed());
        }
    }

    /// `unfinished`, which is shorter than a chunk can be, and then its own bytes.
    pub(super) fn after(&mut self, unfinished: &[u8]) -> &[u8] {
        let start = MAX_CHUNK_BYTES - unfinished.len();
        self.buffer[start..MAX_CHUNK_BYTES].copy_from_slice(unfinished);
        &self.buffer[start..self.filled]
    }
}

/// Reads `input` on a thread while `consume` runs. That is given a function which swaps a used block
/// for the next one.
pub(super) fn read_ahead<T>(
    mut input: impl Read + Send,
    consume: impl FnOnce(&dyn Fn(Block) -> Result<Block>) -> Result<T>,
) -> Result<T> {
    let ((used, to_fill), (filled, to_use)) = (mpsc::channel(), mpsc::channel());
    let read = move || {
        for mut block in std::iter::repeat_with(Block::new).take(BLOCKS_AHEAD).chain(to_fill) {
            block.fill(&mut input);
            let is_last = block.end.is_some();
            if filled.send(block).is_err() || is_last {
                break;
            }
        }
    };
    // The closure owns the channels, so that the thread ends once `consume` has.
    thread::scope(move |scope| {
        let thread = thread::Builder::new().name("sealstore-input".into());
        thread.spawn_scoped(scope, read).map_err(|_| Error::WorkerLost)?;
        consume(&|block| {
            // The thread takes no more blocks once the input has ended.
            used.send(block).ok();
            to_use.recv().map_err(|_| Error::WorkerLost)
        })
    })
}
