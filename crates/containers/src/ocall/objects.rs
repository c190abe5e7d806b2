//! Answers the calls that create, read, list and remove objects.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use sealstore_proto::internal as proto;

use super::{newest_entry::NewestEntry, wire};
use crate::{
    Error, NewObject, ObjectKind, ObjectName, Objects, Span, Striping, access::Access,
    bucket_writer::BucketWriter, damage::DamageTracker, envelope::MAX_PAYLOAD_BYTES,
    free_space::FreeSpace, pins::Pins,
};

/// Reads shorter than this are announced to the disk together. One after another, they would spend
/// most of their time waiting for it.
const SHORT_READ_BYTES: u64 = 64 << 10;

pub(crate) struct ObjectCalls {
    pub(crate) access: Arc<Access>,
    pub(crate) objects: Arc<Objects>,
    pub(crate) bucket_writer: Option<Arc<BucketWriter>>,
    pub(crate) free_space: Arc<FreeSpace>,
    pub(crate) pins: Arc<Pins>,
    pub(crate) damage: Arc<DamageTracker>,
    pub(crate) container_bytes_read: AtomicU64,
    pub(crate) newest_entry: NewestEntry,
}

impl ObjectCalls {
    pub(super) fn create(&self, call: &proto::CreateObjects) -> Result<(), Error> {
        self.access.check_folder()?;
        self.map(&call.objects, |object| self.create_one(object)).map(drop)
    }

    pub(super) fn read(&self, call: &proto::ReadObjects) -> Result<proto::Parts, Error> {
        let room = AtomicUsize::new(MAX_PAYLOAD_BYTES);
        let span = |read: &proto::ObjectRead| {
            read.range
                .map_or(Span::Whole, |it| Span::Range { offset: it.offset, length: it.length })
        };
        let is_short =
            |read: &&proto::ObjectRead| read.range.is_some_and(|it| it.length < SHORT_READ_BYTES);
        for read in call.reads.iter().skip(1).filter(is_short) {
            self.objects.reader().will_read(wire::name(read.name.as_ref())?, span(read));
        }
        let parts = self.map(&call.reads, |read| {
            self.read_one(wire::name(read.name.as_ref())?, span(read), &room)
        })?;
        Ok(proto::Parts { parts })
    }

    /// A table that is lost is returned as an empty part, so that it does not fail the others.
    pub(super) fn read_tables(&self, call: &proto::ReadTables) -> Result<proto::Parts, Error> {
        let room = AtomicUsize::new(MAX_PAYLOAD_BYTES);
        let parts = self.map(&call.containers, |container| {
            match self.read_one(ObjectName::container(wire::id(container)?), Span::Tail, &room) {
                Err(Error::NotFound | Error::Damaged(_)) => Ok(proto::Part::default()),
                part => part,
            }
        })?;
        Ok(proto::Parts { parts })
    }

    pub(super) fn list(&self, call: &proto::ListObjects) -> Result<proto::ObjectIds, Error> {
        let below = (!call.below.is_empty()).then(|| wire::id(&call.below)).transpose()?;
        let follows_folder = !self.access.is_writer && !self.access.is_bucket;
        let ids = match (wire::kind(call.kind)?, below, call.limit) {
            (ObjectKind::LogEntry, None, 1) if follows_folder => {
                self.newest_entry.list(&self.objects)?
            }
            (kind, below, limit) => self.objects.list(kind, below, limit as usize)?,
        };
        Ok(proto::ObjectIds { ids: ids.into_iter().map(wire::id_bytes).collect() })
    }

    pub(super) fn remove(&self, call: &proto::RemoveObjects) -> Result<(), Error> {
        self.pins.remove_objects(&wire::convert(&call.names, |name| wire::name(Some(name)))?)?;
        // With stripes the files are still there. If the disk is nearly full, this deletes them.
        if self.objects.striping()? != Striping::Off {
            self.free_space.admit().ok();
        }
        Ok(())
    }

    pub(super) fn inspect(&self, call: &proto::InspectObject) -> Result<proto::Inspection, Error> {
        let name = wire::name(call.name.as_ref())?;
        let mut found = self.objects.inspect(name, call.mends)?;
        if let Some(part) = found.part.as_mut().filter(|_| !call.wants_payload) {
            part.payload.clear();
        }
        Ok(proto::Inspection {
            health: wire::health(found.health).into(),
            part: found.part.map(|part| wire::part(name, part)),
            tail_length: found.tail_length,
            bytes_read: found.bytes_read,
        })
    }

    pub(super) fn prefetch(&self, call: &proto::Prefetch) -> Result<(), Error> {
        for (containers, span) in [(&call.whole, Span::Whole), (&call.tables, Span::Tail)] {
            let containers = wire::convert(containers, wire::id)?;
            if let Some(remote) = self.objects.reader().remote() {
                containers.into_iter().for_each(|container| remote.prefetch(container, span));
            }
        }
        Ok(())
    }

    pub(super) fn forget_frames(&self) {
        if let Some(remote) = self.objects.reader().remote() {
            remote.forget_frames();
        }
    }

    /// Handles the items of one call, as many at a time as suits the storage.
    fn map<T: Sync, U: Send>(
        &self,
        items: &[T],
        each: impl Fn(&T) -> Result<U, Error> + Sync,
    ) -> Result<Vec<U>, Error> {
        self.access.environment.try_map(self.objects.width(), items, each)
    }

    fn create_one(&self, object: &proto::NewObject) -> Result<(), Error> {
        if object.leaves_reserve {
            self.free_space.admit()?;
        }
        let payload: Vec<&[u8]> = object.payload.iter().map(|piece| &piece[..]).collect();
        let object = NewObject {
            name: wire::name(object.name.as_ref())?,
            key_generation: object.key_generation,
            salt: wire::array(&object.salt)?,
            payload: &payload,
            tail: object.tail_length,
        };
        match &self.bucket_writer {
            Some(writer) => writer.create(&object)?,
            None => self.objects.create(&object)?,
        }
        self.damage.note_written(object.name);
        Ok(())
    }

    /// Reads a part, and takes its size from the `room` left in the reply.
    fn read_one(
        &self,
        name: ObjectName,
        span: Span,
        room: &AtomicUsize,
    ) -> Result<proto::Part, Error> {
        let part = self.objects.read(name, span)?;
        if name.kind == ObjectKind::Container {
            self.container_bytes_read.fetch_add(part.payload.len() as u64, Relaxed);
        }
        let left = room.fetch_update(Relaxed, Relaxed, |room| room.checked_sub(part.payload.len()));
        left.map_err(|_| Error::BadRequest("the reply would be over 1 GiB"))?;
        Ok(wire::part(name, part))
    }
}
