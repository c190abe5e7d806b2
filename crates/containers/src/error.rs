//! What can go wrong.

use std::{io, path::PathBuf};

use rustix::io::Errno;

use crate::io_errors;

/// Why a call on an open store failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No object has that name.
    #[error("the object does not exist")]
    NotFound,
    /// An object has that name already, and was left as it is.
    #[error("the object already exists")]
    AlreadyExists,
    /// Stored bytes are not those that were written.
    #[error("stored data is damaged: {0}")]
    Damaged(&'static str),
    /// The disk is full, or the quota spent.
    #[error("the disk or bucket is full")]
    DiskFull(#[source] io::Error),
    /// The call makes no sense, and would fail again.
    #[error("bad request: {0}")]
    BadRequest(&'static str),
    /// The object is sound, but in a format that this version does not know.
    #[error("the object was written by a newer version of sealstore")]
    NewerFormat,
    /// This process has lost the lease of its bucket, and may no longer write to it.
    #[error(
        "another writer has taken the store over, or a change of keys was cut short, so this one \
         writes no more"
    )]
    Fenced,
    /// Any other failure of the storage.
    #[error(transparent)]
    Io(io::Error),
}

impl Error {
    pub(crate) fn closed() -> Self {
        Self::Io(io::Error::other("the store is closed"))
    }

    /// Whether the disk could not read a sector, or the file system found it corrupt.
    pub(crate) fn is_unreadable(&self) -> bool {
        matches!(self, Self::Io(error) if matches!(io_errors::errno(error), Some(Errno::IO | Errno::BADMSG | Errno::UCLEAN)))
    }

    /// Whether a bucket's server gave no answer, or was too busy, for as long as it was asked.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == io::ErrorKind::NotConnected)
    }

    /// Whether stored bytes are gone, which redundancy may make up for.
    pub fn is_loss(&self) -> bool {
        matches!(self, Self::NotFound | Self::Damaged(_)) || self.is_unreadable()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::DiskFull(error),
            _ => Self::Io(error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::DiskFull(error) | Error::Io(error) => error,
            other => Self::other(other),
        }
    }
}

/// Why a text is not a [`Location`](crate::Location).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is neither a folder nor s3://BUCKET/PREFIX: {problem}")]
pub struct LocationError {
    pub(crate) text: String,
    pub(crate) problem: &'static str,
}

/// Why a store could not be created or opened.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The folder is missing, or holds something else.
    #[error("{0:?} is not a store: check the path, or create a store")]
    NotAStore(PathBuf),
    /// The folder's name looks like a remote address.
    #[error(transparent)]
    Location(#[from] LocationError),
    /// A new store would be mixed with other files.
    #[error("{0:?} is not a store and is not empty: choose a new or empty folder or prefix")]
    NotEmpty(PathBuf),
    /// A new store would replace one that holds objects.
    #[error("{0:?} is already a store: use it as it is, or choose another folder for a new one")]
    AlreadyAStore(PathBuf),
    /// A daemon, or another process that need never end, has the store open for writing.
    #[error("the store {0:?} is in use by another process, such as a daemon, that keeps it open")]
    InUse(PathBuf),
    /// A writer that will end by itself has the store, so it is worth trying again.
    #[error("the store {0:?} is in use by another command: wait for it to end")]
    Busy(PathBuf),
    /// The store's format is unknown to this version. Nothing in it was changed.
    #[error("the store {0:?} was written by a newer version of sealstore: upgrade to open it")]
    NewerFormat(PathBuf),
    /// The folder could not be read or written. The source names the path.
    #[error("cannot open the store")]
    Io(#[source] io::Error),
    /// A folder of the keys or the log cannot be listed. The source names it.
    #[error("cannot list the store's keys or log, so its newest backups could be missed")]
    Unlisted(#[source] Error),
    /// Another process is renewing its lease of the bucket.
    #[error("the store {0:?} is being written by {1}: wait for it to end")]
    HasWriter(String, String),
    /// The server would let two writers damage the store.
    #[error(
        "the server of {0:?} ignores `If-None-Match` on a put, so it cannot keep a second writer \
         out: it can hold a copy but no store in use, so copy the store to a folder or to another \
         server, and use it there"
    )]
    IgnoresConditions(String),
    /// The store is a copy that cannot be made ready.
    #[error("cannot open the store")]
    Copy(#[source] Error),
    /// The bucket cannot be used.
    #[error("cannot open the store: {0}")]
    Bucket(String),
    /// The bucket's server does not answer, so it is worth trying again.
    #[error("cannot open the store: {0}")]
    Unreachable(String),
    /// The process was told to stop before it had become the bucket's writer.
    #[error("the store {0:?} was not opened, since this process is stopping")]
    Stopping(String),
}

impl OpenError {
    pub(crate) fn from_bucket(error: Error) -> Self {
        let text = error.to_string();
        if error.is_outage() { Self::Unreachable(text) } else { Self::Bucket(text) }
    }

    /// For a failure to read or change a bucket's commit marker.
    pub(crate) fn from_copy(error: Error) -> Self {
        if error.is_outage() { Self::from_bucket(error) } else { Self::Copy(error) }
    }
}

impl From<io::Error> for OpenError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}
