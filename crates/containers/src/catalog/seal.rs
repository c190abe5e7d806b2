//! A checksum of sled's files, taken when they are closed.
//!
//! Given damaged files, sled may panic or quietly drop records. So a catalog that was closed
//! reaches sled only if it is exactly as it was left.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use crate::files::{self, AtPath, if_present};

const SEAL_FILE: &str = "seal";

/// Seals a closed database. Nothing is synced: a lost seal costs at most a rebuild.
pub(super) fn write(dir: &Path) -> io::Result<()> {
    let path = dir.join(SEAL_FILE);
    fs::write(&path, sum_files(dir)?.to_le_bytes()).at(&path)
}

/// Whether `dir` has a seal, which may not match.
pub(super) fn is_present(dir: &Path) -> bool {
    dir.join(SEAL_FILE).exists()
}

/// Says whether there was a seal, and fails if it does not match. Removes it, since opening
/// changes the files.
pub(super) fn check_and_break(dir: &Path) -> io::Result<bool> {
    let path = dir.join(SEAL_FILE);
    let Some(file) = if_present(File::open(&path)).at(&path)? else { return Ok(false) };
    let mut seal = Vec::new();
    file.take(8).read_to_end(&mut seal).at(&path)?;
    files::remove_file(&path)?;
    if seal == sum_files(dir)?.to_le_bytes() {
        Ok(true)
    } else {
        Err(io::Error::other("it is damaged"))
    }
}

/// Adds up the checksums of the files' names and contents, so that their order does not matter.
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
            let mut file = BufReader::with_capacity(256 << 10, File::open(&path).at(&path)?);
            while let piece @ [_, ..] = file.fill_buf().at(&path)? {
                hasher.update(piece);
                let length = piece.len();
                file.consume(length);
            }
            sum = sum.wrapping_add(hasher.finalize());
        }
    }
    Ok(sum)
}
