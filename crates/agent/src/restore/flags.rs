//! Restores the flags that `chattr` sets, and gets past those that forbid changes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::create;
use crate::chattr::{APPEND_ONLY, IMMUTABLE, LETTERS, letters};
use crate::disk::NameAt;
use crate::disk::flags;
use crate::{Entry, Problem, ProblemKind};

/// An inode with one of these can be neither renamed, linked nor given metadata. They are set last.
pub(super) const LOCKS: u32 = IMMUTABLE | APPEND_ONLY;
const NO_COPY_ON_WRITE: u32 = 0x80_0000;
const BTRFS: u32 = 0x9123_683e;

/// The flags that an inode with `present` should have, for an entry that has `recorded`. Those that
/// choose how the file system lays data out, such as compression, stay as the target has them.
fn wanted(present: u32, recorded: u32) -> u32 {
    let choose = |&(flag, letter): &(u32, char)| {
        flag & if "iadASD".contains(letter) { recorded } else { recorded | present }
    };
    LETTERS.iter().map(choose).sum()
}

pub(super) fn present(inode: BorrowedFd<'_>) -> u32 {
    flags::read(inode).unwrap_or(0)
}

pub(super) fn are_right(inode: BorrowedFd<'_>, entry: &Entry) -> bool {
    let present = present(inode);
    present == wanted(present, entry.flags)
}

/// Whether `file` lacks a flag that only an empty file can be given.
pub(super) fn need_new_file(file: BorrowedFd<'_>, entry: &Entry) -> bool {
    entry.flags & NO_COPY_ON_WRITE != 0
        && present(file) & NO_COPY_ON_WRITE == 0
        && rustix::fs::fstatfs(file).is_ok_and(|found| found.f_type as u32 == BTRFS)
}

/// Sets `recorded`, as far as that is possible. Returns the flags that are wrong then, and why.
pub(super) fn set(inode: BorrowedFd<'_>, recorded: u32) -> Option<(u32, io::Error)> {
    let before = present(inode);
    let wanted = wanted(before, recorded);
    if before == wanted {
        return None;
    }
    let cause = flags::write(inode, wanted).err();
    if cause.is_some() {
        // One flag that the file system refuses must not cost the others.
        let mut differing: Vec<_> = LETTERS.iter().map(|it| it.0 & (before ^ wanted)).collect();
        differing.sort_by_key(|flag| (flag & IMMUTABLE, flag & LOCKS));
        for flag in differing.into_iter().filter(|&flag| flag != 0) {
            let _ = flags::write(inode, present(inode) ^ flag);
        }
    }
    let wrong = present(inode) ^ wanted;
    (wrong != 0).then(|| (wrong, cause.unwrap_or_else(|| io::ErrorKind::Unsupported.into())))
}

/// Gives `inode` all the flags of `entry`. Nothing can be done to it afterwards.
pub(super) fn apply(inode: BorrowedFd<'_>, entry: &Entry) -> Option<Problem> {
    let (wrong, cause) = set(inode, entry.flags)?;
    let reason = format!("restored without its chattr flags '{}': {cause}", letters(wrong));
    Some(Problem::new(&entry.path, ProblemKind::Metadata, reason))
}

/// Takes the locks off `inode`, and returns the flags that it had. A lock that is not among the
/// `recorded` flags was put there to protect it, so that is an error.
pub(super) fn unlock(inode: BorrowedFd<'_>, recorded: u32) -> io::Result<u32> {
    let before = present(inode);
    if before & LOCKS & !recorded != 0 {
        let advice =
            format!("it is locked in the target: run `chattr -{}`", letters(before & LOCKS));
        return Err(io::Error::other(advice));
    }
    if before & LOCKS != 0 {
        flags::write(inode, before & !LOCKS)?;
    }
    Ok(before)
}

/// A file that is unlocked until this is dropped. It may have other names, which must stay locked.
pub(super) struct Unlocked(OwnedFd, u32);

impl Unlocked {
    /// Unlocks the regular file at `place`, as [`unlock`] does. Returns `None` if it is no such file.
    pub(super) fn at(place: NameAt<'_>, recorded: u32) -> io::Result<Option<Self>> {
        let Ok((file, _)) = create::open_regular(place) else { return Ok(None) };
        let before = unlock(file.as_fd(), recorded)?;
        Ok(Some(Self(file.into(), before)))
    }
}

impl Drop for Unlocked {
    fn drop(&mut self) {
        if self.1 & LOCKS != 0 {
            let _ = flags::write(&self.0, self.1);
        }
    }
}
