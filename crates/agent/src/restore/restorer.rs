//! The thread that turns items into files.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};

use super::create::{self, Fresh};
use super::metadata::{self, Inode};
use crate::archive::{Item, Items, ORPHAN};
use crate::disk::xattrs::{DEFAULT_ACL, Holder};
use crate::disk::{DirStack, Place, Status};
use crate::event::Reporter;
use crate::{Entry, Error, Kind, ProblemKind, Report, Result, TreePath};

/// A larger file gets its name only once it is whole, even if the process is killed.
const IN_PLACE_BYTES: u64 = 256 << 10;

pub(super) fn restore(target: &Path, mut items: Items, reporter: Reporter) -> Result<Report> {
    // The target is not made until there is something to put in it.
    let mut item = items.next()?;
    let opened = Restorer::new(target, reporter);
    let mut restorer = opened.map_err(|cause| Error::local("restore into", target, cause))?;
    loop {
        match item {
            Item::Entry(entry) => restorer.restore(*entry, None, &mut items),
            Item::Link(entry, to) => restorer.restore(*entry, Some(&to), &mut items),
            Item::Orphan(path) => {
                restorer.reporter.problem(&path, ProblemKind::Skipped, ORPHAN);
                Ok(())
            }
            // The content of a file that could not be made.
            Item::Content(_) | Item::Damaged(_) => Ok(()),
            Item::End => return Ok(restorer.finish()),
        }?;
        item = items.next()?;
    }
}

struct Restorer {
    root: OwnedFd,
    /// The target held nothing, so it may take the metadata of the snapshot's root.
    was_empty: bool,
    dirs: DirStack,
    /// One for each of `dirs`.
    levels: Vec<Level>,
    /// Directories whose modes would keep a later hard link from reaching into them.
    postponed: Vec<Entry>,
    /// What this restore made and may link to.
    linkable: HashSet<TreePath>,
    reporter: Reporter,
}

struct Level {
    /// None for a target that keeps its own metadata.
    entry: Option<Entry>,
    may_have_strays: bool,
    has_default_acl: bool,
}

impl Restorer {
    fn new(target: &Path, reporter: Reporter) -> io::Result<Self> {
        std::fs::create_dir_all(target)?;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(target, flags, Mode::empty())?;
        let mut dirs = DirStack::default();
        dirs.push(root.try_clone()?, None, Status::of(&root)?.inode);
        let has_default_acl = has_default_acl(&root);
        Ok(Self {
            root,
            was_empty: std::fs::read_dir(target)?.next().is_none(),
            dirs,
            levels: vec![Level { entry: None, may_have_strays: true, has_default_acl }],
            postponed: Vec::new(),
            linkable: HashSet::new(),
            reporter,
        })
    }

    fn restore(&mut self, entry: Entry, link: Option<&TreePath>, items: &mut Items) -> Result<()> {
        if entry.path.is_root() {
            self.adopt_root(entry);
            return Ok(());
        }
        let top = TreePath::default();
        let in_parent = loop {
            let level = self.levels.last().and_then(|level| level.entry.as_ref());
            match level.map_or(&top, |directory| &directory.path) {
                path if entry.path.starts_with(path) => break entry.path.is_child_of(path),
                _ => self.leave(),
            }
        };
        let made = match (link, &entry.kind) {
            _ if !in_parent => Err(io::Error::other("its directory could not be restored")),
            (Some(to), _) => self.link(&entry, to),
            (None, Kind::Directory) => self.enter(&entry),
            (None, Kind::File) => self.file(&entry, items)?,
            (None, _) => self.special(&entry),
        };
        match made {
            Ok(()) => {
                self.reporter.entry(&entry);
                if entry.link.is_some() && link.is_none() {
                    self.linkable.insert(entry.path);
                }
            }
            Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Skipped, cause),
        }
        Ok(())
    }

    /// A target that was in use, such as /tmp, keeps its own mode and owner. One that already has
    /// the root's is a second restore into the same place.
    fn adopt_root(&mut self, entry: Entry) {
        self.reporter.entry(&entry);
        let Ok(status) = Status::of(&self.root) else { return };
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

    fn enter(&mut self, entry: &Entry) -> io::Result<()> {
        let name = entry.path.name();
        let (fd, is_new) = create::directory(Place { dir: self.dirs.top()?, name }, entry)?;
        let inode = Status::of(&fd)?.inode;
        let may_have_strays = !is_new || self.inherits_acl();
        let has_default_acl = may_have_strays && has_default_acl(&fd);
        self.dirs.push(fd, Some(name), inode);
        self.levels.push(Level { entry: Some(entry.clone()), may_have_strays, has_default_acl });
        Ok(())
    }

    /// A directory gets its metadata last, since its children change its time and need its mode.
    fn leave(&mut self) {
        if let Some(Level { entry: Some(entry), may_have_strays, .. }) = self.levels.pop() {
            match self.dirs.top() {
                _ if entry.mode & 0o500 != 0o500 => self.postponed.push(entry),
                Ok(dir) => {
                    metadata::apply(Inode::Open(dir), &entry, may_have_strays, &mut self.reporter);
                }
                Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Metadata, cause),
            }
        }
        self.dirs.pop();
    }

    fn finish(mut self) -> Report {
        while !self.levels.is_empty() {
            self.leave();
        }
        for entry in &self.postponed {
            match create::descend(self.root.as_fd(), entry.path.names()) {
                Ok(dir) => {
                    metadata::apply(Inode::Open(dir.as_fd()), entry, true, &mut self.reporter)
                }
                Err(cause) => self.reporter.problem(&entry.path, ProblemKind::Metadata, cause),
            }
        }
        self.reporter.finish()
    }

    /// The outer error ends the restore; the inner one skips the file.
    fn file(&mut self, entry: &Entry, items: &mut Items) -> Result<io::Result<()>> {
        let inherits_acl = self.inherits_acl();
        let made = self.dirs.top().and_then(|dir| {
            let place = Place { dir, name: entry.path.name() };
            Fresh::make(place, entry.size > IN_PLACE_BYTES, create::file)
        });
        let (fresh, file) = match made {
            Ok(made) => made,
            Err(cause) => return fatal_if_full(entry, cause),
        };
        let mut writer = ExtentWriter { file: &file, extents: entry.extents(), current: 0..0 };
        let mut written = Ok(());
        let received = items.content(entry, |bytes| {
            if written.is_ok() {
                written = writer.write(bytes);
            }
            if let Some(cause) = written.as_ref().err().filter(|cause| is_full(cause)) {
                return Err(Error::local("restore", entry.path.as_path(), cause.kind()));
            }
            self.reporter.report.totals.bytes += bytes.len() as u64;
            self.reporter.progress();
            Ok(())
        })?;
        if let Err(damage) = received {
            return Ok(Err(io::Error::other(damage.to_string())));
        }
        if !entry.content.holes.is_empty() {
            written = written.and_then(|()| file.set_len(entry.size));
        }
        Ok(written.and_then(|()| {
            metadata::apply(Inode::Open(file.as_fd()), entry, inherits_acl, &mut self.reporter);
            fresh.keep()
        }))
    }

    fn special(&mut self, entry: &Entry) -> io::Result<()> {
        let inherits_acl = self.inherits_acl();
        let place = Place { dir: self.dirs.top()?, name: entry.path.name() };
        let (fresh, ()) = Fresh::make(place, false, |place| create::special(place, entry))?;
        metadata::apply(Inode::Unopened(fresh.place()), entry, inherits_acl, &mut self.reporter);
        fresh.keep()
    }

    fn link(&mut self, entry: &Entry, to: &TreePath) -> io::Result<()> {
        if !self.linkable.contains(to) {
            return Err(io::Error::other(format!("it is a hard link to {to}, which was skipped")));
        }
        let from = create::descend(self.root.as_fd(), to.parent().unwrap_or_default().names())?;
        let link =
            |at: Place<'_>| rustix::fs::linkat(&from, to.name(), at.dir, at.name, AtFlags::empty());
        Fresh::make(Place { dir: self.dirs.top()?, name: entry.path.name() }, false, link)?.0.keep()
    }
}

fn has_default_acl(dir: &OwnedFd) -> bool {
    Holder::Open(dir.as_fd()).names().is_ok_and(|names| names.iter().any(|n| n == DEFAULT_ACL))
}

/// Fetching the rest of a snapshot for a disk that can take none of it helps nobody.
fn is_full(cause: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    matches!(cause.kind(), StorageFull | QuotaExceeded | ReadOnlyFilesystem)
}

fn fatal_if_full(entry: &Entry, cause: io::Error) -> Result<io::Result<()>> {
    match is_full(&cause) {
        true => Err(Error::local("restore", entry.path.as_path(), cause)),
        false => Ok(Err(cause)),
    }
}

/// Spreads joined bytes over a file's extents.
struct ExtentWriter<'a, I> {
    file: &'a File,
    extents: I,
    current: Range<u64>,
}

impl<I: Iterator<Item = Range<u64>>> ExtentWriter<'_, I> {
    fn write(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.current.is_empty() {
                self.current = self.extents.next().ok_or(io::ErrorKind::InvalidData)?;
            }
            let len = (self.current.end - self.current.start).min(bytes.len() as u64);
            let (part, rest) = bytes.split_at(len as usize);
            self.file.write_all_at(part, self.current.start)?;
            self.current.start += len;
            bytes = rest;
        }
        Ok(())
    }
}
