//! The newest state of a store that this client has seen, which exposes a rollback.

use std::{
    fs, io,
    io::Write,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use sealstore_authority::{Digest, KeyHeader, StoreId};

#[derive(Clone, Default, PartialEq)]
struct Seen {
    header: Option<(u64, Digest)>,
    witness: Bytes,
}

pub(crate) struct Memory {
    folder: Option<PathBuf>,
    /// Copies of a store at different places have histories of their own.
    place: String,
    start_afresh: bool,
    state: Mutex<(Option<StoreId>, Seen)>,
}

impl Memory {
    pub(crate) fn new(folder: Option<PathBuf>, place: String, start_afresh: bool) -> Self {
        Self { folder, place, start_afresh, state: Mutex::default() }
    }

    /// Records `header`, or returns false if it does not continue what was seen before.
    pub(crate) fn advance_to(&self, header: &KeyHeader) -> bool {
        let mut state = self.lock();
        if state.0.is_some_and(|store| store != header.store()) {
            return false;
        }
        if state.0.replace(header.store()).is_none() && !self.start_afresh {
            state.1 = self.file(header.store()).and_then(|file| read(&file)).unwrap_or_default();
        }
        let serial = header.body().serial;
        if state
            .1
            .header
            .is_some_and(|(seen, owners)| serial < seen || !header.owners().continues(&owners))
        {
            return false;
        }
        let newest = Some((serial, header.owners().digest()));
        if state.1.header != newest {
            state.1.header = newest;
            self.save(&state);
        }
        true
    }

    pub(crate) fn witness(&self) -> Bytes {
        self.lock().1.witness.clone()
    }

    pub(crate) fn record_witness(&self, witness: &[u8]) {
        let mut state = self.lock();
        state.1.witness = Bytes::copy_from_slice(witness);
        self.save(&state);
    }

    fn save(&self, (store, seen): &(Option<StoreId>, Seen)) {
        if let Some(file) = store.and_then(|store| self.file(store))
            && let Err(error) = write(&file, seen)
        {
            tracing::warn!(
                "cannot write {file:?} ({error}), so a rollback of the store would go unnoticed"
            );
        }
    }

    pub(crate) fn forget(&self) {
        self.lock().1 = Seen::default();
    }

    fn file(&self, store: StoreId) -> Option<PathBuf> {
        let name = Digest::of(&[store.as_bytes(), self.place.as_bytes()]);
        Some(self.folder.as_ref()?.join(format!("{name:.32}")))
    }

    fn lock(&self) -> MutexGuard<'_, (Option<StoreId>, Seen)> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn read(file: &Path) -> Option<Seen> {
    let text = fs::read_to_string(file).ok()?;
    let mut words = text.split_whitespace();
    let header = Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?));
    Some(Seen { header, witness: hex::decode(words.next().unwrap_or_default()).ok()?.into() })
}

fn write(file: &Path, seen: &Seen) -> io::Result<()> {
    let (Some(folder), Some((serial, owners))) = (file.parent(), seen.header) else {
        return Ok(());
    };
    fs::create_dir_all(folder)?;
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    new.write_all(format!("{serial} {owners} {}\n", hex::encode(&seen.witness)).as_bytes())?;
    new.persist(file)?;
    Ok(())
}
