//! The file system calls that objects rest on, so that tests can run the real sequence of
//! writes on a simulated disk that loses power.

use std::{
    fmt::Debug,
    io::{self, Write},
    path::Path,
};

pub use super::real::disk::RealDisk;

/// How the name of every temporary file starts.
pub const TEMPORARY_PREFIX: &str = ".unfinished-";

/// A file system. Nothing is durable unless it is synced, and errors name their path.
pub trait Disk: Debug + Send + Sync {
    /// Makes a folder in one that exists.
    fn create_folder(&self, path: &Path) -> io::Result<()>;

    /// Opens a folder, to sync it later.
    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn OpenFolder>>;

    /// Removes an empty folder.
    fn remove_folder(&self, path: &Path) -> io::Result<()>;

    /// What is in a folder, in any order; nothing if it is missing.
    fn list<'a>(&self, folder: &'a Path) -> io::Result<Listing<'a>>;

    /// Makes an empty file with a new name in `folder`.
    fn create_temporary(&self, folder: &Path) -> io::Result<Box<dyn Temporary>>;

    /// Reads `length` bytes from `offset`; fewer only where the file ends first.
    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>>;

    /// Says that a range will be read soon, so that the disk can work on several at once.
    fn will_read(&self, _path: &Path, _offset: u64, _length: usize) {}

    /// A file's length.
    fn length(&self, path: &Path) -> io::Result<u64>;

    /// Gives a file a second name, unless another file has that name.
    fn link(&self, _from: &Path, _to: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Removes a file.
    fn remove_file(&self, path: &Path) -> io::Result<()>;

    /// The room on the disk that holds `path`, if it tells.
    fn space(&self, path: &Path) -> Option<Space>;

    /// The room for files and folders on that disk, if their number has a limit.
    fn inodes(&self, _path: &Path) -> Option<Space> {
        None
    }
}

/// An open folder.
pub trait OpenFolder {
    /// Makes its names durable. Fails too if any sync of it has failed since it was opened.
    fn sync(&self) -> io::Result<()>;
}

/// A file that is being written. It is removed unless it gets a name.
pub trait Temporary: Write {
    /// Makes its bytes durable.
    fn sync(&mut self) -> io::Result<()>;

    /// Names it, unless the name is taken.
    fn rename_new(self: Box<Self>, path: &Path) -> io::Result<()>;

    /// Names it, in place of any file of that name.
    fn rename_over(self: Box<Self>, path: &Path) -> io::Result<()>;
}

/// The entries of a folder.
pub type Listing<'a> = Box<dyn Iterator<Item = io::Result<Entry>> + 'a>;

/// Something in a folder.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its name, with anything that is not UTF-8 replaced.
    pub name: String,
    /// Whether it is known to be a plain file.
    pub is_file: bool,
}

/// The room on a disk, in bytes or in inodes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    /// What this user may still take.
    pub free: u64,
    /// All of it.
    pub size: u64,
}
