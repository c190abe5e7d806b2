//! Visits the sources in the order of their paths, without recursion.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::FileType;

use super::emptied::{
    Contents, DirectoryRole, EmptiedCheck, LOST_AND_FOUND, PreviousBackup, WalkedDirectory,
};
use super::empty_input::is_file_with_data;
use super::file_systems::FileSystems;
use super::files::FileSaver;
use super::listing::{Listing, is_idle_automount};
use super::packer::Packer;
use super::queue::SaveQueue;
use super::reading::WalkEntry;
use super::roots::{self, Origin, Root, Roots};
use super::special_directories::SpecialDirectories;
use super::walk_options::WalkOptions;
use super::{Marker, PathList, failures, root_excludes};
use crate::disk::xattrs::XattrTarget;
use crate::disk::{DirStack, FileStatus, FileSystem, NameAt, open_to_list};
use crate::event::{Observer, Reporter};
use crate::patterns::{Excludes, Matcher};
use crate::{Entry, Error, Kind, ProblemKind, Result, TreePath};

const SYSTEM_STATE: &str = "it is a mount of the running system's state";
const NOT_MOUNTED: &str =
    "it is mounted on demand, and is not mounted now: name it as a source, or exclude it";

/// Appends the content and then the manifest of `paths`, and returns the manifest's length.
pub(super) fn walk(
    paths: &PathList,
    options: &WalkOptions,
    before: PreviousBackup,
    packer: &mut Packer,
) -> Result<u64> {
    let (reporter, dry_run) = (&mut packer.reporter, packer.dry_run);
    let (mut roots, missing) = roots::plan(paths, reporter)?;
    let mut excludes = Excludes::on_disk(options.patterns(), &paths.directory)?;
    let excluder =
        root_excludes::matcher(&roots, &paths.directory, &mut excludes, dry_run, reporter)?;
    let special = SpecialDirectories::new(options);
    root_excludes::apply(&mut roots, missing, &excluder, &special, options, reporter);
    if !options.allow_empty {
        roots::require_data(&roots)?;
    }
    let walker = Walker {
        options,
        excludes,
        excluder,
        markers: options.markers(),
        file_systems: FileSystems::new(options.trusts_times, dry_run),
        special,
        queue: SaveQueue::new(FileSaver::new(packer, !before.exists, options.only_counts)),
        emptied_check: EmptiedCheck::new(before, options, &paths.directory),
        roots,
        levels: vec![WalkLevel::default()],
        dirs: DirStack::default(),
        problems: Reporter::new(Observer::default()),
    };
    walker.run()
}

struct Walker<'a> {
    options: &'a WalkOptions,
    excludes: Excludes,
    excluder: Matcher,
    markers: Vec<Marker>,
    file_systems: FileSystems,
    special: SpecialDirectories,
    emptied_check: EmptiedCheck,
    /// The roots that are still to come.
    roots: Roots,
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
        let notices = self.excludes.too_shallow(&self.excluder);
        root_excludes::name_patterns(notices, packer.dry_run, &mut packer.reporter);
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
        let implied = root.origin == Origin::Implied;
        if !path.is_root()
            && !self.levels.last().is_some_and(|top| path.is_child_of(&top.directory.path))
        {
            if !implied {
                let reason = "the path to it is saved as something other than a directory";
                self.problems.problem(&root.on_disk, ProblemKind::Skipped, reason);
            }
            return Ok(());
        }
        if is_listed && implied && self.visit_listed(path.clone())? {
            return Ok(());
        }
        if is_listed && !implied {
            let here = self.levels.last().and_then(|level| level.file_system);
            let listed =
                self.dirs.top().and_then(|dir| FileStatus::at(NameAt { dir, name: path.name() }));
            match listed {
                Ok(listed) if Some(listed.inode) != root.status.map(|status| status.inode) => {
                    let (on_disk, reason) = (self.on_disk(&path), "another source has its path");
                    self.problems.problem(on_disk, ProblemKind::Skipped, reason);
                }
                // A list may name all that is in a directory too, which changes nothing.
                Ok(listed)
                    if root.origin == Origin::Listed
                        && (listed.file_type != FileType::Directory
                            || (Some(listed.inode.file_system) == here
                                && !listed.is_mount_point)) =>
                {
                    return self.visit_listed(path).map(drop);
                }
                _ => {}
            }
        }
        self.queue.end_group()?;
        let (on_disk, is_source) =
            (root.on_disk.clone(), root.is_handpicked || root.is_directory());
        let mut found = match FileStatus::at(root.place()) {
            Ok(status) => {
                // A directory's descriptor can only be opened again by its name if it is no source.
                let is_source = is_source || status.file_type == FileType::Directory;
                WalkEntry::new(path, on_disk, status, is_source)
            }
            Err(cause) => {
                self.problems.add(failures::unreadable(&on_disk, is_source, &cause));
                return Ok(());
            }
        };
        self.file_systems.judge(root.place(), &mut found);
        if found.status.file_type != FileType::Directory {
            let has_data =
                root.dataless_type.is_none() && found.status.file_type != FileType::Socket;
            self.note(if has_data { Contents::Data } else { Contents::Names });
            self.emptied_check.file(&found, has_data);
            self.queue.add_source(root.place(), found)
        } else if implied {
            self.enter_unopened(found, XattrTarget::Path(root.location.clone()), true)
        } else if self.is_unwanted(&found) {
            Ok(())
        } else if root.is_system {
            self.leave_out_mount(found, XattrTarget::Path(root.location.clone()), SYSTEM_STATE)
        } else {
            // Without its last slash, the path stops at a link instead of following it.
            let via_link = root.location.components().as_path().is_symlink();
            self.enter(open_to_list(root.place()), found, DirectoryRole::Source, via_link)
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
        let mut found = match status {
            Ok(status) if self.options.is_too_large(&status) => {
                // The file shows that the directory has not been emptied.
                self.note(Contents::Data);
                return Ok(false);
            }
            Ok(status) => WalkEntry::new(path, on_disk, status, false),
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
            self.file_systems.judge(place, &mut found);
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
        self.file_systems.judge(place, &mut found);
        // Where the job has found data before, leaving it out would be the greater harm.
        if found.file_system.is_automounter()
            && !self.emptied_check.had_contents(&found)
            && is_idle_automount(place)
        {
            self.problems.problem(&found.on_disk, ProblemKind::Skipped, NOT_MOUNTED);
            let xattr_target = XattrTarget::Path(place.short_path());
            return self.enter_unopened(found, xattr_target, false).map(|()| true);
        }
        let opened = open_to_list(place);
        let mounted = opened.as_ref().ok().filter(|_| is_foreign || found.status.is_mount_point);
        let role =
            mounted.map_or(DirectoryRole::Plain, |fd| DirectoryRole::Mount(FileSystem::of(fd)));
        let is_system = role == DirectoryRole::Mount(FileSystem::Kernel)
            || (is_foreign && self.special.system_mounts.contains(&found.status.inode));
        if is_system && self.options.exclude_system {
            let xattr_target = XattrTarget::Path(place.short_path());
            self.leave_out_mount(found, xattr_target, SYSTEM_STATE)?;
        } else {
            self.enter(opened, found, role, false)?;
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
        if self.special.stores.contains(&directory.status.inode) {
            let reason = "left out, because it is the store that is being written";
            self.problems.problem(&directory.on_disk, ProblemKind::Notice, reason);
        }
        self.special.is_store_or_cache(directory.status.inode)
    }

    fn enter(
        &mut self,
        opened: rustix::io::Result<OwnedFd>,
        found: WalkEntry,
        role: DirectoryRole,
        via_link: bool,
    ) -> Result<()> {
        let listed = opened.map_err(io::Error::from).and_then(|fd| {
            let listing = Listing::of(&fd, &self.markers)?;
            Ok((FileStatus::of(&fd)?, listing, fd))
        });
        let (status, Listing { names, is_marked }, fd) = match listed {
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
        let flags = failures::flags(&fd, &found, &mut self.problems);
        let mut entry = Entry { flags, via_link, ..status.entry(found.path, Kind::Directory) };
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
        if is_marked {
            // Even an empty marker shows that the directory is meant to give nothing more.
            directory.contents = Contents::Data;
        } else {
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
