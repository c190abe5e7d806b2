//! The newest state of a store that this client has seen, which exposes a rollback.
//!
//! Witnesses are opaque, so the newer of two cannot be told. Each is kept until a session that
//! presented it has been given another, which then vouches for it. On disk each is a file, so
//! processes that run side by side need no lock.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use sealstore_authority::{Digest, KeyHeader, StoreId};
use sealstore_proto::limits::MAX_WITNESSES;

const HEADER_FILE: &str = "header";
const PROVER_FILE: &str = "prover";

#[derive(Clone, Copy, PartialEq)]
struct SeenHeader {
    serial: u64,
    digest: Digest,
    owners: Digest,
}

#[derive(Default)]
struct Seen {
    store: Option<StoreId>,
    header: Option<SeenHeader>,
    witnesses: BTreeSet<Bytes>,
    prover: Option<String>,
}

pub(crate) struct Memory {
    folder: Option<PathBuf>,
    /// Copies of a store at different places have histories of their own.
    place: String,
    start_afresh: bool,
    seen: Mutex<Seen>,
}

impl Memory {
    pub(crate) fn new(folder: Option<PathBuf>, place: String, start_afresh: bool) -> Self {
        Self { folder, place, start_afresh, seen: Mutex::default() }
    }

    /// Records `header`, or returns false if it does not continue what was seen before.
    pub(crate) fn advance_to(&self, header: &KeyHeader) -> bool {
        let mut seen = self.lock();
        if seen.store.is_none() {
            seen.store = Some(header.store());
            match self.folder(&seen) {
                Some(folder) if self.start_afresh => drop(fs::remove_dir_all(folder)),
                Some(folder) => seen.witnesses = read_witnesses(&folder),
                None => {}
            }
        }
        let stored = self.folder(&seen).and_then(|folder| read_header(&folder));
        let new = SeenHeader {
            serial: header.body().serial,
            digest: header.digest(),
            owners: header.owners().digest(),
        };
        let continues = |old: &SeenHeader| {
            *old == new || (old.serial < new.serial && header.owners().continues(&old.owners))
        };
        if !seen.header.iter().chain(&stored).all(continues) {
            return false;
        }
        seen.header = Some(new);
        if stored != seen.header {
            self.save(
                &seen,
                HEADER_FILE,
                &format!("{} {} {}\n", new.serial, new.digest, new.owners),
            );
        }
        true
    }

    /// What the next session should present.
    pub(crate) fn witnesses(&self) -> Vec<Bytes> {
        self.lock().witnesses.iter().take(MAX_WITNESSES).cloned().collect()
    }

    /// Keeps `witness` in the place of those that its session has vouched for.
    pub(crate) fn replace(&self, vouched_for: &[Bytes], witness: &Bytes) {
        let mut seen = self.lock();
        seen.witnesses.insert(witness.clone());
        let folder = self.save(&seen, &file_name(witness), &hex::encode(witness));
        for old in vouched_for {
            seen.witnesses.remove(old);
            folder.iter().for_each(|folder| drop(fs::remove_file(folder.join(file_name(old)))));
        }
    }

    /// Records whether the store at this place is client-encrypted, or returns false if it was and
    /// is not. An owner's key pins no store, so a host could put another of that owner's there.
    pub(crate) fn keeps_mode(&self, is_client_encrypted: bool) -> bool {
        let Some(folder) = &self.folder else { return true };
        let name = format!("client-encrypted-{:.32}", Digest::of(&[self.place.as_bytes()]));
        match (folder.join(&name).exists(), is_client_encrypted) {
            (false, true) => drop(write(folder, &name, "")),
            (true, false) if self.start_afresh => drop(fs::remove_file(folder.join(name))),
            (true, false) => return false,
            _ => {}
        }
        true
    }

    /// What a proof enclave was given when it was attested.
    pub(crate) fn prover(&self) -> Option<String> {
        let seen = self.lock();
        seen.prover
            .clone()
            .or_else(|| fs::read_to_string(self.folder(&seen)?.join(PROVER_FILE)).ok())
    }

    pub(crate) fn set_prover(&self, text: String) {
        let mut seen = self.lock();
        self.save(&seen, PROVER_FILE, &text);
        seen.prover = Some(text);
    }

    pub(crate) fn forget(&self) {
        let mut seen = self.lock();
        self.folder(&seen).map(fs::remove_dir_all);
        *seen = Seen { store: seen.store, ..Seen::default() };
    }

    /// Returns the folder if the file is now in it.
    fn save(&self, seen: &Seen, name: &str, text: &str) -> Option<PathBuf> {
        let folder = self.folder(seen)?;
        let warn = |error: &_| {
            tracing::warn!(
                "cannot write to {folder:?} ({error}), so a rollback of the store would go unnoticed"
            )
        };
        write(&folder, name, text).inspect_err(warn).ok()?;
        Some(folder)
    }

    fn folder(&self, seen: &Seen) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(folder_name(seen.store?.as_bytes(), &self.place)))
    }

    fn lock(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether `folder` remembers a store at `place`. That takes the store's id, which is the digest
/// of its first owners. So a store is found only while its owner keys have not changed.
#[cfg(feature = "embedded")]
pub(crate) fn has_place(folder: &Path, place: &str) -> bool {
    fs::read_dir(folder).into_iter().flatten().flatten().any(|store| {
        read_header(&store.path()).is_some_and(|header| {
            store.file_name() == *folder_name(header.owners.as_bytes(), place)
        })
    })
}

fn folder_name(store: &[u8], place: &str) -> String {
    format!("{:.32}", Digest::of(&[store, place.as_bytes()]))
}

fn file_name(witness: &[u8]) -> String {
    format!("witness-{:.16}", Digest::of(&[witness]))
}

fn read_header(folder: &Path) -> Option<SeenHeader> {
    let text = fs::read_to_string(folder.join(HEADER_FILE)).ok()?;
    let mut words = text.split_whitespace();
    Some(SeenHeader {
        serial: words.next()?.parse().ok()?,
        digest: words.next()?.parse().ok()?,
        owners: words.next()?.parse().ok()?,
    })
}

/// A file that a crash has spoiled does not match its name, and raises no false alarm.
fn read_witnesses(folder: &Path) -> BTreeSet<Bytes> {
    let read = |file: fs::DirEntry| {
        let witness = hex::decode(fs::read(file.path()).ok()?).ok()?;
        (file.file_name() == *file_name(&witness)).then(|| witness.into())
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(read).collect()
}

fn write(folder: &Path, name: &str, text: &str) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(text.as_bytes())?;
    new.persist(folder.join(name))?;
    Ok(())
}
