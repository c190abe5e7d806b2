//! Visits the sources in the order of their paths, without recursion.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{Dir, FileType};

use super::emptied::{
    Contents, DirectoryRole, EmptiedCheck, LOST_AND_FOUND, PreviousBackup, WalkedDirectory,
};
use super::empty_input::is_file_with_data;
use super::failures;
use super::packer::Packer;
use super::queue::SaveQueue;
use super::reading::{WalkEntry, open_file};
use super::roots::{self, Root};
use crate::disk::xattrs::XattrTarget;
use crate::disk::{DirStack, FileStatus, FileSystem, Inode, NameAt, open_directory};
use crate::event::{Observer, Reporter};
use crate::patterns::Matcher;
use crate::{Error, Kind, Patterns, ProblemKind, Result, TreePath};

const CACHE_TAG: &[u8] = b"CACHEDIR.TAG";
const CACHE_SIGNATURE: [u8; 43] = *b"Signature: 8a477f597d28d172789f06886806bc55";
/// These mounts are tmpfs like `/tmp`, so their type does not give them away, but they hold only
/// the running system's state.
const SYSTEM_MOUNTS: [&str; 2] = ["/dev", "/run"];

#[derive(Clone, Debug, Default)]
pub(super) struct WalkOptions {
    pub excludes: Patterns,
    pub exclude_caches: bool,
    pub one_file_system: bool,
    pub exclude_system: bool,
    pub allow_empty: bool,
    pub stores: Vec<PathBuf>,
    /// The incremental cache, which changes during the walk and is worthless in a backup.
    pub cache: Option<PathBuf>,
}

/// Appends the content and then the manifest of `paths`, and returns the manifest's length.
pub(super) fn walk(
    paths: &[PathBuf],
    options: &WalkOptions,
    before: PreviousBackup,
    packer: &mut Packer,
) -> Result<u64> {
    let roots = roots::plan(paths, &mut packer.reporter)?;
    if !options.allow_empty {
        roots::require_data(&roots)?;
    }
    let inode = |path: &PathBuf| FileStatus::following(path).ok().map(|status| status.inode);
    let walker = Walker {
        options,
        excluder: options.excludes.excluder(&roots::directories(&roots))?,
        stores: options.stores.iter().filter_map(inode).collect(),
        cache: options.cache.as_ref().and_then(inode),
        system_mounts: SYSTEM_MOUNTS.map(PathBuf::from).iter().filter_map(inode).collect(),
        emptied_check: EmptiedCheck::new(before, options),
        roots,
        levels: vec![WalkLevel::default()],
        dirs: DirStack::default(),
        queue: SaveQueue::new(packer),
        problems: Reporter::new(Observer::default()),
    };
    walker.run()
}

struct Walker<'a> {
    options: &'a WalkOptions,
    excluder: Matcher,
    stores: Vec<Inode>,
    cache: Option<Inode>,
    system_mounts: Vec<Inode>,
    emptied_check: EmptiedCheck,
    /// The roots that are still to come.
    roots: BTreeMap<TreePath, Root>,
    levels: Vec<WalkLevel>,
    /// The descriptors of those levels that were opened.
    dirs: DirStack,
    queue: SaveQueue<'a>,
    /// The problems of the present step. They then join the queue, to keep their place in the order.
    problems: Reporter,
}

/// A directory that has been recorded, and whose children are being visited.
#[derive(Default)]
struct WalkLevel {
    directory: WalkedDirectory,
    /// The names still to visit, last first.
    names: Vec<Box<[u8]>>,
    /// The device number of its file system, if the directory was opened.
    file_system: Option<(u32, u32)>,
}

impl WalkLevel {
    /// A directory that is not opened.
    fn unlisted(path: TreePath, contents: Contents) -> Self {
        Self {
            directory: WalkedDirectory { path, contents, ..WalkedDirectory::default() },
            ..Self::default()
        }
    }
}

impl Walker<'_> {
    fn run(mut self) -> Result<u64> {
        while let Some(level) = self.levels.last_mut() {
            self.queue.saver.tree.packer.tick()?;
            let listed = level.names.last().map(|name| level.directory.path.join(name));
            let root = self.roots.first_entry().filter(|root| {
                root.key().starts_with(&level.directory.path)
                    && listed.as_ref().is_none_or(|listed| root.key() <= listed)
            });
            match (root, listed) {
                (Some(root), listed) => {
                    let (path, root) = root.remove_entry();
                    let is_listed = listed.as_ref() == Some(&path);
                    level.names.pop_if(|_| is_listed);
                    self.visit_root(path, &root, is_listed)?;
                }
                (None, Some(path)) => {
                    level.names.pop();
                    self.visit_listed(path)?;
                }
                (None, None) => self.leave()?,
            }
            for problem in self.problems.report.problems.drain(..) {
                self.queue.add_problem(problem)?;
            }
        }
        self.queue.drain()?;
        let packer = &mut *self.queue.saver.tree.packer;
        packer.source_hashes = Some(self.emptied_check.finish(&mut packer.reporter));
        self.queue.saver.tree.finish()
    }

    fn leave(&mut self) -> Result<()> {
        self.queue.end_group()?;
        let Some(level) = self.levels.pop() else { return Ok(()) };
        if level.file_system.is_some() {
            self.dirs.pop();
        }
        let WalkLevel { directory, .. } = level;
        let parent = self.levels.last_mut().map(|parent| &mut parent.directory);
        self.emptied_check.directory(&directory, parent, &mut self.problems);
        if directory.path.name() != LOST_AND_FOUND {
            self.note(directory.contents);
        }
        Ok(())
    }

    fn note(&mut self, found: Contents) {
        if let Some(WalkLevel { directory, .. }) = self.levels.last_mut() {
            directory.contents = directory.contents.max(found);
        }
    }

    /// What is known to be in the directory being walked.
    fn contents(&self) -> Contents {
        self.levels.last().map_or(Contents::Nothing, |level| level.directory.contents)
    }

    /// Visits a root. `is_listed` says that the directory being walked has that name too.
    fn visit_root(&mut self, path: TreePath, root: &Root, is_listed: bool) -> Result<()> {
        self.queue.end_group()?;
        if !path.is_root()
            && !self.levels.last().is_some_and(|top| path.is_child_of(&top.directory.path))
        {
            if !root.implied {
                let reason = "the path to it is saved as something other than a directory";
                self.problems.problem(&root.on_disk, ProblemKind::Skipped, reason);
            }
            return Ok(());
        }
        if is_listed && root.implied && self.visit_listed(path.clone())? {
            return Ok(());
        }
        if is_listed && !root.implied {
            let listed =
                self.dirs.top().and_then(|dir| FileStatus::at(NameAt { dir, name: path.name() }));
            if listed.is_ok_and(|listed| Some(listed.inode) != root.inode) {
                let on_disk = self.on_disk(&path);
                self.problems.problem(
                    &on_disk,
                    ProblemKind::Skipped,
                    "another source has its path",
                );
            }
        }
        let on_disk = root.on_disk.clone();
        let found = match FileStatus::at(root.place()) {
            Ok(status) => WalkEntry { path, on_disk, status, is_source: true },
            Err(cause) => {
                self.problems.add(failures::unreadable(&on_disk, true, &cause));
                return Ok(());
            }
        };
        if found.status.file_type != FileType::Directory {
            let has_data =
                root.dataless_type.is_none() && found.status.file_type != FileType::Socket;
            self.note(if has_data { Contents::Data } else { Contents::Names });
            self.emptied_check.file(&found, has_data);
            self.queue.add_source(root.place(), found)
        } else if root.implied {
            self.enter_unopened(found, XattrTarget::Path(root.on_disk.clone()), true)
        } else if self.is_unwanted(&found) {
            Ok(())
        } else {
            self.enter(open_directory(root.place()), found, DirectoryRole::Source)
        }
    }

    /// Visits a name of the directory being walked. Returns false if a rule leaves it out.
    fn visit_listed(&mut self, path: TreePath) -> Result<bool> {
        let on_disk = self.on_disk(&path);
        let status =
            self.dirs.top().and_then(|dir| FileStatus::at(NameAt { dir, name: path.name() }));
        let is_directory = status.as_ref().is_ok_and(|s| s.file_type == FileType::Directory);
        if self.excluder.verdict(&path, is_directory) == Some(true) {
            return Ok(false);
        }
        let status = path.check_size().map_err(io::Error::other).and(status);
        let found = match status {
            Ok(status) => WalkEntry { path, on_disk, status, is_source: false },
            Err(cause) => {
                self.problems.add(failures::unreadable(&on_disk, false, &cause));
                if cause.kind() != io::ErrorKind::NotFound {
                    self.note(Contents::Data);
                }
                return Ok(true);
            }
        };
        if is_directory && self.is_unwanted(&found) {
            return Ok(false);
        }
        let seeks_data = self.contents() < Contents::Data;
        let name = found.path.name().to_vec();
        let dir = self.dirs.shared_top();
        let dir = dir.map_err(|cause| Error::local("open", &found.on_disk, cause))?;
        let place = NameAt { dir: dir.as_fd(), name: &name };
        if !is_directory {
            let contents = match found.status.file_type {
                FileType::Socket => Contents::Nothing,
                _ if seeks_data && is_file_with_data(place, &found.status) => Contents::Data,
                _ => Contents::Names,
            };
            self.queue.add(dir, found)?;
            self.note(contents);
            return Ok(true);
        }
        self.queue.end_group()?;
        let here = self.levels.last().and_then(|level| level.file_system);
        let is_foreign = Some(found.status.inode.file_system) != here;
        if is_foreign && self.options.one_file_system {
            let (xattr_target, reason) =
                (XattrTarget::Path(place.short_path()), "it is another file system");
            return self.leave_out_mount(found, xattr_target, reason).map(|()| true);
        }
        let opened = open_directory(place);
        let mounted = opened.as_ref().ok().filter(|_| is_foreign || found.status.is_mount_point);
        let role =
            mounted.map_or(DirectoryRole::Plain, |fd| DirectoryRole::Mount(FileSystem::of(fd)));
        let is_system = role == DirectoryRole::Mount(FileSystem::Kernel)
            || (is_foreign && self.system_mounts.contains(&found.status.inode));
        if is_system && self.options.exclude_system {
            let xattr_target = XattrTarget::Path(place.short_path());
            self.leave_out_mount(
                found,
                xattr_target,
                "it is a mount of the running system's state",
            )?;
        } else {
            self.enter(opened, found, role)?;
        }
        Ok(true)
    }

    fn leave_out_mount(
        &mut self,
        found: WalkEntry,
        xattr_target: XattrTarget<'_>,
        reason: &str,
    ) -> Result<()> {
        self.problems.problem(&found.on_disk, ProblemKind::MountLeftOut, reason);
        self.enter_unopened(found, xattr_target, false)
    }

    fn is_unwanted(&mut self, directory: &WalkEntry) -> bool {
        let is_store = self.stores.contains(&directory.status.inode);
        if is_store {
            let reason = "left out, because it is the store that is being written";
            self.problems.problem(&directory.on_disk, ProblemKind::Notice, reason);
        }
        is_store || self.cache == Some(directory.status.inode)
    }

    fn enter(
        &mut self,
        opened: rustix::io::Result<OwnedFd>,
        found: WalkEntry,
        role: DirectoryRole,
    ) -> Result<()> {
        let listed = opened.map_err(io::Error::from).and_then(|fd| {
            let names = list(&fd, self.options.exclude_caches)?;
            Ok((FileStatus::of(&fd)?, names, fd))
        });
        let (status, names, fd) = match listed {
            Ok(listed) => listed,
            Err(cause) => {
                self.problems.add(failures::not_read(&found, &cause));
                if cause.kind() != io::ErrorKind::NotFound {
                    let entry = found.status.entry(found.path.clone(), Kind::Directory);
                    self.queue.add_directory(entry, false)?;
                    // It may well have files, so the directories above it do not count as empty.
                    self.levels.push(WalkLevel::unlisted(found.path, Contents::Data));
                }
                return Ok(());
            }
        };
        let mut entry = status.entry(found.path, Kind::Directory);
        entry.xattrs =
            failures::xattrs(&XattrTarget::Open(fd.as_fd()), &found.on_disk, &mut self.problems);
        let (path, on_disk) = (entry.path.clone(), found.on_disk);
        self.queue.add_directory(entry, true)?;
        self.dirs.push(fd, (!found.is_source).then(|| path.name()), status.inode);
        let file_system = Some(status.inode.file_system);
        let is_mount_point = status.is_mount_point;
        let mut directory =
            WalkedDirectory { path, on_disk, role, is_mount_point, ..WalkedDirectory::default() };
        if !self.emptied_check.tracks(&directory) {
            // Inherit what the parent has found. Once that is data, small files need not be opened
            // to see whether they are empty archives.
            directory.contents = self.contents();
        }
        let is_left_out = self.options.exclude_caches && names == [CACHE_TAG.into()];
        if !is_left_out {
            self.emptied_check.listing(&directory, &names, &mut self.problems);
        }
        self.levels.push(WalkLevel { directory, names, file_system });
        Ok(())
    }

    /// Records a directory under which only roots will be visited.
    fn enter_unopened(
        &mut self,
        found: WalkEntry,
        xattr_target: XattrTarget<'_>,
        implied: bool,
    ) -> Result<()> {
        let mut entry = found.status.entry(found.path, Kind::Directory);
        entry.implied = implied;
        // Nobody asked for this directory, so what cannot be read of it is no failure.
        entry.xattrs = xattr_target.read().unwrap_or_default();
        self.levels.push(WalkLevel::unlisted(entry.path.clone(), Contents::Nothing));
        self.queue.add_directory(entry, true)
    }

    fn on_disk(&self, child: &TreePath) -> PathBuf {
        let name = OsStr::from_bytes(child.name());
        self.levels.last().map(|level| level.directory.on_disk.join(name)).unwrap_or_default()
    }
}

/// The directory's names, last first.
fn list(fd: &OwnedFd, exclude_caches: bool) -> io::Result<Vec<Box<[u8]>>> {
    if exclude_caches && is_cache(fd) {
        return Ok(vec![CACHE_TAG.into()]);
    }
    let mut names: Vec<Box<[u8]>> = Vec::new();
    for entry in Dir::new(fd.try_clone()?)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name if name.is_empty() || name.contains(&b'/') => {
                return Err(io::Error::other("the file system lists an impossible name in it"));
            }
            name => names.push(name.into()),
        }
    }
    names.sort_unstable_by(|a, b| b.cmp(a));
    // A name that is deleted and made again during the listing can appear twice.
    names.dedup();
    Ok(names)
}

fn is_cache(dir: &OwnedFd) -> bool {
    let place = NameAt { dir: dir.as_fd(), name: CACHE_TAG };
    let mut start = [0; CACHE_SIGNATURE.len()];
    FileStatus::at(place).is_ok_and(|tag| tag.file_type == FileType::RegularFile)
        && open_file(place).and_then(|mut tag| tag.read_exact(&mut start)).is_ok()
        && start == CACHE_SIGNATURE
}
