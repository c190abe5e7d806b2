//! Writes a file so that it appears whole, and never in place of another.

use std::{
    fs::{File, Permissions},
    io::{self, BufWriter, ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use tempfile::TempPath;

use crate::{
    Error,
    files::{AtPath, if_present},
};

pub(super) const TEMPORARY_PREFIX: &str = ".unfinished-";

/// Writes and syncs a temporary file, which is deleted if it is dropped unpublished.
pub(super) fn write_temporary(folder: &Path, pieces: &[&[u8]]) -> io::Result<TempPath> {
    // The umask decides who reads ciphertext: a daemon must read what its administrator wrote.
    let (file, path) = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)?
        .into_parts();
    // Small pieces are gathered into one write; large ones go straight through.
    let mut writer = BufWriter::with_capacity(32 << 10, &file);
    pieces.iter().try_for_each(|piece| writer.write_all(piece)).at(&path)?;
    writer.flush().and_then(|()| file.sync_all()).at(&path)?;
    Ok(path)
}

/// Gives a temporary file its name, by an exclusive rename or else a hard link.
pub(super) fn publish(temporary: TempPath, folder: &Path, path: &Path) -> Result<(), Error> {
    let Err(refusal) = temporary.persist_noclobber(path) else { return Ok(()) };
    match refusal.error.kind() {
        ErrorKind::AlreadyExists => Err(Error::AlreadyExists),
        // What a file system says when it has neither.
        ErrorKind::PermissionDenied | ErrorKind::Unsupported | ErrorKind::InvalidInput => {
            rename_under_lock(refusal.path, folder, path)
        }
        _ => Ok(Err(refusal.error).at(path)?),
    }
}

fn rename_under_lock(temporary: TempPath, folder: &Path, path: &Path) -> Result<(), Error> {
    let lock = File::open(folder).at(folder)?;
    lock.lock().at(folder)?;
    if if_present(path.symlink_metadata()).at(path)?.is_some() {
        return Err(Error::AlreadyExists);
    }
    Ok(temporary.persist(path).map_err(|refusal| refusal.error).at(path)?)
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::*;

    #[test]
    fn without_hard_links_one_racer_wins_and_no_temporary_file_stays() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, path) = (folder.path(), &folder.path().join("object"));
        let winners: Vec<u8> = thread::scope(|scope| {
            let race = |racer| {
                scope.spawn(move || {
                    let temporary = write_temporary(folder, &[&[racer]]).unwrap();
                    rename_under_lock(temporary, folder, path).ok().map(|()| racer)
                })
            };
            let racers: Vec<_> = (0..8).map(race).collect();
            racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(fs::read(path).unwrap(), winners);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
    }
}
