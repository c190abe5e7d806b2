//! Tombstones tell a container that was removed on purpose from one that is lost.
//!
//! Stripes know nothing of the log. So each removal is first recorded in a tombstone, which stays
//! until no stripe names those containers. Their files stay until then too, if there is room, since
//! the other members of their stripes may need them.

use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{
    backlog::Backlog,
    files::StripeFiles,
    format::{self, TOMBSTONES},
};
use crate::{Error, ObjectId, ObjectKind, ObjectName, objects::files::ObjectFiles};

pub(super) struct Tombstones {
    objects: Arc<ObjectFiles>,
    files: Arc<StripeFiles>,
    /// Each removal holds this for reading, so that a renewal can wait for all of them to end.
    under_way: RwLock<()>,
    /// The removed containers for whose tombstone the disk had no room.
    unrecorded: Mutex<Vec<ObjectId>>,
}

/// The containers that had been removed at one moment.
pub(super) struct Removed {
    tombstones: Vec<u128>,
    /// These are sorted.
    containers: Vec<ObjectId>,
}

impl Removed {
    pub(super) fn containers(&self) -> &[ObjectId] {
        &self.containers
    }

    pub(super) fn has(&self, container: ObjectId) -> bool {
        self.containers.binary_search(&container).is_ok()
    }
}

impl Tombstones {
    pub(super) fn new(objects: Arc<ObjectFiles>, files: Arc<StripeFiles>) -> Self {
        Self { objects, files, under_way: RwLock::default(), unrecorded: Mutex::default() }
    }

    /// Writes a tombstone for the containers among `names`, and removes the other objects.
    pub(super) fn remove_all(&self, names: &[ObjectName], backlog: &Backlog) -> Result<(), Error> {
        let (containers, others): (Vec<ObjectName>, Vec<_>) =
            names.iter().partition(|name| name.kind == ObjectKind::Container);
        let _under_way = self.under_way.read();
        backlog.note_removals();
        let ids: Vec<u8> = containers.iter().flat_map(|name| name.id.0.to_be_bytes()).collect();
        let record =
            || self.objects.create(&format::object(self.files.new_id(TOMBSTONES), &[&ids], 0));
        match record() {
            Ok(()) => others.into_iter().try_for_each(|name| self.objects.remove(name)),
            // Only deleting the files can make room for the tombstone.
            Err(Error::DiskFull(_)) => {
                self.unrecorded.lock().extend(containers.iter().map(|name| name.id));
                let removed = self.objects.remove_all(names);
                if let Err(error) = record() {
                    tracing::warn!(%error, "cannot note a removal for the stripes");
                }
                removed
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn load(&self) -> Result<Removed, Error> {
        let mut containers = self.unrecorded.lock().clone();
        let tombstones = self.files.ids_in(TOMBSTONES).collect::<Result<Vec<_>, _>>()?;
        for &id in &tombstones {
            if let Some(tombstone) = self.objects.load_whole(format::name(id))? {
                containers.extend(format::decode_ids(&tombstone.payload));
            }
        }
        containers.sort_unstable();
        Ok(Removed { tombstones, containers })
    }

    /// Like [`load`](Self::load), but first waits for removals that are under way.
    pub(super) fn load_settled(&self) -> Result<Removed, Error> {
        let _none_under_way = self.under_way.write();
        self.load()
    }

    /// Deletes the files of those removed containers that are no longer needed.
    pub(super) fn delete_containers(
        &self,
        removed: &Removed,
        is_unneeded: impl Fn(&ObjectId) -> bool,
    ) -> Result<(), Error> {
        let mut unneeded = removed.containers.iter().filter(|id| is_unneeded(id));
        unneeded.try_for_each(|&id| self.objects.remove(ObjectName::container(id)))
    }

    /// Deletes tombstones. No stripe may name any of their containers any more.
    pub(super) fn discard(&self, removed: &Removed) -> Result<(), Error> {
        self.unrecorded.lock().retain(|&id| !removed.has(id));
        removed.tombstones.iter().try_for_each(|&id| self.objects.remove(format::name(id)))
    }
}
