//! Matches a path against many globs at once.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use globset::GlobBuilder;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use regex_automata::meta::Regex;
use regex_automata::util::syntax;
use regex_automata::{Input, MatchKind, PatternSet};

use super::add_line;
use crate::{Error, Result};

const TOO_MANY: &str = "there are too many patterns with wildcards: join some, or use plain paths";
const MAX_REGEX_BYTES: usize = 100 << 20;

/// Globs in gitignore syntax that start with `/` or `**/`, each with its pattern's position in a list.
pub(super) struct Globs {
    set: Gitignore,
    positions: HashMap<String, usize>,
    /// The globs with a `?` or a class, which `set` would hold against one byte of a character.
    by_character: Option<(Regex, Vec<CharacterGlob>)>,
}

struct CharacterGlob {
    position: usize,
    negated: bool,
    is_directory: bool,
}

impl Globs {
    /// Takes each glob with its pattern's position, and whether that is negated.
    pub(super) fn new(globs: impl IntoIterator<Item = (usize, bool, String)>) -> Result<Self> {
        let (mut builder, mut positions) = (GitignoreBuilder::new("."), HashMap::new());
        let (mut regexes, mut character_globs) = (Vec::new(), Vec::new());
        for (position, negated, glob) in globs {
            if let Some((regex, is_directory)) = character_regex(&glob) {
                regexes.push(regex);
                character_globs.push(CharacterGlob { position, negated, is_directory });
            } else {
                positions.insert(add_line(&mut builder, negated, &glob)?, position);
            }
        }
        let too_many = || Error::Refused(TOO_MANY.into());
        let by_character = match regexes.is_empty() {
            true => None,
            false => Some((compile(&regexes).ok_or_else(too_many)?, character_globs)),
        };
        Ok(Self { set: builder.build().map_err(|_| too_many())?, positions, by_character })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.set.is_empty() && self.by_character.is_none()
    }

    /// The position of the last pattern that matches, and whether it is a positive one.
    pub(super) fn last_match(&self, path: &[u8], is_directory: bool) -> Option<(usize, bool)> {
        let found = self.set.matched(OsStr::from_bytes(path), is_directory);
        let position = found.inner().and_then(|glob| self.positions.get(glob.original()));
        let last = found.inner().map(|_| (position.map_or(0, |it| *it), found.is_ignore()));
        let Some((regex, globs)) = &self.by_character else { return last };
        let mut matched = PatternSet::new(globs.len());
        regex.which_overlapping_matches(&Input::new(&as_text(path)), &mut matched);
        let matched = matched.iter().map(|id| &globs[id.as_usize()]);
        let fitting = matched.filter(|glob| is_directory || !glob.is_directory);
        last.max(fitting.map(|glob| (glob.position, !glob.negated)).max())
    }
}

fn compile(regexes: &[String]) -> Option<Regex> {
    let config = Regex::config().match_kind(MatchKind::All).nfa_size_limit(Some(MAX_REGEX_BYTES));
    let config = config.hybrid_cache_capacity(MAX_REGEX_BYTES);
    let syntax = syntax::Config::new().dot_matches_new_line(true);
    Regex::builder().configure(config).syntax(syntax).build_many(regexes).ok()
}

/// For a well-formed glob with a `?` or a class: its regular expression over characters, and whether
/// it is only for directories.
fn character_regex(glob: &str) -> Option<(String, bool)> {
    if !has_character_wildcard(glob) {
        return None;
    }
    let glob = if glob.ends_with("\\ ") { glob } else { glob.trim_end_matches(' ') };
    let bare = glob.strip_prefix('/').unwrap_or(glob);
    let bare = bare.strip_suffix('/').unwrap_or(bare);
    // In gitignore syntax, `a/**` does not match `a` itself.
    let bare = if bare.ends_with("/**") { format!("{bare}/*") } else { bare.into() };
    let mut builder = GlobBuilder::new(&bare);
    builder.literal_separator(true).backslash_escape(true).allow_unclosed_class(true);
    Some((over_characters(builder.build().ok()?.regex())?, glob.ends_with('/')))
}

fn has_character_wildcard(glob: &str) -> bool {
    let mut chars = glob.chars();
    while let Some(c) = chars.next() {
        match c {
            '?' | '[' => return true,
            '\\' => drop(chars.next()),
            _ => {}
        }
    }
    false
}

/// Converts globset's expression, which turns Unicode off and spells each byte beyond ASCII as `\xNN`.
fn over_characters(regex: &str) -> Option<String> {
    let (mut rest, mut bytes) = (regex.strip_prefix("(?-u)")?, Vec::new());
    while let Some((before, after)) = rest.split_once('\\') {
        bytes.extend(before.bytes());
        let (escaped, tail) = after.split_at_checked(if after.starts_with('x') { 3 } else { 1 })?;
        match escaped.strip_prefix('x') {
            Some(hex) => bytes.push(u8::from_str_radix(hex, 16).ok()?),
            None => bytes.extend([b"\\", escaped.as_bytes()].concat()),
        }
        rest = tail;
    }
    Some(String::from_utf8(bytes).ok()? + rest)
}

/// Each byte that is not UTF-8 becomes one character, so that a `?` can stand for it.
fn as_text(path: &[u8]) -> String {
    let mut text = String::with_capacity(path.len());
    for chunk in path.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::super::NameGlob;
    use crate::{Patterns, TreePath};

    #[test]
    fn a_question_mark_or_a_class_stands_for_one_character() {
        for (glob, name, is_match) in [
            ("caf?.txt", "café.txt".as_bytes(), true),
            ("caf?.txt", b"cafe.txt", true),
            ("caf??.txt", "café.txt".as_bytes(), false),
            ("caf[éè].txt", "café.txt".as_bytes(), true),
            ("caf[éè].txt", "cafà.txt".as_bytes(), false),
            ("caf[!é].txt", "cafè.txt".as_bytes(), true),
            ("caf[!é].txt", "café.txt".as_bytes(), false),
            ("[а-я]?日*", "ж😀日\n本".as_bytes(), true),
            ("caf??", b"caf\xe9\x80", true),
            ("\\\\x?.{a,é}", "\\xé.é".as_bytes(), true),
            ("a\\?", b"ab", false),
        ] {
            let (patterns, path) = (Patterns::new([glob]).unwrap(), TreePath::new("d").join(name));
            for matcher in [patterns.selector().unwrap(), patterns.excluder(&[]).unwrap()] {
                assert_eq!(matcher.verdict(&path, false).is_some(), is_match, "{glob} {path}");
            }
            assert_eq!(NameGlob::new(glob).unwrap().matches(name), is_match, "{glob} {path}");
        }
    }

    #[test]
    fn globs_with_and_without_those_follow_the_same_rules() {
        let patterns = Patterns::new(["*.o", "!?.o", "é.o", "/d?/", "/e?/**"]).unwrap();
        let matcher = patterns.excluder(&[]).unwrap();
        for (path, is_directory, verdict) in [
            ("ab.o", false, Some(true)),
            ("è.o", false, Some(false)),
            ("é.o", false, Some(true)),
            ("dé", true, Some(true)),
            ("dé", false, None),
            ("x/dé", true, None),
            ("eé", true, None),
            ("eé/x/y", false, Some(true)),
        ] {
            assert_eq!(matcher.verdict(&TreePath::new(path), is_directory), verdict, "{path}");
        }
    }
}
