//! Decides whether patterns match a path, in any of the ways in which the path can be spelled.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::add_line;
use super::globs::lowercase;
use crate::{Error, Result, TreePath};

pub(crate) struct Matcher {
    /// Each list decides on its own.
    lists: Vec<CompiledList>,
    /// The absolute paths of each source, and of each directory on the way to one, by the path at
    /// which it is kept.
    roots: HashMap<Vec<u8>, Vec<TreePath>>,
}

/// One list of patterns, as a set of globs for each way to spell a path.
pub(super) struct CompiledList {
    pub kept: Globs,
    pub absolute: Globs,
    pub from_source: Globs,
    pub ignores_case: bool,
    /// Whether each pattern has decided about a path yet.
    pub is_used: Vec<AtomicBool>,
}

/// Globs, each with the position of its pattern in the list.
pub(super) struct Globs {
    set: Gitignore,
    positions: HashMap<String, usize>,
}

impl Globs {
    /// Takes each glob with its pattern's position, and whether that is negated.
    pub(super) fn new(globs: impl IntoIterator<Item = (usize, bool, String)>) -> Result<Self> {
        let (mut builder, mut positions) = (GitignoreBuilder::new("."), HashMap::new());
        for (position, negated, glob) in globs {
            positions.insert(add_line(&mut builder, negated, &glob)?, position);
        }
        let too_many = "there are too many patterns with wildcards: join some, or use plain paths";
        Ok(Self { set: builder.build().map_err(|_| Error::Refused(too_many.into()))?, positions })
    }

    /// The position of the last pattern that matches, and whether it is a positive one.
    fn last_match(&self, path: &[u8], is_directory: bool) -> Option<(usize, bool)> {
        let found = self.set.matched(OsStr::from_bytes(path), is_directory);
        let position = self.positions.get(found.inner()?.original());
        Some((position.copied().unwrap_or_default(), found.is_ignore()))
    }
}

impl Matcher {
    /// `roots` pairs kept paths with absolute ones. A kept path may have several.
    pub(super) fn new(lists: Vec<CompiledList>, roots: &[(TreePath, TreePath)]) -> Self {
        let mut by_kept = HashMap::<_, Vec<_>>::new();
        for (kept, absolute) in roots {
            by_kept.entry(kept.as_bytes().to_vec()).or_default().push(absolute.clone());
        }
        Self { lists, roots: by_kept }
    }

    /// Whether the last pattern that matches `path` is a positive one; none if no pattern does.
    pub(crate) fn verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        let lists = self.lists.iter().filter(|_| !path.is_root());
        lists.filter_map(|list| self.verdict_of(list, path.as_bytes(), is_directory)).max()
    }

    /// For each pattern of each list in turn, whether it has decided about a path.
    pub(crate) fn used(&self) -> impl Iterator<Item = bool> {
        self.lists.iter().flat_map(|list| &list.is_used).map(|it| it.load(Ordering::Relaxed))
    }

    fn verdict_of(&self, list: &CompiledList, path: &[u8], is_directory: bool) -> Option<bool> {
        let test = |globs: &Globs, path: &[u8]| match list.ignores_case {
            true => globs.last_match(&lowercase(path), is_directory),
            false => globs.last_match(path, is_directory),
        };
        let mut last = test(&list.kept, path);
        if !list.from_source.set.is_empty() {
            let inside = self.roots_above(path).filter(|(_, rest)| !rest.is_empty());
            last = inside.map(|(_, rest)| test(&list.from_source, rest)).fold(last, Option::max);
        }
        if !list.absolute.set.is_empty()
            && let Some((spellings, rest)) = self.roots_above(path).next()
        {
            for root in spellings {
                let whole = if rest.is_empty() { root.clone() } else { root.join(rest) };
                last = last.max(test(&list.absolute, whole.as_bytes()));
            }
        }
        let (position, is_positive) = last?;
        list.is_used.get(position).inspect(|is_used| is_used.store(true, Ordering::Relaxed));
        Some(is_positive)
    }

    /// The roots that are `path` or hold it, nearest first, each with the rest of the path.
    fn roots_above<'a>(
        &'a self,
        path: &'a [u8],
    ) -> impl Iterator<Item = (&'a Vec<TreePath>, &'a [u8])> {
        let slashes = (0..path.len()).rev().filter(|&at| path[at] == b'/');
        let splits = slashes.map(|at| (&path[..at], &path[at + 1..]));
        let splits = [(path, &path[..0])].into_iter().chain(splits).chain([(&path[..0], path)]);
        splits.filter_map(|(root, rest)| Some((self.roots.get(root)?, rest)))
    }
}
