//! Converts between names and the globs that stand for them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::glob_set::Globs;
use super::literal;

/// A glob for one name of a path.
pub(crate) struct NameGlob(Globs);

impl NameGlob {
    /// There is none if `glob` is malformed.
    pub(crate) fn new(glob: &str) -> Option<Self> {
        Globs::new([(0, false, format!("/{glob}"))]).ok().map(Self)
    }

    pub(crate) fn matches(&self, name: &[u8]) -> bool {
        self.0.last_match(name, false).is_some()
    }
}

/// The globs for the names of a path, less those that lead nowhere.
pub(super) fn split(glob: &str) -> Vec<String> {
    glob.split('/').filter(|name| !matches!(*name, "" | ".")).map(Into::into).collect()
}

pub(super) fn is_any_name(glob: &str) -> bool {
    glob.chars().all(|c| c == '*')
}

/// The one name that `glob` matches, if it has no wildcard.
pub(crate) fn plain_name(glob: &str) -> Option<String> {
    let (mut name, mut chars) = (String::new(), glob.chars());
    while let Some(c) = chars.next() {
        name.push(match c {
            '*' | '?' | '[' | '{' => return None,
            '\\' => chars.next()?,
            _ => c,
        });
    }
    Some(name)
}

/// The glob for exactly this path. A glob is text, so a byte that is not UTF-8 becomes a `?`.
pub(super) fn glob_for(path: impl AsRef<OsStr>) -> String {
    let chunks = path.as_ref().as_bytes().utf8_chunks();
    chunks.map(|chunk| literal(chunk.valid()) + &"?".repeat(chunk.invalid().len())).collect()
}

/// Escapes all but `*` and `?`, since brackets, braces and backslashes are common in real names.
pub(super) fn with_plain_brackets(glob: &str) -> String {
    literal(glob).replace("\\*", "*").replace("\\?", "?")
}

pub(super) fn lowercase(path: &[u8]) -> Vec<u8> {
    let chunks = path.utf8_chunks();
    chunks
        .flat_map(|chunk| [chunk.valid().to_lowercase().as_bytes(), chunk.invalid()].concat())
        .collect()
}
