//! Tells which of the paths that an incomplete snapshot lacks matter to a reader.

use std::path::Path;

use sealstore_client::Snapshot;

use super::fetcher::Fetcher;
use crate::manifest::{UnsavedList, UnsavedPath, UnsavedScope};
use crate::{Error, Problem, ProblemKind, Result, TreePath, escape};

/// What a snapshot says that its backup failed to save.
pub(crate) enum Unsaved {
    /// The snapshot is complete.
    Nothing,
    Listed(UnsavedList),
    /// It is incomplete and has no list, because another program made it or the list is lost.
    Unknown,
}

impl Unsaved {
    pub(crate) async fn fetch(snapshot: &Snapshot, fetcher: &mut Fetcher) -> Result<Self> {
        if !snapshot.incomplete {
            return Ok(Self::Nothing);
        }
        match fetch_list(snapshot, fetcher).await {
            Err(Error::Malformed) => Ok(Self::Unknown),
            list => list.map(Self::Listed),
        }
    }

    /// The problems that affect `path` or anything under it.
    pub(crate) fn at(&self, path: &TreePath) -> Vec<Problem> {
        self.problems(|it| it.path.starts_with(path) || hides(it, path))
    }

    /// Whether the source may have had `path` although the snapshot lacks it.
    pub(crate) fn may_hide(&self, path: &TreePath) -> bool {
        let Self::Listed(list) = self else { return self.is_vague() };
        let hides =
            |it: &UnsavedPath| it.scope != UnsavedScope::Metadata && path.starts_with(&it.path);
        self.is_vague() || list.listed.iter().any(hides)
    }

    /// Whether the snapshot lacks something, and does not say what.
    pub(crate) fn is_vague(&self) -> bool {
        match self {
            Self::Nothing => false,
            Self::Listed(list) => list.unlisted > 0,
            Self::Unknown => true,
        }
    }

    pub(crate) fn problems(&self, is_wanted: impl Fn(&UnsavedPath) -> bool) -> Vec<Problem> {
        let anywhere = |reason: &str| Problem::new(".", ProblemKind::Unsaved, reason);
        let UnsavedList { listed, unlisted } = match self {
            Self::Nothing => return Vec::new(),
            Self::Unknown => return vec![anywhere("the snapshot does not say what it lacks")],
            Self::Listed(list) => list,
        };
        let more = || anywhere(&format!("the backup had more problems than it lists: {unlisted}"));
        let wanted = listed.iter().filter(|it| is_wanted(it)).map(problem);
        wanted.chain((*unlisted > 0).then(more)).collect()
    }
}

/// Fails with [`Error::Malformed`] if the list is absent, lost or invalid.
async fn fetch_list(snapshot: &Snapshot, fetcher: &mut Fetcher) -> Result<UnsavedList> {
    // A stream has no list, even if the user's bytes happen to end like one.
    let size = Some(snapshot.size).filter(|_| snapshot.manifest_size > 0);
    let end = size.and_then(|size| size.checked_sub(UnsavedList::TRAILER_BYTES));
    let end = end.ok_or(Error::Malformed)?;
    let trailer = fetcher.fetch(end..snapshot.size).await?.ok_or(Error::Malformed)?;
    let start = end.checked_sub(UnsavedList::len_before(&trailer)?).ok_or(Error::Malformed)?;
    UnsavedList::decode(&fetcher.fetch(start..end).await?.ok_or(Error::Malformed)?)
}

/// Whether `path` lies in a directory that was not saved.
pub(crate) fn hides(unsaved: &UnsavedPath, path: &TreePath) -> bool {
    unsaved.scope == UnsavedScope::Subtree && path.starts_with(&unsaved.path)
}

fn problem(UnsavedPath { path, scope, reason }: &UnsavedPath) -> Problem {
    let path = if path.is_root() { Path::new(".") } else { path.as_path() };
    let kind =
        if *scope == UnsavedScope::Metadata { ProblemKind::Metadata } else { ProblemKind::Unsaved };
    Problem::new(path, kind, format!("the backup reported: {}", escape(reason)))
}
