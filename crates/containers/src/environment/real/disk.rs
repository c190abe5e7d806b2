//! The operating system's files.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tempfile::TempPath;

use crate::{
    environment::disk::{Disk, Entry, Listing, OpenFolder, Space, TEMPORARY_PREFIX, Temporary},
    io_errors::{AtPath, if_present},
};

/// The operating system's files.
#[derive(Debug)]
pub struct RealDisk;

struct RealFolder(File, PathBuf);

struct RealTemporary(File, TempPath);

impl Disk for RealDisk {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path).at(path)
    }

    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn OpenFolder>> {
        Ok(Box::new(RealFolder(File::open(path).at(path)?, path.to_owned())))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir(path).at(path)
    }

    fn list<'a>(&self, folder: &'a Path) -> io::Result<Listing<'a>> {
        let listing = if_present(fs::read_dir(folder)).at(folder)?;
        Ok(Box::new(listing.into_iter().flatten().map(|entry| {
            let entry = entry.at(folder)?;
            let is_file = entry.file_type().is_ok_and(|kind| kind.is_file());
            Ok(Entry { name: entry.file_name().to_string_lossy().into_owned(), is_file })
        })))
    }

    fn create_temporary(&self, folder: &Path) -> io::Result<Box<dyn Temporary>> {
        // The umask decides who reads ciphertext: a daemon must read what its administrator wrote.
        let (file, path) = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(folder)?
            .into_parts();
        Ok(Box::new(RealTemporary(file, path)))
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = File::open(path).at(path)?;
        let available = file.metadata().at(path)?.len().saturating_sub(offset);
        let length = available.min(length as u64);
        // Unlike a read into a slice, this does not clear the buffer first.
        let mut bytes = Vec::with_capacity(length as usize);
        while (bytes.len() as u64) < length {
            let at = offset + bytes.len() as u64;
            match rustix::io::pread(&file, rustix::buffer::spare_capacity(&mut bytes), at) {
                Ok(0) => return Err(io::Error::from(ErrorKind::UnexpectedEof)).at(path),
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(io::Error::from(error)).at(path),
            }
        }
        bytes.truncate(length as usize);
        Ok(bytes)
    }

    fn will_read(&self, path: &Path, offset: u64, length: usize) {
        if let Ok(file) = File::open(path) {
            let length = std::num::NonZeroU64::new(length as u64);
            rustix::fs::fadvise(file, offset, length, rustix::fs::Advice::WillNeed).ok();
        }
    }

    fn length(&self, path: &Path) -> io::Result<u64> {
        Ok(path.metadata().at(path)?.len())
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
        match fs::hard_link(from, to) {
            Err(_) if identity(to).is_some_and(|it| Some(it) == identity(from)) => Ok(()),
            linked => linked.at(to),
        }
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path).at(path)
    }

    fn space(&self, path: &Path) -> Option<Space> {
        let disk = rustix::fs::statvfs(path).ok()?;
        let [free, size] =
            [disk.f_bavail, disk.f_blocks].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        Some(Space { free, size })
    }

    fn inodes(&self, path: &Path) -> Option<Space> {
        let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_files > 0)?;
        Some(Space { free: disk.f_favail, size: disk.f_files })
    }
}

impl OpenFolder for RealFolder {
    fn sync(&self) -> io::Result<()> {
        self.0.sync_all().at(&self.1)
    }
}

impl Write for RealTemporary {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).at(&self.1)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Temporary for RealTemporary {
    fn sync(&mut self) -> io::Result<()> {
        self.0.sync_all().at(&self.1)
    }

    /// This tries an exclusive rename, then a hard link, and then a rename under a lock.
    fn rename_new(self: Box<Self>, path: &Path) -> io::Result<()> {
        let Self(file, temporary) = *self;
        drop(file);
        let Err(refusal) = temporary.persist_noclobber(path) else { return Ok(()) };
        match refusal.error.kind() {
            // A file system that has neither exclusive renames nor hard links gives one of these.
            ErrorKind::PermissionDenied | ErrorKind::Unsupported | ErrorKind::InvalidInput => {
                rename_under_lock(refusal.path, path)
            }
            _ => Err(refusal.error).at(path),
        }
    }

    fn rename_over(self: Box<Self>, path: &Path) -> io::Result<()> {
        let Self(file, temporary) = *self;
        drop(file);
        rename(temporary, path)
    }
}

fn rename(temporary: TempPath, path: &Path) -> io::Result<()> {
    temporary.persist(path).map_err(|refusal| refusal.error).at(path)
}

fn rename_under_lock(temporary: TempPath, path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let lock = File::open(folder).at(folder)?;
    lock.lock().at(folder)?;
    if if_present(path.symlink_metadata()).at(path)?.is_some() {
        return Err(ErrorKind::AlreadyExists.into()).at(path);
    }
    rename(temporary, path)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn without_hard_links_one_racer_wins_and_no_temporary_file_stays() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, path) = (folder.path(), &folder.path().join("object"));
        let winners: Vec<u8> = thread::scope(|scope| {
            let race = |racer| {
                scope.spawn(move || {
                    let mut temporary = tempfile::NamedTempFile::new_in(folder).unwrap();
                    temporary.write_all(&[racer]).unwrap();
                    rename_under_lock(temporary.into_temp_path(), path).ok().map(|()| racer)
                })
            };
            let racers: Vec<_> = (0..8).map(race).collect();
            racers.into_iter().filter_map(|racer| racer.join().unwrap()).collect()
        });
        assert_eq!(fs::read(path).unwrap(), winners);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
    }
}
