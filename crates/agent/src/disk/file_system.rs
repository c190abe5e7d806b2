//! Tells the kinds of file system apart that a backup or a restore must treat differently.

use std::os::fd::AsFd;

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

impl FileSystem {
    /// The kind that `file` is on. The numbers are those of `statfs(2)`.
    pub(crate) fn of(file: impl AsFd) -> Self {
        let Ok(found) = rustix::fs::fstatfs(file) else { return Self::Other };
        match found.f_type as u32 {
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
            | 0x6e66_7364 => Self::Kernel, // nfsd
            0x0102_1994 | 0x8584_58f6 => Self::Memory, // tmpfs and ramfs
            0x794c_7630 | 0x7371_7368 => Self::Image,  // overlay and squashfs
            // FUSE, 9P, and two versions of SMB.
            0x6573_5546 | 0x0102_1997 | 0xff53_4d42 | 0xfe53_4d42 => Self::External,
            _ => Self::Other,
        }
    }
}
