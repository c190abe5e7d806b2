//! Objects as files in a folder.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashSet},
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use tempfile::TempPath;

use super::{
    KIND_FOLDERS, Storage,
    layout::{Layout, folder_of, parse_shard, path_of},
    publish::{TEMPORARY_PREFIX, publish, write_temporary},
};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName,
    files::{self, AtPath, if_present},
};

/// Keeps each object in a file.
///
/// No file stays open between calls, so a deleted or replaced file is noticed at once.
#[derive(Debug)]
pub struct LocalStorage {
    root: PathBuf,
    writable: bool,
    /// Folders whose own names are known to be durable. That a folder exists does not show it:
    /// its maker may be a thread yet to sync, or a process that was killed.
    durable_folders: Mutex<HashSet<PathBuf>>,
    /// The kernel reports a failed sync once and then forgets, so later successes prove nothing.
    sync_failed: AtomicBool,
}

impl LocalStorage {
    /// Uses the folder `root`, which must exist. Subfolders are made when first needed.
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.to_owned(),
            writable: true,
            durable_folders: Mutex::default(),
            sync_failed: AtomicBool::new(false),
        }
    }

    /// Like [`new`](Self::new), but refuses to create or remove.
    pub fn read_only(root: &Path) -> Self {
        Self { writable: false, ..Self::new(root) }
    }

    /// Deletes what interrupted writes left. A write under way elsewhere would fail.
    pub fn remove_unfinished(&self) -> io::Result<()> {
        self.check_writable()?;
        KIND_FOLDERS.iter().try_for_each(|folder| {
            let unfinished = |name: &str| name.starts_with(TEMPORARY_PREFIX);
            files::remove_matching(&self.root.join(folder), unfinished)
        })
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

    fn sync_folder(&self, folder: &Path) -> io::Result<()> {
        self.note_sync(File::open(folder).at(folder)?.sync_all().at(folder))
    }

    /// Succeeds only if this sync and all before it did.
    fn note_sync(&self, synced: io::Result<()>) -> io::Result<()> {
        synced.inspect_err(|_| self.sync_failed.store(true, Ordering::SeqCst))?;
        self.check_writable()
    }

    /// Makes a folder durable. Says whether this was its first use.
    fn prepare(&self, parent: &Path, folder: &Path) -> io::Result<bool> {
        if self.durable_folders.lock().contains(folder) {
            return Ok(false);
        }
        match fs::create_dir(folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error).at(folder),
            _ => self.sync_folder(parent)?,
        }
        Ok(self.durable_folders.lock().insert(folder.to_owned()))
    }

    /// A killed writer may have left its last log entry visible but not durable. Syncing the next
    /// entry covers it, unless the two are in different folders.
    fn sync_previous_shard(&self, name: ObjectName) -> io::Result<()> {
        let id = ObjectId(name.id.0.saturating_sub(1));
        let previous = folder_of(&self.root, ObjectName { id, ..name });
        if previous != folder_of(&self.root, name) {
            if_present(self.sync_folder(&previous))?;
        }
        Ok(())
    }

    /// Writes an object's bytes under a temporary name. Gives the folder that it belongs in too.
    fn stage(&self, name: ObjectName, pieces: &[&[u8]]) -> io::Result<(TempPath, PathBuf)> {
        self.check_writable()?;
        let kind_folder = self.root.join(Layout::of(name.kind).folder);
        let folder = folder_of(&self.root, name);
        self.prepare(&self.root, &kind_folder)?;
        if self.prepare(&kind_folder, &folder)? && name.kind.original() == ObjectKind::LogEntry {
            self.sync_previous_shard(name)?;
        }
        // Outside the shards, so that cleaning up never lists millions of files.
        Ok((write_temporary(&kind_folder, pieces)?, folder))
    }

    /// The subfolders of a kind, greatest first.
    fn shards(&self, layout: &Layout) -> io::Result<Vec<Option<u128>>> {
        if !layout.is_sharded() {
            return Ok(vec![None]);
        }
        let mut shards = Vec::new();
        for entry in files::entries(&self.root.join(layout.folder))? {
            let entry = entry?;
            let shard = entry.file_name().to_str().and_then(parse_shard);
            if shard.is_some() && !entry.file_type().is_ok_and(|kind| kind.is_file()) {
                shards.push(shard);
            }
        }
        shards.sort_unstable_by_key(|shard| Reverse(*shard));
        Ok(shards)
    }
}

impl Storage for LocalStorage {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let (temporary, folder) = self.stage(name, pieces)?;
        publish(temporary, &folder, &path_of(&self.root, name))?;
        Ok(self.sync_folder(&folder)?)
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let (temporary, folder) = self.stage(name, pieces)?;
        let path = path_of(&self.root, name);
        temporary.persist(&path).map_err(|refusal| refusal.error).at(&path)?;
        Ok(self.sync_folder(&folder)?)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let path = path_of(&self.root, name);
        let file = if_present(File::open(&path)).at(&path)?.ok_or(Error::NotFound)?;
        let available = file.metadata().at(&path)?.len().saturating_sub(offset);
        let mut bytes = vec![0; available.min(length as u64) as usize];
        file.read_exact_at(&mut bytes, offset).at(&path)?;
        Ok(bytes)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        let path = path_of(&self.root, name);
        Ok(if_present(path.metadata()).at(&path)?.ok_or(Error::NotFound)?.len())
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let layout = Layout::of(kind);
        let mut greatest = BinaryHeap::new();
        for shard in self.shards(&layout)? {
            if greatest.len() >= limit {
                break;
            }
            if below.is_some_and(|below| shard > layout.shard_of(below)) {
                continue;
            }
            for entry in files::entries(&layout.shard_path(&self.root, shard))? {
                let id = entry?.file_name().to_str().and_then(|name| layout.parse_file(name));
                let id = id.filter(|id| layout.shard_of(*id) == shard);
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
        let is_key = matches!(name.kind.original(), ObjectKind::KeyHeader | ObjectKind::SealedKeys);
        if files::remove_file(&path_of(&self.root, name))? && is_key {
            self.sync_folder(&folder_of(&self.root, name))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_failed_sync_nothing_is_acknowledged() {
        let root = tempfile::tempdir().unwrap();
        let storage = LocalStorage::new(root.path());
        let name = |id| ObjectName { kind: ObjectKind::LogEntry, id: ObjectId(id) };
        storage.create(name(1), &[b"kept"]).unwrap();
        storage.note_sync(Err(io::Error::other("the disk failed"))).unwrap_err();
        storage.note_sync(Ok(())).unwrap_err();
        assert!(matches!(storage.create(name(2), &[b"lost"]), Err(Error::Io(_))));
        assert_eq!(storage.read(name(1), 0, 9).unwrap(), b"kept");
    }
}
