//! A problem with one path, which does not stop the operation that met it.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::TreePath;
use crate::escape::shown;

/// Something wrong with one path. The operation went on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// On disk for a backup of paths; otherwise in the snapshot.
    pub path: PathBuf,
    /// What became of it.
    pub kind: ProblemKind,
    /// Why, as text that is safe to print.
    pub reason: String,
    /// The ranges of a damaged file that are lost, in order.
    pub missing: Vec<Range<u64>>,
    /// Where a restore put the rest of a damaged file, with zeros for what is lost.
    pub kept_as: Option<TreePath>,
    /// The path is known not to be a directory, so the problem hides no other paths.
    pub(crate) is_leaf: bool,
}

/// What became of a path that had a problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProblemKind {
    /// It was left out.
    Skipped,
    /// It was not restored, since the store has lost content of it, or entries under it.
    Damaged,
    /// It was kept, but without some of its metadata.
    Metadata,
    /// It changed each time that it was read. What was read last is kept.
    Changed,
    /// It held data at an earlier backup of the job and now holds none, like an unmounted disk.
    Emptied,
    /// The snapshot that is being read lacks it or a part of it, because its backup fell short.
    Unsaved,
    /// It is a pattern or a path that was asked for, and nothing matches it.
    Unmatched,
    /// It is a mount point that the backup was told not to enter.
    MountLeftOut,
    /// It was deleted between the listing of its directory and its turn.
    Vanished,
    /// It was handled by a rule that the user may not expect.
    Notice,
}

impl ProblemKind {
    /// Whether something that was asked for is missing from the result.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Vanished | Self::Notice | Self::MountLeftOut)
    }
}

impl Problem {
    pub(crate) fn new(
        path: impl AsRef<Path>,
        kind: ProblemKind,
        reason: impl fmt::Display,
    ) -> Self {
        let (path, reason) = (path.as_ref().to_owned(), reason.to_string());
        Self { path, kind, reason, missing: Vec::new(), kept_as: None, is_leaf: false }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.kind {
            ProblemKind::Skipped => "skipped ",
            ProblemKind::Damaged => "damaged ",
            ProblemKind::Unsaved => "incomplete ",
            ProblemKind::MountLeftOut => "left out ",
            _ => "",
        };
        write!(f, "{verb}{}: {}", shown(&self.path), self.reason)
    }
}
