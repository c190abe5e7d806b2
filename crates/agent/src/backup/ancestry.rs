//! Judges the directories above a listed path, as a walk from the root directory would.

use std::collections::HashMap;
use std::iter::successors;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::CWD;

use super::Marker;
use super::special_directories::SpecialDirectories;
use super::walk_options::WalkOptions;
use crate::TreePath;
use crate::disk::{FileSystem, FileSystemType, NameAt, Spellings, inode_of};
use crate::patterns::Matcher;

/// A path of a list, or one on the way to it.
pub(super) struct Place {
    pub absolute: Vec<TreePath>,
    /// A directory above it has its contents left out.
    pub is_shut_in: bool,
    /// It is a directory of the running system's state, and those are to be left out.
    pub is_system: bool,
}

/// What is known of a directory, with all that is above it.
#[derive(Clone, Copy, Default)]
struct Findings {
    is_closed: bool,
    is_under_system_mount: bool,
    is_system: bool,
}

pub(super) struct Ancestry<'a> {
    matcher: &'a Matcher,
    special: &'a SpecialDirectories,
    markers: Vec<Marker>,
    exclude_system: bool,
    spellings: Spellings,
    /// The absolute paths of the directories that hold listed files.
    parents: HashMap<PathBuf, Vec<TreePath>>,
    /// By absolute path.
    findings: HashMap<TreePath, Findings>,
}

impl<'a> Ancestry<'a> {
    pub(super) fn new(
        matcher: &'a Matcher,
        special: &'a SpecialDirectories,
        options: &WalkOptions,
    ) -> Self {
        Self {
            matcher,
            special,
            markers: options.markers(),
            exclude_system: options.exclude_system,
            spellings: Spellings::new(),
            parents: HashMap::new(),
            findings: HashMap::new(),
        }
    }

    pub(super) fn place(&mut self, location: &Path, is_directory: bool) -> Place {
        let absolute = match (location.parent(), location.file_name()) {
            (Some(parent), Some(name)) if !is_directory => {
                let find = || self.spellings.of(&parent.join("."), true);
                let parents = self.parents.entry(parent.into()).or_insert_with(find);
                parents.iter().map(|parent| parent.join(name.as_bytes())).collect()
            }
            _ => self.spellings.of(location, is_directory),
        };
        let (mut is_shut_in, mut is_system) = (false, false);
        for path in &absolute {
            let above = path.parent().map(|parent| self.findings(&parent)).unwrap_or_default();
            let is_own_system =
                is_directory && self.exclude_system && self.findings(path).is_system;
            // A disk that is mounted under /run is no part of the system's state.
            is_shut_in |= above.is_closed || (above.is_system && is_own_system);
            is_system |= if is_directory { is_own_system } else { above.is_system };
        }
        Place { absolute, is_shut_in, is_system }
    }

    fn findings(&mut self, directory: &TreePath) -> Findings {
        let upward = successors(Some(directory.clone()), TreePath::parent);
        let unknown: Vec<_> = upward.take_while(|it| !self.findings.contains_key(it)).collect();
        for path in unknown.into_iter().rev() {
            let above = path.parent().map(|parent| self.findings[&parent]).unwrap_or_default();
            let findings = self.judge(&path, above);
            self.findings.insert(path, findings);
        }
        self.findings[directory]
    }

    fn judge(&self, directory: &TreePath, above: Findings) -> Findings {
        // The dot makes the kernel follow a link, as it does on the way to the listed path.
        let path = Path::new("/").join(directory).join(".");
        let (place, inode) =
            (NameAt { dir: CWD, name: path.as_os_str().as_bytes() }, inode_of(&path));
        let has_marker = |dir| self.markers.iter().any(|it| it.is_in(AsFd::as_fd(&dir)));
        let is_closed = above.is_closed
            || self.matcher.excludes_directory_on_disk(directory)
            || inode.is_some_and(|inode| self.special.is_store_or_cache(inode))
            || (!self.markers.is_empty() && place.handle().is_ok_and(has_marker));
        let is_under_system_mount = above.is_under_system_mount
            || inode.is_some_and(|inode| self.special.system_mounts.contains(&inode));
        let is_system = self.exclude_system
            && match FileSystemType::at(place).map(FileSystemType::kind) {
                Ok(FileSystem::Memory) => is_under_system_mount,
                Ok(other) => other == FileSystem::Kernel,
                // It may have gone since the list was made, as the directory of a process does.
                Err(_) => above.is_system,
            };
        Findings { is_closed, is_under_system_mount, is_system }
    }
}
