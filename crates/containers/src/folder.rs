//! What makes a folder a store: its format marker, which is the file `sealstore.format`, and its
//! lock.

use std::{
    io,
    path::{self, Path, PathBuf},
    time::Duration,
};

use crate::{
    Error, ObjectKind, ObjectName, OpenError, Storage,
    envelope::{HEADER_BYTES, Header},
    environment::{Environment, FileSystem, LockKind, OpenFile, OpenMode},
    io_errors::{AtPath, if_present},
    storage::{INDEX_FOLDER, KIND_FOLDERS, LocalStorage, has_fanned_out},
};

const MARKER: &str = "sealstore.format";
const FIRST_FORMAT: u32 = 1;
/// A store gets this format when it is fanned out. It differs in nothing else.
const FORMAT: u32 = 2;
/// What file systems and desktops put in a folder that their users think empty.
const HARMLESS: [&str; 2] = ["lost+found", ".DS_Store"];
/// The errors which mean that a folder can never be synced by this user, so trying again is
/// useless.
const CANNOT_SYNC: [io::ErrorKind; 4] = [
    io::ErrorKind::PermissionDenied,
    io::ErrorKind::InvalidInput,
    io::ErrorKind::ReadOnlyFilesystem,
    io::ErrorKind::Unsupported,
];

fn marker_text(format: u32) -> String {
    let statement = format!("sealstore format {format}");
    format!("{statement} {:08x}\n", crc32fast::hash(statement.as_bytes()))
}

/// The format that a marker states, unless it is damaged.
fn read_marker(marker: &dyn OpenFile) -> Option<u32> {
    let mut bytes = [0; 64];
    let length = marker.read_at(&mut bytes, 0).ok()?;
    let text = str::from_utf8(&bytes[..length]).ok()?;
    let format = text.split(' ').nth(2)?.parse().ok()?;
    (text == marker_text(format)).then_some(format)
}

pub(crate) fn has_sound_marker(files: &dyn FileSystem, dir: &Path) -> bool {
    files
        .open(&dir.join(MARKER), OpenMode::Read)
        .is_ok_and(|marker| read_marker(&*marker).is_some())
}

/// The absolute path of `dir`, if it is a store that this version can open. It writes nothing.
pub(crate) fn find(environment: &dyn Environment, dir: &Path) -> Result<PathBuf, OpenError> {
    let dir = path::absolute(dir).at(dir)?;
    recognise(environment, &dir).map(|()| dir)
}

/// Whether `dir` is a store, of any version.
pub(crate) fn has_store(environment: &dyn Environment, dir: &Path) -> bool {
    matches!(find(environment, dir), Ok(_) | Err(OpenError::NewerFormat(_)))
}

fn recognise(environment: &dyn Environment, dir: &Path) -> Result<(), OpenError> {
    let files = environment.files();
    if !if_present(files.metadata(dir))?.is_some_and(|dir| dir.is_folder) {
        return Err(OpenError::NotAStore(dir.to_owned()));
    }
    let path = dir.join(MARKER);
    let marker = if_present(files.open(&path, OpenMode::Read))?;
    let format =
        marker.as_deref().and_then(read_marker).or_else(|| format_of_objects(environment, dir));
    match format {
        Some(format) if format > FORMAT => Err(OpenError::NewerFormat(dir.to_owned())),
        None if marker.is_none() => Err(OpenError::NotAStore(dir.to_owned())),
        _ => Ok(()),
    }
}

/// If the marker is lost, the newest sound envelope tells the format.
fn format_of_objects(environment: &dyn Environment, dir: &Path) -> Option<u32> {
    let storage = LocalStorage::read_only(dir).on(environment.files());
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
                Ok(_) => Some(FIRST_FORMAT),
                Err(Error::NewerFormat) => Some(u32::MAX),
                Err(_) => None,
            }
        })
}

/// Checks that a new store in `dir` would displace nothing. A store that never got its first
/// object is what an interrupted creation leaves, and may be replaced.
pub(crate) fn check_vacant(environment: &dyn Environment, dir: &Path) -> Result<(), OpenError> {
    // The folder is listed first. Another process may be making a store here, and since it writes
    // the marker before all else, the marker is then found for any files that were listed.
    let names = environment.files().list(dir)?.map(|entry| Ok(entry?.name));
    let names = names.take(16).collect::<io::Result<Vec<_>>>()?;
    let begun = match recognise(environment, dir) {
        Ok(()) => true,
        Err(OpenError::NotAStore(_)) => false,
        Err(error) => return Err(error),
    };
    if begun {
        let storage = LocalStorage::read_only(dir).on(environment.files());
        // The setting of the stripes is written before the first object.
        for &kind in ObjectKind::ALL.iter().filter(|kind| **kind != ObjectKind::Stripe) {
            if !storage.list(kind, None, 1).map_err(io::Error::from)?.is_empty() {
                return Err(OpenError::AlreadyAStore(dir.to_owned()));
            }
        }
    }
    let ours = |name| name == MARKER || name == INDEX_FOLDER || KIND_FOLDERS.contains(&name);
    let tolerated = |name| HARMLESS.contains(&name) || (begun && ours(name));
    if names.iter().all(|name| tolerated(name.as_str())) {
        Ok(())
    } else {
        Err(OpenError::NotEmpty(dir.to_owned()))
    }
}

/// Makes `dir`, an absolute path, and any missing parents, durably. It is then closed to other
/// users, who could otherwise watch the store's sizes, hold its lock, or copy it for a day when
/// keys leak.
pub(crate) fn create_durably(files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
    let missing = dir.ancestors().take_while(|folder| !files.exists(folder)).count();
    files.create_folders(dir)?;
    // Whoever made the folder beforehand may have given it to a group on purpose.
    let closed_to = if missing == 0 { 0o007 } else { 0o077 };
    // Some file systems have no modes, and a shared folder may be somebody else's.
    if let Err(error) = files.remove_permissions(dir, closed_to) {
        tracing::warn!("cannot close {dir:?} to other users ({error}), so they may copy the store");
    }
    // A folder that exists may come from an attempt that was cut short, and not be durable yet.
    let mut parents = dir.ancestors().skip(1).take(missing.max(1));
    match parents.try_for_each(|parent| files.sync_folder(parent)) {
        // Its parent may be closed to this user, or on a file system that cannot be written.
        Err(error) if missing == 0 && CANNOT_SYNC.contains(&error.kind()) => Ok(()),
        // After a failed sync, a later one proves nothing. So the folders that were to be synced are
        // removed if they are empty, and the next attempt makes them anew.
        Err(error) => {
            dir.ancestors().take(missing.max(1)).try_for_each(|new| files.remove_folder(new)).ok();
            Err(error)
        }
        Ok(()) => Ok(()),
    }
}

/// The right to write to a store's folder. The kernel takes it back if the process dies.
pub(crate) struct Lock {
    /// This lock works between the clients of a network file system, where a folder's does not.
    /// It comes first so that it is released first.
    marker: Box<dyn OpenFile>,
    /// This lock stays even if someone deletes the marker. A brief writer makes it a shared lock,
    /// which keeps other writers out just as well, and tells them that it is worth waiting.
    folder: Box<dyn OpenFile>,
    /// What the marker has to say.
    format: u32,
}

impl Lock {
    /// Locks `dir`, and writes its marker if that is missing or damaged. While a writer that
    /// `is_brief` has the lock, others get [`OpenError::Busy`].
    pub(crate) fn take(
        environment: &dyn Environment,
        dir: &Path,
        is_brief: bool,
    ) -> Result<Self, OpenError> {
        let files = environment.files();
        let folder = files.open(dir, OpenMode::Read)?;
        lock_folder(environment, &*folder, dir, is_brief)?;
        let marker = files.open(&dir.join(MARKER), OpenMode::Create)?;
        let mut lock = Self { marker, folder, format: FIRST_FORMAT };
        if !lock_soon(environment, &*lock.marker, LockKind::Exclusive)? {
            return Err(OpenError::InUse(dir.to_owned()));
        }
        match read_marker(&*lock.marker) {
            Some(format) if format > FORMAT => return Err(OpenError::NewerFormat(dir.to_owned())),
            Some(format) => {
                lock.format = format;
                // The marker may have been put back from an older copy.
                if format < FORMAT && has_fanned_out(&*files, dir) {
                    lock.raise_format(&*files, dir)?;
                }
            }
            None => {
                lock.format = if has_fanned_out(&*files, dir) { FORMAT } else { FIRST_FORMAT };
                match lock.write_marker() {
                    // The objects tell the format too, and only an open store can make room.
                    Err(error)
                        if matches!(
                            error.kind(),
                            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                        ) && format_of_objects(environment, dir).is_some() =>
                    {
                        tracing::warn!(%error, "cannot write the store's damaged marker again");
                    }
                    written => written?,
                }
            }
        }
        Ok(lock)
    }

    /// Makes programs that cannot read a fanned-out store refuse this one.
    pub(crate) fn raise_format(&mut self, files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
        let is_replaced = files.metadata(&dir.join(MARKER)).ok().map(|it| it.identity)
            != Some(self.marker.metadata()?.identity);
        if is_replaced {
            self.mend_marker(files, dir)?;
        }
        if self.format < FORMAT {
            // The text keeps its length and the file is not emptied first, so this needs no room.
            self.marker.write_all_at(marker_text(FORMAT).as_bytes(), 0)?;
            self.marker.sync()?;
            self.format = FORMAT;
        }
        Ok(())
    }

    /// Writes the marker again. If its file was deleted or replaced, the lock moves to the new one.
    pub(crate) fn mend_marker(&mut self, files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
        let marker = files.open(&dir.join(MARKER), OpenMode::Create)?;
        if marker.try_lock(LockKind::Exclusive).unwrap_or(false) {
            self.marker = marker;
        }
        self.write_marker()
    }

    /// Writes the marker in place, since the lock is on this file. A torn write only damages it.
    fn write_marker(&self) -> io::Result<()> {
        // Otherwise the file system would first read the old block, which may be the bad one.
        self.marker.truncate()?;
        self.marker.write_all_at(marker_text(self.format).as_bytes(), 0)?;
        self.marker.sync()?;
        self.folder.sync()
    }
}

/// Some file systems cannot lock a folder. That is no error, since the marker is locked too.
fn lock_folder(
    environment: &dyn Environment,
    folder: &dyn OpenFile,
    dir: &Path,
    is_brief: bool,
) -> Result<(), OpenError> {
    let is_taken = |outcome| matches!(outcome, Ok(false));
    // A brief writer has the exclusive lock too for a moment, so one look proves nothing.
    for _ in 0..3 {
        if !is_taken(lock_soon(environment, folder, LockKind::Exclusive)) {
            return match is_brief && is_taken(folder.try_lock(LockKind::Shared)) {
                true => Err(OpenError::Busy(dir.to_owned())),
                false => Ok(()),
            };
        }
        if folder.try_lock(LockKind::Shared).unwrap_or(false) {
            return Err(OpenError::Busy(dir.to_owned()));
        }
    }
    Err(OpenError::InUse(dir.to_owned()))
}

/// Tries for half a second, since a killed process keeps its locks until its last write ends.
pub(crate) fn lock_soon(
    environment: &dyn Environment,
    file: &dyn OpenFile,
    kind: LockKind,
) -> io::Result<bool> {
    for _ in 0..50 {
        if file.try_lock(kind)? {
            return Ok(true);
        }
        environment.sleep(Duration::from_millis(10));
    }
    file.try_lock(kind)
}
