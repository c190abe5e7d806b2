//! Turns the paths that the user gave into the places where a walk starts.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType};

use super::empty_input::is_file_with_data;
use crate::disk::{FileStatus, Inode, NameAt};
use crate::event::Reporter;
use crate::{Error, ProblemKind, Result, TreePath};

/// A source, or a directory on the way to one.
pub(super) struct Root {
    pub on_disk: PathBuf,
    pub implied: bool,
    pub inode: Option<Inode>,
    /// Its type, if no data is saved of it, as for an empty file, a link or a pipe.
    pub dataless_type: Option<FileType>,
}

impl Root {
    pub(super) fn place(&self) -> NameAt<'_> {
        NameAt { dir: CWD, name: self.on_disk.as_os_str().as_encoded_bytes() }
    }
}

/// The roots by their paths in the snapshot. Sources that do not exist are reported and left out.
pub(super) fn plan(paths: &[PathBuf], reporter: &mut Reporter) -> Result<BTreeMap<TreePath, Root>> {
    let mut roots = BTreeMap::<TreePath, Root>::new();
    for path in paths {
        let source = match examine(path, reporter) {
            Ok(source) => source,
            Err(cause) => {
                reporter.problem(path, ProblemKind::Skipped, cause);
                continue;
            }
        };
        let kept = TreePath::new(path);
        let parents = std::iter::successors(kept.parent(), TreePath::parent);
        for (parent, on_disk) in parents.zip(path.ancestors().skip(1)) {
            if !parent.is_root() {
                // The slash makes the kernel follow a link, as it did on the way to the source.
                let on_disk = on_disk.join("");
                roots.entry(parent).or_insert(Root {
                    on_disk,
                    implied: true,
                    inode: None,
                    dataless_type: None,
                });
            }
        }
        let inode = source.inode;
        let other = roots.insert(kept.clone(), source);
        if other.is_some_and(|other| !other.implied && other.inode != inode) {
            return Err(Error::SourcesCollide(kept));
        }
    }
    Ok(roots)
}

/// Fails if there are sources, and no data would be saved of any.
pub(super) fn require_data(roots: &BTreeMap<TreePath, Root>) -> Result<()> {
    let sources = roots.values().filter(|root| !root.implied);
    match sources.map(|root| root.dataless_type).collect::<Option<Vec<_>>>() {
        Some(types) if types.contains(&FileType::Symlink) => Err(Error::NoData(
            "a symbolic link holds no data (to save its target, name that, or add a / if it is a folder)",
        )),
        Some(types) if !types.is_empty() => Err(Error::NoData(
            "each source is an empty file or archive, a pipe or a character device",
        )),
        _ => Ok(()),
    }
}

fn examine(path: &Path, reporter: &mut Reporter) -> std::io::Result<Root> {
    let mut root =
        Root { on_disk: path.to_owned(), implied: false, inode: None, dataless_type: None };
    let mut status = FileStatus::at(root.place())?;
    if status.file_type == FileType::Symlink {
        match FileStatus::following(path) {
            // Volumes are usually named by links, such as /dev/vg/volume.
            Ok(target) if target.file_type == FileType::BlockDevice => {
                (root.on_disk, status) = (path.canonicalize()?, target);
            }
            // The shell gives such a path for `<(command)`. It means nothing to a later reader.
            _ if ["/dev/stdin", "/dev/fd", "/proc/self/fd"]
                .iter()
                .any(|it| path.starts_with(it)) =>
            {
                return Err(std::io::Error::other("it is a stream: pipe it in, and back up `-`"));
            }
            Ok(target) if target.file_type == FileType::Directory => {
                let advice = "only the symbolic link is saved: add a / to save what it leads to";
                reporter.problem(path, ProblemKind::Notice, advice);
            }
            _ => reporter.problem(path, ProblemKind::Notice, "only the symbolic link is saved"),
        }
    }
    let is_dataless = match status.file_type {
        FileType::RegularFile => !is_file_with_data(root.place(), &status),
        other => matches!(other, FileType::Fifo | FileType::CharacterDevice | FileType::Symlink),
    };
    Ok(Root {
        inode: Some(status.inode),
        dataless_type: is_dataless.then_some(status.file_type),
        ..root
    })
}

/// For each source directory, its path in the snapshot and its absolute path on disk.
pub(super) fn directories(roots: &BTreeMap<TreePath, Root>) -> Vec<(TreePath, TreePath)> {
    let sources = roots.iter().filter(|(_, root)| !root.implied && root.on_disk.is_dir());
    let absolute = |root: &Root| match root.on_disk.is_absolute() {
        true => Some(TreePath::new(&root.on_disk)),
        false => root.on_disk.canonicalize().ok().map(TreePath::new),
    };
    sources.filter_map(|(kept, root)| Some((kept.clone(), absolute(root)?))).collect()
}
