//! Where to cut.

use std::{
    io::Read,
    sync::{Arc, LazyLock},
};

use fastcdc::v2020 as cdc;

use crate::{ChunkReader, gear::Gear};

/// A rule for cutting a stream into chunks.
///
/// The default is content-defined: 8 KiB at least, aiming at 16 KiB, 64 KiB at most.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunker {
    rule: Rule,
    gear: Arc<Gear>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Rule {
    Content { min: usize, average: usize, max: usize },
    Fixed(usize),
}

/// Why chunk sizes were refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SizeError {
    /// A size is too small or too large.
    #[error("the {which} chunk size is {size} bytes: choose one from {least} to {most}")]
    OutOfRange {
        /// The size's name.
        which: &'static str,
        /// The size given.
        size: usize,
        /// The smallest allowed.
        least: usize,
        /// The largest allowed.
        most: usize,
    },
    /// A content-defined size is odd, and FastCDC judges places in pairs.
    #[error("the chunk size {0} is odd: choose an even number of bytes")]
    Odd(usize),
    /// The three sizes do not rise.
    #[error("the chunk sizes are out of order: choose minimum <= average <= maximum")]
    OutOfOrder,
}

impl Default for Chunker {
    fn default() -> Self {
        Self::with(Rule::Content { min: 8 << 10, average: 16 << 10, max: 64 << 10 })
    }
}

impl Chunker {
    /// Cuts by content. Only a stream's last chunk may be shorter than `min`.
    ///
    /// Half of `average` and four times `average` are good bounds; the mean length then comes out
    /// about a third above `average`. Smaller chunks find more duplicates and cost more metadata.
    ///
    /// # Errors
    ///
    /// The sizes must be even and in order, with `min` from 64 B to 1 MiB, `average` from 256 B to
    /// 4 MiB and `max` from 1 KiB to 16 MiB.
    pub fn content_defined(min: usize, average: usize, max: usize) -> Result<Self, SizeError> {
        // FastCDC has masks only for these sizes.
        check_range("minimum", min, cdc::MINIMUM_MIN, cdc::MINIMUM_MAX)?;
        check_range("average", average, cdc::AVERAGE_MIN, cdc::AVERAGE_MAX)?;
        check_range("maximum", max, cdc::MAXIMUM_MIN, cdc::MAXIMUM_MAX)?;
        if let Some(odd) = [min, average, max].into_iter().find(|size| size % 2 == 1) {
            return Err(SizeError::Odd(odd));
        }
        if min > average || average > max {
            return Err(SizeError::OutOfOrder);
        }
        Ok(Self::with(Rule::Content { min, average, max }))
    }

    /// Cuts every `size` bytes. Only a stream's last chunk may be shorter.
    ///
    /// # Errors
    ///
    /// `size` must be from 64 B to 16 MiB.
    pub fn fixed(size: usize) -> Result<Self, SizeError> {
        check_range("fixed", size, cdc::MINIMUM_MIN, cdc::MAXIMUM_MAX)?;
        Ok(Self::with(Rule::Fixed(size)))
    }

    /// Has content-defined cuts depend on 256 secret random numbers, which take the place of the
    /// rolling hash's public ones. Without them, nobody can work out where a given file is cut.
    ///
    /// That is no cipher: whoever sees many cuts in data that they know can learn about the numbers.
    #[must_use]
    pub fn keyed(self, numbers: [u64; 256]) -> Self {
        Self { gear: Arc::new(Gear::new(numbers)), ..self }
    }

    fn with(rule: Rule) -> Self {
        static PUBLIC: LazyLock<Arc<Gear>> = LazyLock::new(|| Arc::new(Gear::public()));
        Self { rule, gear: PUBLIC.clone() }
    }

    /// The length that no chunk exceeds.
    pub fn max_len(&self) -> usize {
        match self.rule {
            Rule::Content { max, .. } => max,
            Rule::Fixed(size) => size,
        }
    }

    /// The lengths of the leading chunks of `data` that are final whatever follows; of all its
    /// chunks if the stream ends with it (`at_end`).
    ///
    /// Keep the rest, which is shorter than [`max_len`](Self::max_len), append more and call again.
    /// The rest is scanned again, so append much more than a chunk at a time.
    pub fn cuts<'a>(&'a self, data: &'a [u8], at_end: bool) -> impl Iterator<Item = usize> {
        let (mut last, mut rest) = data.split_at(0);
        std::iter::from_fn(move || {
            // A cut depends on no more than the longest chunk, so runs of zeros need no scan.
            let repeats = last.len() == self.max_len() && rest.starts_with(last);
            let len = if repeats { last.len() } else { self.first_len(rest) };
            let is_final = at_end || len < rest.len() || len == self.max_len();
            (len > 0 && is_final).then(|| {
                (last, rest) = rest.split_at(len);
                len
            })
        })
    }

    /// Whether the first chunk of `data` is `len` bytes long, unless it ends before that. It looks
    /// only at the bytes around that place, and says no where that depends on what follows `data`.
    ///
    /// So a caller who knows that the first `len` bytes have once been a chunk can skip the scan.
    pub fn may_cut_at(&self, data: &[u8], len: usize) -> bool {
        match self.rule {
            Rule::Content { min, average, max } => {
                self.gear.may_cut_at(data, len, min, average, max)
            }
            Rule::Fixed(size) => len == size && len <= data.len(),
        }
    }

    /// Cuts what `source` yields, in a buffer of bounded size.
    pub fn reader<R: Read>(&self, source: R) -> ChunkReader<R> {
        ChunkReader::new(self.clone(), source)
    }

    /// The first chunk's length, were `data` the whole stream.
    fn first_len(&self, data: &[u8]) -> usize {
        match self.rule {
            Rule::Content { min, average, max } => self.gear.first_len(data, min, average, max),
            Rule::Fixed(size) => size.min(data.len()),
        }
    }
}

fn check_range(
    which: &'static str,
    size: usize,
    least: usize,
    most: usize,
) -> Result<(), SizeError> {
    if (least..=most).contains(&size) {
        Ok(())
    } else {
        Err(SizeError::OutOfRange { which, size, least, most })
    }
}
