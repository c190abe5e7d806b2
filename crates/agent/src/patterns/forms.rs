//! Spells an exclude out as the plain forms that it may stand for.

use std::path::Path;

use ignore::gitignore::GitignoreBuilder;

use super::expansion::expand;
use super::globs::{glob_for, is_any_name, split, with_plain_brackets};
use super::links::through_links;

/// Where the first name of a [`Form`] is looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Anchor {
    /// At any depth of the snapshot.
    Anywhere,
    /// In the snapshot's root, or in the root directory on disk.
    Root,
    /// In the root directory on disk.
    Disk,
    /// In a source, or in the snapshot's root.
    Source,
}

/// A pattern that has no `~`, no variable, and no name that is empty, `.` or `..`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Form {
    pub anchor: Anchor,
    /// A glob for each name.
    pub names: Vec<String>,
    pub is_directory: bool,
}

/// What the patterns are held against.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    /// The real path of the directory that relative paths start from.
    pub working_directory: Option<&'a Path>,
    /// The paths are those of a walk on this machine, and not those of a snapshot or an archive.
    pub is_on_disk: bool,
    /// All sources are relative to the working directory, so it stands for the root directory.
    pub is_at_top: bool,
}

impl Form {
    fn new(anchor: Anchor, names: &[String], is_directory: bool) -> Self {
        let mut plain = Vec::new();
        for name in names {
            if name == ".." { drop(plain.pop()) } else { plain.push(name.clone()) }
        }
        Self { anchor, names: plain, is_directory }
    }

    /// The form in gitignore syntax.
    pub(super) fn glob(&self) -> String {
        let start = if self.anchor == Anchor::Anywhere { "**/" } else { "/" };
        format!("{start}{}{}", self.names.join("/"), if self.is_directory { "/" } else { "" })
    }

    /// The forms for where this one leads, if its last name is a symbolic link to a directory.
    pub(super) fn link_targets(&self) -> Vec<Self> {
        if !matches!(self.anchor, Anchor::Root | Anchor::Disk) {
            return Vec::new();
        }
        let (mut targets, links) =
            (through_links(&self.names, true), through_links(&self.names, false));
        targets.retain(|target| !links.contains(target));
        targets.iter().map(|target| Self::new(Anchor::Disk, target, true)).collect()
    }
}

/// All forms of `pattern`, which has no `!` before it. An error is the reason.
pub(super) fn forms(pattern: &str, around: Surroundings<'_>) -> Result<Vec<Form>, String> {
    let trimmed = without_trailing_space(pattern);
    let mut globs = vec![trimmed.to_owned(), expand(trimmed, str::to_owned)?];
    if pattern.contains(['[', '{', '\\']) || trimmed != pattern {
        for text in [trimmed, pattern] {
            globs.extend([with_plain_brackets(text), expand(text, with_plain_brackets)?]);
        }
    }
    // Where escaping spaces is all that sets two globs apart, one of them will do.
    globs.iter_mut().for_each(|glob| *glob = with_bare_inner_spaces(glob));
    globs.sort();
    globs.dedup();
    let mut forms: Vec<_> = globs.iter().flat_map(|glob| forms_of_glob(glob, around)).collect();
    forms.dedup();
    forms.retain(|form| {
        !form.names.is_empty() && GitignoreBuilder::new(".").add_line(None, &form.glob()).is_ok()
    });
    Ok(forms)
}

fn forms_of_glob(glob: &str, around: Surroundings<'_>) -> Vec<Form> {
    let names = split(glob);
    let is_directory = glob.ends_with('/') || glob.ends_with("/.") || glob.ends_with("/..");
    let form = |anchor, names: &[String]| Form::new(anchor, names, is_directory);
    // This machine's links say nothing about the paths of a snapshot or an archive.
    let linked = |names: &[String]| {
        let spellings = around.is_on_disk.then(|| through_links(names, is_directory));
        spellings.into_iter().flatten().map(|names| form(Anchor::Disk, &names))
    };
    let joined = around.working_directory.map(|it| [split(&glob_for(it)), names.clone()].concat());
    let from_here = || joined.iter().flat_map(|it| linked(it).chain([form(Anchor::Disk, it)]));
    match glob.split('/').next().unwrap_or_default() {
        "" => {
            let at_top = joined.iter().filter(|_| around.is_at_top).flat_map(|it| linked(it));
            linked(&names).chain(at_top).chain([form(Anchor::Root, &names)]).collect()
        }
        "." | ".." if around.is_on_disk => from_here().collect(),
        "." | ".." => from_here().chain([form(Anchor::Root, &names)]).collect(),
        _ if names.len() == 1 => vec![form(Anchor::Anywhere, &names)],
        "**" => {
            // `**/build/**` is not meant to drop a whole source that happens to lie under /build.
            let takes_all = names.last().is_some_and(|name| is_any_name(name));
            let on_disk = (!takes_all).then(|| form(Anchor::Disk, &names));
            [form(Anchor::Anywhere, &names[1..])].into_iter().chain(on_disk).collect()
        }
        _ if around.is_on_disk => from_here().chain([form(Anchor::Source, &names)]).collect(),
        _ => vec![form(Anchor::Source, &names)],
    }
}

/// Trims the end, but keeps a space that a backslash protects.
fn without_trailing_space(pattern: &str) -> &str {
    let trimmed = pattern.trim_end();
    let is_protected = trimmed.ends_with('\\') && pattern[trimmed.len()..].starts_with(' ');
    &pattern[..trimmed.len() + usize::from(is_protected)]
}

/// Removes the backslash before each space, except at the end of a name, where it is needed.
fn with_bare_inner_spaces(glob: &str) -> String {
    let (mut bare, mut chars) = (String::new(), glob.chars());
    while let Some(c) = chars.next() {
        let escaped = (c == '\\').then(|| chars.next()).flatten();
        let is_inner = chars.as_str().starts_with(|next| next != '/');
        bare.extend((escaped != Some(' ') || !is_inner).then_some(c).into_iter().chain(escaped));
    }
    bare
}
