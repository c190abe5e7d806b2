//! Answers the trusted core: encoded requests in, encoded replies out.

mod counts;

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use bytes::Bytes;
use prost::Message;
use sealstore_proto::internal::{self as wire, HostFailure, host_reply::Reply, host_request::Call};

use crate::{
    CatalogRecord, CatalogUpdate, ContainerTags, Error, Health, NewObject, ObjectId, ObjectKind,
    ObjectName, Part, SegmentId, SegmentRecord, ShelfId, Span, Store, Striping, Tag,
    envelope::MAX_PAYLOAD_BYTES,
};

const PAUSE: Duration = Duration::from_micros(200);

/// One after another, reads as short as this would mostly wait for the disk.
const SHORT_READ_BYTES: u64 = 64 << 10;

impl Store {
    /// Answers an encoded `HostRequest` with an encoded `HostReply`.
    ///
    /// It never panics. A reply carries only a code, so the cause of a failure goes to `tracing`.
    pub fn serve(&self, request: Vec<u8>) -> Vec<u8> {
        let reply = match catch_unwind(AssertUnwindSafe(|| self.answer(request.into()))) {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => Reply::Failure(report(&error).into()),
            Err(_) => Reply::Failure(HostFailure::Io.into()),
        };
        wire::HostReply { reply: Some(reply) }.encode_to_vec()
    }

    fn answer(&self, request: Bytes) -> Result<Reply, Error> {
        if self.is_closed() {
            return Err(Error::closed());
        }
        let call = wire::HostRequest::decode(request).ok().and_then(|request| request.call);
        let done = |()| Reply::Done(wire::Done {});
        match call.ok_or(Error::BadRequest("not a known call"))? {
            Call::CheckRoom(_) => self.check_room().map(done),
            Call::Create(call) => {
                self.check_folder()?;
                self.environment
                    .try_map(self.objects().width(), &call.objects, |new| self.put(new))?;
                Ok(done(()))
            }
            Call::Read(call) => self.read(&call).map(Reply::Parts),
            Call::List(call) => {
                let below = (!call.below.is_empty()).then(|| id(&call.below)).transpose()?;
                let ids = self.objects().list(kind(call.kind)?, below, call.limit as usize)?;
                Ok(Reply::Ids(wire::ObjectIds { ids: ids.into_iter().map(id_bytes).collect() }))
            }
            Call::Remove(call) => {
                let names = convert(&call.names, |each| name(Some(each)))?;
                self.remove_objects(&names)?;
                if self.objects().striping()? != Striping::Off {
                    self.check_reserve().ok();
                }
                Ok(done(()))
            }
            Call::FindTags(call) => self.find_tags(&call).map(Reply::Hits),
            Call::ReadTables(call) => self.read_tables(&call).map(Reply::Parts),
            Call::ReadDirectory(call) => {
                let segments = convert(&call.segments, |segment| array(segment).map(SegmentId))?;
                let (cursor, records) = self.catalog()?.directory(&segments)?;
                Ok(Reply::Directory(wire::Directory { cursor, records }))
            }
            Call::ListSegments(call) => {
                let after = (!call.after.is_empty()).then(|| array(&call.after)).transpose()?;
                let ids = self.catalog()?.segments(after.map(SegmentId), call.limit as usize)?;
                Ok(Reply::Ids(wire::ObjectIds { ids }))
            }
            Call::ReadCatalog(call) => {
                let shelf = ShelfId(array(&call.shelf)?);
                let records = self.catalog()?.records(shelf, call.first, call.limit as usize)?;
                Ok(Reply::Records(wire::CatalogRecords { records }))
            }
            Call::GetCursors(_) => Ok(Reply::Cursors(wire::Cursors {
                catalog: self.catalog()?.cursor(),
                index: self.tags()?.cursor(),
            })),
            Call::UpdateCatalog(call) => self.update_catalog(call).map(done),
            Call::UpdateIndex(call) => self.update_index(&call).map(done),
            Call::WriteScratch(call) => Ok(done(self.scratch.lock().write(
                &*self.files(),
                &self.index_folder(),
                call.slot,
                &call.page,
            )?)),
            Call::ReadScratch(call) => {
                let records = vec![self.scratch.lock().read(call.slot)?.into()];
                Ok(Reply::Records(wire::CatalogRecords { records }))
            }
            Call::ReadCounts(call) => {
                Ok(Reply::Records(wire::CatalogRecords { records: self.read_counts(&call)? }))
            }
            Call::WriteCounts(call) => self.write_counts(&call).map(done),
            Call::Tidy(call) => {
                *self.scratch.lock() = Default::default();
                if call.changes_nothing {
                    return Ok(done(()));
                }
                self.reserve.iter().for_each(|reserve| reserve.fit_ballast());
                self.stripe_by_default();
                self.survey_stripes();
                let existing = || self.objects().list(ObjectKind::Container, None, usize::MAX);
                self.catalog()?.shrink()?;
                self.tags()?.prune(existing).map(done)
            }
            Call::Inspect(call) => self.inspect(&call).map(Reply::Inspection),
            Call::InspectCaches(call) => {
                let health = wire_health(self.inspect_caches(call.mends)?).into();
                Ok(Reply::Inspection(wire::Inspection { health, ..Default::default() }))
            }
            Call::Prefetch(call) => {
                for (containers, span) in [(&call.whole, Span::Whole), (&call.tables, Span::Tail)] {
                    for container in convert(containers, id)? {
                        self.objects().prefetch(container, span);
                    }
                }
                Ok(done(()))
            }
            Call::NoteSuspects(call) => {
                self.check_folder()?;
                self.note_suspects(&call);
                Ok(done(()))
            }
            Call::DismissSuspects(call) => self.dismiss_suspects(&call).map(done),
            Call::FindSuspects(call) => self.find_suspects(call).map(Reply::Suspects),
            Call::KeepSealed(_) | Call::ReadSealed(_) => {
                Err(Error::BadRequest("only a key server does that"))
            }
            Call::ForgetFrames(_) => {
                self.objects().forget_frames();
                Ok(done(()))
            }
            Call::Halt(_) => {
                self.fence().into_iter().for_each(|fence| fence.give_up());
                Ok(done(()))
            }
            Call::Pause(_) => {
                self.environment.sleep(PAUSE);
                Ok(done(()))
            }
        }
    }

    fn put(&self, object: &wire::NewObject) -> Result<(), Error> {
        if object.spares_reserve {
            self.check_reserve()?;
        }
        let payload: Vec<&[u8]> = object.payload.iter().map(|piece| &piece[..]).collect();
        let name = name(object.name.as_ref())?;
        let created = self.create_object(&NewObject {
            name,
            key_generation: object.key_generation,
            salt: array(&object.salt)?,
            payload: &payload,
            tail: object.tail_length,
        });
        created.map(|()| self.note_written(name))
    }

    fn read(&self, call: &wire::ReadObjects) -> Result<wire::Parts, Error> {
        let room = AtomicUsize::new(MAX_PAYLOAD_BYTES);
        let span = |read: &wire::ObjectRead| {
            read.range
                .map_or(Span::Whole, |it| Span::Range { offset: it.offset, length: it.length })
        };
        let is_short =
            |read: &&wire::ObjectRead| read.range.is_some_and(|it| it.length < SHORT_READ_BYTES);
        for read in call.reads.iter().skip(1).filter(is_short) {
            self.objects().will_read(name(read.name.as_ref())?, span(read));
        }
        let parts = self.environment.try_map(self.objects().width(), &call.reads, |read| {
            self.part(name(read.name.as_ref())?, span(read), &room)
        })?;
        Ok(wire::Parts { parts })
    }

    fn read_tables(&self, call: &wire::ReadTables) -> Result<wire::Parts, Error> {
        let room = AtomicUsize::new(MAX_PAYLOAD_BYTES);
        let parts =
            self.environment.try_map(self.objects().width(), &call.containers, |container| {
                let name = ObjectName { kind: ObjectKind::Container, id: id(container)? };
                match self.part(name, Span::Tail, &room) {
                    Err(Error::NotFound | Error::Damaged(_)) => Ok(wire::Part::default()),
                    part => part,
                }
            })?;
        Ok(wire::Parts { parts })
    }

    /// Reads a part, and takes its size from the `room` left in the reply.
    fn part(&self, name: ObjectName, span: Span, room: &AtomicUsize) -> Result<wire::Part, Error> {
        let part = self.objects().read(name, span)?;
        if name.kind == ObjectKind::Container {
            self.container_bytes_read.fetch_add(part.payload.len() as u64, Ordering::Relaxed);
        }
        let take = |room: usize| room.checked_sub(part.payload.len());
        let left = room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        left.map_err(|_| Error::BadRequest("the reply would be over 1 GiB"))?;
        Ok(wire_part(name, part))
    }

    fn inspect(&self, call: &wire::InspectObject) -> Result<wire::Inspection, Error> {
        let name = name(call.name.as_ref())?;
        let mut found = self.objects().inspect(name, call.mends)?;
        if let Some(part) = found.part.as_mut().filter(|_| !call.wants_payload) {
            part.payload.clear();
        }
        Ok(wire::Inspection {
            health: wire_health(found.health).into(),
            part: found.part.map(|part| wire_part(name, part)),
            tail_length: found.tail_length,
            bytes_read: found.bytes_read,
        })
    }

    fn find_tags(&self, call: &wire::FindTags) -> Result<wire::TagHits, Error> {
        let mut containers = Vec::new();
        let mut places = HashMap::new();
        // With stripes, reading a container that is gone looks for its stripe. The index has many
        // such, so they are kept from the core.
        let has_stripes = self.objects().striping()? != Striping::Off;
        let is_gone = |id| {
            let name = ObjectName { kind: ObjectKind::Container, id };
            matches!(self.objects().file_size(name), Ok(None))
        };
        let mut place_of = |container: ObjectId| {
            *places.entry(container).or_insert_with(|| {
                if has_stripes && is_gone(container) {
                    return 0;
                }
                containers.push(id_bytes(container));
                containers.len() as u32
            })
        };
        let found = self.tags()?.find(&tags(&call.tags));
        let hits = found.into_iter().map(|hit| hit.map_or(0, &mut place_of)).collect();
        Ok(wire::TagHits { containers, hits })
    }

    fn update_catalog(&self, call: wire::UpdateCatalog) -> Result<(), Error> {
        let records = convert(&call.records, |record| {
            let shelf = ShelfId(array(&record.shelf)?);
            let wire::CatalogRecord { place, is_first, .. } = *record;
            Ok(CatalogRecord { shelf, place, record: record.record.clone(), is_first })
        })?;
        let segments = convert(&call.segments, |each| {
            let segment = SegmentId(array(&each.segment)?);
            Ok(SegmentRecord { segment, record: each.record.clone() })
        })?;
        let catalog = self.catalog()?;
        catalog.update(&CatalogUpdate { clear: call.clear, cursor: call.cursor, records, segments })
    }

    fn update_index(&self, call: &wire::UpdateIndex) -> Result<(), Error> {
        let containers = convert(&call.containers, |each| {
            Ok(ContainerTags { container: id(&each.container)?, tags: tags(&each.tags) })
        })?;
        let index = self.tags()?;
        if call.clear {
            index.clear()?;
        }
        index.add(&containers, &call.cursor)
    }
}

/// Logs an error that the core cannot expect, and gives its code.
fn report(error: &Error) -> HostFailure {
    let failure = match error {
        Error::NotFound => return HostFailure::NotFound,
        Error::AlreadyExists => return HostFailure::AlreadyExists,
        // Logged where it was found, with the name of what is damaged.
        Error::Damaged(_) => return HostFailure::Damaged,
        Error::DiskFull(_) => HostFailure::DiskFull,
        Error::BadRequest(_) => HostFailure::BadRequest,
        Error::NewerFormat => HostFailure::NewerFormat,
        Error::Io(_) | Error::Fenced => HostFailure::Io,
    };
    tracing::error!(%error, "a storage call failed");
    failure
}

fn wire_part(name: ObjectName, part: Part) -> wire::Part {
    wire::Part {
        id: id_bytes(name.id),
        key_generation: part.key_generation,
        salt: Bytes::copy_from_slice(&part.salt),
        payload: part.payload,
    }
}

fn wire_health(health: Health) -> wire::Health {
    match health {
        Health::Sound => wire::Health::Sound,
        Health::Mendable => wire::Health::Mendable,
        Health::Mended => wire::Health::Mended,
        Health::Damaged => wire::Health::Damaged,
        Health::Missing => wire::Health::Missing,
    }
}

fn convert<T, U>(items: &[T], each: impl FnMut(&T) -> Result<U, Error>) -> Result<Vec<U>, Error> {
    items.iter().map(each).collect()
}

fn array<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Error> {
    bytes.try_into().map_err(|_| Error::BadRequest("an id or a salt has the wrong length"))
}

fn id(bytes: &Bytes) -> Result<ObjectId, Error> {
    array(bytes).map(|bytes| ObjectId(u128::from_be_bytes(bytes)))
}

fn id_bytes(id: ObjectId) -> Bytes {
    Bytes::copy_from_slice(&id.0.to_be_bytes())
}

fn kind(number: i32) -> Result<ObjectKind, Error> {
    ObjectKind::from_number(number).ok_or(Error::BadRequest("not a known kind of object"))
}

fn name(name: Option<&wire::ObjectName>) -> Result<ObjectName, Error> {
    let name = name.ok_or(Error::BadRequest("an object has no name"))?;
    Ok(ObjectName { kind: kind(name.kind)?, id: id(&name.id)? })
}

fn tags(hashes: &[u64]) -> Vec<Tag> {
    hashes.iter().copied().map(Tag::new).collect()
}
