//! Tells what a pattern can do to a source, before that is walked.

use std::io::ErrorKind;
use std::path::PathBuf;

use super::forms::{Anchor, Form};
use super::globs::{NameGlob, is_any_name, lowercase, plain_name};
use crate::TreePath;

/// A place that a backup saves with all that is under it.
pub(crate) struct SourcePlace {
    /// A path by which it can be opened.
    pub location: PathBuf,
    pub kept: TreePath,
    pub absolute: Vec<TreePath>,
    /// It is left out itself if a pattern matches a directory above it.
    pub can_be_excluded: bool,
}

impl SourcePlace {
    /// Whether `form` can match this place or something under it.
    pub(super) fn has(&self, form: &Form, ignores_case: bool) -> bool {
        let leads_in = |route: &TreePath| self.has_below(route, form, ignores_case);
        match form.anchor {
            Anchor::Anywhere => true,
            Anchor::Root => leads_in(&self.kept) || self.absolute.iter().any(leads_in),
            Anchor::Disk => self.absolute.iter().any(leads_in),
            Anchor::Source => leads_in(&self.kept) || leads_in(&TreePath::default()),
        }
    }

    /// Whether this is a named source, and the absolute `form` takes all in it or in a directory
    /// above it.
    pub(super) fn is_emptied_by(&self, form: &Form, ignores_case: bool) -> bool {
        let stars = form.names.iter().rev().take_while(|name| is_any_name(name)).count();
        let stem = &form.names[..form.names.len() - stars];
        let is_under_stem = |path: &TreePath| {
            let mut names = path.names();
            stem.iter().all(|glob| names.next().is_some_and(|it| matches(glob, it, ignores_case)))
        };
        stars > 0 && !self.can_be_excluded && self.absolute.iter().any(is_under_stem)
    }

    /// Like [`SourcePlace::has`], where `route` leads from the form's anchor to this place.
    fn has_below(&self, route: &TreePath, form: &Form, ignores_case: bool) -> bool {
        let mut globs = form.names.iter();
        for name in route.names() {
            match globs.next() {
                None => return self.can_be_excluded,
                Some(glob) if glob == "**" => return true,
                Some(glob) if !matches(glob, name, ignores_case) => return false,
                Some(_) => {}
            }
        }
        if globs.len() == 0 || ignores_case {
            return true;
        }
        // The names are tried one by one, since a walk follows no link among them.
        let (mut path, mut is_directory) = (self.location.clone(), self.location.is_dir());
        for glob in globs {
            let Some(name) = plain_name(glob).filter(|_| is_directory) else { return is_directory };
            path.push(name);
            is_directory = match path.symlink_metadata() {
                Ok(found) => found.is_dir(),
                Err(error) => return error.kind() != ErrorKind::NotFound,
            };
        }
        is_directory || !form.is_directory
    }
}

fn matches(glob: &str, name: &[u8], ignores_case: bool) -> bool {
    match plain_name(glob) {
        _ if ignores_case => matches(&glob.to_lowercase(), &lowercase(name), false),
        Some(plain) => plain.as_bytes() == name,
        // A glob that is malformed on its own is part of a pair of braces that spans names.
        None => glob == "*" || NameGlob::new(glob).is_none_or(|glob| glob.matches(name)),
    }
}
