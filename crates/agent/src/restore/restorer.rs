//! The thread that turns items into files. It leaves the short files to other threads.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, Mode, OFlags};
use sealstore_client::SnapshotId;

use super::create::{self, NewInode};
use super::file::{FileMaker, Flaws, IN_PLACE_BYTES, Missing};
use super::metadata::{self, InodeHandle};
use super::salvage;
use super::sync::{self, SyncMode};
use crate::disk::xattrs::{DEFAULT_ACL, XattrTarget};
use crate::disk::{DirStack, FileStatus, NameAt};
use crate::event::Reporter;
use crate::extract::{Item, ItemReceiver, ORPHAN, PLACEHOLDER};
use crate::pool::OrderedPool;
use crate::reader::fetcher::Fetched;
use crate::{Entry, Error, Gap, Kind, Problem, ProblemKind, Report, Result, TreePath};

pub(crate) fn restore(
    target: &Path,
    snapshot: SnapshotId,
    mut items: ItemReceiver,
    mut reporter: Reporter,
) -> Result<Report> {
    // The target is not made until there is something to put in it.
    let mut item = items.next()?;
    let began_with_gap = matches!(item, Item::Gap(_));
    while let Item::Gap(gap) = &item {
        report_gap(gap, &mut reporter);
        item = items.next()?;
    }
    if matches!(item, Item::End) {
        return Err(Error::NothingRestored);
    }
    let opened = Restorer::new(target, snapshot, reporter);
    let mut restorer = opened.map_err(|cause| Error::local("restore into", target, cause))?;
    restorer.met_damage = began_with_gap;
    let restored = restorer.restore_all(item, &mut items);
    // What has been fetched is written and reported even after a failure.
    restored.and(restorer.drain())?;
    let met_damage = restorer.met_damage;
    let report = restorer.finish(target).map_err(|cause| Error::local("sync", target, cause))?;
    let got_nothing = (report.totals.files, report.totals.others, report.totals.bytes) == (0, 0, 0);
    if met_damage && got_nothing { Err(Error::NothingRestored) } else { Ok(report) }
}

fn report_gap(gap: &Gap, reporter: &mut Reporter) {
    let directory = Some(gap.directory()).filter(|directory| !directory.is_root());
    let path = directory.as_ref().map_or(Path::new("."), TreePath::as_path);
    reporter.problem(path, ProblemKind::Damaged, gap);
}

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
    met_damage: bool,
    waiting: OrderedPool<Waiting>,
    reporter: Reporter,
}

/// What is left to do, in the order of the snapshot.
enum Waiting {
    /// A short file with its content, and how the making went once a thread has done it.
    File {
        maker: FileMaker,
        entry: Entry,
        content: Vec<Fetched>,
        made: Option<Result<io::Result<Flaws>>>,
    },
    /// A directory that has been left, and is finished once the files before it are.
    Directory(io::Result<Arc<OwnedFd>>, RestoreLevel),
}

impl Waiting {
    fn make(&mut self) {
        if let Self::File { maker, entry, content, made } = self {
            *made = Some(maker.make(entry, content.drain(..).map(Ok)));
        }
    }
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
        // If a file is in its place, opening it below says so more clearly.
        match std::fs::create_dir_all(target) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made?,
        }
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
            met_damage: false,
            waiting: OrderedPool::new(Waiting::make),
            reporter,
        })
    }

    /// Restores `item` and all that follow it, and leaves every directory.
    fn restore_all(&mut self, mut item: Item, items: &mut ItemReceiver) -> Result<()> {
        loop {
            match item {
                Item::Entry(entry) => self.restore(*entry, None, items)?,
                Item::Link(entry, to) => self.restore(*entry, Some(&to), items)?,
                Item::Orphan(path) => self.reporter.problem(&path, ProblemKind::Skipped, ORPHAN),
                Item::Gap(gap) => {
                    report_gap(&gap, &mut self.reporter);
                    self.met_damage = true;
                }
                Item::Placeholder(path) => self.placeholder(path)?,
                // This is the content of a file that could not be made, so skip it.
                Item::Piece(_) => {}
                Item::End => break,
            }
            item = items.next()?;
        }
        while !self.levels.is_empty() {
            self.leave()?;
        }
        Ok(())
    }

    fn restore(
        &mut self,
        entry: Entry,
        link: Option<&TreePath>,
        items: &mut ItemReceiver,
    ) -> Result<()> {
        if entry.path.is_root() {
            self.adopt_root(entry);
            return Ok(());
        }
        let made = match (self.go_to_parent(&entry.path)?, link, &entry.kind) {
            (Err(cause), ..) => Err(cause),
            (_, Some(to), _) => self.link(&entry, to),
            (_, None, Kind::Directory) => {
                self.enter(&entry, Some(entry.clone())).map(|()| Flaws::default())
            }
            (Ok(dir), None, Kind::File) => return self.file(dir, entry, items),
            (_, None, _) => self.special(&entry),
        };
        self.report(&entry, link.is_none(), made)
    }

    /// Reports what has become of an entry. `is_new_inode` is false for a further name of one.
    fn report(&mut self, entry: &Entry, is_new_inode: bool, made: io::Result<Flaws>) -> Result<()> {
        let Flaws { missing, problems } = match made {
            Ok(flaws) => flaws,
            Err(cause) => return self.skip(entry, cause),
        };
        self.reporter.add_all(problems);
        if entry.link.is_some() && is_new_inode {
            self.linkable.insert(entry.path.clone(), missing.clone());
        }
        if missing.is_empty() {
            self.reporter.entry(entry);
            return Ok(());
        }
        let kept_as = salvage::kept_path(entry, &entry.path, &missing, self.snapshot);
        let (path, reason) = (entry.path.as_path(), salvage::describe(&missing, kept_as.as_ref()));
        let problem = Problem::new(path, ProblemKind::Damaged, reason);
        self.reporter.add(Problem { missing, kept_as, ..problem });
        self.met_damage = true;
        Ok(())
    }

    /// Reports an entry that could not be made. A disk that can take no more ends the restore instead,
    /// since fetching the rest would be pointless.
    fn skip(&mut self, entry: &Entry, cause: io::Error) -> Result<()> {
        use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        if matches!(cause.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem) {
            return Err(Error::local("restore", entry.path.as_path(), cause));
        }
        self.reporter.problem(&entry.path, ProblemKind::Skipped, cause);
        Ok(())
    }

    /// The directory that `path` is in. The outer error ends the restore; the inner one skips `path`.
    fn go_to_parent(&mut self, path: &TreePath) -> Result<io::Result<Arc<OwnedFd>>> {
        while self.levels.last().is_some_and(|level| !path.starts_with(&level.path)) {
            self.leave()?;
        }
        Ok(match self.levels.last() {
            Some(level) if path.is_child_of(&level.path) => self.dirs.shared_top().cloned(),
            _ => Err(io::Error::other("its directory could not be restored")),
        })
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
    fn placeholder(&mut self, path: TreePath) -> Result<()> {
        let entry = Entry { implied: true, ..Entry::new(path, Kind::Directory, 0o700) };
        match self.go_to_parent(&entry.path)?.and_then(|_| self.enter(&entry, None)) {
            Ok(()) => self.reporter.problem(&entry.path, ProblemKind::Metadata, PLACEHOLDER),
            Err(cause) => self.skip(&entry, cause)?,
        }
        Ok(())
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

    fn leave(&mut self) -> Result<()> {
        let Some(level) = self.levels.pop() else { return Ok(()) };
        let dir = self.dirs.shared_top().cloned();
        self.dirs.pop();
        if self.waiting.is_empty() {
            self.finish_directory(dir, level);
            return Ok(());
        }
        let (kept_open, bytes) =
            (dir.as_ref().ok().cloned(), level.entry.as_ref().map_or(0, Entry::memory_bytes));
        let done =
            self.waiting.push(Waiting::Directory(dir, level), kept_open.as_ref(), bytes as u64)?;
        self.take_back(done)
    }

    /// Finishes all that waits.
    fn drain(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while !self.waiting.is_empty() {
            outcome = outcome.and(self.waiting.pop().and_then(|done| self.take_back(done)));
        }
        outcome
    }

    /// Reports the files that threads have made, and finishes the directories between them. It goes
    /// on past a full disk, and then returns that error.
    fn take_back(&mut self, done: Vec<Waiting>) -> Result<()> {
        let mut outcome = Ok(());
        for item in done {
            match item {
                Waiting::File { entry, made, .. } => {
                    let made = made.ok_or(Error::WorkerLost)??;
                    let lost =
                        |it: &Flaws| it.missing.iter().map(|at| at.end - at.start).sum::<u64>();
                    self.reporter.report.totals.bytes +=
                        made.as_ref().map_or(0, |flaws| entry.stored_len() - lost(flaws));
                    outcome = outcome.and(self.report(&entry, true, made));
                    self.reporter.progress();
                }
                Waiting::Directory(dir, level) => self.finish_directory(dir, level),
            }
        }
        outcome
    }

    /// A directory gets its metadata last, since its children change its time and need its mode.
    fn finish_directory(&mut self, dir: io::Result<Arc<OwnedFd>>, level: RestoreLevel) {
        let RestoreLevel { entry, may_have_stale_xattrs, sync_mode, .. } = level;
        match (entry, &dir) {
            (None, _) => {}
            (Some(entry), _) if entry.mode & 0o500 != 0o500 => self.postponed.push(entry),
            (Some(entry), Ok(dir)) => {
                let inode = InodeHandle::Open(dir.as_fd());
                self.reporter.add_all(metadata::apply(inode, &entry, may_have_stale_xattrs));
            }
            (Some(entry), Err(cause)) => {
                self.reporter.problem(&entry.path, ProblemKind::Metadata, cause)
            }
        }
        if sync_mode.is_due() {
            let synced = dir.and_then(|dir| sync_mode.directory_done(dir.as_fd()));
            self.sync_failure = self.sync_failure.take().or(synced.err());
        }
    }

    /// Fails if what was restored may not be on disk.
    fn finish(mut self, target: &Path) -> io::Result<Report> {
        for entry in &self.postponed {
            match create::descend(self.root.as_fd(), entry.path.names()) {
                Ok(dir) => {
                    self.reporter.add_all(metadata::apply(
                        InodeHandle::Open(dir.as_fd()),
                        entry,
                        true,
                    ));
                    sync::one(dir.as_fd())?;
                }
                Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Metadata, cause),
            }
        }
        self.sync_mode.parents_done(target)?;
        self.sync_failure.map_or_else(|| Ok(self.reporter.finish()), Err)
    }

    fn file(&mut self, dir: Arc<OwnedFd>, entry: Entry, items: &mut ItemReceiver) -> Result<()> {
        let (inherits_acl, sync_mode) = (self.inherits_acl(), self.sync_mode_here());
        let maker =
            FileMaker { dir: dir.clone(), inherits_acl, sync_mode, snapshot: self.snapshot };
        // A file with more names must be there when the next of them comes.
        if entry.size <= IN_PLACE_BYTES && entry.link.is_none() {
            let content = items.content(&entry).collect::<Result<_>>()?;
            let bytes = entry.size + entry.memory_bytes() as u64;
            let done = self.waiting.push(
                Waiting::File { maker, entry, content, made: None },
                Some(&dir),
                bytes,
            )?;
            return self.take_back(done);
        }
        let content = items.content(&entry).inspect(|piece| {
            if let Ok(Fetched::Content(bytes)) = piece {
                self.reporter.report.totals.bytes += bytes.len() as u64;
                self.reporter.progress();
            }
        });
        let made = maker.make(&entry, content)?;
        self.report(&entry, true, made)
    }

    fn special(&mut self, entry: &Entry) -> io::Result<Flaws> {
        let inherits_acl = self.inherits_acl();
        let place = NameAt { dir: self.dirs.top()?, name: entry.path.name() };
        let (new_inode, ()) = NewInode::make(place, false, |place| create::special(place, entry))?;
        let problems =
            metadata::apply(InodeHandle::Unopened(new_inode.place()), entry, inherits_acl);
        new_inode.keep().map(|()| Flaws { problems, ..Flaws::default() })
    }

    fn link(&mut self, entry: &Entry, to: &TreePath) -> io::Result<Flaws> {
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
        Ok(Flaws { missing, ..Flaws::default() })
    }
}

fn has_default_acl(dir: &OwnedFd) -> bool {
    XattrTarget::Open(dir.as_fd()).names().is_ok_and(|names| names.iter().any(|n| n == DEFAULT_ACL))
}
