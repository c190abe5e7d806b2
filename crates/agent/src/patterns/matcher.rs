//! Decides whether patterns match a path, in any of the ways in which the path can be spelled.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use super::glob_set::Globs;
use super::globs::lowercase;
use crate::TreePath;

pub(crate) struct Matcher {
    /// Each list decides on its own.
    lists: Vec<CompiledList>,
    /// The absolute paths of each source that is a directory, by the path at which it is kept.
    sources: HashMap<Vec<u8>, Vec<TreePath>>,
}

/// One list of patterns, as a set of globs for each way to spell a path.
pub(super) struct CompiledList {
    pub kept: Globs,
    pub absolute: Globs,
    pub from_source: Globs,
    /// The globs of `from_source`, at any depth. They decide nothing, and only serve for advice.
    pub deeper: Globs,
    pub ignores_case: bool,
    /// One for each pattern.
    pub usage: Vec<Usage>,
}

/// What has become of a pattern so far.
#[derive(Default)]
pub(super) struct Usage {
    has_decided: AtomicBool,
    would_match_deeper: AtomicBool,
}

impl CompiledList {
    fn test(&self, globs: &Globs, path: &[u8], is_directory: bool) -> Option<(usize, bool)> {
        match self.ignores_case {
            _ if path.is_empty() || globs.is_empty() => None,
            true => globs.last_match(&lowercase(path), is_directory),
            false => globs.last_match(path, is_directory),
        }
    }
}

impl Matcher {
    /// `sources` pairs kept paths with absolute ones. A kept path may have several.
    pub(super) fn new(lists: Vec<CompiledList>, sources: &[(TreePath, TreePath)]) -> Self {
        let mut matcher = Self { lists, sources: HashMap::new() };
        sources.iter().for_each(|(kept, absolute)| matcher.add_source(kept, [absolute.clone()]));
        matcher
    }

    /// Adds a directory from which relative patterns start, with its absolute paths.
    pub(crate) fn add_source(
        &mut self,
        kept: &TreePath,
        absolute: impl IntoIterator<Item = TreePath>,
    ) {
        self.sources.entry(kept.as_bytes().to_vec()).or_default().extend(absolute);
    }

    /// The absolute paths of what a walk of the sources finds at the kept `path`.
    pub(crate) fn absolute_paths(&self, path: &TreePath) -> Vec<TreePath> {
        let Some((spellings, rest)) = self.sources_above(path.as_bytes()).next() else {
            return Vec::new();
        };
        spellings
            .iter()
            .map(|it| if rest.is_empty() { it.clone() } else { it.join(rest) })
            .collect()
    }

    /// Whether the last pattern that matches `path` is a positive one; none if no pattern does.
    pub(crate) fn verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        self.verdict_at(path, &self.needed_absolute_paths(path), is_directory)
    }

    /// Like [`Matcher::verdict`] for the first list alone, with the position of the pattern in it.
    pub(crate) fn last_match(&self, path: &TreePath, is_directory: bool) -> Option<(usize, bool)> {
        let absolute = self.needed_absolute_paths(path);
        self.match_in(self.lists.first()?, path.as_bytes(), &absolute, is_directory)
    }

    fn needed_absolute_paths(&self, path: &TreePath) -> Vec<TreePath> {
        let is_needed = self.lists.iter().any(|list| !list.absolute.is_empty());
        if is_needed { self.absolute_paths(path) } else { Vec::new() }
    }

    /// Like [`Matcher::verdict`], for a path whose `absolute` spellings are known.
    pub(crate) fn verdict_at(
        &self,
        path: &TreePath,
        absolute: &[TreePath],
        is_directory: bool,
    ) -> Option<bool> {
        let verdict = |list| Some(self.match_in(list, path.as_bytes(), absolute, is_directory)?.1);
        self.lists.iter().filter_map(verdict).max()
    }

    /// Whether a pattern for absolute paths leaves out `directory`, which need not be in the
    /// snapshot. Any other pattern can only keep it.
    pub(crate) fn excludes_directory_on_disk(&self, directory: &TreePath) -> bool {
        let (path, absolute) = (directory.as_bytes(), std::slice::from_ref(directory));
        self.lists.iter().any(|list| {
            list.test(&list.absolute, path, true).is_some_and(|(_, is_positive)| is_positive)
                && matches!(self.match_in(list, path, absolute, true), Some((_, true)))
        })
    }

    /// For each pattern of each list in turn, whether it has decided about a path.
    pub(crate) fn used(&self) -> impl Iterator<Item = bool> {
        self.usage().map(|it| it.has_decided.load(Ordering::Relaxed))
    }

    /// Like [`Matcher::used`]: whether it has missed a path only by starting at a source.
    pub(super) fn would_match_deeper(&self) -> impl Iterator<Item = bool> {
        self.usage().map(|it| it.would_match_deeper.load(Ordering::Relaxed))
    }

    fn usage(&self) -> impl Iterator<Item = &Usage> {
        self.lists.iter().flat_map(|list| &list.usage)
    }

    fn match_in(
        &self,
        list: &CompiledList,
        path: &[u8],
        absolute: &[TreePath],
        is_directory: bool,
    ) -> Option<(usize, bool)> {
        let test = |globs, path: &[u8]| list.test(globs, path, is_directory);
        let mut last = test(&list.kept, path);
        if !list.from_source.is_empty() {
            let inside = self.sources_above(path).map(|(_, rest)| test(&list.from_source, rest));
            last = inside.fold(last, Option::max);
        }
        last =
            absolute.iter().map(|it| test(&list.absolute, it.as_bytes())).fold(last, Option::max);
        let Some((position, is_positive)) = last else {
            let usage = list.usage.get(test(&list.deeper, path)?.0)?;
            usage.would_match_deeper.store(true, Ordering::Relaxed);
            return None;
        };
        list.usage.get(position).inspect(|it| it.has_decided.store(true, Ordering::Relaxed));
        Some((position, is_positive))
    }

    /// The sources that are `path` or hold it, nearest first, each with the rest of the path.
    fn sources_above<'a>(
        &'a self,
        path: &'a [u8],
    ) -> impl Iterator<Item = (&'a Vec<TreePath>, &'a [u8])> {
        let slashes = (0..path.len()).rev().filter(|&at| path[at] == b'/');
        let splits = slashes.map(|at| (&path[..at], &path[at + 1..]));
        let splits = [(path, &path[..0])].into_iter().chain(splits).chain([(&path[..0], path)]);
        splits.filter_map(|(source, rest)| Some((self.sources.get(source)?, rest)))
    }
}
