//! A checksum of sled's files, taken when they are closed.
//!
//! Given damaged files, sled may panic or quietly drop records. So a catalog that is small enough
//! to rebuild quickly reaches sled only if it is exactly as it was closed. A larger one would take
//! too long to sum, and relies on sled's own checksums and recovery.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use crate::files::{self, AtPath};

const SEAL_FILE: &str = "seal";
const MAX_SEALED_BYTES: u64 = 32 << 20;

/// Seals a closed database. Nothing is synced: a lost seal costs only a rebuild.
pub(super) fn write(dir: &Path) -> io::Result<()> {
    let path = dir.join(SEAL_FILE);
    match checksum(dir)? {
        Some(checksum) => fs::write(&path, checksum).at(&path),
        None => Ok(()),
    }
}

/// Fails unless the database is fit to open. Removes the seal, since opening changes the files.
pub(super) fn check_and_break(dir: &Path) -> io::Result<()> {
    let path = dir.join(SEAL_FILE);
    let mut seal = Vec::new();
    let read = File::open(&path).and_then(|file| file.take(8).read_to_end(&mut seal));
    files::remove_file(&path)?;
    if checksum(dir)? == read.is_ok().then_some(seal) {
        Ok(())
    } else {
        Err(io::Error::other("it is damaged, or was not closed"))
    }
}

/// The checksum of the names and contents of all files, unless they are too large.
fn checksum(dir: &Path) -> io::Result<Option<Vec<u8>>> {
    if files::total_length(dir)? > MAX_SEALED_BYTES {
        return Ok(None);
    }
    Ok(Some(sum_files(dir)?.to_le_bytes().to_vec()))
}

/// Adds the files' checksums up, so that the order of a listing does not matter.
fn sum_files(dir: &Path) -> io::Result<u32> {
    let mut sum = 0u32;
    for entry in files::entries(dir)? {
        let entry = entry?;
        let (path, kind) = (entry.path(), entry.file_type().at(dir)?);
        if kind.is_dir() {
            sum = sum.wrapping_add(sum_files(&path)?);
        } else if kind.is_file() {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(entry.file_name().as_bytes());
            hasher.update(&fs::read(&path).at(&path)?);
            sum = sum.wrapping_add(hasher.finalize());
        }
    }
    Ok(sum)
}
