//! Makes new inodes in a directory that may hold anything.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::disk::{FileStatus, NameAt, descriptor_path, open_directory};
use crate::{Entry, Kind};

/// A new inode that is deleted again unless it is kept.
pub(super) struct NewInode<'a> {
    destination: NameAt<'a>,
    /// Its name until it is kept, if it was not made in place.
    temporary: Option<Vec<u8>>,
    is_kept: bool,
}

impl<'a> NewInode<'a> {
    /// Creates an inode with `make`, which must fail if the name is taken. In that case, or if
    /// `aside` is set, the inode gets a temporary name, so that the old file stays until the new
    /// one is complete.
    pub(super) fn make<T>(
        destination: NameAt<'a>,
        aside: bool,
        make: impl Fn(NameAt<'_>) -> rustix::io::Result<T>,
    ) -> io::Result<(Self, T)> {
        if !aside {
            match make(destination) {
                Err(Errno::EXIST) => {}
                made => {
                    let made = made?;
                    return Ok((Self { destination, temporary: None, is_kept: false }, made));
                }
            }
        }
        let name = temporary_name();
        let made = make(NameAt { dir: destination.dir, name: &name })?;
        Ok((Self { destination, temporary: Some(name), is_kept: false }, made))
    }

    pub(super) fn place(&self) -> NameAt<'_> {
        let name = self.temporary.as_deref().unwrap_or(self.destination.name);
        NameAt { dir: self.destination.dir, name }
    }

    /// Moves it to a temporary name, if it was made under its real one.
    pub(super) fn move_aside(&mut self) -> io::Result<()> {
        if self.temporary.is_none() {
            let (NameAt { dir, name }, temporary) = (self.destination, temporary_name());
            fs::renameat(dir, name, dir, &temporary[..])?;
            self.temporary = Some(temporary);
        }
        Ok(())
    }

    /// Keeps it under another name in the same directory.
    pub(super) fn keep_as(mut self, name: &'a [u8]) -> io::Result<()> {
        self.move_aside()?;
        self.destination.name = name;
        self.keep()
    }

    /// Gives it its real name. A directory in the way goes only if it is empty.
    pub(super) fn keep(mut self) -> io::Result<()> {
        let NameAt { dir, name } = self.destination;
        let Some(temporary) = &self.temporary else {
            self.is_kept = true;
            return Ok(());
        };
        // `is_kept` stays false, so that dropping unlinks the temporary name. If both names are
        // links to one inode, a rename leaves both in place.
        match fs::renameat(dir, &temporary[..], dir, name) {
            Err(Errno::ISDIR) => {
                fs::unlinkat(dir, name, AtFlags::REMOVEDIR).map_err(|error| match error {
                    Errno::NOTEMPTY => io::Error::other("a directory with files is in its place"),
                    other => other.into(),
                })?;
                Ok(fs::renameat(dir, &temporary[..], dir, name)?)
            }
            renamed => Ok(renamed?),
        }
    }
}

impl Drop for NewInode<'_> {
    fn drop(&mut self) {
        if !self.is_kept {
            let _ = fs::unlinkat(self.place().dir, self.place().name, AtFlags::empty());
        }
    }
}

fn temporary_name() -> Vec<u8> {
    format!(".sealstore-{:016x}", RandomState::new().hash_one(())).into_bytes()
}

/// A file that only its owner can reach until it has its metadata.
pub(super) fn file(place: NameAt<'_>) -> rustix::io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    fs::openat(place.dir, place.name, flags, Mode::RUSR | Mode::WUSR).map(File::from)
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

/// Makes or opens a directory, in which its owner can then write. Also says whether it is new.
pub(super) fn directory(place: NameAt<'_>, entry: &Entry) -> io::Result<(OwnedFd, bool)> {
    let make = || fs::mkdirat(place.dir, place.name, Mode::RWXU);
    let is_new = match make() {
        Err(Errno::EXIST) if FileStatus::at(place)?.file_type == FileType::Directory => false,
        // A backup of /lib/modules records /lib as a directory even where it is a link to
        // usr/lib. Replacing that link would wreck the system.
        Err(Errno::EXIST) if entry.implied => {
            return Err(io::Error::other("a link or a file is in its place: move that away"));
        }
        Err(Errno::EXIST) => {
            fs::unlinkat(place.dir, place.name, AtFlags::empty())?;
            make().map(|()| true)?
        }
        made => made.map(|()| true)?,
    };
    let fd = match open_directory(place) {
        Err(Errno::ACCESS) => {
            let _ = change_mode(place, 0o700);
            open_directory(place)?
        }
        opened => opened?,
    };
    make_writable(fd.as_fd(), &FileStatus::of(&fd)?);
    Ok((fd, is_new))
}

/// Lets the owner write in a directory. A failure is ignored here, and is reported for each entry
/// that then cannot be made.
pub(super) fn make_writable(dir: BorrowedFd<'_>, status: &FileStatus) {
    if status.mode & 0o700 != 0o700 {
        let _ = fs::fchmod(dir, Mode::from_raw_mode(status.mode | 0o700));
    }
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
