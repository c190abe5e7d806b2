//! Patterns in gitignore syntax, to leave entries out of a backup or pick them from a snapshot.

mod select;

use std::io;
use std::path::Path;

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::{Error, Result, TreePath};

const SPECIAL: [char; 8] = ['*', '?', '[', ']', '{', '}', '\\', ' '];

/// A list of patterns in gitignore syntax. The last one that matches a path decides.
#[derive(Clone, Debug, Default)]
pub struct Patterns(Vec<Pattern>);

#[derive(Clone, Debug)]
struct Pattern {
    /// As the user gave it.
    text: String,
    negated: bool,
    glob: String,
}

impl Patterns {
    /// Checks and collects `patterns`. Each is a pattern, even if it starts with `#`.
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let mut all = Self::default();
        patterns.into_iter().try_for_each(|pattern| all.add(pattern.as_ref()))?;
        Ok(all)
    }

    /// Adds one pattern.
    pub fn add(&mut self, pattern: &str) -> Result<()> {
        let glob = pattern.strip_prefix('!').unwrap_or(pattern);
        let negated = glob.len() < pattern.len();
        let glob = match glob.strip_prefix("./") {
            Some(anchored) => format!("/{anchored}"),
            None if glob.starts_with('#') => format!("\\{glob}"),
            None => glob.to_owned(),
        };
        add_line(&mut GitignoreBuilder::new("."), negated, &glob)?;
        self.0.push(Pattern { text: pattern.to_owned(), negated, glob });
        Ok(())
    }

    /// Adds a file's lines, less blank ones and comments. It may have CRLF line ends and a BOM.
    pub fn add_file(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let failed = |cause| Error::local("read the patterns in", path.as_ref(), cause);
        let bytes = std::fs::read(&path).map_err(failed)?;
        // A byte order mark overrides UTF-8, and is left out of the text.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        if is_malformed {
            return Err(failed(io::Error::other("save it as UTF-8")));
        }
        text.lines()
            .filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
            .try_for_each(|line| self.add(line))
    }

    /// Whether there is no pattern.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The matcher for a backup of `sources`, each as its kept path and its absolute one.
    ///
    /// A pattern that starts with `/` is never taken as relative to a source: excluding `/tmp`
    /// must not drop `/var/tmp` from a backup of `/var`.
    pub(crate) fn excluder(&self, sources: &[(TreePath, TreePath)]) -> Result<Matcher> {
        self.compile(|glob| {
            let mut forms = vec![glob.to_owned()];
            for (kept, absolute) in sources {
                let (Some(kept), Some(absolute)) = (directory(kept), directory(absolute)) else {
                    continue;
                };
                let inside = match glob.starts_with('/') {
                    true => glob.strip_prefix(&absolute).filter(|_| absolute != kept),
                    false => Some(glob).filter(|glob| has_inner_slash(glob)),
                };
                forms.extend(inside.map(|inside| format!("{}{inside}", literal(&kept))));
            }
            forms
        })
    }

    fn compile(&self, forms: impl Fn(&str) -> Vec<String>) -> Result<Matcher> {
        let mut builder = GitignoreBuilder::new(".");
        for Pattern { negated, glob, .. } in &self.0 {
            forms(glob).iter().try_for_each(|form| add_line(&mut builder, *negated, form))?;
        }
        let matcher = builder.build().map_err(|error| refused("...", &error))?;
        Ok(Matcher(matcher))
    }
}

pub(crate) struct Matcher(Gitignore);

impl Matcher {
    /// Whether the last pattern that matches `path` is a positive one; none if no pattern does.
    pub(crate) fn verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        match self.0.matched(path, is_directory) {
            Match::None => None,
            _ if path.is_root() => None,
            found => Some(found.is_ignore()),
        }
    }
}

fn add_line(builder: &mut GitignoreBuilder, negated: bool, glob: &str) -> Result<()> {
    let line = format!("{}{glob}", if negated { "!" } else { "" });
    builder.add_line(None, &line).map(drop).map_err(|error| refused(&line, &error))
}

fn refused(pattern: &str, error: &ignore::Error) -> Error {
    let reason = match error {
        ignore::Error::Glob { err, .. } => err.clone(),
        other => other.to_string(),
    };
    Error::Pattern { pattern: pattern.to_owned(), reason }
}

fn has_inner_slash(glob: &str) -> bool {
    glob.trim_end_matches('/').contains('/') && !glob.starts_with("**/")
}

/// The path between slashes, if it is text.
fn directory(path: &TreePath) -> Option<String> {
    let text = path.as_path().to_str()?;
    Some(if text.is_empty() { "/".to_owned() } else { format!("/{text}/") })
}

fn literal(text: &str) -> String {
    text.chars().flat_map(|c| SPECIAL.contains(&c).then_some('\\').into_iter().chain([c])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(matcher: &Matcher, path: &str) -> bool {
        matcher.verdict(&TreePath::new(path), false) == Some(true)
    }

    #[test]
    fn excludes_by_kept_absolute_and_source_relative_path() {
        let patterns =
            Patterns::new(["*.o", "!keep.o", "/tmp", "lib/junk", "/srv/w[w]w", "/srv/app/x"]);
        let sources = [("var", "var"), ("app", "srv/app")];
        let sources =
            sources.map(|(kept, absolute)| (TreePath::new(kept), TreePath::new(absolute)));
        let matcher = patterns.unwrap().excluder(&sources).unwrap();
        for path in ["var/a/b.o", "tmp", "var/lib/junk", "app/x"] {
            assert!(matches(&matcher, path), "{path}");
        }
        for path in ["var/keep.o", "var/tmp", "var/a/lib/junk", "var/x"] {
            assert!(!matches(&matcher, path), "{path}");
        }
    }

    #[test]
    fn reads_files_with_crlf_and_any_bom() {
        let text = "\u{feff}*.log\r\n# note\r\n\r\ncore\r\n";
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big_endian: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &utf16, &big_endian] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, bytes).unwrap();
            let mut patterns = Patterns::default();
            patterns.add_file(&file).unwrap();
            let matcher = patterns.excluder(&[]).unwrap();
            assert!(matches(&matcher, "a/b.log") && matches(&matcher, "core"));
            assert!(!matches(&matcher, "# note"));
        }
    }

    #[test]
    fn names_a_bad_pattern() {
        let error = Patterns::new(["a{b"]).unwrap_err().to_string();
        assert!(error.contains("'a{b'"), "{error}");
    }
}
