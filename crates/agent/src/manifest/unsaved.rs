//! The list of what an incomplete backup failed to save. It is the last of the snapshot's content.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::encoding::{Decoder, Encode, require};
use crate::{Error, ProblemKind, Report, Result, TreePath};

const MAGIC: [u8; 8] = *b"seallack";
/// A longer list is cut short when it is written, and refused when it is read.
const MAX_BYTES: usize = 1 << 20;
/// An upper bound on the bytes that the numbers in one item, or the count before the items, take.
const NUMBERS_BYTES: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnsavedList {
    pub listed: Vec<UnsavedPath>,
    /// How many more there were.
    pub unlisted: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct UnsavedPath {
    pub path: TreePath,
    pub scope: UnsavedScope,
    /// The reason as it is stored. It comes from the snapshot, so it must be escaped before it is
    /// shown.
    pub reason: Vec<u8>,
}

/// What may be missing at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UnsavedScope {
    /// The path and all under it.
    Subtree = 0,
    /// Only the file itself, or a consistent copy of its content.
    File = 1,
    /// Some of its attributes.
    Metadata = 2,
}

impl UnsavedList {
    /// The list's length and the magic number, which follow the list.
    pub(crate) const TRAILER_BYTES: u64 = 12;

    pub(crate) fn of(report: &Report) -> Self {
        let failures = report.problems.iter().filter(|problem| problem.kind.is_failure());
        let all = failures.map(|problem| {
            let scope = match problem.kind {
                ProblemKind::Metadata => UnsavedScope::Metadata,
                ProblemKind::Changed => UnsavedScope::File,
                _ if problem.is_leaf => UnsavedScope::File,
                _ => UnsavedScope::Subtree,
            };
            let (path, reason) = (TreePath::new(&problem.path), problem.reason.clone().into());
            UnsavedPath { path, scope, reason }
        });
        let mut bytes = NUMBERS_BYTES;
        let fits = |item: &UnsavedPath| {
            bytes += item.path.as_bytes().len() + item.reason.len() + NUMBERS_BYTES;
            bytes <= MAX_BYTES
        };
        let listed: Vec<_> = all.take_while(fits).collect();
        Self { unlisted: report.totals.failures - listed.len() as u64, listed }
    }

    /// The list and its trailer.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.number(self.unlisted);
        for UnsavedPath { path, scope, reason } in &self.listed {
            out.number(*scope as u64);
            out.bytes(path.as_bytes());
            out.bytes(reason);
        }
        out.extend((out.len() as u32).to_le_bytes());
        out.extend(MAGIC);
        out
    }

    /// The length of the list that precedes `trailer`.
    pub(crate) fn len_before(trailer: &[u8]) -> Result<u64> {
        let mut trailer = Decoder::new(trailer);
        let len = u32::from_le_bytes(trailer.array()?);
        require(trailer.array()? == MAGIC && len as usize <= MAX_BYTES)?;
        Ok(len.into())
    }

    /// Decodes a list, which may be any bytes.
    pub(crate) fn decode(list: &[u8]) -> Result<Self> {
        let (mut list, mut listed) = (Decoder::new(list), Vec::new());
        let unlisted = list.number()?;
        while !list.is_empty() {
            let scope = match list.number::<u8>()? {
                0 => UnsavedScope::Subtree,
                1 => UnsavedScope::File,
                2 => UnsavedScope::Metadata,
                _ => return Err(Error::Malformed),
            };
            let path = TreePath::new(OsStr::from_bytes(list.bytes()?));
            listed.push(UnsavedPath { path, scope, reason: list.bytes()?.to_vec() });
        }
        require(unlisted > 0 || !listed.is_empty())?;
        Ok(Self { listed, unlisted })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::{Observer, Reporter};

    #[test]
    fn a_list_that_would_be_too_long_counts_what_it_leaves_out() {
        let mut reporter = Reporter::new(Observer::default());
        reporter.problem("only a notice", ProblemKind::Notice, "");
        for _ in 0..5 {
            reporter.problem("n".repeat(MAX_BYTES / 3), ProblemKind::Skipped, "why");
        }
        let written = UnsavedList::of(&reporter.finish());
        assert_eq!((written.listed.len(), written.unlisted), (2, 3));
        let bytes = written.encode();
        let (list, trailer) = bytes.split_at(bytes.len() - UnsavedList::TRAILER_BYTES as usize);
        assert_eq!(UnsavedList::len_before(trailer).unwrap(), list.len() as u64);
        assert_eq!(UnsavedList::decode(list).unwrap(), written);
        assert!(UnsavedList::decode(&list[..list.len() - 1]).is_err());
    }
}
