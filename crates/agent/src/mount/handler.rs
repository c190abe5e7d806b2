//! Answers the kernel's requests, one at a time.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, Generation, INodeNo, LockOwner, OpenFlags,
    ReplyAttr, ReplyData, ReplyDirectory, ReplyEntry, ReplyXattr, Request,
};
use sealstore_client::Error::Damaged;
use tokio::runtime::Handle;

use super::view::InodeView;
use crate::{Entry, Error, Kind, Result};

/// The kernel may cache answers for long, because snapshots never change.
const TTL: Duration = Duration::from_secs(86_400);
/// How long it may believe that a snapshot is still listed. Asking each time would slow every path.
const LISTED_TTL: Duration = Duration::from_secs(1);
/// `.` and `..` take the first offsets of a listing.
const DOTS: u64 = 2;
/// This bit is set in the offsets after a lost part of a listing, so that the listing can end with
/// an error once all else has been returned.
const PAST_GAP: u64 = 1 << 62;

pub(super) struct FuseHandler {
    view: Mutex<InodeView>,
    runtime: Handle,
}

impl FuseHandler {
    pub(super) fn new(view: InodeView, runtime: Handle) -> Self {
        Self { view: Mutex::new(view), runtime }
    }

    fn ask<T>(&self, question: impl AsyncFnOnce(&mut InodeView) -> Result<T>) -> Result<T, Errno> {
        let mut view = self.view.lock().map_err(|_| Errno::EIO)?;
        self.runtime.block_on(question(&mut view)).map_err(|_| Errno::EIO)
    }

    fn entry(&self, inode: INodeNo) -> Result<Entry, Errno> {
        self.ask(async |view| view.entry(inode.0).await)
    }

    fn is_in_catalog(&self, inode: INodeNo) -> bool {
        self.view.lock().is_ok_and(|view| view.is_in_catalog(inode.0))
    }

    /// How long the kernel may keep an inode's attributes. The catalog changes, so none of it is
    /// kept.
    fn ttl(&self, inode: INodeNo) -> Duration {
        if self.is_in_catalog(inode) { Duration::ZERO } else { TTL }
    }
}

impl Filesystem for FuseHandler {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let found = self.ask(async |view| view.lookup(parent.0, name.as_bytes()).await);
        let inode = found.and_then(|inode| inode.map(INodeNo).ok_or(Errno::ENOENT));
        match inode.and_then(|inode| Ok(attributes(inode, &self.entry(inode)?))) {
            Ok(attributes) => {
                let ttl = self.ttl(attributes.ino);
                let name_ttl = if self.is_in_catalog(parent) { ttl.min(LISTED_TTL) } else { ttl };
                reply.entry_with_ttls(&ttl, &name_ttl, &attributes, Generation(0));
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.entry(inode) {
            Ok(entry) => reply.attr(&self.ttl(inode), &attributes(inode, &entry)),
            Err(errno) => reply.error(errno),
        }
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        match self.entry(inode).map(|entry| entry.kind) {
            Ok(Kind::Symlink(target)) => reply.data(&target),
            other => reply.error(other.err().unwrap_or(Errno::EINVAL)),
        }
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        match self.ask(async |view| view.read(inode.0, offset, size.into()).await.map(Vec::from)) {
            Ok(bytes) => reply.data(&bytes),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let listed = self.ask(async |view| {
            for (next, name) in [(1, "."), (DOTS, "..")] {
                if offset < next && reply.add(inode, next, FileType::Directory, name) {
                    return Ok(());
                }
            }
            let mut positions = view.listing(inode.0).await?;
            positions.start = positions.start.max((offset & !PAST_GAP).saturating_sub(DOTS));
            let (mut mark, mut is_empty) = (offset & PAST_GAP, offset >= DOTS);
            loop {
                let child = match view.take_child(inode.0, &mut positions).await {
                    Ok(Some(child)) => child,
                    Ok(None) if mark != 0 && is_empty => return Err(Damaged.into()),
                    Ok(None) => return Ok(()),
                    Err(Error::ListingLost(_)) => {
                        mark = PAST_GAP;
                        continue;
                    }
                    Err(error) => return Err(error),
                };
                let (name, kind) = (child.entry.path.name(), file_type(&child.entry));
                let next = (positions.start + DOTS) | mark;
                if reply.add(INodeNo(child.inode), next, kind, OsStr::from_bytes(name)) {
                    return Ok(());
                }
                is_empty = false;
            }
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn getxattr(&self, _: &Request, inode: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let value = self.entry(inode).and_then(|entry| {
            let xattr = entry.xattrs.into_iter().find(|xattr| xattr.name == name.as_bytes());
            xattr.map(|xattr| xattr.value).ok_or(Errno::NO_XATTR)
        });
        answer_xattr(value, size, reply);
    }

    fn listxattr(&self, _: &Request, inode: INodeNo, size: u32, reply: ReplyXattr) {
        let names = |entry: Entry| {
            entry.xattrs.into_iter().flat_map(|xattr| xattr.name.into_iter().chain([0])).collect()
        };
        answer_xattr(self.entry(inode).map(names), size, reply);
    }
}

fn answer_xattr(bytes: Result<Vec<u8>, Errno>, room: u32, reply: ReplyXattr) {
    match bytes {
        Ok(bytes) if room == 0 => reply.size(bytes.len() as u32),
        Ok(bytes) if bytes.len() <= room as usize => reply.data(&bytes),
        other => reply.error(other.err().unwrap_or(Errno::ERANGE)),
    }
}

fn file_type(entry: &Entry) -> FileType {
    match entry.kind {
        Kind::File => FileType::RegularFile,
        Kind::Directory => FileType::Directory,
        Kind::Symlink(_) => FileType::Symlink,
        Kind::Fifo => FileType::NamedPipe,
        Kind::CharDevice(_) => FileType::CharDevice,
        Kind::BlockDevice(_) => FileType::BlockDevice,
    }
}

fn attributes(ino: INodeNo, entry: &Entry) -> FileAttr {
    let time = entry.mtime.to_system_time().unwrap_or(UNIX_EPOCH);
    let (size, rdev) = match &entry.kind {
        Kind::Symlink(target) => (target.len() as u64, 0),
        Kind::CharDevice(device) | Kind::BlockDevice(device) => {
            (0, rustix::fs::makedev(device.major, device.minor) as u32)
        }
        _ => (entry.size, 0),
    };
    FileAttr {
        ino,
        size,
        blocks: entry.stored_len().div_ceil(512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind: file_type(entry),
        perm: entry.mode as u16,
        // For a directory, 1 tells `find` that the count of subdirectories is unknown.
        nlink: entry.link.as_ref().map_or(1, |link| link.names),
        uid: entry.uid,
        gid: entry.gid,
        rdev,
        blksize: 128 << 10,
        flags: 0,
    }
}
