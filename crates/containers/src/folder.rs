//! What makes a folder a store: its marker, and its lock.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::Path,
    thread,
    time::Duration,
};

use crate::{
    Error, ObjectKind, ObjectName, OpenError, Storage,
    envelope::{HEADER_BYTES, Header},
    files::{self, AtPath, if_present},
    storage::{KIND_FOLDERS, LocalStorage},
};

const MARKER: &str = "sealstore.format";
const FORMAT: u32 = 1;
pub(crate) const INDEX_FOLDER: &str = "index";
/// What file systems and desktops put in a folder that their users think empty.
const HARMLESS: [&str; 2] = ["lost+found", ".DS_Store"];

fn marker_text(format: u32) -> String {
    let claim = format!("sealstore format {format}");
    format!("{claim} {:08x}\n", crc32fast::hash(claim.as_bytes()))
}

/// The format that a marker states, unless it is damaged.
fn read_marker(marker: &File) -> Option<u32> {
    let mut text = String::new();
    marker.take(64).read_to_string(&mut text).ok()?;
    let format = text.split(' ').nth(2)?.parse().ok()?;
    (text == marker_text(format)).then_some(format)
}

pub(crate) fn has_sound_marker(dir: &Path) -> bool {
    File::open(dir.join(MARKER)).is_ok_and(|marker| read_marker(&marker).is_some())
}

/// Checks, without writing, that `dir` is a store that this version can open.
pub(crate) fn recognise(dir: &Path) -> Result<(), OpenError> {
    if !if_present(dir.metadata()).at(dir)?.is_some_and(|dir| dir.is_dir()) {
        return Err(OpenError::NotAStore(dir.to_owned()));
    }
    let path = dir.join(MARKER);
    let marker = if_present(File::open(&path)).at(&path)?;
    let format = marker.as_ref().and_then(read_marker).or_else(|| format_of_objects(dir));
    match format {
        Some(format) if format > FORMAT => Err(OpenError::NewerFormat(dir.to_owned())),
        None if marker.is_none() => Err(OpenError::NotAStore(dir.to_owned())),
        _ => Ok(()),
    }
}

/// Stands in for a lost marker: the newest sound envelope tells the format.
fn format_of_objects(dir: &Path) -> Option<u32> {
    let storage = LocalStorage::read_only(dir);
    let newest = |kind| {
        let ids = storage.list(kind, None, 4).unwrap_or_default();
        ids.into_iter().map(move |id| ObjectName { kind, id })
    };
    let kinds = [ObjectKind::LogEntry, ObjectKind::KeyHeader];
    kinds
        .into_iter()
        .chain(kinds.into_iter().filter_map(ObjectKind::spare))
        .flat_map(newest)
        .find_map(|file| {
            let name = ObjectName { kind: file.kind.original(), ..file };
            match storage.read(file, 0, HEADER_BYTES).and_then(|bytes| Header::parse(name, &bytes))
            {
                Ok(_) => Some(FORMAT),
                Err(Error::NewerFormat) => Some(u32::MAX),
                Err(_) => None,
            }
        })
}

/// Checks that a new store in `dir` would displace nothing. A store that never got its first
/// object is what an interrupted creation leaves, and counts as nothing.
pub(crate) fn check_vacant(dir: &Path) -> Result<(), OpenError> {
    // First, since another process may be making a store here, and makes its marker before all else.
    let names = files::entries(dir)?.map(|entry| Ok(entry?.file_name()));
    let names = names.take(16).collect::<io::Result<Vec<_>>>()?;
    let begun = match recognise(dir) {
        Ok(()) => true,
        Err(OpenError::NotAStore(_)) => false,
        Err(error) => return Err(error),
    };
    if begun {
        let storage = LocalStorage::read_only(dir);
        // The setting of the stripes is written before the first object.
        for &kind in ObjectKind::ALL.iter().filter(|kind| **kind != ObjectKind::Stripe) {
            if !storage.list(kind, None, 1).map_err(io::Error::from)?.is_empty() {
                return Err(OpenError::AlreadyAStore(dir.to_owned()));
            }
        }
    }
    let ours = |name| name == MARKER || name == INDEX_FOLDER || KIND_FOLDERS.contains(&name);
    let tolerated = |name| HARMLESS.contains(&name) || (begun && ours(name));
    if names.iter().all(|name| name.to_str().is_some_and(tolerated)) {
        Ok(())
    } else {
        Err(OpenError::NotEmpty(dir.to_owned()))
    }
}

/// Makes `dir`, an absolute path, and any missing parents, durably. It is then closed to other users,
/// who could otherwise watch the store's sizes, hold its lock, or copy it for a day when keys leak.
pub(crate) fn create_durably(dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|folder| !folder.exists()).count();
    fs::create_dir_all(dir).at(dir)?;
    // Whoever made the folder beforehand may have given it to a group on purpose.
    let closed_to = if missing == 0 { 0o007 } else { 0o077 };
    let mode = dir.metadata().at(dir)?.mode() & !closed_to;
    // Some file systems have no modes, and a shared folder may be somebody else's.
    if let Err(error) = fs::set_permissions(dir, Permissions::from_mode(mode)) {
        tracing::warn!("cannot close {dir:?} to other users ({error}), so they may copy the store");
    }
    dir.ancestors().skip(1).take(missing).try_for_each(files::sync_folder)
}

/// The right to write a store's caches. The kernel takes it back if the process dies.
pub(crate) struct Lock {
    /// Holds even if someone deletes the marker. A brief holder turns it into a shared lock, which
    /// keeps other writers out just as well, and tells them that waiting is worth it.
    folder: File,
    /// Holds between the clients of a network file system, where a folder's lock does not.
    marker: File,
}

impl Lock {
    /// Locks `dir`, and writes its marker if that is missing or damaged.
    pub(crate) fn take(dir: &Path) -> Result<Self, OpenError> {
        Self::take_as(dir, false)
    }

    /// Likewise. Those who come while a holder `is_brief` get [`OpenError::Busy`].
    pub(crate) fn take_as(dir: &Path, is_brief: bool) -> Result<Self, OpenError> {
        let in_use = || OpenError::InUse(dir.to_owned());
        let folder = File::open(dir).at(dir)?;
        lock_folder(&folder, dir, is_brief)?;
        let path = dir.join(MARKER);
        let lock = Self { folder, marker: open_marker(&path)? };
        match lock_soon(|| lock.marker.try_lock()) {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(in_use()),
            Err(TryLockError::Error(error)) => Err(error).at(&path)?,
        }
        match read_marker(&lock.marker) {
            Some(format) if format > FORMAT => return Err(OpenError::NewerFormat(dir.to_owned())),
            Some(_) => {}
            None => lock.write_marker().at(&path)?,
        }
        Ok(lock)
    }

    /// Writes the marker again. If its file was deleted or replaced, the lock moves to the new one.
    pub(crate) fn mend_marker(&mut self, dir: &Path) -> io::Result<()> {
        let path = dir.join(MARKER);
        let marker = open_marker(&path)?;
        if marker.try_lock().is_ok() {
            self.marker = marker;
        }
        self.write_marker().at(&path)
    }

    /// In place, since the lock is on this file. A torn marker is only a damaged one.
    fn write_marker(&self) -> io::Result<()> {
        let text = marker_text(FORMAT);
        // Or the file system would first read the old block, which may be the bad one.
        self.marker.set_len(0)?;
        self.marker.write_all_at(text.as_bytes(), 0)?;
        self.marker.sync_all()?;
        self.folder.sync_all()
    }
}

fn open_marker(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path).at(path)
}

/// Some file systems cannot lock a folder. That is no error, since the marker is locked too.
fn lock_folder(folder: &File, dir: &Path, is_brief: bool) -> Result<(), OpenError> {
    let is_taken = |outcome| matches!(outcome, Err(TryLockError::WouldBlock));
    // A brief holder has the exclusive lock too for a moment, so one look proves nothing.
    for _ in 0..3 {
        if !is_taken(lock_soon(|| folder.try_lock())) {
            return match is_brief && is_taken(folder.try_lock_shared()) {
                true => Err(OpenError::Busy(dir.to_owned())),
                false => Ok(()),
            };
        }
        if folder.try_lock_shared().is_ok() {
            folder.unlock().at(dir)?;
            return Err(OpenError::Busy(dir.to_owned()));
        }
    }
    Err(OpenError::InUse(dir.to_owned()))
}

/// Tries for half a second, since a killed process keeps its locks until its last write ends.
pub(crate) fn lock_soon(
    try_lock: impl Fn() -> Result<(), TryLockError>,
) -> Result<(), TryLockError> {
    for _ in 0..50 {
        match try_lock() {
            Err(TryLockError::WouldBlock) => thread::sleep(Duration::from_millis(10)),
            outcome => return outcome,
        }
    }
    try_lock()
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec shares the descriptors.
        let _ = self.marker.unlock();
        let _ = self.folder.unlock();
    }
}
