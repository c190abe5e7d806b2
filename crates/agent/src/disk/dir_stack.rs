//! The directories from the top of a tree down to the current one, with few of them open.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};

use super::{FileStatus, Inode, NameAt};

/// Only this many directories stay open, because a tree can be deeper than the limit on
/// descriptors.
const MAX_OPEN: usize = 64;

#[derive(Default)]
pub(crate) struct DirStack(Vec<StackedDir>);

struct StackedDir {
    fd: Option<Arc<OwnedFd>>,
    /// Its name in the level above, by which it is opened again. Without one it stays open.
    name: Option<Vec<u8>>,
    inode: Inode,
}

/// Opens a directory for reading, and fails on a symbolic link.
pub(crate) fn open_directory(place: NameAt<'_>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(place.dir, place.name, flags, Mode::empty())
}

impl DirStack {
    pub(crate) fn push(&mut self, fd: OwnedFd, name: Option<&[u8]>, inode: Inode) {
        self.0.push(StackedDir { fd: Some(fd.into()), name: name.map(<[u8]>::to_vec), inode });
        self.close_distant(self.0.len() - 1);
    }

    pub(crate) fn pop(&mut self) {
        self.0.pop();
    }

    /// The current directory. It fails if that had to be closed and has since been replaced.
    pub(crate) fn top(&mut self) -> io::Result<BorrowedFd<'_>> {
        self.shared_top().map(AsFd::as_fd)
    }

    /// Like [`DirStack::top`], for a caller that may keep it open after it has been left.
    pub(crate) fn shared_top(&mut self) -> io::Result<&Arc<OwnedFd>> {
        let open = self.0.iter().rposition(|level| level.fd.is_some()).unwrap_or_default();
        for depth in open + 1..self.0.len() {
            let name = self.0[depth].name.as_deref().unwrap_or_default();
            let fd = open_directory(NameAt { dir: self.fd(depth - 1)?.as_fd(), name })?;
            if FileStatus::of(&fd)?.inode != self.0[depth].inode {
                return Err(io::Error::other("a directory above it was replaced meanwhile"));
            }
            self.0[depth].fd = Some(fd.into());
            self.close_distant(depth);
        }
        self.fd(self.0.len().saturating_sub(1))
    }

    fn fd(&self, depth: usize) -> io::Result<&Arc<OwnedFd>> {
        let fd = self.0.get(depth).and_then(|level| level.fd.as_ref());
        fd.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    fn close_distant(&mut self, depth: usize) {
        if let Some(distant) = depth.checked_sub(MAX_OPEN)
            && self.0[distant].name.is_some()
        {
            self.0[distant].fd = None;
        }
    }
}
