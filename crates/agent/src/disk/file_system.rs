//! Tells the kinds of file system apart that a backup or a restore must treat differently.

use std::io;
use std::os::fd::AsFd;

use super::NameAt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileSystem {
    /// A view of the running kernel, such as `/proc`.
    Kernel,
    /// A file system in memory, which is empty after each boot.
    Memory,
    /// The root of a container or a packaged program, which is mounted only while that is in use.
    Image,
    /// Another program or machine holds its files, and `syncfs` does not make that sync them.
    External,
    Other,
}

/// Whether a file system moves a file's ctime at each change, so that no program can hide one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChangeTimes {
    Kept,
    /// It may only repeat the mtime, as sshfs does, or give all files one time, as many images do.
    Unknown,
    NotKept,
    /// Its files are made up as they are read, so no part of their status says anything.
    Meaningless,
}

/// A type of file system, by its number in `statfs(2)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FileSystemType(u32);

impl FileSystem {
    /// The kind that `file` is on.
    pub(crate) fn of(file: impl AsFd) -> Self {
        FileSystemType::of(file).unwrap_or_default().kind()
    }
}

impl FileSystemType {
    pub(crate) fn at(place: NameAt<'_>) -> io::Result<Self> {
        Ok(Self::of(place.handle()?).unwrap_or_default())
    }

    fn of(file: impl AsFd) -> Option<Self> {
        rustix::fs::fstatfs(file).ok().map(|found| Self(found.f_type as u32))
    }

    pub(crate) fn is_automounter(self) -> bool {
        self.0 == 0x0187
    }

    /// Whether sizes and holes come from a program that may not know them.
    pub(crate) fn may_misreport(self) -> bool {
        matches!(self.kind(), FileSystem::Kernel | FileSystem::External)
    }

    pub(crate) fn change_times(self) -> ChangeTimes {
        match self.0 {
            _ if self.kind() == FileSystem::Kernel => ChangeTimes::Meaningless,
            0x4d44 | 0x2011_bab0 => ChangeTimes::NotKept, // FAT and exFAT
            // FUSE, squashfs, EROFS, ISO 9660 and cramfs.
            0x6573_5546 | 0x7371_7368 | 0xe0f5_e1e2 | 0x9660 | 0x28cd_3d45 => ChangeTimes::Unknown,
            _ => ChangeTimes::Kept,
        }
    }

    pub(crate) fn kind(self) -> FileSystem {
        match self.0 {
            0x9fa0 // proc
            | 0x6265_6572 // sysfs
            | 0x1cd1 // devpts
            | 0x0027_e0eb // cgroup
            | 0x6367_7270 // cgroup2
            | 0x6462_6720 // debugfs
            | 0x7472_6163 // tracefs
            | 0x7363_6673 // securityfs
            | 0xf97c_ff8c // selinuxfs
            | 0xcafe_4a11 // bpf
            | 0x6165_676c // pstore
            | 0x6265_6570 // configfs
            | 0xde5e_81e4 // efivarfs
            | 0x1980_0202 // mqueue
            | 0x9584_58f6 // hugetlbfs
            | 0x4249_4e4d // binfmt_misc
            | 0x6573_5543 // fusectl
            | 0x6759_6969 // rpc_pipefs
            | 0x6e66_7364 => FileSystem::Kernel, // nfsd
            0x0102_1994 | 0x8584_58f6 => FileSystem::Memory, // tmpfs and ramfs
            0x794c_7630 | 0x7371_7368 => FileSystem::Image,  // overlay and squashfs
            // FUSE, 9P, and two versions of SMB.
            0x6573_5546 | 0x0102_1997 | 0xff53_4d42 | 0xfe53_4d42 => FileSystem::External,
            _ => FileSystem::Other,
        }
    }
}
