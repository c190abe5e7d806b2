//! Tells a container that was removed on purpose from one that is lost.
//!
//! The host cannot read the log. So it notes each removal durably beforehand, and keeps the note
//! until no stripe names those containers. Their files stay until then too, if there is room, since
//! the other members of their stripes may need them.

use parking_lot::{Mutex, RwLock};

use super::{
    Striping,
    format::{self, NOTES},
};
use crate::{Error, ObjectId, ObjectKind, ObjectName, Objects};

#[derive(Default)]
pub(super) struct Removals {
    /// Shared from before a note is written until it is complete.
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
    /// Removes objects. With stripes, a container is only noted, and goes once they have
    /// been made anew without it.
    pub fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        let remove = || self.remove_many(names);
        let containers = names.iter().filter(|name| name.kind == ObjectKind::Container);
        let containers: Vec<_> = containers.map(|name| name.id).collect();
        if containers.is_empty() || self.striping()? == Striping::Off {
            return remove();
        }
        let _under_way = self.stripes.removals.under_way.read();
        self.stripes.want_survey();
        let ids: Vec<u8> = containers.iter().flat_map(|id| id.0.to_be_bytes()).collect();
        let note =
            || self.create(&format::object(self.environment.generator().u128(NOTES), &[&ids], 0));
        match note() {
            Ok(()) => {
                let mut others = names.iter().filter(|name| name.kind != ObjectKind::Container);
                others.try_for_each(|&name| self.remove_files(name))
            }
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

    /// Waits for removals that are under way, so that none is half noted.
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

    /// Deletes the files of all noted containers, whatever that leaves of their stripes.
    pub(crate) fn force_removals(&self) -> Result<(), Error> {
        self.delete_noted(&self.noted_removals()?, |_| true)
    }

    pub(super) fn delete_noted(
        &self,
        noted: &Noted,
        is_free: impl Fn(&ObjectId) -> bool,
    ) -> Result<(), Error> {
        let mut free = noted.containers.iter().filter(|id| is_free(id));
        free.try_for_each(|&id| self.remove_files(format::container(id)))
    }

    /// No stripe may name any of these containers now.
    pub(super) fn drop_notes(&self, noted: &Noted) -> Result<(), Error> {
        self.stripes.removals.unnoted.lock().retain(|&id| !noted.has(id));
        noted.notes.iter().try_for_each(|&id| self.remove(format::name(id)))
    }
}
