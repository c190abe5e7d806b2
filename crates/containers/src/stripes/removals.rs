//! Tells a container that was removed on purpose from one that is lost.
//!
//! The host cannot read the log. So it notes each removal durably beforehand, and keeps the note
//! until no stripe names those containers.

use parking_lot::{Mutex, RwLock};

use super::{
    Striping,
    format::{self, NOTES},
};
use crate::{Error, ObjectId, ObjectKind, ObjectName, Objects};

#[derive(Default)]
pub(super) struct Removals {
    /// Shared from before a note is written until its containers are gone.
    under_way: RwLock<()>,
    /// What the disk had no room to note.
    unnoted: Mutex<Vec<ObjectId>>,
}

/// The removals that were noted at one moment.
pub(super) struct Noted {
    notes: Vec<u128>,
    /// Sorted.
    containers: Vec<ObjectId>,
}

impl Noted {
    pub(super) fn has(&self, container: ObjectId) -> bool {
        self.containers.binary_search(&container).is_ok()
    }
}

impl Objects {
    /// Notes the containers among `names`, and then calls `remove`.
    pub(crate) fn noting_removal(
        &self,
        names: &[ObjectName],
        remove: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let containers = names.iter().filter(|name| name.kind == ObjectKind::Container);
        let containers: Vec<_> = containers.map(|name| name.id).collect();
        if containers.is_empty() || self.striping()? == Striping::Off {
            return remove();
        }
        let _under_way = self.stripes.removals.under_way.read();
        self.stripes.want_survey();
        let ids: Vec<u8> = containers.iter().flat_map(|id| id.0.to_be_bytes()).collect();
        let note = || self.create(&format::object(fastrand::u128(NOTES), &[&ids], 0));
        match note() {
            Ok(()) => remove(),
            // Removing is what makes room.
            Err(Error::DiskFull(_)) => {
                self.stripes.removals.unnoted.lock().extend(containers);
                let removed = remove();
                if let Err(error) = note() {
                    tracing::warn!(%error, "cannot note a removal for the stripes");
                }
                removed
            }
            Err(error) => Err(error),
        }
    }

    /// Waits for removals that are under way, so that no container outlasts its note.
    pub(super) fn finished_removals(&self) -> Result<Noted, Error> {
        let _none_under_way = self.stripes.removals.under_way.write();
        self.noted_removals()
    }

    pub(super) fn noted_removals(&self) -> Result<Noted, Error> {
        let mut containers = self.stripes.removals.unnoted.lock().clone();
        let notes = self.ids_in(NOTES).collect::<Result<Vec<_>, _>>()?;
        for &id in &notes {
            if let Some(note) = self.load_whole(format::name(id))? {
                containers.extend(format::decode_ids(&note.payload));
            }
        }
        containers.sort_unstable();
        Ok(Noted { notes, containers })
    }

    /// No stripe may name any of these containers now.
    pub(super) fn drop_notes(&self, noted: &Noted) -> Result<(), Error> {
        self.stripes.removals.unnoted.lock().retain(|&id| !noted.has(id));
        noted.notes.iter().try_for_each(|&id| self.remove(format::name(id)))
    }
}
