//! Reads and writes the flags that `chattr` sets.

use std::io;
use std::os::fd::AsFd;

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use rustix::io::Errno;

use crate::chattr::LETTERS;

/// The kept flags of an open regular file or directory; none if its file system has no such thing.
pub(crate) fn read(file: impl AsFd) -> io::Result<u32> {
    match ioctl_getflags(file) {
        Ok(flags) => Ok(flags.bits() & kept()),
        Err(Errno::NOTTY | Errno::NOTSUP | Errno::INVAL | Errno::NOSYS) => Ok(0),
        Err(error) => Err(error.into()),
    }
}

/// Makes the kept flags of `file` equal `flags`, and leaves its other flags as they are.
pub(crate) fn write(file: impl AsFd, flags: u32) -> io::Result<()> {
    let others = ioctl_getflags(&file)?.bits() & !kept();
    Ok(ioctl_setflags(&file, IFlags::from_bits_retain(others | flags & kept()))?)
}

/// The kept flags as one bit for each of [`LETTERS`].
pub(crate) fn pack(flags: u32) -> u16 {
    let add = |packed, (flag, _): &(u32, char)| packed << 1 | u16::from(flags & flag != 0);
    if flags == 0 { 0 } else { LETTERS.iter().rev().fold(0, add) }
}

pub(crate) fn unpack(packed: u16) -> u32 {
    let letters = &LETTERS[..(u16::BITS - packed.leading_zeros()) as usize];
    let set = letters.iter().enumerate().filter(|(bit, _)| packed >> bit & 1 != 0);
    set.fold(0, |flags, (_, (flag, _))| flags | flag)
}

fn kept() -> u32 {
    LETTERS.iter().fold(0, |all, (flag, _)| all | flag)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_loses_no_kept_flag() {
        for flags in LETTERS.map(|(flag, _)| flag).into_iter().chain([0, kept()]) {
            assert_eq!(unpack(pack(flags)), flags);
        }
    }
}
