//! A lost stretch of a manifest.

use std::fmt;
use std::ops::Range;

use crate::TreePath;

/// Entries that cannot be listed, since their part of the snapshot's manifest is lost.
///
/// It displays as one line that names the stretch of paths.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    first: TreePath,
    before: Option<TreePath>,
    pub(crate) ordinals: Range<u64>,
    is_counted: bool,
}

impl Gap {
    pub(crate) fn new(first: TreePath, before: Option<TreePath>, ordinals: Range<u64>) -> Self {
        Self { first, before, ordinals, is_counted: true }
    }

    /// The gap of a manifest whose footer is lost. The number of entries is unknown, so it takes up
    /// one ordinal.
    pub(crate) fn uncounted() -> Self {
        Self { first: TreePath::default(), before: None, ordinals: 0..1, is_counted: false }
    }

    /// Merges the gap that directly follows into this one.
    pub(crate) fn extend(&mut self, next: Self) {
        (self.before, self.ordinals.end) = (next.before, next.ordinals.end);
    }

    /// The first path that is lost. It is the root if the top of the manifest is.
    pub fn first(&self) -> &TreePath {
        &self.first
    }

    /// The first path after the gap; none if the gap reaches the end.
    pub fn before(&self) -> Option<&TreePath> {
        self.before.as_ref()
    }

    /// How many entries are lost, if that is known.
    pub fn entries(&self) -> Option<u64> {
        self.is_counted.then(|| self.ordinals.end - self.ordinals.start)
    }

    /// Whether an entry with this path would lie in the gap.
    pub fn covers(&self, path: &TreePath) -> bool {
        *path >= self.first && self.before.as_ref().is_none_or(|before| path < before)
    }

    /// The deepest directory that is sure to hold all that is lost.
    pub(crate) fn directory(&self) -> TreePath {
        self.before.as_ref().map(|before| self.first.common_part(before)).unwrap_or_default()
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let first = &self.first;
        let count = match self.entries() {
            Some(1) => "1 entry".to_owned(),
            Some(count) => format!("{count} entries"),
            None => "every entry".to_owned(),
        };
        write!(f, "the list of files has lost {count}")?;
        match &self.before {
            Some(before) => write!(f, ", from {first} to just before {before}"),
            None if self.ordinals.start > 0 => write!(f, ", from {first} to the end"),
            None if self.is_counted => write!(f, ", which is all that it had"),
            None => Ok(()),
        }
    }
}
