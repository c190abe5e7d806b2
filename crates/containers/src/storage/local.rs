//! Objects as files in a folder.

use std::{
    collections::{HashMap, HashSet},
    io::{self, BufWriter, ErrorKind, Write},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use parking_lot::{Mutex, RwLock};

use super::{
    KIND_FOLDERS, Storage,
    layout::Layout,
    listing::{greatest_ids, is_fanned_out},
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
    /// Whether each kind is fanned out, as far as that is known. Once it is, it stays so.
    fanned_out: Mutex<HashMap<ObjectKind, bool>>,
    /// Each write of a kind that can be fanned out holds this for reading.
    writing: RwLock<()>,
    created_in_few_folders: AtomicU64,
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
            fanned_out: Mutex::default(),
            writing: RwLock::default(),
            created_in_few_folders: AtomicU64::new(0),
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

    /// How many files this has created that fanning out would move.
    pub(crate) fn created_in_few_folders(&self) -> u64 {
        self.created_in_few_folders.load(Ordering::Relaxed)
    }

    pub(super) fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// Whether a kind is fanned out. Unless it is known to be, this looks at the disk.
    pub(super) fn finds_fanned_out(&self, kind: ObjectKind) -> io::Result<bool> {
        let found = self.known_fanned_out(kind) == Some(true)
            || is_fanned_out(&*self.disk, &self.root, kind)?;
        Ok(*self.fanned_out.lock().entry(kind).and_modify(|known| *known |= found).or_insert(found))
    }

    /// Once this has returned, no file of the kind is written to the 16 folders any more.
    pub(super) fn begin_fanning_out(&self, kind: ObjectKind) {
        let _alone = self.stop_writes();
        self.fanned_out.lock().insert(kind, true);
    }

    /// Waits for the containers and stripes that are being written, and holds back the next.
    pub(super) fn stop_writes(&self) -> impl Sized {
        self.writing.write()
    }

    /// Only a writer fans a store out, so one look at the disk is enough for it.
    fn is_fanned_out(&self, kind: ObjectKind) -> io::Result<bool> {
        self.known_fanned_out(kind).map_or_else(|| self.finds_fanned_out(kind), Ok)
    }

    fn known_fanned_out(&self, kind: ObjectKind) -> Option<bool> {
        self.fanned_out.lock().get(&kind).copied()
    }

    /// Calls `write` with the layout of a new file, and with the one that it may have had before.
    fn write_in<T>(
        &self,
        kind: ObjectKind,
        write: impl FnOnce(&Layout, Option<&Layout>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let flat = Layout::of(kind);
        let Some(fanned) = Layout::fanned_out(kind) else { return write(&flat, None) };
        let _writing = self.writing.read();
        if self.is_fanned_out(kind)? {
            return write(&fanned, Some(&flat));
        }
        self.created_in_few_folders.fetch_add(1, Ordering::Relaxed);
        write(&flat, None)
    }

    /// Calls `access` with each path that a file may have, until it is there.
    fn find<T>(
        &self,
        name: ObjectName,
        access: impl Fn(&Path) -> io::Result<T>,
    ) -> Result<T, Error> {
        let at = |layout: &Layout| if_present(access(&layout.path_of(&self.root, name.id)));
        let fanned = Layout::fanned_out(name.kind);
        if let Some(fanned) = &fanned
            && self.known_fanned_out(name.kind) == Some(true)
            && let Some(found) = at(fanned)?
        {
            return Ok(found);
        }
        // A file only ever moves one way, so in this order even one that is moving is found.
        if let Some(found) = at(&Layout::of(name.kind))? {
            return Ok(found);
        }
        let found = at(&fanned.ok_or(Error::NotFound)?)?.ok_or(Error::NotFound)?;
        self.fanned_out.lock().insert(name.kind, true);
        Ok(found)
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
    pub(super) fn sync(&self, folder: &dyn OpenFolder) -> io::Result<()> {
        folder.sync().inspect_err(|_| self.sync_failed.store(true, Ordering::SeqCst))?;
        self.check_writable()
    }

    pub(super) fn sync_if_present(&self, folder: &Path) -> io::Result<()> {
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

    /// Makes many folders in `parent` durable, with one sync.
    pub(super) fn prepare_all(&self, parent: &Path, folders: &[PathBuf]) -> io::Result<()> {
        self.check_writable()?;
        let (parent, mut made) = (self.disk.open_folder(parent)?, Vec::new());
        for folder in folders {
            match self.disk.create_folder(folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                created => made.extend(created.ok().map(|()| folder)),
            }
        }
        let take_back = |_: &_| made.iter().for_each(|new| _ = self.disk.remove_folder(new));
        self.sync(&*parent).inspect_err(take_back)?;
        self.durable_folders.lock().extend(folders.iter().cloned());
        Ok(())
    }

    /// Writes and syncs an object's bytes under a temporary name, and opens the folder that it
    /// belongs in, so that nothing but the sync itself can fail once it has its name.
    fn stage(&self, layout: &Layout, id: ObjectId, pieces: &[&[u8]]) -> io::Result<Staged> {
        match self.stage_once(layout, id, pieces) {
            // A folder has been lost since it was made.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.durable_folders.lock().clear();
                self.stage_once(layout, id, pieces)
            }
            staged => staged,
        }
    }

    fn stage_once(&self, layout: &Layout, id: ObjectId, pieces: &[&[u8]]) -> io::Result<Staged> {
        self.check_writable()?;
        let kind_folder = self.root.join(layout.folder);
        let folder = layout.folder_of(&self.root, id);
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

    fn create_once(&self, layout: &Layout, id: ObjectId, pieces: &[&[u8]]) -> Result<(), Error> {
        let (temporary, folder) = self.stage(layout, id, pieces)?;
        let path = layout.path_of(&self.root, id);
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
        self.write_in(name.kind, |layout, earlier| {
            if let Some(earlier) = earlier
                && if_present(self.disk.length(&earlier.path_of(&self.root, name.id)))?.is_some()
            {
                return Err(Error::AlreadyExists);
            }
            loop {
                match self.create_once(layout, name.id, pieces) {
                    Err(Error::DiskFull(_)) if make_room() => {}
                    created => return created,
                }
            }
        })
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.write_in(name.kind, |layout, earlier| {
            let (temporary, folder) = self.stage(layout, name.id, pieces)?;
            let named = temporary.rename_over(&layout.path_of(&self.root, name.id));
            self.sync(&*folder).and(named)?;
            if let Some(earlier) = earlier {
                if_present(self.disk.remove_file(&earlier.path_of(&self.root, name.id)))?;
                self.sync_if_present(&earlier.folder_of(&self.root, name.id))?;
            }
            Ok(())
        })
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.find(name, |path| self.disk.read(path, offset, length))
    }

    fn will_read(&self, name: ObjectName, offset: u64, length: usize) {
        let is_fanned_out = self.known_fanned_out(name.kind) == Some(true);
        let layout = Layout::fanned_out(name.kind).filter(|_| is_fanned_out);
        let path = layout.unwrap_or(Layout::of(name.kind)).path_of(&self.root, name.id);
        self.disk.will_read(&path, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.find(name, |path| self.disk.length(path))
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let (disk, root, flat) = (&*self.disk, &*self.root, Layout::of(kind));
        let shards = match self.is_fanned_out(kind)? {
            true => flat.possible_shards().collect(),
            false => flat.shards(disk, root)?,
        };
        let mut ids = greatest_ids(disk, root, &flat, shards, below, limit)?;
        // These folders are looked for only now, so that they show whatever has moved meanwhile.
        if let Some(fanned) = Layout::fanned_out(kind)
            && self.finds_fanned_out(kind)?
        {
            ids.extend(greatest_ids(disk, root, &fanned, fanned.possible_shards(), below, limit)?);
            ids.sort_by(|one, other| other.cmp(one));
            ids.dedup();
            ids.truncate(limit);
        }
        Ok(ids)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.check_writable()?;
        // In this order a file that is moving cannot keep its new name.
        let flat = Layout::of(name.kind);
        if_present(self.disk.remove_file(&flat.path_of(&self.root, name.id)))?;
        if let Some(fanned) = Layout::fanned_out(name.kind)
            && self.is_fanned_out(name.kind)?
        {
            if_present(self.disk.remove_file(&fanned.path_of(&self.root, name.id)))?;
        }
        if is_key(name.kind) {
            self.sync_if_present(&flat.folder_of(&self.root, name.id))?;
        }
        Ok(())
    }

    fn settle(&self, kind: ObjectKind) -> Result<(), Error> {
        let mut folders = Vec::new();
        for layout in [Layout::of(kind)].into_iter().chain(Layout::fanned_out(kind)) {
            let shards = layout.shards(&*self.disk, &self.root)?.into_iter().flatten();
            folders.extend(shards.map(|shard| layout.shard_path(&self.root, Some(shard))));
        }
        folders.extend([self.root.join(Layout::of(kind).folder), self.root.clone()]);
        for folder in folders {
            if let Some(folder) = if_present(self.disk.open_folder(&folder))? {
                if self.writable { self.sync(&*folder) } else { folder.sync() }?;
            }
        }
        Ok(())
    }
}
