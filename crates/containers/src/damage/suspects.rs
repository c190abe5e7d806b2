//! Remembers where damage was met, until a repair has dealt with it.
//!
//! Whoever meets damage may be a reader in another process, which cannot append to the log. So each
//! suspect is noted as an empty file, which anyone can make beside the writer.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use sealstore_proto::{internal as wire, limits::MAX_SUSPECTS};

use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage, commit_marker::RestorePoints,
    environment::FileSystem, log_summary, storage::LocalStorage,
};

/// Something that a repair has to look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Suspect {
    /// A log entry or the key header.
    LogOrKeys,
    /// More containers than are noted one by one.
    Everything,
    /// Chunks that are recorded as lost may be readable again, as when a missing file is put back.
    Healable,
    /// The log has lost its last entries, or the store was rolled back.
    LostEnd,
    Container(ObjectId),
}

impl Suspect {
    /// These are noted under the first ids, which a container's random id never equals.
    const SPECIAL: [Self; 4] = [Self::LogOrKeys, Self::Everything, Self::Healable, Self::LostEnd];

    fn name(self) -> ObjectName {
        let id = match self {
            Self::LogOrKeys => ObjectId(0),
            Self::Everything => ObjectId(1),
            Self::Healable => ObjectId(2),
            Self::LostEnd => ObjectId(3),
            Self::Container(id) => id,
        };
        ObjectName { kind: ObjectKind::Suspect, id }
    }

    fn from_id(id: ObjectId) -> Self {
        Self::SPECIAL.into_iter().find(|it| it.name().id == id).unwrap_or(Self::Container(id))
    }

    pub(super) fn from_wire(all: &wire::Suspects) -> impl Iterator<Item = Self> {
        let special = Self::SPECIAL.into_iter().zip([
            all.records,
            all.everything,
            all.healable,
            all.lost_end,
        ]);
        let special = special.filter_map(|(suspect, is_meant)| is_meant.then_some(suspect));
        special.chain(log_summary::ids(&all.containers).map(Self::Container))
    }
}

/// What a store wants its trusted core to do, the least urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wanted {
    /// Nothing is suspected.
    Nothing,
    /// To see whether lost chunks are back. No backup has to wait for that.
    Healing,
    /// To deal with damage.
    Repair,
    /// To deal with damage that includes the log or the key header.
    /// Until that is done, a crash would leave a store that only its owner can open.
    LogRepair,
}

/// The suspects of one store.
pub(super) struct Suspects {
    /// This storage can be written even where the store was opened for reading.
    storage: Arc<dyn Storage>,
    /// A folder outside the store, for when that is full or cannot be written.
    fallback: Option<(Arc<dyn FileSystem>, PathBuf)>,
    /// It stays locked while notes are written or listed, which may wait for a network.
    state: Mutex<State>,
    /// A summary of `state`, for callers that must not wait for its lock.
    wanted: Mutex<Wanted>,
}

#[derive(Default)]
struct State {
    /// The suspects at the last listing, with what this process has changed since.
    noted: BTreeSet<Suspect>,
    /// Those whose files could not be made. They last as long as this process.
    unsaved: BTreeSet<Suspect>,
    /// Those whose files could not be removed. They are ignored, or each would cause endless
    /// repairs.
    dismissed: BTreeSet<Suspect>,
}

impl Suspects {
    pub(super) fn new(storage: Arc<dyn Storage>) -> Self {
        Self {
            storage,
            fallback: None,
            state: Mutex::default(),
            wanted: Mutex::new(Wanted::Nothing),
        }
    }

    /// Only a writer takes the fallback notes in, since a reader could never dismiss them.
    pub(super) fn use_fallback(
        &mut self,
        files: Arc<dyn FileSystem>,
        folder: PathBuf,
        is_writer: bool,
    ) {
        if is_writer {
            let ids = LocalStorage::read_only(&folder).on(files.clone()).list(
                ObjectKind::Suspect,
                None,
                usize::MAX,
            );
            for id in ids.into_iter().flatten() {
                self.note(Suspect::from_id(id));
            }
        }
        self.fallback = Some((files, folder));
    }

    /// Notes a suspect, and returns whether the note has been saved in the store.
    pub(super) fn note(&self, suspect: Suspect) -> bool {
        let mut state = self.state.lock();
        let is_one_too_many = matches!(suspect, Suspect::Container(_))
            && state.noted.len() >= MAX_SUSPECTS
            && !state.noted.contains(&suspect);
        let suspect = if is_one_too_many { Suspect::Everything } else { suspect };
        state.dismissed.remove(&suspect);
        if !state.noted.insert(suspect) {
            return !state.unsaved.contains(&suspect);
        }
        self.update_wanted(&state);
        let saved = self.save(suspect).inspect_err(|error| {
            let fallback = self.fallback.as_ref().map(|(files, folder)| {
                files.create_folders(folder)?;
                create(&LocalStorage::new(folder).on(files.clone()), suspect)
            });
            if !matches!(fallback, Some(Ok(()))) {
                tracing::warn!(%error, "cannot leave a note of damage in the store");
            }
            state.unsaved.insert(suspect);
        });
        saved.is_ok()
    }

    fn save(&self, suspect: Suspect) -> Result<(), Error> {
        // Nothing repairs a copy but `replicate`, so a note there would never be dismissed.
        if RestorePoints(&*self.storage).is_copy()? {
            return Ok(());
        }
        create(&*self.storage, suspect)
    }

    pub(super) fn dismiss(&self, suspect: Suspect) {
        let mut state = self.state.lock();
        state.noted.remove(&suspect);
        state.unsaved.remove(&suspect);
        self.update_wanted(&state);
        if let Some((files, folder)) = &self.fallback {
            // If this note stays, the next writer just looks at that container once more.
            LocalStorage::new(folder).on(files.clone()).remove(suspect.name()).ok();
        }
        if let Err(error) = self.storage.remove(suspect.name()) {
            tracing::warn!(%error, "cannot remove a note of damage that has been dealt with");
            state.dismissed.insert(suspect);
        }
    }

    /// Learns what other processes have noted and dismissed.
    pub(super) fn reload(&self) -> Result<(), Error> {
        let mut state = self.state.lock();
        let State { noted, unsaved, dismissed } = &mut *state;
        unsaved.retain(|&suspect| self.save(suspect).is_err());
        // There is no need to list more, since so many containers already count as `Everything`.
        let most = MAX_SUSPECTS + Suspect::SPECIAL.len();
        let ids = self.storage.list(ObjectKind::Suspect, None, most + dismissed.len())?;
        *noted = ids.into_iter().map(Suspect::from_id).chain(unsaved.iter().copied()).collect();
        noted.retain(|suspect| !dismissed.contains(suspect));
        self.update_wanted(&state);
        Ok(())
    }

    pub(super) fn wanted(&self) -> Wanted {
        *self.wanted.lock()
    }

    pub(super) fn has(&self, suspect: Suspect) -> bool {
        self.state.lock().noted.contains(&suspect)
    }

    /// Whether `suspect` is noted, and no other sign of damage is.
    pub(super) fn has_only(&self, suspect: Suspect) -> bool {
        self.state.lock().noted.iter().filter(|&&noted| noted != Suspect::Healable).eq([&suspect])
    }

    fn update_wanted(&self, State { noted, .. }: &State) {
        *self.wanted.lock() = match noted.iter().any(|&suspect| suspect != Suspect::Healable) {
            true if noted.contains(&Suspect::LogOrKeys) => Wanted::LogRepair,
            true => Wanted::Repair,
            false if noted.is_empty() => Wanted::Nothing,
            false => Wanted::Healing,
        };
    }

    pub(super) fn to_wire(&self) -> wire::Suspects {
        let mut all = wire::Suspects::default();
        for suspect in &self.state.lock().noted {
            match suspect {
                Suspect::LogOrKeys => all.records = true,
                Suspect::Healable => all.healable = true,
                Suspect::LostEnd => all.lost_end = true,
                Suspect::Container(id) if all.containers.len() < MAX_SUSPECTS => {
                    all.containers.push(id.0.to_be_bytes().to_vec().into())
                }
                Suspect::Container(_) | Suspect::Everything => all.everything = true,
            }
        }
        all
    }
}

fn create(storage: &dyn Storage, suspect: Suspect) -> Result<(), Error> {
    match storage.create(suspect.name(), &[]) {
        Err(Error::AlreadyExists) => Ok(()),
        created => created,
    }
}
