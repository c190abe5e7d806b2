//! File system calls whose errors name their path.

use std::{
    fs::{self, DirEntry, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rustix::io::Errno;
use tempfile::TempDir;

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

/// A folder's entries; none if it is missing.
pub(crate) fn entries(folder: &Path) -> io::Result<impl Iterator<Item = io::Result<DirEntry>>> {
    let listing = if_present(fs::read_dir(folder)).at(folder)?;
    Ok(listing.into_iter().flatten().map(|entry| entry.at(folder)))
}

/// Removes the files of a folder whose names are `unwanted`.
pub(crate) fn remove_matching(folder: &Path, unwanted: impl Fn(&str) -> bool) -> io::Result<()> {
    for entry in entries(folder)? {
        let entry = entry?;
        if entry.file_name().to_str().is_some_and(&unwanted) {
            remove_file(&entry.path())?;
        }
    }
    Ok(())
}

/// Removes a file. Says whether it was there.
pub(crate) fn remove_file(path: &Path) -> io::Result<bool> {
    Ok(if_present(fs::remove_file(path)).at(path)?.is_some())
}

/// Makes the names in a folder durable.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).at(folder)
}

/// The lengths of all files under a folder, which may change meanwhile.
pub(crate) fn total_length(folder: &Path) -> io::Result<u64> {
    let mut total = 0u64;
    for entry in entries(folder)? {
        let entry = entry?;
        total = total.saturating_add(match if_present(entry.metadata()).at(folder)? {
            Some(metadata) if metadata.is_dir() => total_length(&entry.path())?,
            Some(metadata) => metadata.len(),
            None => 0,
        });
    }
    Ok(total)
}

/// Copies the files and folders under `from` into the folder `to`, without their permissions.
pub(crate) fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    for entry in entries(from)? {
        let entry = entry?;
        let (source, target) = (entry.path(), to.join(entry.file_name()));
        let kind = entry.file_type().at(&source)?;
        if kind.is_dir() {
            fs::create_dir(&target).at(&target)?;
            copy_folder(&source, &target)?;
        } else if kind.is_file() {
            let mut file = File::open(&source).at(&source)?;
            File::create(&target)
                .and_then(|mut copy| io::copy(&mut file, &mut copy))
                .at(&target)?;
        }
    }
    Ok(())
}

/// A temporary folder that only this user can enter.
pub(crate) fn private_folder() -> io::Result<TempDir> {
    let private = Permissions::from_mode(0o700);
    tempfile::Builder::new().prefix("sealstore-index-").permissions(private).tempdir()
}
