//! What the survey tells the second stage of a restore.

use std::io;
use std::ops::Range;

use super::partial::Partial;
use crate::disk::FileStatus;
use crate::extract::Queued;
use crate::reader::fetcher::Fetched;
use crate::{Action, Entry, Gap, Problem, TreePath};

/// One step of a restore. Plans come in the order of their paths, and the first is for the target.
pub(super) enum Step {
    Plan(Box<Plan>),
    Extra(Box<Extra>),
    Problem(Box<Problem>),
    Gap(Box<Gap>),
    Piece(Fetched),
    End,
}

/// What to do about one entry.
pub(super) struct Plan {
    /// The entry, with the numbers that its owner and group have on this machine.
    pub entry: Entry,
    pub work: Work,
    /// What the target has in its place.
    pub old: Option<FileStatus>,
    pub likeness: Likeness,
    pub name: Name,
    /// For a later name of a hard-linked inode, the path of the first.
    pub first: Option<TreePath>,
    /// The snapshot has no entry for this directory, or has lost it.
    pub is_made_up: bool,
    /// If a directory that may be deleted is in its place, where the parent is in the target.
    pub to_clear: Option<TreePath>,
    /// The start of the file, from an interrupted restore.
    pub partial: Option<Partial>,
    /// The range of the snapshot that follows this step.
    pub wanted: Range<u64>,
}

pub(super) enum Work {
    /// What is there is right.
    Nothing,
    /// What is there is not to be changed. A directory is entered all the same.
    Keep,
    /// What is there only needs its metadata set.
    Mend,
    /// The file there has the right content, but the inode cannot be used.
    Copy,
    /// It is made anew, or linked to its first name.
    Make,
    Skip(io::Error),
}

/// What is known of the content that the target has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Likeness {
    /// It differs, or has not been looked at.
    None,
    /// Its size and time are right.
    Trusted,
    Proven,
}

/// The name that an entry has in the target.
pub(super) enum Name {
    Own,
    /// Another spelling, which the target's file system takes for the same name.
    Spelled(Vec<u8>),
    /// The name that an earlier restore gave it, since the target cannot hold its own.
    Substitute(Vec<u8>),
}

/// Names in a directory of the target that the snapshot lacks.
pub(super) struct Extra {
    pub directory: TreePath,
    /// Where that directory is in the target.
    pub location: TreePath,
    /// The temporary files of interrupted restores.
    pub leftovers: Vec<Vec<u8>>,
    /// The others, if they may be deleted.
    pub names: Vec<Vec<u8>>,
}

impl Plan {
    /// The plan for an entry that the target lacks.
    pub(super) fn new(entry: Entry) -> Box<Self> {
        Box::new(Self {
            entry,
            work: Work::Make,
            old: None,
            likeness: Likeness::None,
            name: Name::Own,
            first: None,
            is_made_up: false,
            to_clear: None,
            partial: None,
            wanted: 0..0,
        })
    }

    pub(super) fn name(&self) -> &[u8] {
        match &self.name {
            Name::Own => self.entry.path.name(),
            Name::Spelled(name) | Name::Substitute(name) => name,
        }
    }

    pub(super) fn action(&self) -> Action {
        match self.work {
            _ if self.old.is_none() => Action::New,
            Work::Keep if self.entry.is_directory() => Action::Unchanged,
            Work::Keep | Work::Skip(_) => Action::Kept,
            Work::Nothing => Action::Unchanged,
            Work::Make if self.likeness == Likeness::None => Action::Changed,
            Work::Mend | Work::Copy | Work::Make => Action::Metadata,
        }
    }
}

impl Queued for Step {
    fn wanted(&self) -> Range<u64> {
        if let Self::Plan(plan) = self { plan.wanted.clone() } else { 0..0 }
    }

    fn from_piece(piece: Fetched) -> Self {
        Self::Piece(piece)
    }

    fn into_piece(self) -> Option<Fetched> {
        if let Self::Piece(piece) = self { Some(piece) } else { None }
    }
}
