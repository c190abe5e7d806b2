//! Helpers for the errors of file system calls.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::io::Errno;

pub(crate) trait AtPath<T> {
    /// Adds the path to an error's text, and keeps its kind.
    fn at(self, path: &Path) -> io::Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Self {
        self.map_err(|error| io::Error::new(error.kind(), PathError { path: path.into(), error }))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{path:?}: {error}")]
struct PathError {
    path: PathBuf,
    error: io::Error,
}

/// The system's number for an error, with or without a path.
pub(crate) fn errno(error: &io::Error) -> Option<Errno> {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<PathError>()) {
        Some(inner) => errno(&inner.error),
        None => Errno::from_io_error(error),
    }
}

/// Turns "not found" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
