//! The earlier snapshots that an upload copies from.
//!
//! Each is held from the moment that the upload first asks for it, so forgetting it and collecting
//! garbage take nothing away from a backup that is under way.

use alloc::{boxed::Box, collections::VecDeque};

use super::Shared;
use crate::{
    ErrorCode, Result,
    barrier::Hold,
    ids::{SnapshotId, TenantId},
    log::Shelved,
    recipe::{Cursor, Link},
    store::Store,
    suspects::Known,
};

const MAX_OPEN: usize = 16;

pub(super) struct Source {
    pub(super) id: SnapshotId,
    /// Absent for an empty snapshot.
    pub(super) cursor: Option<Cursor>,
    /// It has none of the damage that was known then. Absent if that has yet to be worked out.
    pub(super) clear_of: Option<Known>,
    /// Only a volume can be, so that one which is being served goes on taking writes.
    pub(super) is_damaged: bool,
}

/// The latest used is first.
#[derive(Default)]
pub(super) struct Sources(VecDeque<Source>);

impl Sources {
    pub(super) fn take(&mut self, id: SnapshotId) -> Option<Source> {
        self.0.remove(self.0.iter().position(|source| source.id == id)?)
    }

    pub(super) fn put(&mut self, source: Source) {
        self.0.truncate(MAX_OPEN - 1);
        self.0.push_front(source);
    }

    /// Frees what the cursors have read, and returns the roots.
    pub(super) fn rewind(&mut self) -> impl Iterator<Item = Link> {
        self.0.iter_mut().filter_map(|source| source.cursor.as_mut()).map(|cursor| {
            *cursor = Cursor::new(cursor.root());
            cursor.root()
        })
    }
}

impl Source {
    /// Finds and holds a volume, or a snapshot that is neither forgotten nor marked as damaged.
    pub(super) fn open(
        store: &Store,
        shared: &Shared,
        tenant: TenantId,
        id: SnapshotId,
    ) -> Result<Self> {
        // With no suspects left, the marks say all that is known.
        let clear_of = Some(store.known_damage()).filter(|_| !store.suspicion().has_containers());
        let hold = |Shelved { root, snapshot, .. }| {
            root.into_iter().for_each(|root| shared.holds.add(Hold::Tree(Box::new(root))));
            Self { id, cursor: root.map(Cursor::new), clear_of, is_damaged: snapshot.damaged }
        };
        // Its commits are no edits of the shelf, so it is looked up with the log held still.
        if store.log.volume(tenant, &id.0).is_some() {
            let _writer = store.writer();
            return store.volume(tenant, &id.0).map(hold);
        }
        loop {
            let edits = store.log.shelf(tenant).edits;
            let found = store.find_source(tenant, &id.0)?.ok_or(ErrorCode::SnapshotNotFound)?;
            // The scan ran without the writer, so it counts only if nothing was edited since.
            let _writer = store.writer();
            if store.log.shelf(tenant).edits == edits {
                return Ok(hold(found));
            }
        }
    }
}
