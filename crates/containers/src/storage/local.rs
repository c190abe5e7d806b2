//! Objects as files in a folder.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashSet},
    io::{self, BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use parking_lot::Mutex;

use super::{
    KIND_FOLDERS, Storage,
    layout::{Layout, folder_of, path_of},
    reserve::{Reserve, release_ballast},
};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName,
    environment::{
        Environment,
        disk::{Disk, OpenFolder, RealDisk, TEMPORARY_PREFIX, Temporary},
    },
    io_errors::{AtPath, if_present},
};

type Staged = (Box<dyn Temporary>, Box<dyn OpenFolder>);

/// Keeps each object in a file.
///
/// No file stays open between calls, so a deleted or replaced file is noticed at once.
#[derive(Debug)]
pub struct LocalStorage {
    disk: Arc<dyn Disk>,
    root: PathBuf,
    writable: bool,
    /// Folders whose own names are known to be durable. It is not enough that a folder exists,
    /// since the thread that made it may not have synced yet, or its process may have been killed.
    durable_folders: Mutex<HashSet<PathBuf>>,
    /// The kernel reports a failed sync once and then forgets, so later successes prove nothing.
    sync_failed: AtomicBool,
    /// While anyone else holds a clone of this, the last pieces of ballast may be used.
    last_room: Arc<()>,
}

impl LocalStorage {
    /// Uses the folder `root`, which must exist. Subfolders are made when first needed.
    pub fn new(root: &Path) -> Self {
        Self {
            disk: Arc::new(RealDisk),
            root: root.to_owned(),
            writable: true,
            durable_folders: Mutex::default(),
            sync_failed: AtomicBool::new(false),
            last_room: Arc::default(),
        }
    }

    /// Like [`new`](Self::new), but refuses to create or remove.
    pub fn read_only(root: &Path) -> Self {
        Self { writable: false, ..Self::new(root) }
    }

    /// Uses `disk` in place of the real one.
    #[doc(hidden)]
    pub fn on(self, disk: Arc<dyn Disk>) -> Self {
        Self { disk, ..self }
    }

    /// The room that is kept on its disk.
    pub(crate) fn reserve(&self, environment: Arc<dyn Environment>) -> Reserve {
        Reserve::new(environment, self.disk.clone(), &self.root, Arc::downgrade(&self.last_room))
    }

    /// Takes over from a writer that may have been killed. The caller must hold the lock,
    /// since this deletes unfinished files.
    ///
    /// The last keys or log entry of that writer may be visible but not durable, and nothing may
    /// build on them until they are. If they cannot be synced, every write fails.
    pub fn take_over(&self) -> io::Result<()> {
        self.check_writable()?;
        self.sync_keys_and_log().inspect_err(|_| self.sync_failed.store(true, Ordering::SeqCst))?;
        for folder in KIND_FOLDERS.map(|folder| self.root.join(folder)) {
            for entry in self.disk.list(&folder)? {
                let name = entry?.name;
                if name.starts_with(TEMPORARY_PREFIX) {
                    if_present(self.disk.remove_file(&folder.join(name)))?;
                }
            }
        }
        Ok(())
    }

    fn sync_keys_and_log(&self) -> io::Result<()> {
        let mut folders = Vec::new();
        for &kind in ObjectKind::ALL.iter().filter(|&&kind| is_key(kind) || is_log(kind)) {
            let layout = Layout::of(kind);
            let newest = layout.shards(&*self.disk, &self.root)?.first().copied();
            folders.extend(newest.map(|shard| layout.shard_path(&self.root, shard)));
        }
        folders.dedup();
        folders.iter().try_for_each(|folder| self.sync_if_present(folder))
    }

    fn check_writable(&self) -> io::Result<()> {
        let refusal = if !self.writable {
            io::Error::new(ErrorKind::ReadOnlyFilesystem, "the store was opened read-only")
        } else if self.sync_failed.load(Ordering::SeqCst) {
            io::Error::other("an earlier sync failed: check the disk, then open the store again")
        } else {
            return Ok(());
        };
        Err(refusal).at(&self.root)
    }

    /// Succeeds only if this sync and all before it did.
    fn sync(&self, folder: &dyn OpenFolder) -> io::Result<()> {
        folder.sync().inspect_err(|_| self.sync_failed.store(true, Ordering::SeqCst))?;
        self.check_writable()
    }

    fn sync_if_present(&self, folder: &Path) -> io::Result<()> {
        if_present(self.disk.open_folder(folder))?.map_or(Ok(()), |folder| self.sync(&*folder))
    }

    /// Makes a folder durable.
    fn prepare(&self, parent: &Path, folder: &Path) -> io::Result<()> {
        if self.durable_folders.lock().contains(folder) {
            return Ok(());
        }
        let parent = self.disk.open_folder(parent)?;
        match self.disk.create_folder(folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => self.sync(&*parent).inspect_err(|_| _ = self.disk.remove_folder(folder))?,
        }
        self.durable_folders.lock().insert(folder.to_owned());
        Ok(())
    }

    /// Writes and syncs an object's bytes under a temporary name, and opens the folder that it
    /// belongs in, so that nothing but the sync itself can fail once it has its name.
    fn stage(&self, name: ObjectName, pieces: &[&[u8]]) -> io::Result<Staged> {
        match self.stage_once(name, pieces) {
            // A folder has been lost since it was made.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.durable_folders.lock().clear();
                self.stage_once(name, pieces)
            }
            staged => staged,
        }
    }

    fn stage_once(&self, name: ObjectName, pieces: &[&[u8]]) -> io::Result<Staged> {
        self.check_writable()?;
        let kind_folder = self.root.join(Layout::of(name.kind).folder);
        let folder = folder_of(&self.root, name);
        self.prepare(&self.root, &kind_folder)?;
        self.prepare(&kind_folder, &folder)?;
        // It is made outside the shards, so that cleaning up never has to list millions of files.
        let mut temporary = self.disk.create_temporary(&kind_folder)?;
        // Small pieces are gathered into one write; large ones go straight through.
        let mut writer = BufWriter::with_capacity(32 << 10, &mut temporary);
        pieces.iter().try_for_each(|piece| writer.write_all(piece))?;
        writer.flush()?;
        drop(writer);
        temporary.sync()?;
        Ok((temporary, self.disk.open_folder(&folder)?))
    }

    fn create_once(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let (temporary, folder) = self.stage(name, pieces)?;
        let path = path_of(&self.root, name);
        let named = temporary.rename_new(&path);
        // Whatever the rename said, the name may be there now, and callers build on what they see.
        if let Err(error) = self.sync(&*folder) {
            // The name may never become durable, and the next writer could not tell. So it is
            // removed.
            if named.is_ok() {
                self.disk.remove_file(&path).ok();
            }
            return Err(error.into());
        }
        named.map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => Error::AlreadyExists,
            _ => error.into(),
        })
    }
}

fn is_key(kind: ObjectKind) -> bool {
    matches!(kind.original(), ObjectKind::KeyHeader | ObjectKind::SealedKeys)
}

fn is_log(kind: ObjectKind) -> bool {
    kind.original() == ObjectKind::LogEntry
}

impl Storage for LocalStorage {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let make_room = || {
            // A log entry counts as soon as its first file exists. So its spare may take the last
            // ballast, or an entry that is in force would be reported as failed.
            let is_spare = name.kind != name.kind.original();
            let may_take_last = is_spare || Arc::strong_count(&self.last_room) > 1;
            (is_key(name.kind) || is_log(name.kind))
                && release_ballast(&*self.disk, &self.root, may_take_last)
        };
        loop {
            match self.create_once(name, pieces) {
                Err(Error::DiskFull(_)) if make_room() => {}
                created => return created,
            }
        }
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let (temporary, folder) = self.stage(name, pieces)?;
        let named = temporary.rename_over(&path_of(&self.root, name));
        Ok(self.sync(&*folder).and(named)?)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let path = path_of(&self.root, name);
        if_present(self.disk.read(&path, offset, length))?.ok_or(Error::NotFound)
    }

    fn will_read(&self, name: ObjectName, offset: u64, length: usize) {
        self.disk.will_read(&path_of(&self.root, name), offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        if_present(self.disk.length(&path_of(&self.root, name)))?.ok_or(Error::NotFound)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let layout = Layout::of(kind);
        let mut greatest = BinaryHeap::new();
        for shard in layout.shards(&*self.disk, &self.root)? {
            if greatest.len() >= limit {
                break;
            }
            if below.is_some_and(|below| shard > layout.shard_of(below)) {
                continue;
            }
            let folder = layout.shard_path(&self.root, shard);
            for entry in self.disk.list(&folder)? {
                let id = layout.parse_file(&entry?.name).filter(|id| layout.shard_of(*id) == shard);
                greatest.extend(id.filter(|id| below.is_none_or(|below| *id < below)).map(Reverse));
                if greatest.len() > limit {
                    greatest.pop();
                }
            }
        }
        Ok(greatest.into_sorted_vec().into_iter().map(|Reverse(id)| id).collect())
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.check_writable()?;
        if_present(self.disk.remove_file(&path_of(&self.root, name)))?;
        if is_key(name.kind) {
            self.sync_if_present(&folder_of(&self.root, name))?;
        }
        Ok(())
    }

    fn settle(&self, kind: ObjectKind) -> Result<(), Error> {
        let layout = Layout::of(kind);
        let shards = layout.shards(&*self.disk, &self.root)?.into_iter().flatten();
        let shards = shards.map(|shard| layout.shard_path(&self.root, Some(shard)));
        for folder in shards.chain([self.root.join(layout.folder), self.root.clone()]) {
            if let Some(folder) = if_present(self.disk.open_folder(&folder))? {
                if self.writable { self.sync(&*folder) } else { folder.sync() }?;
            }
        }
        Ok(())
    }
}
