//! Extended attributes, which on Linux include ACLs.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use rustix::fs::{self, XattrFlags};
use rustix::io::{Errno, Result};

use crate::Xattr;
use crate::manifest::MAX_XATTR_BYTES;

pub(crate) const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
pub(crate) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// The kernel's limit for a value, and for a list of names.
const LARGEST: usize = 64 << 10;

/// An open file, or the path of one that must not be opened. A link is not followed.
pub(crate) enum XattrTarget<'a> {
    Open(BorrowedFd<'a>),
    Path(PathBuf),
}

impl XattrTarget<'_> {
    /// All attributes, sorted by name.
    pub(crate) fn read(&self) -> io::Result<Vec<Xattr>> {
        let mut xattrs = Vec::new();
        for name in self.names()? {
            match self.value(&name) {
                Ok(value) => xattrs.push(Xattr { name, value }),
                Err(Errno::NODATA) => {}
                Err(error) => return Err(error.into()),
            }
        }
        xattrs.sort();
        if fit(&xattrs) { Ok(xattrs) } else { Err(io::Error::other("they exceed 4 MiB")) }
    }

    pub(crate) fn names(&self) -> Result<Vec<Vec<u8>>> {
        let list = fetch(|buffer| match self {
            Self::Open(fd) => fs::flistxattr(fd, buffer),
            Self::Path(path) => fs::llistxattr(path, buffer),
        });
        let list = list.or_else(|error| (error == Errno::NOTSUP).then(Vec::new).ok_or(error))?;
        Ok(list.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(Vec::from).collect())
    }

    fn value(&self, name: &[u8]) -> Result<Vec<u8>> {
        fetch(|buffer| match self {
            Self::Open(fd) => fs::fgetxattr(fd, name, buffer),
            Self::Path(path) => fs::lgetxattr(path, name, buffer),
        })
    }

    pub(crate) fn set(&self, Xattr { name, value }: &Xattr) -> Result<()> {
        match self {
            Self::Open(fd) => fs::fsetxattr(fd, &name[..], value, XattrFlags::empty()),
            Self::Path(path) => fs::lsetxattr(path, &name[..], value, XattrFlags::empty()),
        }
    }

    pub(crate) fn remove(&self, name: &[u8]) -> Result<()> {
        match self {
            Self::Open(fd) => fs::fremovexattr(fd, name),
            Self::Path(path) => fs::lremovexattr(path, name),
        }
    }
}

/// Whether these attributes are small enough for a manifest.
pub(crate) fn fit(xattrs: &[Xattr]) -> bool {
    let sizes = xattrs.iter().map(|xattr| 64 + xattr.name.len() + xattr.value.len());
    sizes.sum::<usize>() <= MAX_XATTR_BYTES
}

/// Tries a small buffer first, because the kernel allocates as much as it is offered.
fn fetch(call: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let attempt = |buffer: &mut [u8]| call(buffer).map(|len| buffer[..len].to_vec());
    match attempt(&mut [0; 256]) {
        Err(Errno::RANGE) => attempt(&mut vec![0; LARGEST]),
        other => other,
    }
}
