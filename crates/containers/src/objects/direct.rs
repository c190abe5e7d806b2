//! Lists and reads objects straight from the storage, with no cache and no healing.

use std::sync::Arc;

use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Part, Storage,
    envelope::{self, Header},
    environment::Environment,
};

#[derive(Clone)]
pub(super) struct DirectReader {
    pub(super) environment: Arc<dyn Environment>,
    pub(super) storage: Arc<dyn Storage>,
    /// How much to read before an object's length is known. Most log entries should fit in it.
    pub(super) first_read_bytes: usize,
}

impl DirectReader {
    /// Up to `limit` ids, greatest first, of the objects that have a file or a spare.
    pub(super) fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let kinds: Vec<_> = [kind].into_iter().chain(kind.spare()).collect();
        let list = |&kind: &ObjectKind| self.storage.list(kind, below, limit);
        let mut ids = self.environment.try_map(self.storage.width(), &kinds, list)?.concat();
        if kind.spare().is_some() {
            ids.sort_by(|a, b| b.cmp(a));
            ids.dedup();
            ids.truncate(limit);
        }
        Ok(ids)
    }

    pub(super) fn read_whole(&self, name: ObjectName) -> Result<Part, Error> {
        let mut read = self.storage.read(name, 0, self.first_read_bytes)?;
        let header = Header::parse(name, &read)?;
        let all = 0..header.payload_length;
        let length = header.bytes_holding(&all).end;
        if length > self.first_read_bytes {
            read = self.storage.read(name, 0, length)?;
        }
        envelope::extract(&header, &all, read)
    }
}
