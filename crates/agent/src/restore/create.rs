//! Makes new inodes in a directory that may hold anything.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::flags::Unlocked;
use super::names;
use super::plan::{Name, Plan};
use crate::disk::{FileStatus, NameAt, descriptor_path, open_directory};
use crate::{Entry, Kind};

/// A new inode under a temporary name, which is removed when this is dropped.
pub(super) struct NewInode<'a> {
    dir: BorrowedFd<'a>,
    temporary: Vec<u8>,
    /// The temporary name is gone, or is to stay.
    is_settled: bool,
}

impl<'a> NewInode<'a> {
    /// Creates an inode with `make`, which must fail if the name is taken.
    pub(super) fn make<T>(
        dir: BorrowedFd<'a>,
        make: impl FnOnce(NameAt<'_>) -> rustix::io::Result<T>,
    ) -> rustix::io::Result<(Self, T)> {
        let name = names::temporary();
        let made = make(NameAt { dir, name: &name })?;
        Ok((Self::adopt(dir, name), made))
    }

    /// Takes over what has a temporary name already.
    pub(super) fn adopt(dir: BorrowedFd<'a>, temporary: Vec<u8>) -> Self {
        Self { dir, temporary, is_settled: false }
    }

    pub(super) fn place(&self) -> NameAt<'_> {
        NameAt { dir: self.dir, name: &self.temporary }
    }

    /// Gives it another temporary name.
    pub(super) fn rename(&mut self, temporary: Vec<u8>) -> io::Result<()> {
        fs::renameat(self.dir, &self.temporary[..], self.dir, &temporary[..])?;
        self.temporary = temporary;
        Ok(())
    }

    /// Lets it stay under its temporary name.
    pub(super) fn leave(mut self) {
        self.is_settled = true;
    }

    /// Gives it the name in `plan`. If the target cannot hold that, `plan` gets a substitute.
    pub(super) fn keep(mut self, plan: &mut Plan) -> io::Result<()> {
        match plan.old {
            Some(_) => self.replace(plan.name(), plan.entry.flags)?,
            None => with_substitute(plan, |name| self.add(name))?,
        }
        // If both names were links to one inode, the rename has left both in place.
        self.is_settled = plan.first.is_none();
        Ok(())
    }

    /// Gives it `name`, whatever has that. A directory in the way goes only if it is empty. A locked
    /// file goes only if its lock is among `flags`.
    pub(super) fn replace(&mut self, name: &[u8], flags: u32) -> io::Result<()> {
        let (dir, temporary) = (self.dir, &self.temporary[..]);
        let _unlocked = match fs::renameat(dir, temporary, dir, name) {
            Err(Errno::ISDIR) => {
                fs::unlinkat(dir, name, AtFlags::REMOVEDIR).map_err(|error| match error {
                    Errno::NOTEMPTY => io::Error::other(DIRECTORY_IN_THE_WAY),
                    other => other.into(),
                })?;
                None
            }
            Err(Errno::PERM) => Unlocked::at(NameAt { dir, name }, flags)?,
            renamed => return Ok(renamed?),
        };
        Ok(fs::renameat(dir, temporary, dir, name)?)
    }

    /// Gives it `name`, unless something has that.
    fn add(&self, name: &[u8]) -> rustix::io::Result<()> {
        let (dir, temporary) = (self.dir, &self.temporary[..]);
        match fs::renameat_with(dir, temporary, dir, name, RenameFlags::NOREPLACE) {
            // NFS and many FUSE file systems do not know the flag.
            Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {
                match fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(_) => Err(Errno::EXIST),
                    Err(Errno::NOENT) => fs::renameat(dir, temporary, dir, name),
                    Err(error) => Err(error),
                }
            }
            renamed => renamed,
        }
    }
}

impl Drop for NewInode<'_> {
    fn drop(&mut self) {
        if !self.is_settled {
            let _ = fs::unlinkat(self.dir, &self.temporary[..], AtFlags::empty());
        }
    }
}

pub(super) const DIRECTORY_IN_THE_WAY: &str = "a directory with files is in its place";

/// Calls `add` with the name in `plan`, which the directory's listing did not have. If that is taken
/// all the same, or is refused, it tries a substitute and notes that in `plan`.
pub(super) fn with_substitute(
    plan: &mut Plan,
    add: impl Fn(&[u8]) -> rustix::io::Result<()>,
) -> io::Result<()> {
    match add(plan.name()) {
        // File systems differ in the error that they give for a character that they do not allow.
        Err(
            first
            @ (Errno::EXIST | Errno::NAMETOOLONG | Errno::INVAL | Errno::ILSEQ | Errno::NOENT),
        ) => {
            let substitute = names::substitute(plan.entry.path.name());
            add(&substitute).map_err(|error| if error == Errno::EXIST { first } else { error })?;
            plan.name = Name::Substitute(substitute);
            Ok(())
        }
        added => Ok(added?),
    }
}

/// A file that only its owner can reach until it has its metadata.
pub(super) fn file(place: NameAt<'_>) -> rustix::io::Result<File> {
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    fs::openat(place.dir, place.name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
}

/// Marks a temporary file as in use. Returns false if another restore that still runs has done so.
pub(super) fn try_lock(file: &File) -> bool {
    fs::flock(file, FlockOperation::NonBlockingLockExclusive) != Err(Errno::WOULDBLOCK)
}

/// Opens a regular file for reading, and nothing else, since opening a device may have effects.
pub(super) fn open_regular(place: NameAt<'_>) -> io::Result<(File, FileStatus)> {
    let status = FileStatus::at(place)?;
    if status.file_type != FileType::RegularFile {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = open_to_read(place)?;
    FileStatus::of(&file).map(|status| (file, status))
}

/// Opens without following a link, blocking on a FIFO or touching the access time.
pub(super) fn open_to_read(place: NameAt<'_>) -> io::Result<File> {
    let flags =
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let open = |more| fs::openat(place.dir, place.name, flags | more, Mode::empty());
    match open(OFlags::NOATIME) {
        Err(Errno::PERM) => Ok(open(OFlags::empty())?.into()),
        opened => Ok(opened?.into()),
    }
}

/// Opens a file whose `mode` does not let its owner read, by allowing that for a moment.
pub(super) fn open_unreadable(place: NameAt<'_>, mode: u32) -> io::Result<File> {
    change_mode(place, mode | 0o400)?;
    let opened = open_to_read(place);
    change_mode(place, mode)?;
    opened
}

/// A symbolic link, FIFO or device.
pub(super) fn special(place: NameAt<'_>, entry: &Entry) -> rustix::io::Result<()> {
    let (file_type, device) = match &entry.kind {
        Kind::Symlink(target) => return fs::symlinkat(&target[..], place.dir, place.name),
        Kind::CharDevice(device) => (FileType::CharacterDevice, Some(device)),
        Kind::BlockDevice(device) => (FileType::BlockDevice, Some(device)),
        _ => (FileType::Fifo, None),
    };
    let device = device.map_or(0, |device| fs::makedev(device.major, device.minor));
    fs::mknodat(place.dir, place.name, file_type, Mode::RUSR | Mode::WUSR, device)
}

/// Opens a directory to look inside. If its mode forbids that, and `may_change` is set, its owner
/// gets all rights.
pub(super) fn open_to_search(
    place: NameAt<'_>,
    status: &FileStatus,
    may_change: bool,
) -> rustix::io::Result<OwnedFd> {
    let open = || {
        let dir = open_directory(place)?;
        if status.mode & 0o100 == 0 {
            fs::statat(&dir, ".", AtFlags::empty())?;
        }
        Ok(dir)
    };
    match open() {
        Err(Errno::ACCESS) if may_change && change_mode(place, status.mode | 0o700).is_ok() => {
            open()
        }
        opened => opened,
    }
}

/// Lets the owner write in a directory if it cannot, and says whether that changed the mode. A
/// failure is ignored here, and is reported for each entry that then cannot be made.
pub(super) fn make_writable(dir: BorrowedFd<'_>, mode: u32) -> bool {
    mode & 0o700 != 0o700
        && fs::accessat(dir, ".", fs::Access::WRITE_OK, AtFlags::EACCESS).is_err()
        && fs::fchmod(dir, Mode::from_raw_mode(mode | 0o700)).is_ok()
}

/// Changes the mode of something that cannot be opened, and never that of a link's target.
pub(super) fn change_mode(place: NameAt<'_>, mode: u32) -> rustix::io::Result<()> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let fd = fs::openat(place.dir, place.name, flags, Mode::empty())?;
    if FileType::from_raw_mode(fs::fstat(&fd)?.st_mode) == FileType::Symlink {
        return Err(Errno::LOOP);
    }
    fs::chmod(descriptor_path(fd.as_fd()), Mode::from_raw_mode(mode))
}

/// Opens the directory that `names` lead to from `root`, following no link.
pub(super) fn descend<'a>(
    root: BorrowedFd<'_>,
    mut names: impl Iterator<Item = &'a [u8]>,
) -> io::Result<OwnedFd> {
    names.try_fold(root.try_clone_to_owned()?, |dir, name| {
        Ok(open_directory(NameAt { dir: dir.as_fd(), name })?)
    })
}
