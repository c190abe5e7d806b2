//! Follows the symbolic links that an absolute pattern leads through.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;
use rustix::process::geteuid;

use super::globs::{NameGlob, glob_for, is_any_name, plain_name, split};
use crate::disk::names_in;
use crate::disk::{FileSystem, FileSystemType, NameAt};

/// Each wildcard multiplies the directories to list, so links are sought behind only this many.
const MAX_WILDCARDS: usize = 2;

/// The other spellings of the pattern with these `names`, in which the links are resolved.
pub(super) fn through_links(names: &[String], follows_last: bool) -> Vec<Vec<String>> {
    let mut search = Search { follows_last, found: Vec::new() };
    search.follow("/".into(), names, false, MAX_WILDCARDS);
    search.found
}

struct Search {
    follows_last: bool,
    found: Vec<Vec<String>>,
}

impl Search {
    /// Goes on from the directory `real`. `is_linked` says that a link has led there.
    fn follow(
        &mut self,
        mut real: PathBuf,
        mut names: &[String],
        mut is_linked: bool,
        wildcards: usize,
    ) {
        while let [glob, rest @ ..] = names
            && (self.follows_last || !rest.is_empty())
            && let Some(name) = plain_name(glob)
        {
            let next = real.join(&name);
            if name == ".." {
                real.pop();
            } else if !next.is_symlink() {
                real = next;
            } else if let Some(target) = trusted_target(&next) {
                (real, is_linked) = (target, true);
            } else {
                break;
            }
            names = rest;
        }
        if is_linked {
            self.found.push([&split(&glob_for(&real)), names].concat());
        }
        // `/tmp/*/*` is not meant to drop all that any link in /tmp happens to lead to.
        if let [glob, rest @ ..] = names
            && wildcards > 0
            && glob != "**"
            && plain_name(glob).is_none()
            && !rest.iter().all(|name| is_any_name(name))
        {
            for path in matching(&real, glob) {
                if let Some(target) = trusted_target(&path) {
                    self.follow(target, rest, true, wildcards - 1);
                } else if !path.is_symlink() && is_searchable(&path) {
                    self.follow(path, rest, false, wildcards - 1);
                }
            }
        }
    }
}

fn matching(directory: &Path, glob: &str) -> Vec<PathBuf> {
    let names = is_searchable(directory).then(|| names_in(directory).ok()).flatten();
    let Some((names, glob)) = names.and_then(|it| Some((it, NameGlob::new(glob)?))) else {
        return Vec::new();
    };
    let names = names.iter().filter(|name| glob.matches(name));
    names.map(|name| directory.join(OsStr::from_bytes(name))).collect()
}

/// Looking into an automount point would mount it, and the links in /proc lead everywhere.
fn is_searchable(path: &Path) -> bool {
    let found = FileSystemType::at(NameAt { dir: CWD, name: path.as_os_str().as_bytes() });
    found.is_ok_and(|it| !it.is_automounter() && it.kind() != FileSystem::Kernel)
}

/// The directory that `link` leads to. If any link were followed, a user could keep other people's
/// files out of root's backup, by putting a link to them where a pattern expects a cache.
fn trusted_target(link: &Path) -> Option<PathBuf> {
    let owner = link.symlink_metadata().ok().filter(|it| it.is_symlink())?.uid();
    let target = link.metadata().ok()?;
    let is_trusted = [0, geteuid().as_raw(), target.uid()].contains(&owner);
    link.canonicalize().ok().filter(|_| is_trusted && target.is_dir())
}
