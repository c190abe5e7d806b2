//! The list of what an incomplete backup failed to save. It is the last of the snapshot's content.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::wire::{Put, Take, require};
use crate::{Error, ProblemKind, Report, Result, TreePath};

const MAGIC: [u8; 8] = *b"seallack";
/// A longer list is cut short when it is written, and refused when it is read.
const MAX_BYTES: usize = 1 << 20;
/// More than the numbers in an item, or the count before the items, can take.
const NUMBERS_BYTES: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Shortfalls {
    pub listed: Vec<Shortfall>,
    /// How many more there were.
    pub unlisted: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Shortfall {
    pub path: TreePath,
    pub reach: Reach,
    /// Not escaped, since it comes from the snapshot.
    pub reason: Vec<u8>,
}

/// What may be missing at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// It and all under it.
    Subtree = 0,
    /// It alone, or its true content.
    File = 1,
    /// Some of its attributes.
    Metadata = 2,
}

impl Shortfalls {
    /// The list's length and the magic number, which follow the list.
    pub(crate) const TRAILER_BYTES: u64 = 12;

    pub(crate) fn of(report: &Report) -> Self {
        let failures = report.problems.iter().filter(|problem| problem.kind.is_failure());
        let all = failures.map(|problem| {
            let reach = match problem.kind {
                ProblemKind::Metadata => Reach::Metadata,
                ProblemKind::Changed => Reach::File,
                _ if problem.is_leaf => Reach::File,
                _ => Reach::Subtree,
            };
            let (path, reason) = (TreePath::new(&problem.path), problem.reason.clone().into());
            Shortfall { path, reach, reason }
        });
        let mut bytes = NUMBERS_BYTES;
        let fits = |item: &Shortfall| {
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
        for Shortfall { path, reach, reason } in &self.listed {
            out.number(*reach as u64);
            out.bytes(path.as_bytes());
            out.bytes(reason);
        }
        out.extend((out.len() as u32).to_le_bytes());
        out.extend(MAGIC);
        out
    }

    /// The length of the list that precedes `trailer`.
    pub(crate) fn len_before(trailer: &[u8]) -> Result<u64> {
        let mut trailer = Take::new(trailer);
        let len = u32::from_le_bytes(trailer.array()?);
        require(trailer.array()? == MAGIC && len as usize <= MAX_BYTES)?;
        Ok(len.into())
    }

    /// Decodes a list, which may be any bytes.
    pub(crate) fn decode(list: &[u8]) -> Result<Self> {
        let (mut list, mut listed) = (Take::new(list), Vec::new());
        let unlisted = list.number()?;
        while !list.is_empty() {
            let reach = match list.number::<u8>()? {
                0 => Reach::Subtree,
                1 => Reach::File,
                2 => Reach::Metadata,
                _ => return Err(Error::Malformed),
            };
            let path = TreePath::new(OsStr::from_bytes(list.bytes()?));
            listed.push(Shortfall { path, reach, reason: list.bytes()?.to_vec() });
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
        let written = Shortfalls::of(&reporter.finish());
        assert_eq!((written.listed.len(), written.unlisted), (2, 3));
        let bytes = written.encode();
        let (list, trailer) = bytes.split_at(bytes.len() - Shortfalls::TRAILER_BYTES as usize);
        assert_eq!(Shortfalls::len_before(trailer).unwrap(), list.len() as u64);
        assert_eq!(Shortfalls::decode(list).unwrap(), written);
        assert!(Shortfalls::decode(&list[..list.len() - 1]).is_err());
    }
}
