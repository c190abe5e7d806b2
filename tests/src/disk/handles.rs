//! Open files and folders of the simulated disk.

use std::{
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use sealstore_containers::environment::disk::{OpenFolder, Temporary};

use super::{Image, Operation, SimulatedDisk};

pub(super) struct FolderHandle {
    pub(super) disk: SimulatedDisk,
    pub(super) path: PathBuf,
    /// The folder's failed syncs when it was opened. As on Linux, only later ones are reported.
    pub(super) failures: u64,
}

pub(super) struct TemporaryHandle {
    pub(super) disk: SimulatedDisk,
    pub(super) path: PathBuf,
    pub(super) is_named: bool,
}

impl OpenFolder for FolderHandle {
    fn sync(&self) -> io::Result<()> {
        if self.disk.ignores(Operation::SyncFolder) {
            return Ok(());
        }
        let sync = |image: &mut Image, path: &Path| match image.failed_syncs(path)? {
            failures if failures == self.failures => image.sync_folder(path),
            _ => Err(ErrorKind::Other.into()),
        };
        self.disk.perform_or(Operation::SyncFolder, &self.path, sync, Image::drop_dirty_names)
    }
}

impl Write for TemporaryHandle {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.disk.perform(Operation::Write, &self.path, |image, path| image.append(path, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Temporary for TemporaryHandle {
    fn sync(&mut self) -> io::Result<()> {
        if self.disk.ignores(Operation::SyncFile) {
            return Ok(());
        }
        let (sync, instead) = (Image::sync_file, Image::drop_dirty_bytes);
        self.disk.perform_or(Operation::SyncFile, &self.path, sync, instead)
    }

    fn rename_new(mut self: Box<Self>, path: &Path) -> io::Result<()> {
        self.rename(path, false)
    }

    fn rename_over(mut self: Box<Self>, path: &Path) -> io::Result<()> {
        self.rename(path, true)
    }
}

impl TemporaryHandle {
    fn rename(&mut self, to: &Path, may_replace: bool) -> io::Result<()> {
        let from = self.disk.inside(&self.path);
        self.disk.perform(Operation::Rename, to, |image, to| match image.content(to) {
            Ok(_) if !may_replace => Err(ErrorKind::AlreadyExists.into()),
            _ => image.rename(from, to),
        })?;
        self.is_named = true;
        Ok(())
    }
}

impl Drop for TemporaryHandle {
    fn drop(&mut self) {
        if !self.is_named {
            self.disk.perform(Operation::Remove, &self.path, Image::remove_file).ok();
        }
    }
}
