//! A checksum of the catalog's files, taken when they are closed.
//!
//! Given damaged files, sled may panic or quietly drop records. So a catalog that was closed
//! reaches sled only if it is exactly as it was left.

use std::{
    io::{self, BufRead, BufReader},
    path::Path,
};

use super::OLDER_FOLDER;
use crate::{
    environment::{FileSystem, OpenMode, Sequential},
    io_errors::if_present,
};

/// The name has nothing to do with SGX sealing. Stores on disk already use it.
const CHECKSUM_FILE: &str = "seal";

/// Records the checksum of a closed database. It is not synced, since losing it costs only a
/// rebuild.
pub(super) fn write(files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
    files.write(&dir.join(CHECKSUM_FILE), &sum_files(files, dir)?.to_le_bytes())
}

/// Whether `dir` has a checksum, which may not match.
pub(super) fn is_present(files: &dyn FileSystem, dir: &Path) -> bool {
    files.exists(&dir.join(CHECKSUM_FILE))
}

/// Says whether there was a checksum, and fails if it does not match. It removes the checksum,
/// since opening the database changes the files.
pub(super) fn check_and_remove(files: &dyn FileSystem, dir: &Path) -> io::Result<bool> {
    let path = dir.join(CHECKSUM_FILE);
    let Some(stored) = if_present(files.read(&path, 0, 8))? else { return Ok(false) };
    files.remove_if_present(&path)?;
    if stored == sum_files(files, dir)?.to_le_bytes() {
        Ok(true)
    } else {
        Err(io::Error::other("it is damaged"))
    }
}

/// Adds up the checksums of the files' names and contents, so that their order does not matter.
fn sum_files(files: &dyn FileSystem, dir: &Path) -> io::Result<u32> {
    let mut sum = 0u32;
    for entry in files.list(dir)? {
        let entry = entry?;
        let path = dir.join(&entry.name);
        if entry.is_file {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(entry.name.as_bytes());
            let file = Sequential::new(files.open(&path, OpenMode::Read)?);
            let mut file = BufReader::with_capacity(256 << 10, file);
            while let piece @ [_, ..] = file.fill_buf()? {
                hasher.update(piece);
                let length = piece.len();
                file.consume(length);
            }
            sum = sum.wrapping_add(hasher.finalize());
        } else if entry.name != OLDER_FOLDER && files.link_metadata(&path)?.is_folder {
            sum = sum.wrapping_add(sum_files(files, &path)?);
        }
    }
    Ok(sum)
}
