//! A storage that refuses every change.

use std::sync::Arc;

use super::Storage;
use crate::{Error, ObjectId, ObjectKind, ObjectName};

const REFUSAL: Result<(), Error> = Err(Error::BadRequest("the store was opened read-only"));

pub(crate) struct ReadOnly(pub(crate) Arc<dyn Storage>);

impl Storage for ReadOnly {
    fn create(&self, _: ObjectName, _: &[&[u8]]) -> Result<(), Error> {
        REFUSAL
    }

    fn replace(&self, _: ObjectName, _: &[&[u8]]) -> Result<(), Error> {
        REFUSAL
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.0.read(name, offset, length)
    }

    fn will_read(&self, name: ObjectName, offset: u64, length: usize) {
        self.0.will_read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.0.size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.0.list(kind, below, limit)
    }

    fn remove(&self, _: ObjectName) -> Result<(), Error> {
        REFUSAL
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        self.0.total_size(kind)
    }

    fn width(&self) -> usize {
        self.0.width()
    }
}
