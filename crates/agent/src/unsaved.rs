//! Tells a reader of an incomplete snapshot whether it lacks something that the reader wants.

use std::ops::Range;
use std::path::Path;

use crate::event::Reporter;
use crate::manifest::{Reach, Shortfall, Shortfalls};
use crate::{
    Archive, Entry, Error, Kind, Patterns, Problem, ProblemKind, Result, TreePath, escape,
};

impl Archive {
    /// What the backup failed to save of `path` and all under it. The empty path means the whole
    /// snapshot. If nothing is returned, that part is complete even if the snapshot is not.
    pub async fn unsaved_at(&mut self, path: impl AsRef<Path>) -> Result<Vec<Problem>> {
        let path = TreePath::new(path);
        self.unsaved(|it| it.path.starts_with(&path) || hides(it, &path)).await
    }

    /// The same for all that `patterns` may match, and all under that. No patterns match
    /// everything. One with no leading `/` may match in any directory that was not saved.
    pub async fn unsaved_matching(&mut self, patterns: &Patterns) -> Result<Vec<Problem>> {
        if patterns.is_empty() || !self.snapshot().incomplete {
            return self.unsaved_at("").await;
        }
        let (matcher, scopes) = (patterns.selector()?, patterns.scopes().collect::<Vec<_>>());
        self.unsaved(|it| {
            let parents = std::iter::successors(it.path.parent(), TreePath::parent);
            let above = || parents.into_iter().find_map(|parent| matcher.verdict(&parent, true));
            let overlaps = |scope| it.path.starts_with(scope) || hides(it, scope);
            matcher.verdict(&it.path, it.reach != Reach::File).or_else(above) == Some(true)
                || (it.reach == Reach::Subtree && scopes.iter().any(overlaps))
        })
        .await
    }

    /// A reporter that has been told what the snapshot lacks of what `include` selects.
    pub(crate) async fn reporter_for(&mut self, include: &Patterns) -> Result<Reporter> {
        let mut reporter = self.reporter();
        self.unsaved_matching(include).await?.into_iter().for_each(|it| reporter.add(it));
        Ok(reporter)
    }

    async fn unsaved(&mut self, is_wanted: impl Fn(&Shortfall) -> bool) -> Result<Vec<Problem>> {
        if !self.snapshot().incomplete {
            return Ok(Vec::new());
        }
        let anywhere = |reason: &str| Problem::new(".", ProblemKind::Unsaved, reason);
        let Shortfalls { listed, unlisted } = match self.shortfalls().await {
            // Another program made the snapshot, or the store has lost the list.
            Err(Error::Malformed | Error::ContentLost { .. }) => {
                return Ok(vec![anywhere("the snapshot does not say what it lacks")]);
            }
            read => read?,
        };
        let more = || anywhere(&format!("the backup had more problems than it lists: {unlisted}"));
        let wanted = listed.iter().filter(|it| is_wanted(it)).map(problem);
        Ok(wanted.chain((unlisted > 0).then(more)).collect())
    }

    async fn shortfalls(&mut self) -> Result<Shortfalls> {
        // The bytes of a stream are all the user's own.
        let size = Some(self.snapshot().size).filter(|_| self.snapshot().manifest_size > 0);
        let end = size.and_then(|size| size.checked_sub(Shortfalls::TRAILER_BYTES));
        let end = end.ok_or(Error::Malformed)?;
        let len = Shortfalls::len_before(&self.read_content(end..u64::MAX).await?)?;
        let start = end.checked_sub(len).ok_or(Error::Malformed)?;
        Shortfalls::decode(&self.read_content(start..end).await?)
    }

    async fn read_content(&mut self, range: Range<u64>) -> Result<Vec<u8>> {
        let size = self.snapshot().size;
        self.read(&Entry { size, ..Entry::new(TreePath::default(), Kind::File, 0) }, range).await
    }
}

/// Whether `path` lies in a directory that was not saved.
fn hides(shortfall: &Shortfall, path: &TreePath) -> bool {
    shortfall.reach == Reach::Subtree && path.starts_with(&shortfall.path)
}

fn problem(Shortfall { path, reach, reason }: &Shortfall) -> Problem {
    let path = if path.is_root() { Path::new(".") } else { path.as_path() };
    let kind = if *reach == Reach::Metadata { ProblemKind::Metadata } else { ProblemKind::Unsaved };
    Problem::new(path, kind, format!("the backup reported: {}", escape(reason)))
}
