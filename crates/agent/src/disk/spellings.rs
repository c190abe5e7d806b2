//! Finds the absolute paths by which a user may know a place.

use std::path::{Component, Path, PathBuf};

use super::inode_of;
use crate::TreePath;

pub(crate) struct Spellings {
    /// The working directory's real path, and the one by which the shell has got there.
    working_directories: Vec<PathBuf>,
}

impl Spellings {
    pub(crate) fn new() -> Self {
        let of_shell = std::env::var_os("PWD").map(PathBuf::from);
        let of_shell =
            of_shell.filter(|it| it.is_absolute() && inode_of(it) == inode_of(Path::new(".")));
        Self { working_directories: std::env::current_dir().into_iter().chain(of_shell).collect() }
    }

    pub(crate) fn of(&self, location: &Path, is_directory: bool) -> Vec<TreePath> {
        let real = match (location.parent(), location.file_name()) {
            (Some(parent), Some(name)) if !is_directory => {
                parent.join(".").canonicalize().map(|parent| parent.join(name))
            }
            _ => location.canonicalize(),
        };
        let given = self.working_directories.iter().map(|here| here.join(location));
        let given = given.chain(location.is_absolute().then(|| location.into()));
        let plain = given.filter(|path| path.components().all(|it| it != Component::ParentDir));
        let mut all: Vec<_> = plain.chain(real).map(TreePath::new).collect();
        all.sort();
        all.dedup();
        all
    }
}
