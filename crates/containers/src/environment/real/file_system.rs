//! The operating system's files, as caches and locks use them.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io::{self, ErrorKind, IoSliceMut},
    num::NonZeroU64,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use rustix::{
    fs::{Advice, fadvise},
    io::{Errno, ReadWriteFlags, preadv2},
};

use super::RealDisk;
use crate::{
    environment::{FileSystem, LockKind, Metadata, OpenFile, OpenMode},
    io_errors::AtPath,
};

struct RealFile {
    file: File,
    path: PathBuf,
    is_locked: AtomicBool,
}

impl RealFile {
    fn boxed(opened: io::Result<File>, path: &Path) -> io::Result<Box<dyn OpenFile>> {
        Ok(Box::new(Self { file: opened.at(path)?, path: path.into(), is_locked: false.into() }))
    }
}

impl FileSystem for RealDisk {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn OpenFile>> {
        let opened = File::options()
            .read(true)
            .write(mode != OpenMode::Read)
            .create(matches!(mode, OpenMode::Create | OpenMode::Truncate))
            .truncate(mode == OpenMode::Truncate)
            .open(path);
        RealFile::boxed(opened, path)
    }

    fn create_unnamed(&self, folder: &Path) -> io::Result<Box<dyn OpenFile>> {
        RealFile::boxed(tempfile::tempfile_in(folder), folder)
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        path.metadata().map(describe).at(path)
    }

    fn link_metadata(&self, path: &Path) -> io::Result<Metadata> {
        path.symlink_metadata().map(describe).at(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to).at(to)
    }

    fn create_folders(&self, path: &Path) -> io::Result<()> {
        fs::create_dir_all(path).at(path)
    }

    fn create_private_folders(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)
    }

    fn remove_tree(&self, path: &Path) -> io::Result<()> {
        fs::remove_dir_all(path).at(path)
    }

    fn temporary_root(&self) -> PathBuf {
        std::env::temp_dir()
    }

    fn create_temporary_folder(&self) -> io::Result<PathBuf> {
        let private = Permissions::from_mode(0o700);
        let mut builder = tempfile::Builder::new();
        Ok(builder.prefix("sealstore-index-").permissions(private).tempdir()?.keep())
    }

    fn remove_permissions(&self, path: &Path, mode: u32) -> io::Result<()> {
        let remaining = path.metadata().at(path)?.mode() & !mode;
        fs::set_permissions(path, Permissions::from_mode(remaining)).at(path)
    }

    fn canonical(&self, path: &Path) -> io::Result<PathBuf> {
        path.canonicalize().at(path)
    }
}

fn describe(found: fs::Metadata) -> Metadata {
    Metadata {
        is_folder: found.is_dir(),
        length: found.len(),
        allocated: found.blocks() * 512,
        modified: found.mtime(),
        identity: (found.dev(), found.ino()),
    }
}

impl OpenFile for RealFile {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        loop {
            match self.file.read_at(into, offset) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                read => return read.at(&self.path),
            }
        }
    }

    fn read_exact_at(&self, into: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(into, offset).at(&self.path)
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset).at(&self.path)
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata().map(describe).at(&self.path)
    }

    fn truncate(&self) -> io::Result<()> {
        self.file.set_len(0).at(&self.path)
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_all().at(&self.path)
    }

    fn try_lock(&self, kind: LockKind) -> io::Result<bool> {
        let outcome = match kind {
            LockKind::Shared => self.file.try_lock_shared(),
            LockKind::Exclusive => self.file.try_lock(),
        };
        match outcome {
            Ok(()) => self.is_locked.store(true, Relaxed),
            Err(TryLockError::WouldBlock) => return Ok(false),
            Err(TryLockError::Error(error)) => return Err(error).at(&self.path),
        }
        Ok(true)
    }

    fn read_if_cached(&self, into: &mut [u8], offset: u64) -> io::Result<bool> {
        match preadv2(&self.file, &mut [IoSliceMut::new(into)], offset, ReadWriteFlags::NOWAIT) {
            Ok(length) if length == into.len() => Ok(true),
            Ok(_) | Err(Errno::AGAIN) => {
                let length = NonZeroU64::new(into.len() as u64);
                fadvise(&self.file, offset, length, Advice::WillNeed).ok();
                Ok(false)
            }
            // Some file systems cannot tell what is cached.
            Err(_) => self.read_exact_at(into, offset).map(|()| true),
        }
    }

    fn expect_random_reads(&self) {
        fadvise(&self.file, 0, None, Advice::Random).ok();
    }
}

impl Drop for RealFile {
    fn drop(&mut self) {
        // Closing would not release the lock while a child process shares the descriptor, as it
        // does between fork and exec.
        if *self.is_locked.get_mut() {
            self.file.unlock().ok();
        }
    }
}
