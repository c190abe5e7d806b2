//! The thread that turns items into files.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use sealstore_client::SnapshotId;

use super::content::ExtentWriter;
use super::create::{self, NewInode};
use super::metadata::{self, InodeHandle};
use super::salvage;
use super::sync::{self, SyncMode};
use crate::disk::xattrs::{DEFAULT_ACL, XattrTarget};
use crate::disk::{DirStack, FileStatus, NameAt};
use crate::event::Reporter;
use crate::extract::{Item, ItemReceiver, ORPHAN, PLACEHOLDER};
use crate::reader::fetcher::Fetched;
use crate::{Entry, Error, Gap, Kind, Problem, ProblemKind, Report, Result, TreePath};

/// A file larger than this is written under a temporary name, so that a killed restore does not
/// leave part of it under its real name.
const IN_PLACE_BYTES: u64 = 256 << 10;

pub(crate) fn restore(
    target: &Path,
    snapshot: SnapshotId,
    mut items: ItemReceiver,
    mut reporter: Reporter,
) -> Result<Report> {
    // The target is not made until there is something to put in it.
    let mut item = items.next()?;
    let mut met_damage = matches!(item, Item::Gap(_));
    while let Item::Gap(gap) = &item {
        report_gap(gap, &mut reporter);
        item = items.next()?;
    }
    if matches!(item, Item::End) {
        return Err(Error::NothingRestored);
    }
    let opened = Restorer::new(target, snapshot, reporter);
    let mut restorer = opened.map_err(|cause| Error::local("restore into", target, cause))?;
    loop {
        match item {
            Item::Entry(entry) => met_damage |= restorer.restore(*entry, None, &mut items)?,
            Item::Link(entry, to) => {
                met_damage |= restorer.restore(*entry, Some(&to), &mut items)?
            }
            Item::Orphan(path) => restorer.reporter.problem(&path, ProblemKind::Skipped, ORPHAN),
            Item::Gap(gap) => {
                report_gap(&gap, &mut restorer.reporter);
                met_damage = true;
            }
            Item::Placeholder(path) => restorer.placeholder(path),
            // This is the content of a file that could not be made, so skip it.
            Item::Piece(_) => {}
            Item::End => break,
        }
        item = items.next()?;
    }
    let report = restorer.finish(target).map_err(|cause| Error::local("sync", target, cause))?;
    let got_nothing = (report.totals.files, report.totals.others, report.totals.bytes) == (0, 0, 0);
    if met_damage && got_nothing { Err(Error::NothingRestored) } else { Ok(report) }
}

fn report_gap(gap: &Gap, reporter: &mut Reporter) {
    let directory = Some(gap.directory()).filter(|directory| !directory.is_root());
    let path = directory.as_ref().map_or(Path::new("."), TreePath::as_path);
    reporter.problem(path, ProblemKind::Damaged, gap);
}

/// The ranges of a file that are lost. It is whole if there are none.
type Missing = Vec<Range<u64>>;

struct Restorer {
    root: OwnedFd,
    snapshot: SnapshotId,
    /// The target held nothing, so it may take the metadata of the snapshot's root.
    was_empty: bool,
    dirs: DirStack,
    /// The state of each directory in `dirs`.
    levels: Vec<RestoreLevel>,
    /// Directories that get their metadata at the very end, because their modes would keep a later
    /// hard link from reaching into them.
    postponed: Vec<Entry>,
    /// The hard-linked files that this restore has made, with the lost ranges of each. Links are
    /// made only to these.
    linkable: HashMap<TreePath, Missing>,
    /// How the target itself is synced.
    sync_mode: SyncMode,
    /// The first failure to sync a directory or a file system.
    sync_failure: Option<io::Error>,
    reporter: Reporter,
}

struct RestoreLevel {
    path: TreePath,
    /// The metadata to apply on leaving, or `None` if the directory keeps what it has.
    entry: Option<Entry>,
    may_have_stale_xattrs: bool,
    has_default_acl: bool,
    sync_mode: SyncMode,
}

impl Restorer {
    fn new(target: &Path, snapshot: SnapshotId, reporter: Reporter) -> io::Result<Self> {
        std::fs::create_dir_all(target)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(target, flags, Mode::empty())?;
        let mut dirs = DirStack::default();
        let status = FileStatus::of(&root)?;
        dirs.push(root.try_clone()?, None, status.inode);
        let sync_mode = SyncMode::new(root.as_fd(), &status, None);
        let has_default_acl = has_default_acl(&root);
        let (path, entry) = (TreePath::default(), None);
        Ok(Self {
            root,
            snapshot,
            was_empty: std::fs::read_dir(target)?.next().is_none(),
            dirs,
            levels: vec![RestoreLevel {
                path,
                entry,
                may_have_stale_xattrs: true,
                has_default_acl,
                sync_mode,
            }],
            postponed: Vec::new(),
            linkable: HashMap::new(),
            sync_mode,
            sync_failure: None,
            reporter,
        })
    }

    /// Returns whether the entry was damaged.
    fn restore(
        &mut self,
        entry: Entry,
        link: Option<&TreePath>,
        items: &mut ItemReceiver,
    ) -> Result<bool> {
        if entry.path.is_root() {
            self.adopt_root(entry);
            return Ok(false);
        }
        let whole = |()| Missing::new();
        let made = match (self.go_to_parent(&entry.path), link, &entry.kind) {
            (Err(cause), ..) => Err(cause),
            (_, Some(to), _) => self.link(&entry, to),
            (_, None, Kind::Directory) => self.enter(&entry, Some(entry.clone())).map(whole),
            (_, None, Kind::File) => self.file(&entry, items)?,
            (_, None, _) => self.special(&entry).map(whole),
        };
        let missing = match made {
            Ok(missing) => missing,
            Err(cause) => {
                self.reporter.problem(&entry.path, ProblemKind::Skipped, cause);
                return Ok(false);
            }
        };
        if entry.link.is_some() && link.is_none() {
            self.linkable.insert(entry.path.clone(), missing.clone());
        }
        if missing.is_empty() {
            self.reporter.entry(&entry);
            return Ok(false);
        }
        let kept_as = salvage::kept_path(&entry, &entry.path, &missing, self.snapshot);
        let (path, reason) = (entry.path.as_path(), salvage::describe(&missing, kept_as.as_ref()));
        let problem = Problem::new(path, ProblemKind::Damaged, reason);
        self.reporter.add(Problem { missing, kept_as, ..problem });
        Ok(true)
    }

    fn go_to_parent(&mut self, path: &TreePath) -> io::Result<()> {
        while self.levels.last().is_some_and(|level| !path.starts_with(&level.path)) {
            self.leave();
        }
        match self.levels.last() {
            Some(level) if path.is_child_of(&level.path) => Ok(()),
            _ => Err(io::Error::other("its directory could not be restored")),
        }
    }

    /// Gives the target the metadata of the snapshot's root, where that is safe. A target that was
    /// in use, such as `/tmp`, keeps its own mode and owner. One that already has the root's is
    /// assumed to come from an earlier restore.
    fn adopt_root(&mut self, entry: Entry) {
        self.reporter.entry(&entry);
        let Ok(status) = FileStatus::of(&self.root) else { return };
        let is_alike = (status.mode, status.uid) == (entry.mode, entry.uid)
            || (status.mode == entry.mode && !rustix::process::geteuid().is_root());
        let is_shared = status.mode & 0o1000 != 0;
        if is_alike || (self.was_empty && !is_shared) {
            create::make_writable(self.root.as_fd(), &status);
            self.levels[0].entry = Some(Entry { implied: true, ..entry });
        }
    }

    fn inherits_acl(&self) -> bool {
        self.levels.last().is_some_and(|level| level.has_default_acl)
    }

    fn sync_mode_here(&self) -> SyncMode {
        self.levels.last().map_or(self.sync_mode, |level| level.sync_mode)
    }

    /// Makes a directory whose entry is lost. A new one is private, and an existing one keeps its
    /// metadata.
    fn placeholder(&mut self, path: TreePath) {
        let entry = Entry { implied: true, ..Entry::new(path, Kind::Directory, 0o700) };
        match self.go_to_parent(&entry.path).and_then(|()| self.enter(&entry, None)) {
            Ok(()) => self.reporter.problem(&entry.path, ProblemKind::Metadata, PLACEHOLDER),
            Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Skipped, cause),
        }
    }

    fn enter(&mut self, entry: &Entry, metadata: Option<Entry>) -> io::Result<()> {
        let name = entry.path.name();
        let (fd, is_new) = create::directory(NameAt { dir: self.dirs.top()?, name }, entry)?;
        let status = FileStatus::of(&fd)?;
        let sync_mode = SyncMode::new(fd.as_fd(), &status, Some(self.sync_mode_here()));
        let may_have_stale_xattrs = !is_new || self.inherits_acl();
        let has_default_acl = may_have_stale_xattrs && has_default_acl(&fd);
        self.dirs.push(fd, Some(name), status.inode);
        let path = entry.path.clone();
        self.levels.push(RestoreLevel {
            path,
            entry: metadata,
            may_have_stale_xattrs,
            has_default_acl,
            sync_mode,
        });
        Ok(())
    }

    /// A directory gets its metadata last, since its children change its time and need its mode.
    fn leave(&mut self) {
        let Some(RestoreLevel { entry, may_have_stale_xattrs, sync_mode, .. }) = self.levels.pop()
        else {
            return;
        };
        if let Some(entry) = entry {
            match self.dirs.top() {
                _ if entry.mode & 0o500 != 0o500 => self.postponed.push(entry),
                Ok(dir) => {
                    metadata::apply(
                        InodeHandle::Open(dir),
                        &entry,
                        may_have_stale_xattrs,
                        &mut self.reporter,
                    );
                }
                Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Metadata, cause),
            }
        }
        if sync_mode.is_due() {
            let synced = self.dirs.top().and_then(|dir| sync_mode.directory_done(dir));
            self.sync_failure = self.sync_failure.take().or(synced.err());
        }
        self.dirs.pop();
    }

    /// Fails if what was restored may not be on disk.
    fn finish(mut self, target: &Path) -> io::Result<Report> {
        while !self.levels.is_empty() {
            self.leave();
        }
        for entry in &self.postponed {
            match create::descend(self.root.as_fd(), entry.path.names()) {
                Ok(dir) => {
                    metadata::apply(
                        InodeHandle::Open(dir.as_fd()),
                        entry,
                        true,
                        &mut self.reporter,
                    );
                    sync::one(dir.as_fd())?;
                }
                Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Metadata, cause),
            }
        }
        self.sync_mode.parents_done(target)?;
        self.sync_failure.map_or_else(|| Ok(self.reporter.finish()), Err)
    }

    /// The outer error ends the restore; the inner one skips the file.
    fn file(&mut self, entry: &Entry, items: &mut ItemReceiver) -> Result<io::Result<Missing>> {
        let (inherits_acl, sync_mode) = (self.inherits_acl(), self.sync_mode_here());
        let made = self.dirs.top().and_then(|dir| {
            let place = NameAt { dir, name: entry.path.name() };
            NewInode::make(place, entry.size > IN_PLACE_BYTES, create::file)
        });
        let (mut new_inode, file) = match made {
            Ok(made) => made,
            Err(cause) => return fatal_if_full(entry, cause),
        };
        let (mut writer, mut written) = (ExtentWriter::new(&file, entry.extents()), Ok(()));
        items.content(entry, |piece| {
            if written.is_ok() {
                written = match &piece {
                    Fetched::Content(bytes) => writer.write(bytes),
                    // A damaged file must never be visible under its real name, even briefly.
                    Fetched::Lost(len) => new_inode.move_aside().and_then(|()| writer.skip(*len)),
                };
            }
            if let Some(cause) = written.as_ref().err().filter(|cause| is_full(cause)) {
                return Err(Error::local("restore", entry.path.as_path(), cause.kind()));
            }
            if let Fetched::Content(bytes) = piece {
                self.reporter.report.totals.bytes += bytes.len() as u64;
                self.reporter.progress();
            }
            Ok(())
        })?;
        let missing = writer.missing;
        if !entry.content.holes.is_empty() || !missing.is_empty() {
            written = written.and_then(|()| file.set_len(entry.size));
        }
        if let Err(cause) = written {
            return Ok(Err(cause));
        }
        let inode = InodeHandle::Open(file.as_fd());
        if missing.is_empty() {
            metadata::apply(inode, entry, inherits_acl, &mut self.reporter);
            return Ok(sync_mode
                .file_done(file.as_fd())
                .and_then(|()| new_inode.keep())
                .map(|()| missing));
        }
        let kept_as = match salvage::kept_path(entry, &entry.path, &missing, self.snapshot) {
            Some(path) => salvage::kept_entry(entry, path),
            None => return Ok(Ok(missing)),
        };
        metadata::apply(inode, &kept_as, inherits_acl, &mut self.reporter);
        let synced = sync_mode.file_done(file.as_fd());
        Ok(synced.and_then(|()| new_inode.keep_as(kept_as.path.name())).map(|()| missing))
    }

    fn special(&mut self, entry: &Entry) -> io::Result<()> {
        let inherits_acl = self.inherits_acl();
        let place = NameAt { dir: self.dirs.top()?, name: entry.path.name() };
        let (new_inode, ()) = NewInode::make(place, false, |place| create::special(place, entry))?;
        metadata::apply(
            InodeHandle::Unopened(new_inode.place()),
            entry,
            inherits_acl,
            &mut self.reporter,
        );
        new_inode.keep()
    }

    fn link(&mut self, entry: &Entry, to: &TreePath) -> io::Result<Missing> {
        let Some(missing) = self.linkable.get(to).cloned() else {
            return Err(io::Error::other(format!("it is a hard link to {to}, which was skipped")));
        };
        let kept = |name| salvage::kept_path(entry, name, &missing, self.snapshot);
        if let (Some(to), Some(path)) = (kept(to), kept(&entry.path)) {
            let from = create::descend(self.root.as_fd(), to.parent().unwrap_or_default().names())?;
            let link = |at: NameAt<'_>| {
                rustix::fs::linkat(&from, to.name(), at.dir, at.name, AtFlags::empty())
            };
            NewInode::make(NameAt { dir: self.dirs.top()?, name: path.name() }, false, link)?
                .0
                .keep()?;
        }
        Ok(missing)
    }
}

fn has_default_acl(dir: &OwnedFd) -> bool {
    XattrTarget::Open(dir.as_fd()).names().is_ok_and(|names| names.iter().any(|n| n == DEFAULT_ACL))
}

/// Whether the disk can take no more. That ends the restore, since fetching the rest would be
/// pointless.
fn is_full(cause: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    matches!(cause.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem)
}

fn fatal_if_full<T>(entry: &Entry, cause: io::Error) -> Result<io::Result<T>> {
    match is_full(&cause) {
        true => Err(Error::local("restore", entry.path.as_path(), cause)),
        false => Ok(Err(cause)),
    }
}
