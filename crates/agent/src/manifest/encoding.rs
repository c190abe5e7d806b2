//! The integers, byte strings and paths that nodes are made of.

use super::MAX_NODE_PATH_BYTES;
use crate::{Error, Result, TreePath};

/// Appends the values that a node is made of to a buffer.
pub(super) trait Encode {
    /// An unsigned integer, as LEB128.
    fn number(&mut self, value: u64);

    fn bytes(&mut self, bytes: &[u8]);

    /// A wrapping difference, zigzag-coded so that small steps back are short too.
    fn step(&mut self, from: u64, to: u64) {
        let step = to.wrapping_sub(from) as i64;
        self.number(((step << 1) ^ (step >> 63)) as u64);
    }

    /// A path, as how many bytes to drop from the end of `previous` and what to add.
    fn path(&mut self, previous: &TreePath, path: &TreePath) {
        let shared = path.shared_bytes(previous);
        self.number((previous.as_bytes().len() - shared) as u64);
        self.bytes(&path.as_bytes()[shared..]);
    }
}

impl Encode for Vec<u8> {
    fn number(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.number(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}

/// Reads what [`Encode`] wrote, from bytes that may be anything.
pub(super) struct Decoder<'a> {
    rest: &'a [u8],
    path_bytes: usize,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(rest: &'a [u8]) -> Self {
        Self { rest, path_bytes: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (array, rest) = self.rest.split_first_chunk().ok_or(Error::Malformed)?;
        self.rest = rest;
        Ok(*array)
    }

    pub(super) fn number<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let mut value = 0u64;
        for shift in (0..64).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return T::try_from(value).map_err(|_| Error::Malformed);
            }
        }
        Err(Error::Malformed)
    }

    pub(super) fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.number()?;
        self.rest.split_off(..len).ok_or(Error::Malformed)
    }

    pub(super) fn step(&mut self, from: u64) -> Result<u64> {
        let zigzag: u64 = self.number()?;
        Ok(from.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg()))
    }

    pub(super) fn path(&mut self, previous: &TreePath) -> Result<TreePath> {
        let previous = previous.as_bytes();
        let shared = previous.len().checked_sub(self.number()?).ok_or(Error::Malformed)?;
        let path = [&previous[..shared], self.bytes()?].concat();
        self.path_bytes += path.len();
        require(self.path_bytes <= MAX_NODE_PATH_BYTES)?;
        TreePath::parse(path).ok_or(Error::Malformed)
    }
}

pub(super) fn require(condition: bool) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::Malformed) }
}
