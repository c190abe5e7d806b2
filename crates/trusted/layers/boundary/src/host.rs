//! The OCalls, typed. Replies are checked for shape here, and for truth by whoever asked.

use alloc::{boxed::Box, sync::Arc, vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::report_data;
use sealstore_format::{ErrorCode, ObjectId, Result, SegmentId, require};
use sealstore_proto::{
    internal::{
        self, Attest, Attested, CountTable, HostFailure, Inspection, NewObject, ObjectKind,
        ObjectName, ObjectRead, Part, host_reply::Reply, host_request::Call,
    },
    v1::Claims,
};
use spin::{Mutex, MutexGuard};
use zeroize::Zeroizing;

use crate::platform::{Platform, SealingKey};

const SPINS_BEFORE_PAUSE: usize = 200;

#[derive(Clone)]
pub struct Host {
    platform: Arc<dyn Platform>,
    machine_key: Arc<Zeroizing<Vec<u8>>>,
    /// Present while leakage is measured.
    #[cfg(feature = "probe")]
    pub probe: Option<crate::probe::Listener>,
}

pub fn object_name(kind: ObjectKind, id: ObjectId) -> ObjectName {
    ObjectName { kind: kind.into(), id: id.into() }
}

impl Host {
    pub fn new(platform: Box<dyn Platform>) -> Self {
        Self {
            platform: platform.into(),
            machine_key: Arc::default(),
            #[cfg(feature = "probe")]
            probe: None,
        }
    }

    /// Has every sealing key depend on `key` too. The host knows it, so that adds nothing to an
    /// enclave's, but it keeps the simulator's from being public.
    pub fn with_machine_key(self, key: &[u8]) -> Self {
        Self { machine_key: Arc::new(key.to_vec().into()), ..self }
    }

    /// As [`Platform::sealing_key`]. The secret goes through HKDF before any use.
    pub fn sealing_key(&self, request: Option<&[u8]>) -> Result<SealingKey> {
        let key = self.platform.sealing_key(request).map_err(|_| ErrorCode::Internal)?;
        Ok(SealingKey { secret: [&key.secret[..], &self.machine_key].concat().into(), ..key })
    }

    /// Fills `bytes` with randomness that the host cannot predict.
    pub fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        self.platform.fill_random(bytes).map_err(|_| ErrorCode::Internal)
    }

    pub fn random<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill_random(&mut bytes).map(|()| bytes)
    }

    /// Answers a client's challenge with `claims`, which get its nonce.
    pub fn attest(&self, request: Attest, claims: Claims) -> Result<Attested> {
        require(request.nonce.len() == 32, ErrorCode::BadRequest)?;
        self.report(&request.target, Claims { nonce: request.nonce, ..claims }.encode_to_vec())
    }

    /// Has the processor vouch for encoded `claims`.
    pub fn report(&self, target: &[u8], claims: Vec<u8>) -> Result<Attested> {
        let report = self.platform.report(target, &report_data(&claims));
        let report = report.map_err(|_| ErrorCode::Internal)?;
        Ok(Attested { claims: claims.into(), report: report.into(), gate_version: None })
    }

    /// Takes a lock that may be held for long. An enclave cannot sleep, so the host does it.
    pub fn wait_for<'a, T>(&self, lock: &'a Mutex<T>) -> MutexGuard<'a, T> {
        loop {
            for _ in 0..SPINS_BEFORE_PAUSE {
                if let Some(guard) = lock.try_lock() {
                    return guard;
                }
                core::hint::spin_loop();
            }
            self.pause();
        }
    }

    pub fn pause(&self) {
        self.call(Call::Pause(internal::Pause {})).ok();
    }

    pub fn halt(&self) {
        self.call(Call::Halt(internal::Halt {})).ok();
    }

    /// Stores objects durably. A name that is taken gives [`ErrorCode::Conflict`].
    pub fn create(&self, objects: Vec<NewObject>) -> Result<()> {
        self.command(Call::Create(internal::CreateObjects { objects }))
    }

    pub fn remove(&self, kind: ObjectKind, ids: impl IntoIterator<Item = ObjectId>) -> Result<()> {
        let names = ids.into_iter().map(|id| object_name(kind, id)).collect();
        self.command(Call::Remove(internal::RemoveObjects { names }))
    }

    pub fn read(&self, reads: Vec<ObjectRead>) -> Result<Vec<Part>> {
        let count = reads.len();
        match self.call(Call::Read(internal::ReadObjects { reads }))? {
            Reply::Parts(found) if found.parts.len() == count => Ok(found.parts),
            _ => Err(ErrorCode::Damaged),
        }
    }

    pub fn read_whole(&self, kind: ObjectKind, id: ObjectId) -> Result<Part> {
        let read = ObjectRead { name: Some(object_name(kind, id)), range: None };
        self.read(vec![read])?.pop().ok_or(ErrorCode::Damaged)
    }

    /// What the host says are the greatest ids of a kind, greatest first.
    pub fn newest(&self, kind: ObjectKind, limit: u32) -> Result<Vec<ObjectId>> {
        self.list(kind, None, limit)
    }

    /// The next page of a listing, which moves `below` down. It ends whatever the host says.
    pub fn next_listed(
        &self,
        kind: ObjectKind,
        below: &mut Option<ObjectId>,
        limit: u32,
    ) -> Result<Option<Vec<ObjectId>>> {
        let mut ids = self.list(kind, *below, limit)?;
        ids.retain(|&id| below.is_none_or(|below| id < below));
        *below = ids.iter().copied().min().or(*below);
        Ok((!ids.is_empty()).then_some(ids))
    }

    fn list(&self, kind: ObjectKind, below: Option<ObjectId>, limit: u32) -> Result<Vec<ObjectId>> {
        let below = below.map(Into::into).unwrap_or_default();
        match self.call(Call::List(internal::ListObjects { kind: kind.into(), limit, below }))? {
            Reply::Ids(found) => {
                found.ids.iter().take(limit as usize).map(TryInto::try_into).collect()
            }
            _ => Err(ErrorCode::Damaged),
        }
    }

    /// For each tag, the container that the host's index says last recorded it.
    pub fn find_tags(&self, tags: Vec<u64>) -> Result<Vec<Option<ObjectId>>> {
        let count = tags.len();
        if count == 0 {
            return Ok(Vec::new());
        }

        let Reply::Hits(found) = self.call(Call::FindTags(internal::FindTags { tags }))? else {
            return Err(ErrorCode::Damaged);
        };
        require(found.hits.len() == count, ErrorCode::Damaged)?;
        let container =
            |&hit: &u32| found.containers.get(hit.checked_sub(1)? as usize)?.try_into().ok();
        Ok(found.hits.iter().map(container).collect())
    }

    /// The tail of each container; an empty part for one that the host cannot read.
    pub fn read_tables(&self, ids: &[ObjectId]) -> Result<Vec<Part>> {
        let containers = ids.iter().map(|&id| id.into()).collect();
        match self.call(Call::ReadTables(internal::ReadTables { containers }))? {
            Reply::Parts(found) if found.parts.len() == ids.len() => Ok(found.parts),
            _ => Err(ErrorCode::Damaged),
        }
    }

    pub fn read_directory(&self, ids: &[SegmentId]) -> Result<internal::Directory> {
        let segments = ids.iter().map(|&id| id.into()).collect();
        match self.call(Call::ReadDirectory(internal::ReadDirectory { segments }))? {
            Reply::Directory(found) if found.records.len() == ids.len() => Ok(found),
            _ => Err(ErrorCode::Damaged),
        }
    }

    /// The next page of the segments that the catalog has, which moves `after` up.
    pub fn next_segments(&self, after: &mut Option<SegmentId>) -> Result<Option<Vec<SegmentId>>> {
        let call = internal::ListSegments {
            after: after.map(Into::into).unwrap_or_default(),
            limit: 4096,
        };
        let Reply::Ids(found) = self.call(Call::ListSegments(call))? else {
            return Err(ErrorCode::StorageFailed);
        };
        let mut ids: Vec<SegmentId> =
            found.ids.iter().map(TryInto::try_into).collect::<Result<_>>()?;
        ids.retain(|&id| Some(id) > *after);
        *after = ids.iter().copied().max().or(*after);
        Ok((!ids.is_empty()).then_some(ids))
    }

    pub fn write_scratch(&self, slot: u32, page: Bytes) -> Result<()> {
        self.command(Call::WriteScratch(internal::WriteScratch { slot, page }))
    }

    pub fn read_scratch(&self, slot: u32) -> Result<Bytes> {
        match self.call(Call::ReadScratch(internal::ReadScratch { slot }))? {
            Reply::Records(mut found) => found.records.pop().ok_or(ErrorCode::Damaged),
            _ => Err(ErrorCode::Damaged),
        }
    }

    pub fn read_counts(&self, table: CountTable, slots: Vec<u64>) -> Result<Vec<Bytes>> {
        let (count, table) = (slots.len(), table.into());
        match self.call(Call::ReadCounts(internal::ReadCounts { table, slots }))? {
            Reply::Records(found) if found.records.len() == count => Ok(found.records),
            _ => Err(ErrorCode::Damaged),
        }
    }

    pub fn write_counts(&self, write: internal::WriteCounts) -> Result<()> {
        self.command(Call::WriteCounts(write))
    }

    /// Has the host read all of an object's file, and if it `mends`, put right what it can.
    pub fn inspect(&self, name: ObjectName, mends: bool) -> Result<Inspection> {
        let wants_payload = matches!(name.kind(), ObjectKind::Container | ObjectKind::KeyHeader);
        self.inspection(Call::Inspect(internal::InspectObject {
            name: Some(name),
            mends,
            wants_payload,
        }))
    }

    pub fn inspect_caches(&self, mends: bool) -> Result<Inspection> {
        self.inspection(Call::InspectCaches(internal::InspectCaches { mends }))
    }

    fn inspection(&self, call: Call) -> Result<Inspection> {
        let Reply::Inspection(found) = self.call(call)? else {
            return Err(ErrorCode::StorageFailed);
        };
        Ok(found)
    }

    /// Says that all of these containers will soon be read, and the tables of those.
    pub fn prefetch(&self, whole: &[ObjectId], tables: &[ObjectId]) -> Result<()> {
        let [whole, tables] = [whole, tables].map(|ids| ids.iter().map(|&id| id.into()).collect());
        self.command(Call::Prefetch(internal::Prefetch { whole, tables }))
    }

    /// Has later reads go to the store itself, past what the host keeps of a bucket.
    pub fn forget_frames(&self) -> Result<()> {
        self.command(Call::ForgetFrames(internal::ForgetFrames {}))
    }

    /// Has the host keep a note of these, for every process that opens the store.
    pub fn note_suspects(&self, suspects: internal::Suspects) -> Result<()> {
        self.command(Call::NoteSuspects(suspects))
    }

    pub fn dismiss_suspects(&self, suspects: internal::Suspects) -> Result<()> {
        self.command(Call::DismissSuspects(suspects))
    }

    /// The host's notes.
    pub fn find_suspects(&self, call: internal::FindSuspects) -> Result<internal::Suspects> {
        match self.call(Call::FindSuspects(call))? {
            Reply::Suspects(found) => Ok(found),
            _ => Err(ErrorCode::StorageFailed),
        }
    }

    /// Whether uploads are refused for lack of room.
    pub fn is_disk_full(&self) -> bool {
        self.command(Call::CheckRoom(internal::CheckRoom {})) == Err(ErrorCode::DiskFull)
    }

    pub fn tidy(&self, changes_nothing: bool) -> Result<()> {
        self.command(Call::Tidy(internal::Tidy { changes_nothing }))
    }

    pub fn read_catalog(&self, list: Bytes, first: u64, limit: u32) -> Result<Vec<Bytes>> {
        match self.call(Call::ReadCatalog(internal::ReadCatalog { shelf: list, first, limit }))? {
            Reply::Records(found) => Ok(found.records),
            _ => Err(ErrorCode::Damaged),
        }
    }

    pub fn cursors(&self) -> Result<internal::Cursors> {
        match self.call(Call::GetCursors(internal::GetCursors {}))? {
            Reply::Cursors(cursors) => Ok(cursors),
            _ => Err(ErrorCode::Damaged),
        }
    }

    pub fn update_catalog(&self, update: internal::UpdateCatalog) -> Result<()> {
        self.command(Call::UpdateCatalog(update))
    }

    pub fn update_index(&self, update: internal::UpdateIndex) -> Result<()> {
        self.command(Call::UpdateIndex(update))
    }

    /// Makes an OCall that has no answer but that it is done.
    pub fn command(&self, call: Call) -> Result<()> {
        require(matches!(self.call(call)?, Reply::Done(_)), ErrorCode::StorageFailed)
    }

    /// Makes any OCall, and turns a failure that the host reports into an error.
    pub fn call(&self, call: Call) -> Result<Reply> {
        let request = internal::HostRequest { call: Some(call) }.encode_to_vec();
        let reply = self.platform.call_host(request).map_err(|_| ErrorCode::StorageFailed)?;
        let reply =
            internal::HostReply::decode(Bytes::from(reply)).ok().and_then(|reply| reply.reply);
        match reply.ok_or(ErrorCode::StorageFailed)? {
            Reply::Failure(failure) => Err(match HostFailure::try_from(failure) {
                Ok(HostFailure::NotFound | HostFailure::Damaged) => ErrorCode::Damaged,
                Ok(HostFailure::AlreadyExists) => ErrorCode::Conflict,
                Ok(HostFailure::DiskFull) => ErrorCode::DiskFull,
                Ok(HostFailure::NewerFormat) => ErrorCode::NewerFormat,
                _ => ErrorCode::StorageFailed,
            }),
            reply => Ok(reply),
        }
    }
}
