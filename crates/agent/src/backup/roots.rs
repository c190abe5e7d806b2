//! Turns the paths that the user gave into the places where a walk starts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rustix::fs::{CWD, FileType};

use super::PathList;
use super::empty_input::is_file_with_data;
use crate::disk::{FileStatus, NameAt};
use crate::event::Reporter;
use crate::{Error, ProblemKind, Result, TreePath};

/// Why a walk starts at a place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// It is a directory on the way to a source.
    Implied,
    Named,
    Listed,
}

/// A source, or a directory on the way to one.
pub(super) struct Root {
    /// The path as the user knows it.
    pub on_disk: PathBuf,
    /// The path by which it is opened.
    pub location: PathBuf,
    pub origin: Origin,
    /// The user has picked this very path. Any other is treated like a name in a directory.
    pub is_handpicked: bool,
    /// It is a listed directory of the running system's state, which is not to be entered.
    pub is_system: bool,
    pub status: Option<FileStatus>,
    /// Its type, if no data is saved of it, as for an empty file, a link or a pipe.
    pub dataless_type: Option<FileType>,
}

impl Root {
    fn new(on_disk: PathBuf, paths: &PathList, origin: Origin, is_handpicked: bool) -> Self {
        let location = paths.locate(&on_disk);
        let (is_system, status, dataless_type) = Default::default();
        Self { on_disk, location, origin, is_handpicked, is_system, status, dataless_type }
    }

    pub(super) fn place(&self) -> NameAt<'_> {
        NameAt { dir: CWD, name: self.location.as_os_str().as_encoded_bytes() }
    }

    pub(super) fn is_directory(&self) -> bool {
        self.status.is_none_or(|status| status.file_type == FileType::Directory)
    }
}

pub(super) type Roots = BTreeMap<TreePath, Root>;

/// The roots by their paths in the snapshot, and the listed paths that cannot be examined. A named
/// one of those is reported and left out.
pub(super) fn plan(
    paths: &PathList,
    reporter: &mut Reporter,
) -> Result<(Roots, Vec<(Root, std::io::Error)>)> {
    reporter.add_all(paths.problems.clone());
    let (mut roots, mut missing) = (Roots::new(), Vec::new());
    let named = paths.named.iter().map(|path| (path, Origin::Named));
    for (path, origin) in named.chain(paths.listed.iter().map(|path| (path, Origin::Listed))) {
        let kept = TreePath::new(path);
        let is_in_source = || {
            let parent = kept.parent().and_then(|parent| roots.get(&parent));
            parent.is_some_and(|parent| parent.origin != Origin::Implied)
        };
        let is_handpicked = origin == Origin::Named || (paths.is_handpicked() && !is_in_source());
        let mut source = Root::new(path.clone(), paths, origin, is_handpicked);
        if let Err(cause) = examine(&mut source, reporter) {
            match origin {
                Origin::Listed => missing.push((source, cause)),
                _ => reporter.problem(path, ProblemKind::Skipped, cause),
            }
            continue;
        }
        let parents = std::iter::successors(kept.parent(), TreePath::parent);
        for (parent, on_disk) in parents.zip(path.ancestors().skip(1)) {
            if parent.is_root() || roots.contains_key(&parent) {
                break;
            }
            // The slash makes the kernel follow a link, as it did on the way to the source.
            roots.insert(parent, Root::new(on_disk.join(""), paths, Origin::Implied, false));
        }
        let inode = |root: &Root| root.status.map(|status| status.inode);
        match roots.get(&kept).filter(|other| other.origin != Origin::Implied) {
            Some(other) if inode(other) != inode(&source) => {
                return Err(Error::SourcesCollide(kept));
            }
            Some(_) => {}
            None => drop(roots.insert(kept, source)),
        }
    }
    Ok((roots, missing))
}

/// Fails if there are sources, and no data would be saved of any.
pub(super) fn require_data(roots: &Roots) -> Result<()> {
    let sources = roots.values().filter(|root| root.origin != Origin::Implied);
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

/// Fills in a source's status and type.
fn examine(root: &mut Root, reporter: &mut Reporter) -> std::io::Result<()> {
    let (mut status, path) = (FileStatus::at(root.place())?, &root.on_disk);
    if status.file_type == FileType::Symlink && root.is_handpicked {
        match FileStatus::following(&root.location) {
            // Volumes are usually named by links, such as /dev/vg/volume.
            Ok(target) if target.file_type == FileType::BlockDevice => {
                (root.location, status) = (root.location.canonicalize()?, target);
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
    (root.status, root.dataless_type) = (Some(status), is_dataless.then_some(status.file_type));
    Ok(())
}
