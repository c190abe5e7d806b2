//! Paths inside a snapshot.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use crate::escape;

/// The longest path that a snapshot can hold, in bytes.
pub(crate) const MAX_PATH_BYTES: usize = 512 << 10;
/// The most names in a path. Walking a tree takes memory by the square of its depth.
pub(crate) const MAX_DEPTH: usize = 8192;

/// A path inside a snapshot: names as bytes, joined by `/`. No name is empty, `.` or `..`.
///
/// The empty path is the snapshot's root. Paths sort so that each directory is directly followed
/// by all that is under it. They display escaped.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct TreePath(Vec<u8>);

impl TreePath {
    /// Where a backup keeps `path`: without a leading `/`, and without all up to the last `..`.
    pub fn new(path: impl AsRef<Path>) -> Self {
        path.as_ref().components().fold(Self::default(), |kept, part| match part {
            Component::Normal(name) => kept.join(name.as_bytes()),
            Component::ParentDir => Self::default(),
            _ => kept,
        })
    }

    /// Accepts only bytes that are already such a path.
    pub(crate) fn parse(bytes: Vec<u8>) -> Option<Self> {
        let names_are_plain = bytes.is_empty()
            || bytes.split(|&byte| byte == b'/').all(|name| !matches!(name, b"" | b"." | b".."));
        let path = (names_are_plain && !bytes.contains(&0)).then_some(Self(bytes));
        path.filter(|path| path.check_size().is_ok())
    }

    /// Fails, with the reason, if the path is too long or too deep for a snapshot.
    pub(crate) fn check_size(&self) -> Result<(), &'static str> {
        if self.0.len() > MAX_PATH_BYTES {
            Err("its path exceeds 512 KiB")
        } else if self.0.len() > 2 * MAX_DEPTH && self.names().count() > MAX_DEPTH {
            Err("it lies more than 8,192 levels deep")
        } else {
            Ok(())
        }
    }

    #[cfg(test)]
    pub(crate) fn unchecked(bytes: &[u8]) -> Self {
        Self(bytes.to_vec())
    }

    /// The exact bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The same bytes as a relative path.
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }

    /// Whether this is the snapshot's root.
    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// The last name; empty for the root.
    pub fn name(&self) -> &[u8] {
        self.0.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }

    /// The directory that holds this path; none for the root.
    pub fn parent(&self) -> Option<Self> {
        (!self.is_root()).then(|| Self(self.parent_bytes().to_vec()))
    }

    /// Whether this is `directory` or lies under it.
    pub fn starts_with(&self, directory: &Self) -> bool {
        let rest = self.0.strip_prefix(directory.as_bytes());
        directory.is_root() || rest.is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
    }

    pub(crate) fn is_child_of(&self, directory: &Self) -> bool {
        !self.is_root() && self.parent_bytes() == directory.as_bytes()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.0.split(|&byte| byte == b'/').filter(|name| !name.is_empty())
    }

    pub(crate) fn join(&self, name: &[u8]) -> Self {
        let separator: &[u8] = if self.is_root() { b"" } else { b"/" };
        Self([self.as_bytes(), separator, name].concat())
    }

    pub(crate) fn join_path(&self, below: &Self) -> Self {
        if below.is_root() { self.clone() } else { self.join(below.as_bytes()) }
    }

    /// The rest of this path after `directory`, if it starts with that.
    pub(crate) fn relative_to(&self, directory: &Self) -> Option<Self> {
        let rest = self.0.get(directory.0.len()..).filter(|_| self.starts_with(directory))?;
        Some(Self(rest.strip_prefix(b"/").unwrap_or(rest).to_vec()))
    }

    /// The least path that sorts after everything under this one, which must not be the root.
    pub(crate) fn after_subtree(&self) -> Self {
        Self([self.as_bytes(), &[1]].concat())
    }

    /// The longest path that both start with.
    pub(crate) fn common_part(&self, other: &Self) -> Self {
        let same = self.names().zip(other.names()).take_while(|(a, b)| a == b);
        Self(same.map(|(name, _)| name).collect::<Vec<_>>().join(&b'/'))
    }

    /// How many leading bytes the two paths have in common.
    pub(crate) fn shared_bytes(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|(a, b)| a == b).count()
    }

    fn parent_bytes(&self) -> &[u8] {
        &self.0[..(self.0.len() - self.name().len()).saturating_sub(1)]
    }
}

impl Ord for TreePath {
    fn cmp(&self, other: &Self) -> Ordering {
        let at = self.shared_bytes(other);
        let rank = |path: &Self| path.0.get(at).map(|&byte| (byte != b'/', byte));
        rank(self).cmp(&rank(other))
    }
}

impl PartialOrd for TreePath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl AsRef<Path> for TreePath {
    fn as_ref(&self) -> &Path {
        self.as_path()
    }
}

impl fmt::Display for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_root() { f.pad(".") } else { escape(&self.0).fmt(f) }
    }
}

impl fmt::Debug for TreePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{self}\"")
    }
}

#[cfg(test)]
mod tests {
    use super::{MAX_DEPTH, MAX_PATH_BYTES, TreePath};

    #[test]
    fn a_path_may_be_as_long_and_as_deep_as_its_limits_and_no_more() {
        for over in [0, 1] {
            for path in ["n".repeat(MAX_PATH_BYTES + over), vec!["n"; MAX_DEPTH + over].join("/")] {
                assert_eq!(TreePath::parse(path.into()).is_some(), over == 0);
            }
        }
    }

    #[test]
    fn keeps_paths_as_tar_does() {
        let cases = [("/etc/", "etc"), ("../../a", "a"), ("./a//b/.", "a/b"), ("a/../b", "b")];
        for (given, kept) in cases {
            assert_eq!(TreePath::new(given).as_bytes(), kept.as_bytes());
        }
        assert!(TreePath::new("/").is_root() && TreePath::new("..").is_root());
    }

    #[test]
    fn a_directory_is_followed_by_its_subtree() {
        let paths = ["", "a", "a/b", "a/b/c", "a/c", "a\x01", "a b", "a.b", "b"].map(TreePath::new);
        assert!(paths.is_sorted());
        assert_eq!(paths[1].after_subtree(), paths[5]);
        assert!(paths[3].starts_with(&paths[1]) && !paths[7].starts_with(&paths[1]));
    }

    #[test]
    fn refuses_names_that_could_leave_a_directory() {
        for bad in ["..", "a/../b", "/a", "a/", "a//b", ".", "a\0b"] {
            assert_eq!(TreePath::parse(bad.into()), None, "{bad:?}");
        }
    }
}
