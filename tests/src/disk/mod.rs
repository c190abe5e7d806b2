//! A disk in memory that can lose power, fail any operation, or fill up.

mod handles;
mod image;

use std::{
    fmt,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
};

use sealstore_containers::environment::disk::{
    Disk, Listing, OpenFolder, Space, TEMPORARY_PREFIX, Temporary,
};

use self::handles::{FolderHandle, TemporaryHandle};
pub use self::image::Image;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Reading, listing, measuring or opening.
    Look,
    CreateFolder,
    CreateFile,
    Write,
    SyncFile,
    Rename,
    SyncFolder,
    Remove,
}

/// How an operation goes wrong. A sync that does not take effect drops what it was to save, and
/// no later sync brings that back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub error: ErrorKind,
    pub takes_effect: bool,
}

/// Sees each operation first, with its path from the root, and may make it fail.
pub type Watcher = Box<dyn FnMut(Operation, &Path, &Image) -> Option<Fault> + Send>;

/// Clones share the disk.
#[derive(Clone)]
pub struct SimulatedDisk {
    root: PathBuf,
    state: Arc<Mutex<State>>,
}

struct State {
    image: Image,
    watcher: Option<Watcher>,
    ignored: Option<Operation>,
}

impl SimulatedDisk {
    /// Mounts `image` at `root`.
    pub fn new(root: &Path, image: Image) -> Self {
        let state = State { image, watcher: None, ignored: None };
        Self { root: root.into(), state: Arc::new(Mutex::new(state)) }
    }

    /// The disk as it is, with all that is only in the kernel's cache.
    pub fn image(&self) -> Image {
        self.state().image.clone()
    }

    pub fn watch(&self, watcher: Option<Watcher>) {
        self.state().watcher = watcher;
    }

    /// Makes one kind of sync succeed without doing anything.
    pub fn ignore(&self, sync: Option<Operation>) {
        self.state().ignored = sync;
    }

    /// Has another program take or give up room, until so many bytes are free.
    pub fn leave_free(&self, bytes: u64) {
        self.state().image.leave_free(bytes);
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn inside<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap()
    }

    fn perform<T>(
        &self,
        operation: Operation,
        path: &Path,
        effect: impl FnOnce(&mut Image, &Path) -> io::Result<T>,
    ) -> io::Result<T> {
        self.perform_or(operation, path, effect, |_, _| {})
    }

    /// `instead` is what a fault that does not take effect does.
    fn perform_or<T>(
        &self,
        operation: Operation,
        path: &Path,
        effect: impl FnOnce(&mut Image, &Path) -> io::Result<T>,
        instead: impl FnOnce(&mut Image, &Path),
    ) -> io::Result<T> {
        let (State { image, watcher, .. }, path) = (&mut *self.state(), self.inside(path));
        let Some(fault) = watcher.as_mut().and_then(|watch| watch(operation, path, image)) else {
            return effect(image, path);
        };
        match fault.takes_effect {
            true => drop(effect(image, path)),
            false => instead(image, path),
        }
        Err(fault.error.into())
    }

    fn ignores(&self, sync: Operation) -> bool {
        self.state().ignored == Some(sync)
    }
}

impl Disk for SimulatedDisk {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.perform(Operation::CreateFolder, path, Image::create_folder)
    }

    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn OpenFolder>> {
        let failures = self.perform(Operation::Look, path, |image, at| image.failed_syncs(at))?;
        Ok(Box::new(FolderHandle { disk: self.clone(), path: path.into(), failures }))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.perform(Operation::Remove, path, Image::remove_folder)
    }

    fn list<'a>(&self, folder: &'a Path) -> io::Result<Listing<'a>> {
        let entries = self.perform(Operation::Look, folder, |image, at| Ok(image.list(at)))?;
        Ok(Box::new(entries.into_iter().map(Ok)))
    }

    fn create_temporary(&self, folder: &Path) -> io::Result<Box<dyn Temporary>> {
        let path = folder.join(format!("{TEMPORARY_PREFIX}{}", self.state().image.new_number()));
        self.perform(Operation::CreateFile, &path, Image::create_file)?;
        Ok(Box::new(TemporaryHandle { disk: self.clone(), path, is_named: false }))
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.perform(Operation::Look, path, |image, path| {
            let rest = image.content(path)?.get(offset as usize..).unwrap_or_default();
            Ok(rest[..length.min(rest.len())].to_vec())
        })
    }

    fn length(&self, path: &Path) -> io::Result<u64> {
        self.perform(Operation::Look, path, |image, path| Ok(image.content(path)?.len() as u64))
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.perform(Operation::Rename, to, |image, to| image.link(self.inside(from), to))
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.perform(Operation::Remove, path, Image::remove_file)
    }

    fn space(&self, _: &Path) -> Option<Space> {
        Some(self.state().image.space())
    }
}

impl fmt::Debug for SimulatedDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedDisk").field("root", &self.root).finish_non_exhaustive()
    }
}
