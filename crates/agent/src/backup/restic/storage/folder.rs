//! A repository in a folder.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bytes::Bytes;
use rustic_core::{FileType, Id};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::{Failure, MAX_FILE_BYTES, Storage, path_of};
use crate::escape::shown;

pub(super) struct Folder(pub PathBuf);

impl Folder {
    fn failure(&self, path: &str, cause: io::Error) -> Failure {
        match cause.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Failure::missing(path),
            _ if Errno::from_io_error(&cause) == Some(Errno::IO) => {
                Failure::Lost(format!("the repository's file {path} cannot be read: {cause}"))
            }
            _ => Failure::Unreachable(format!("{}: {cause}", shown(&self.0.join(path)))),
        }
    }
}

impl Storage for Folder {
    fn list(&self, kind: FileType) -> Result<Vec<String>, Failure> {
        let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
        match fs::read_dir(self.0.join(kind.dirname())).and_then(|all| all.map(name).collect()) {
            // A copy of a repository may lack the folders that were empty.
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            names => names.map_err(|cause| self.failure(kind.dirname(), cause)),
        }
    }

    fn read(&self, kind: FileType, id: &Id, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        let path = path_of(kind, id);
        let failure = |cause| self.failure(&path, cause);
        // Without this flag, opening a pipe would wait for ever.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = rustix::fs::open(self.0.join(&path), flags, Mode::empty());
        let file = File::from(file.map_err(|cause| failure(cause.into()))?);
        let status = file.metadata().map_err(failure)?;
        if !status.is_file() {
            return Err(Failure::missing(&path));
        }
        let range = range.unwrap_or(0..u64::MAX);
        let len = range.end.min(status.len()).saturating_sub(range.start);
        if len > MAX_FILE_BYTES {
            return Err(Failure::too_long(&path));
        }
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, range.start).map_err(failure)?;
        Ok(bytes.into())
    }
}
