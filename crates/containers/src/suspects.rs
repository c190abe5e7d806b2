//! Remembers where damage was met, until a repair has dealt with it.
//!
//! Whoever meets damage may be a reader in another process, which cannot append to the log. So each
//! suspect is an empty file, which anyone can make beside the writer.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use sealstore_proto::{internal as wire, limits::MAX_SUSPECTS};

use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage, environment::FileSystem, outline, replica,
    storage::LocalStorage,
};

/// Something that a repair has to look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Suspect {
    /// A log entry or the key header.
    Records,
    /// More containers than are noted one by one.
    Everything,
    /// Lost chunks may be back.
    Healable,
    /// The log was longer once.
    LostEnd,
    Container(ObjectId),
}

impl Suspect {
    /// These take the first ids, which a container's random one never is.
    const SPECIAL: [Self; 4] = [Self::Records, Self::Everything, Self::Healable, Self::LostEnd];

    fn name(self) -> ObjectName {
        let id = match self {
            Self::Records => ObjectId(0),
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

    pub(crate) fn from_wire(all: &wire::Suspects) -> impl Iterator<Item = Self> {
        let special = Self::SPECIAL.into_iter().zip([
            all.records,
            all.everything,
            all.healable,
            all.lost_end,
        ]);
        let special = special.filter_map(|(suspect, is_meant)| is_meant.then_some(suspect));
        special.chain(outline::ids(&all.containers).map(Self::Container))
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
    /// Likewise, and the log or the key header is among it. Until then a crash would leave a store
    /// that only its owner can open.
    LogRepair,
}

/// The suspects of one store.
pub(crate) struct Suspects {
    /// It can be written even where the store was opened for reading.
    storage: Arc<dyn Storage>,
    /// A folder outside the store, for when that is full or cannot be written.
    spare: Option<(Arc<dyn FileSystem>, PathBuf)>,
    /// Held while notes are written or listed, which may wait for a network.
    state: Mutex<State>,
    /// What `state` amounts to, for those who must not wait.
    wanted: Mutex<Wanted>,
}

#[derive(Default)]
struct State {
    /// As last listed, with what this process has changed since.
    noted: BTreeSet<Suspect>,
    /// Those whose files could not be made. They last as long as this process.
    unsaved: BTreeSet<Suspect>,
    /// Those whose files could not be removed, which must not ask for one repair after another.
    dismissed: BTreeSet<Suspect>,
}

impl Suspects {
    pub(crate) fn new(storage: Arc<dyn Storage>) -> Self {
        Self { storage, spare: None, state: Mutex::default(), wanted: Mutex::new(Wanted::Nothing) }
    }

    /// Only a writer takes the spare notes in, since a reader could never dismiss them.
    pub(crate) fn use_spare(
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
        self.spare = Some((files, folder));
    }

    /// Returns whether the note is in the store.
    pub(crate) fn note(&self, suspect: Suspect) -> bool {
        let mut state = self.state.lock();
        let is_one_too_many = matches!(suspect, Suspect::Container(_))
            && state.noted.len() >= MAX_SUSPECTS
            && !state.noted.contains(&suspect);
        let suspect = if is_one_too_many { Suspect::Everything } else { suspect };
        state.dismissed.remove(&suspect);
        if !state.noted.insert(suspect) {
            return !state.unsaved.contains(&suspect);
        }
        self.sum_up(&state);
        let saved = self.save(suspect).inspect_err(|error| {
            let spare = self.spare.as_ref().map(|(files, folder)| {
                files.create_folders(folder)?;
                create(&LocalStorage::new(folder).on(files.clone()), suspect)
            });
            if !matches!(spare, Some(Ok(()))) {
                tracing::warn!(%error, "cannot leave a note of damage in the store");
            }
            state.unsaved.insert(suspect);
        });
        saved.is_ok()
    }

    fn save(&self, suspect: Suspect) -> Result<(), Error> {
        // Nothing repairs a copy but `replicate`, so a note there would never be dismissed.
        if replica::has_ceiling(&*self.storage)? {
            return Ok(());
        }
        create(&*self.storage, suspect)
    }

    pub(crate) fn dismiss(&self, suspect: Suspect) {
        let mut state = self.state.lock();
        state.noted.remove(&suspect);
        state.unsaved.remove(&suspect);
        self.sum_up(&state);
        if let Some((files, folder)) = &self.spare {
            // If it stays, the next opening only looks at that container once more.
            LocalStorage::new(folder).on(files.clone()).remove(suspect.name()).ok();
        }
        if let Err(error) = self.storage.remove(suspect.name()) {
            tracing::warn!(%error, "cannot remove a note of damage that has been dealt with");
            state.dismissed.insert(suspect);
        }
    }

    /// Learns what other processes have noted and dismissed.
    pub(crate) fn read(&self) -> Result<(), Error> {
        let mut state = self.state.lock();
        let State { noted, unsaved, dismissed } = &mut *state;
        unsaved.retain(|&suspect| self.save(suspect).is_err());
        // A longer listing has too many containers, whichever of the special ids it leaves out.
        let most = MAX_SUSPECTS + Suspect::SPECIAL.len();
        let ids = self.storage.list(ObjectKind::Suspect, None, most + dismissed.len())?;
        *noted = ids.into_iter().map(Suspect::from_id).chain(unsaved.iter().copied()).collect();
        noted.retain(|suspect| !dismissed.contains(suspect));
        self.sum_up(&state);
        Ok(())
    }

    pub(crate) fn wanted(&self) -> Wanted {
        *self.wanted.lock()
    }

    pub(crate) fn has(&self, suspect: Suspect) -> bool {
        self.state.lock().noted.contains(&suspect)
    }

    /// Whether `suspect` is noted, and no other sign of damage is.
    pub(crate) fn has_only(&self, suspect: Suspect) -> bool {
        self.state.lock().noted.iter().filter(|&&noted| noted != Suspect::Healable).eq([&suspect])
    }

    fn sum_up(&self, State { noted, .. }: &State) {
        *self.wanted.lock() = match noted.iter().any(|&suspect| suspect != Suspect::Healable) {
            true if noted.contains(&Suspect::Records) => Wanted::LogRepair,
            true => Wanted::Repair,
            false if noted.is_empty() => Wanted::Nothing,
            false => Wanted::Healing,
        };
    }

    pub(crate) fn to_wire(&self) -> wire::Suspects {
        let mut all = wire::Suspects::default();
        for suspect in &self.state.lock().noted {
            match suspect {
                Suspect::Records => all.records = true,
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
