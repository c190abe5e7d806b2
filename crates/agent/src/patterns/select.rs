//! Picks entries from a snapshot by patterns.

use super::{Matcher, Patterns, SPECIAL, literal};
use crate::{Result, TreePath};

impl Patterns {
    /// Each pattern as it was given.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|pattern| &pattern.text[..])
    }

    /// The matcher that picks entries. A pattern with no leading `/` matches at any depth, and
    /// each also matches the path that it spells, since paths get pasted from listings.
    pub(crate) fn selector(&self) -> Result<Matcher> {
        self.compile(|glob| {
            let depth = if glob.starts_with('/') { "" } else { "**/" };
            vec![format!("{depth}{glob}"), format!("{depth}{}", literal(glob))]
        })
    }

    /// A path under which lies all that the selector can match.
    pub(crate) fn scope(&self) -> TreePath {
        self.scopes().reduce(|a, b| a.common_part(&b)).unwrap_or_default()
    }

    /// Like [`Patterns::scope`], for each pattern on its own.
    pub(crate) fn scopes(&self) -> impl Iterator<Item = TreePath> {
        self.0.iter().filter(|pattern| !pattern.negated).map(|pattern| {
            let names = pattern.glob.strip_prefix('/').unwrap_or_default().split('/');
            let plain = names.take_while(|name| !name.contains(SPECIAL));
            TreePath::new(plain.collect::<std::path::PathBuf>())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(matcher: &Matcher, path: &str) -> bool {
        matcher.verdict(&TreePath::new(path), false) == Some(true)
    }

    #[test]
    fn selects_at_any_depth_and_by_pasted_path() {
        let matcher = Patterns::new(["b/c", "/p/[id].tsx", "#x#"]).unwrap().selector().unwrap();
        for path in ["a/b/c", "b/c", "p/[id].tsx", "a/#x#"] {
            assert!(matches(&matcher, path), "{path}");
        }
        assert!(!matches(&matcher, "a/p/[id].tsx"));
    }

    #[test]
    fn the_scope_is_the_common_plain_prefix() {
        let scope = |patterns: &[&str]| Patterns::new(patterns).unwrap().scope().to_string();
        assert_eq!(scope(&["/a/b/*.c", "/a/b/d/e", "!x"]), "a/b");
        assert_eq!(scope(&["/a/b", "c"]), ".");
    }
}
