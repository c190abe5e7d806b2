//! Lists the names in a directory.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Dir, Mode, OFlags, openat};
use rustix::io::Errno;

use super::{NameAt, open_directory};

/// Opens a directory so that listing it leaves its access time, which only its owner and root may do.
pub(crate) fn open_to_list(place: NameAt<'_>) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::NOATIME | OFlags::CLOEXEC;
    match openat(place.dir, place.name, flags, Mode::empty()) {
        Err(Errno::PERM) => open_directory(place),
        opened => opened,
    }
}

/// The names in the directory that `path` leads to, last first. Its access time stays, if it can.
pub(crate) fn names_in(path: &Path) -> io::Result<Vec<Box<[u8]>>> {
    let dir = open_to_list(NameAt { dir: CWD, name: path.join(".").as_os_str().as_bytes() })?;
    let mut names = all_names(&dir)?;
    names.sort_unstable_by(|a, b| b.cmp(a));
    names.dedup();
    Ok(names)
}

/// The names in an open directory, in no order.
pub(crate) fn all_names(dir: &OwnedFd) -> io::Result<Vec<Box<[u8]>>> {
    let mut names = Vec::new();
    for entry in Dir::new(dir.try_clone()?)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name if name.is_empty() || name.contains(&b'/') => {
                return Err(io::Error::other("the file system lists an impossible name in it"));
            }
            name => names.push(name.into()),
        }
    }
    Ok(names)
}
