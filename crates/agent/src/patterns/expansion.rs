//! Expands `~` and variables, which no shell has done for a pattern in quotes or in a file.
//!
//! Real names have these characters too, such as `$RECYCLE.BIN` and `~$report.docx`. So what cannot
//! be expanded is an error only where it is clearly meant to be, and otherwise stays as it is.

use std::env;
use std::path::{Path, PathBuf};

use nix::unistd::{User, geteuid};

use super::globs::glob_for;

/// The home folder of `user`, or of this process's user if that is empty.
pub(crate) fn home_of(user: &str) -> Option<PathBuf> {
    if !user.is_empty() {
        return Some(User::from_name(user).ok()??.dir);
    }
    let given = env::var_os("HOME").map(PathBuf::from).filter(|home| home.is_absolute());
    given.or_else(|| Some(User::from_uid(geteuid()).ok()??.dir))
}

/// Expands `pattern`, and passes the rest of its text through `convert`. An error is the reason.
pub(super) fn expand(pattern: &str, convert: fn(&str) -> String) -> Result<String, String> {
    let (mut expanded, mut rest) = split_home(pattern)?;
    while let Some((before, after)) = rest.split_once('$') {
        expanded += &convert(before);
        let starts_name = rest.len() == pattern.len() && before.is_empty() || before.ends_with('/');
        let (value, len) = match before.ends_with('\\') {
            true => ("$".into(), 0),
            false => variable(after, starts_name)?,
        };
        expanded += &value;
        rest = &after[len..];
    }
    Ok(expanded + &convert(rest))
}

/// The glob for the home folder that `pattern` begins with, if any, and the text after that.
fn split_home(pattern: &str) -> Result<(String, &str), String> {
    let (first, rest) = pattern.split_at(pattern.find('/').unwrap_or(pattern.len()));
    let is_name = |user: &&str| user.chars().all(|c| c.is_alphanumeric() || "._-@".contains(c));
    let Some(user) = first.strip_prefix('~').filter(is_name) else {
        return Ok((String::new(), pattern));
    };
    match home_of(user) {
        Some(home) => Ok((glob_for(home), rest)),
        None if rest.len() <= 1 => Ok((String::new(), pattern)),
        None if user.is_empty() => Err("no home folder is known; set $HOME".into()),
        None => Err(format!("there is no user {user}; for a folder of that name, write [~]{user}")),
    }
}

/// What a `$` before `text` stands for, and how many bytes of `text` belong to it.
fn variable(text: &str, starts_name: bool) -> Result<(String, usize), String> {
    if text.starts_with('$') {
        return Ok(("$".into(), 1));
    }
    let inner = text.strip_prefix('{').unwrap_or(text);
    let end = inner.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(inner.len());
    let ((name, after), has_braces) = (inner.split_at(end), inner.len() < text.len());
    let is_named = name.starts_with(|c: char| !c.is_ascii_digit());
    if !is_named || (has_braces && !after.starts_with('}')) {
        return Ok(("$".into(), 0));
    }
    let value = env::var_os(name).filter(|value| !value.is_empty());
    let value = value.or_else(|| (name == "HOME").then(|| home_of(""))?.map(Into::into));
    let is_whole_name = starts_name && (after.is_empty() || after.starts_with('/'));
    let glob = match value {
        Some(value) => match value.to_str().filter(|_| !Path::new(&value).exists()) {
            Some(glob) => glob.to_owned(),
            None => glob_for(value),
        },
        None if has_braces || (is_whole_name && !name.contains(char::is_lowercase)) => {
            return Err(format!("${name} is not set; set it, or write $$ for a dollar sign"));
        }
        None => return Ok(("$".into(), 0)),
    };
    Ok((glob, name.len() + 2 * usize::from(has_braces)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_only_look_expandable_stay() {
        for name in ["$RECYCLE.BIN/", "~$*.docx", "*$py.class", "~*", "~no.such.user/", "a$", "$1"]
        {
            assert_eq!(expand(name, str::to_owned).as_deref(), Ok(name));
        }
        assert_eq!(expand("$$NO_SUCH/x", str::to_owned).as_deref(), Ok("$NO_SUCH/x"));
    }

    #[test]
    fn what_is_meant_to_be_expanded_and_cannot_be_is_an_error() {
        for pattern in ["$NO_SUCH/x", "/home/$NO_SUCH", "a${no_such}b", "~no.such.user/x"] {
            let reason = expand(pattern, str::to_owned).unwrap_err();
            assert!(reason.to_lowercase().replace('.', "_").contains("no_such"), "{reason}");
        }
    }
}
