//! The file system calls that caches and locks need, beyond those that objects need.

use std::{
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::disk::Disk;
use crate::io_errors::if_present;

/// A [`Disk`] whose files can also be changed in place and locked. Errors name their path.
pub trait FileSystem: Disk {
    /// Opens a file. With [`OpenMode::Read`] it also opens a folder, so that it can be locked.
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn OpenFile>>;

    /// Makes an empty file with no name on the disk of `folder`. It vanishes when it is dropped.
    fn create_unnamed(&self, folder: &Path) -> io::Result<Box<dyn OpenFile>>;

    /// Describes a file or a folder, following links.
    fn metadata(&self, path: &Path) -> io::Result<Metadata>;

    /// Describes a file or a folder. A link counts as a small file.
    fn link_metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.metadata(path)
    }

    /// Renames a file, in place of any file called `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    /// Makes a folder and its missing parents. It is no error if the folder exists.
    fn create_folders(&self, path: &Path) -> io::Result<()>;

    /// Like [`create_folders`](Self::create_folders), but only this user can enter the new folders.
    fn create_private_folders(&self, path: &Path) -> io::Result<()> {
        self.create_folders(path)
    }

    /// Removes a folder and everything in it.
    fn remove_tree(&self, path: &Path) -> io::Result<()>;

    /// The folder for temporary files, which may be on another disk.
    fn temporary_root(&self) -> PathBuf;

    /// Makes a private folder with a new name in the [`temporary_root`](Self::temporary_root).
    fn create_temporary_folder(&self) -> io::Result<PathBuf>;

    /// Clears the bits `mode` in the permissions of a file or a folder.
    fn remove_permissions(&self, _path: &Path, _mode: u32) -> io::Result<()> {
        Ok(())
    }

    /// The same path with all links followed.
    fn canonical(&self, path: &Path) -> io::Result<PathBuf> {
        Ok(path.to_owned())
    }
}

/// What a file is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// To read a file that exists.
    Read,
    /// To read and write a file that exists.
    Update,
    /// To read and write a file, which is created if it is missing.
    Create,
    /// To read and write a file, which is created or emptied first.
    Truncate,
}

/// What the file system knows of a file or a folder.
#[derive(Clone, Copy, Debug, Default)]
pub struct Metadata {
    /// Whether it is a folder.
    pub is_folder: bool,
    /// Its length in bytes.
    pub length: u64,
    /// The bytes that it takes on the disk, which are fewer if it has holes.
    pub allocated: u64,
    /// When it was last written, in seconds since 1970.
    pub modified: i64,
    /// Its device and inode, which tell it from another that later takes its name.
    pub identity: (u64, u64),
}

/// Whom a lock keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockKind {
    /// It keeps out exclusive locks only.
    Shared,
    /// It keeps out all other locks.
    Exclusive,
}

/// An open file or folder. It stays usable after its name is removed, and dropping it unlocks it.
pub trait OpenFile: Send + Sync {
    /// Reads from `offset`, and returns how many bytes it has read: 0 at the end of the file.
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes all of `bytes` at `offset`. Any gap before them reads as zeros.
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// Describes the file.
    fn metadata(&self) -> io::Result<Metadata>;

    /// Empties the file.
    fn truncate(&self) -> io::Result<()>;

    /// Makes the bytes of a file durable, or the names in a folder.
    fn sync(&self) -> io::Result<()>;

    /// Takes a lock in place of any that this handle has. It returns false at once if another
    /// handle's lock is in the way, even one of the same process.
    fn try_lock(&self, kind: LockKind) -> io::Result<bool>;

    /// Fills `into` from `offset`, or fails with [`ErrorKind::UnexpectedEof`].
    fn read_exact_at(&self, mut into: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !into.is_empty() {
            match self.read_at(into, offset)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                read => (into, offset) = (&mut into[read..], offset + read as u64),
            }
        }
        Ok(())
    }

    /// Like [`read_exact_at`](Self::read_exact_at), unless it would have to wait for the disk. It
    /// then asks the disk for those bytes, and returns false.
    fn read_if_cached(&self, into: &mut [u8], offset: u64) -> io::Result<bool> {
        self.read_exact_at(into, offset).map(|()| true)
    }

    /// Says that reading ahead in this file would be wasted.
    fn expect_random_reads(&self) {}
}

impl dyn FileSystem + '_ {
    pub(crate) fn exists(&self, path: &Path) -> bool {
        self.metadata(path).is_ok()
    }

    /// Whether something other than a folder has this name.
    pub(crate) fn is_file(&self, path: &Path) -> bool {
        self.metadata(path).is_ok_and(|found| !found.is_folder)
    }

    /// Writes a whole file in place, without syncing it.
    pub(crate) fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.open(path, OpenMode::Truncate)?.write_all_at(bytes, 0)
    }

    /// Removes a file, and says whether it was there.
    pub(crate) fn remove_if_present(&self, path: &Path) -> io::Result<bool> {
        Ok(if_present(self.remove_file(path))?.is_some())
    }

    /// Removes the files of a folder whose names are `unwanted`.
    pub(crate) fn remove_matching(
        &self,
        folder: &Path,
        unwanted: impl Fn(&str) -> bool,
    ) -> io::Result<()> {
        for entry in self.list(folder)? {
            let name = entry?.name;
            if unwanted(&name) {
                self.remove_if_present(&folder.join(name))?;
            }
        }
        Ok(())
    }

    /// Makes the names in a folder durable.
    pub(crate) fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        self.open_folder(folder)?.sync()
    }

    /// Adds up the lengths of all files under a folder, which may change meanwhile.
    pub(crate) fn total_length(&self, folder: &Path) -> io::Result<u64> {
        let mut total = 0u64;
        for entry in self.list(folder)? {
            let path = folder.join(entry?.name);
            total = total.saturating_add(match if_present(self.link_metadata(&path))? {
                Some(found) if found.is_folder => self.total_length(&path)?,
                Some(found) => found.length,
                None => 0,
            });
        }
        Ok(total)
    }

    /// Copies the files and folders under `from` into the folder `to`, without their permissions.
    /// It leaves out folders that are called `skipped`.
    pub(crate) fn copy_folder(&self, from: &Path, to: &Path, skipped: &str) -> io::Result<()> {
        for entry in self.list(from)? {
            let entry = entry?;
            let (source, target) = (from.join(&entry.name), to.join(&entry.name));
            if entry.is_file {
                let file = Sequential::new(self.open(&source, OpenMode::Read)?);
                let mut copy = Sequential::new(self.open(&target, OpenMode::Truncate)?);
                io::copy(&mut io::BufReader::with_capacity(256 << 10, file), &mut copy)?;
            } else if entry.name != skipped && self.link_metadata(&source)?.is_folder {
                self.create_folder(&target)?;
                self.copy_folder(&source, &target, skipped)?;
            }
        }
        Ok(())
    }
}

/// Reads or writes a file from its start to its end.
pub(crate) struct Sequential {
    pub(crate) file: Box<dyn OpenFile>,
    offset: u64,
}

impl Sequential {
    pub(crate) fn new(file: Box<dyn OpenFile>) -> Self {
        Self { file, offset: 0 }
    }

    /// Goes back to the start of the file.
    pub(crate) fn rewound(self) -> Self {
        Self::new(self.file)
    }
}

impl Read for Sequential {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(into, self.offset).inspect(|&read| self.offset += read as u64)
    }
}

impl Write for Sequential {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A private folder that is removed, with its contents, when this is dropped.
pub(crate) struct TemporaryFolder {
    files: Arc<dyn FileSystem>,
    pub(crate) path: PathBuf,
}

impl TemporaryFolder {
    pub(crate) fn create(files: Arc<dyn FileSystem>) -> io::Result<Self> {
        Ok(Self { path: files.create_temporary_folder()?, files })
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        self.files.remove_tree(&self.path).ok();
    }
}
