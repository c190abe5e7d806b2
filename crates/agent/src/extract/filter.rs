//! Says which paths an [`Extract`] takes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::exclusion::Exclusion;
use super::{Extract, Unmatched, pasted};
use crate::manifest::UnsavedScope;
use crate::patterns::Matcher;
use crate::reader::manifest::ManifestReader;
use crate::reader::unsaved::{Unsaved, hides};
use crate::{Patterns, Problem, Result, TreePath};

/// An [`Extract`] whose paths have been looked up. Its methods take paths relative to `base`.
#[derive(Default)]
pub(crate) struct Filter {
    /// The directory of the snapshot that becomes the top.
    pub base: TreePath,
    /// The path of the snapshot outside which nothing is taken. It is `base`, or a file in that.
    pub top: TreePath,
    /// Without these, everything is included.
    include: Option<Rules>,
    exclude: Option<Exclusion>,
    /// The entries that have been left out only for being a directory, or for being none.
    left_out_by_type: Mutex<HashSet<TreePath>>,
}

/// Exact paths, and patterns for the rest.
struct Rules {
    paths: HashSet<TreePath>,
    patterns: Patterns,
    matcher: Matcher,
}

impl Rules {
    fn new(paths: HashSet<TreePath>, patterns: Patterns) -> Result<Self> {
        Ok(Self { paths, matcher: patterns.selector()?, patterns })
    }

    fn verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        self.paths
            .contains(path)
            .then_some(true)
            .or_else(|| self.matcher.verdict(path, is_directory))
    }

    /// The verdict on `path`, or else on the nearest directory above it that has one.
    fn nearest_verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        let mut parents = std::iter::successors(path.parent(), TreePath::parent);
        self.verdict(path, is_directory)
            .or_else(|| parents.find_map(|parent| self.verdict(&parent, true)))
    }
}

impl Filter {
    /// Also returns the includes that are not known to match anything yet. `target` is that of a
    /// restore.
    pub(crate) async fn new(
        manifest: &mut ManifestReader<'_>,
        extract: &Extract,
        target: Option<&Path>,
    ) -> Result<(Self, Unmatched)> {
        let text = extract.subfolder.as_os_str().as_bytes();
        let (top, is_directory) = match pasted::find(manifest, &TreePath::default(), text).await? {
            Some(found) => found,
            // Its own entry may be lost while others under it are not.
            None => {
                let top = TreePath::new(&extract.subfolder);
                manifest.existing_subtree(top.clone()).await.map(|_| (top, true))?
            }
        };
        let base = if is_directory { top.clone() } else { top.parent().unwrap_or_default() };
        let mut filter = Self { base, top, ..Self::default() };

        let (mut paths, mut patterns, mut hopeless) =
            (HashSet::new(), Patterns::default(), Vec::new());
        for (text, exact) in
            extract.include.iter().zip(filter.all_exact(manifest, &extract.include).await?)
        {
            match (exact, text.to_str()) {
                (Some(path), _) => drop(paths.insert(path)),
                (None, Some(text)) => patterns.add(text)?,
                (None, None) => hopeless.push(text.clone()),
            }
        }
        let unmatched = Unmatched::new(&patterns, hopeless)?;
        if !extract.include.is_empty() {
            filter.include = Some(Rules::new(paths, patterns)?);
        }
        if !extract.exclude.is_empty() {
            let exact = filter.all_exact(manifest, &extract.exclude).await?;
            filter.exclude = Some(Exclusion::new(&extract.exclude, exact, target)?);
        }
        Ok((filter, unmatched))
    }

    /// Takes what `patterns` match, or everything if there are none.
    pub(crate) fn of_patterns(patterns: &Patterns) -> Result<Self> {
        let include = (!patterns.is_empty()).then(|| Rules::new(HashSet::new(), patterns.clone()));
        Ok(Self { include: include.transpose()?, ..Self::default() })
    }

    /// [`Self::exact`] for each text. They are looked up in the manifest's order, so that a long
    /// list fetches each part of that only once.
    async fn all_exact(
        &self,
        manifest: &mut ManifestReader<'_>,
        texts: &[OsString],
    ) -> Result<Vec<Option<TreePath>>> {
        let (mut order, mut found): (Vec<_>, _) =
            ((0..texts.len()).collect(), vec![None; texts.len()]);
        order.sort_by_cached_key(|&index| TreePath::new(&texts[index]));
        for index in order {
            found[index] = self.exact(manifest, &texts[index]).await?;
        }
        Ok(found)
    }

    /// The path that `text` is exactly. A listing shows it from the snapshot's root, and a leading
    /// `/` starts at `base`; each is tried first where it is the likelier one.
    async fn exact(
        &self,
        manifest: &mut ManifestReader<'_>,
        text: &OsString,
    ) -> Result<Option<TreePath>> {
        let (text, root) = (text.as_bytes(), TreePath::default());
        if text.is_empty() || text.split(|&byte| byte == b'/').any(|name| name == b"..") {
            return Ok(None);
        }
        let mut starts = vec![&root, &self.base];
        starts.dedup();
        if text.starts_with(b"/") {
            starts.reverse();
        }
        for start in starts {
            if let Some((path, is_directory)) = pasted::find(manifest, start, text).await?
                && path.starts_with(&self.top)
                && (is_directory || !text.ends_with(b"/"))
            {
                return Ok(path.relative_to(&self.base));
            }
        }
        Ok(None)
    }

    /// Whether `path` itself is included, or `None` if that is up to the directory above it.
    pub(super) fn include_verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        self.include.as_ref().map_or(Some(true), |rules| rules.verdict(path, is_directory))
    }

    /// Whether `path` itself is excluded, whatever holds for the directories above it.
    pub(crate) fn exclude_verdict(&self, path: &TreePath, is_directory: bool) -> bool {
        self.exclude.as_ref().is_some_and(|it| it.has(&self.base, path, is_directory))
    }

    pub(crate) fn excludes(&self, path: &TreePath, is_directory: bool) -> bool {
        let parents = || std::iter::successors(path.parent(), TreePath::parent);
        self.exclude.is_some()
            && (self.exclude_verdict(path, is_directory)
                || parents().any(|it| self.exclude_verdict(&it, true)))
    }

    /// A notice for each exclude that is meant as one place, and has left nothing out so far.
    pub(super) fn unused_excludes(&self) -> Vec<Problem> {
        self.exclude.as_ref().map(Exclusion::unused).unwrap_or_default()
    }

    /// Whether `path` is asked for. A directory that only leads to such a path is not.
    pub(crate) fn takes(&self, path: &TreePath, is_directory: bool) -> bool {
        let includes = |rules: &Rules| rules.nearest_verdict(path, is_directory) == Some(true);
        self.include.as_ref().is_none_or(includes) && !self.excludes(path, is_directory)
    }

    /// Like [`Self::takes`], for what a restore's target has at `path`. If the snapshot's entry is
    /// left out, then so is whatever stands in its place, such as a link to a directory.
    pub(crate) fn takes_in_target(&self, path: &TreePath, is_directory: bool) -> bool {
        self.takes(path, is_directory) && !self.left_out_by_type().contains(path)
    }

    pub(super) fn left_out_by_type(&self) -> MutexGuard<'_, HashSet<TreePath>> {
        self.left_out_by_type.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The problems of an incomplete snapshot that may affect what this takes.
    pub(crate) fn affected_by(&self, unsaved: &Unsaved) -> Vec<Problem> {
        let scopes = self.scopes();
        unsaved.problems(|it| {
            let inside = it.path.relative_to(&self.base).filter(|_| it.path.starts_with(&self.top));
            let Some(path) = inside else { return hides(it, &self.top) };
            let overlaps = |scope: &TreePath| path.starts_with(scope) || scope.starts_with(&path);
            self.takes(&path, it.scope != UnsavedScope::File)
                || (it.scope == UnsavedScope::Subtree
                    && !self.excludes(&path, true)
                    && scopes.iter().any(overlaps))
        })
    }

    /// Paths under which lies all that can be included.
    pub(crate) fn scopes(&self) -> Vec<TreePath> {
        match &self.include {
            Some(rules) => rules.paths.iter().cloned().chain(rules.patterns.scopes()).collect(),
            None => vec![TreePath::default()],
        }
    }
}
