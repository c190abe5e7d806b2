//! Finds the paths that a glob in a list matches.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::disk::names_in;
use crate::patterns::{NameGlob, plain_name};
use crate::{Problem, ProblemKind};

pub(super) fn is_glob(path: &Path) -> bool {
    path.as_os_str().as_bytes().iter().any(|byte| b"*?[{\\".contains(byte))
}

/// The paths under `start` that `glob` matches, and the directories that could not be searched.
/// Relative paths start in `directory`.
pub(super) fn search(
    directory: &Path,
    start: PathBuf,
    glob: &Path,
) -> (Vec<PathBuf>, Vec<Problem>) {
    let mut search = Search { directory, problems: Vec::new() };
    let (mut paths, mut names) = (vec![start], glob.iter().peekable());
    while let Some(name) = names.next() {
        paths = match name.as_bytes() {
            // A directory is saved with all that is under it anyway.
            b"**" if names.peek().is_none() => search.matching(&paths, OsStr::new("*")),
            b"**" => search.with_subdirectories(paths),
            _ => search.matching(&paths, name),
        };
    }
    if glob.as_os_str().as_bytes().ends_with(b"/") {
        paths.retain(|path| directory.join(path).is_dir());
        paths.iter_mut().for_each(|path| path.push(""));
    }
    (paths, search.problems)
}

struct Search<'a> {
    directory: &'a Path,
    problems: Vec<Problem>,
}

impl Search<'_> {
    /// What matches `glob`, or is called that, in each of `parents`.
    fn matching(&mut self, parents: &[PathBuf], glob: &OsStr) -> Vec<PathBuf> {
        let plain = glob.to_str().and_then(plain_name);
        let wildcard = glob.to_str().filter(|_| plain.is_none()).and_then(NameGlob::new);
        let mut paths = Vec::new();
        for parent in parents {
            if let Some(wildcard) = &wildcard {
                let mut names = self.names_in(parent);
                names.retain(|name| wildcard.matches(name) || **name == *glob.as_bytes());
                paths.extend(names.iter().map(|name| parent.join(OsStr::from_bytes(name))));
                continue;
            }
            let path = parent.join(plain.as_deref().map_or(glob, OsStr::new));
            match self.directory.join(&path).symlink_metadata() {
                Ok(_) => paths.push(path),
                Err(cause) => self.failed(parent, &cause),
            }
        }
        paths
    }

    /// Adds the directories under `paths`, at any depth. Links are not followed, so this ends.
    fn with_subdirectories(&mut self, mut paths: Vec<PathBuf>) -> Vec<PathBuf> {
        // A directory may be among the paths both by itself and under another.
        paths.sort();
        paths.dedup_by(|later, earlier| later.starts_with(earlier));
        let mut next = 0;
        while let Some(parent) = paths.get(next).cloned() {
            let names = self.names_in(&parent);
            let children = names.iter().map(|name| parent.join(OsStr::from_bytes(name)));
            let status = |path: &PathBuf| self.directory.join(path).symlink_metadata();
            paths.extend(children.filter(|path| status(path).is_ok_and(|it| it.is_dir())));
            next += 1;
        }
        paths
    }

    fn names_in(&mut self, parent: &Path) -> Vec<Box<[u8]>> {
        let names = names_in(&self.directory.join(parent));
        names.inspect_err(|cause| self.failed(parent, cause)).unwrap_or_default()
    }

    fn failed(&mut self, parent: &Path, cause: &io::Error) {
        if !matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) {
            let reason = format!("it cannot be searched for what the list names: {cause}");
            self.problems.push(Problem::new(parent, ProblemKind::Skipped, reason));
        }
    }
}
