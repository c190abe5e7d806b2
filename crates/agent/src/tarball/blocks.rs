//! Finds the headers in an input that holds one archive, or several that were joined.

use std::io::{BufRead, Read, Take};

use super::compression::{Input, advice, leading_zeros};
use super::header::Header;
use super::remarks::{Remarks, WHOLE};
use super::{BLOCK_BYTES, TRUNCATED, bad_tar, padding, read_failed};
use crate::{Error, ProblemKind, Result};

const END_MARKER_BYTES: u64 = 2 * BLOCK_BYTES as u64;

/// Reports progress, and fails if the backup was given up. Input that is skipped may be long.
pub(super) type Tick<'a> = &'a mut dyn FnMut() -> Result<()>;

pub(super) struct Blocks<R: Read> {
    /// The input, limited to the content that follows the last header.
    pub content: Take<Input<R>>,
    padding: usize,
    has_found_header: bool,
}

impl<R: Read> Blocks<R> {
    pub(super) fn new(reader: R) -> Self {
        Self { content: Input::new(reader).take(0), padding: 0, has_found_header: false }
    }

    /// Says that `size` bytes of content follow.
    pub(super) fn begin(&mut self, size: u64) {
        self.content.set_limit(size);
        self.padding = padding(size);
    }

    /// Whether the next block is something other than a header or an end marker.
    pub(super) fn is_at_data(&mut self) -> Result<bool> {
        let block = self.peek()?;
        Ok(leading_zeros(block) < block.len() && Header::parse(block).is_none())
    }

    /// Skips what is left of the last content, and takes the next header if one follows directly.
    pub(super) fn next_header(&mut self, tick: Tick<'_>) -> Result<Option<Header>> {
        skip_all(&mut self.content, tick)?;
        if self.content.limit() > 0 {
            return Err(TRUNCATED);
        }
        let padding = &mut [0; BLOCK_BYTES][..std::mem::take(&mut self.padding)];
        self.content.get_mut().read_exact(padding).map_err(read_failed)?;
        let header = Header::parse(self.peek()?);
        if header.is_some() {
            self.content.get_mut().consume(BLOCK_BYTES);
            self.has_found_header = true;
        }
        Ok(header)
    }

    /// Where no header follows, goes on to the first header of the next archive. Returns false if
    /// there is none. The input has then been read to its end, so every checksum has been verified,
    /// and a program that writes into a pipe can finish.
    pub(super) fn next_archive(&mut self, remarks: &mut Remarks, tick: Tick<'_>) -> Result<bool> {
        let start = self.position();
        let mut has_changed_part = false;
        loop {
            self.skip_zeros(tick)?;
            if !self.content.get_mut().next_part().map_err(read_failed)? {
                break;
            }
            has_changed_part = true;
        }
        let zeros = self.position() - start;
        let block = self.peek()?;
        let (is_header, is_end) = (Header::parse(block).is_some(), block.is_empty());
        if !self.has_found_header && !is_header {
            let is_empty_archive = is_end && zeros >= BLOCK_BYTES as u64;
            return if is_empty_archive { Ok(false) } else { Err(self.not_tar()?) };
        }
        if !self.has_found_header && zeros == 0 {
            return Ok(true);
        }
        let is_marked = zeros >= END_MARKER_BYTES;
        if !is_header && !is_end {
            if !is_marked {
                return Err(self.damaged(start, tick)?);
            }
            self.skip_the_rest(remarks, tick)?;
        } else if zeros == 0 {
            let reason = format!(
                "the archive stops at byte {start} with no end marker, so it may have been cut short"
            );
            remarks.add(WHOLE, ProblemKind::Skipped, reason);
        } else if !is_marked && (is_end || has_changed_part && self.has_found_header) {
            remarks.add(WHOLE, ProblemKind::Notice, "the archive's end marker is short");
        } else if !is_marked {
            let reason =
                format!("a lone block of zeros at byte {start} may have been a member's header");
            remarks.add(WHOLE, ProblemKind::Skipped, reason);
        }
        Ok(is_header)
    }

    /// The error for a header that should be at `position` and is not.
    pub(super) fn damaged(&mut self, position: u64, tick: Tick<'_>) -> Result<Error> {
        self.skip_zeros(tick)?;
        Ok(match self.peek()?.len() {
            BLOCK_BYTES => bad_tar(format!("it is damaged: there is no header at byte {position}")),
            _ => TRUNCATED,
        })
    }

    pub(super) fn position(&self) -> u64 {
        self.content.get_ref().position
    }

    fn not_tar(&mut self) -> Result<Error> {
        let reason = match self.peek()? {
            [] => "it is empty".to_owned(),
            block => advice(block).unwrap_or_else(|| {
                "it is damaged or no tar archive; `backup -` saves any input as a stream".to_owned()
            }),
        };
        Ok(bad_tar(reason))
    }

    /// Skips zeros of any length, since joined archives need not be padded to whole blocks.
    fn skip_zeros(&mut self, tick: Tick<'_>) -> Result<()> {
        loop {
            let block = self.peek()?;
            let zeros = leading_zeros(block);
            // A header starts with a zero if its name is empty.
            if zeros == 0 || Header::parse(block).is_some() {
                return Ok(());
            }
            self.content.get_mut().consume(zeros);
            tick()?;
        }
    }

    fn skip_the_rest(&mut self, remarks: &mut Remarks, tick: Tick<'_>) -> Result<()> {
        let start = self.position();
        let why = advice(self.peek()?).unwrap_or_else(|| "it is no tar archive".to_owned());
        let input = self.content.get_mut();
        loop {
            skip_all(input, tick)?;
            if !input.next_part().map_err(read_failed)? {
                break;
            }
        }
        let len = self.position() - start;
        let reason = format!("the input has {len} more bytes after byte {start}, but {why}");
        remarks.add(WHOLE, ProblemKind::Skipped, reason);
        Ok(())
    }

    fn peek(&mut self) -> Result<&[u8]> {
        self.content.get_mut().peek().map_err(read_failed)
    }
}

fn skip_all(reader: &mut impl BufRead, tick: Tick<'_>) -> Result<()> {
    while let len @ 1.. = reader.fill_buf().map_err(read_failed)?.len() {
        reader.consume(len);
        tick()?;
    }
    Ok(())
}
