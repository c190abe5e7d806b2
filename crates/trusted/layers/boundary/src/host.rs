//! The OCalls, typed. Replies are checked for shape here, and for truth by whoever asked.

use alloc::{boxed::Box, sync::Arc, vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::report_data;
use sealstore_format::{ErrorCode, ObjectId, Reason, Result, SegmentId, require};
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

/// The enclave's handle on its platform and on the untrusted host.
#[derive(Clone)]
pub struct Host {
    platform: Arc<dyn Platform>,
    machine_key: Arc<Zeroizing<Vec<u8>>>,
    /// It hears which chunk is behind what the host sees, while leakage is measured.
    #[cfg(feature = "probe")]
    pub probe: crate::probe::Probe,
}

/// An object's name, as the host knows it.
pub fn object_name(kind: ObjectKind, id: ObjectId) -> ObjectName {
    ObjectName { kind: kind.into(), id: id.into() }
}

impl Host {
    /// Wraps `platform`.
    pub fn new(platform: Box<dyn Platform>) -> Self {
        Self {
            platform: platform.into(),
            machine_key: Arc::default(),
            #[cfg(feature = "probe")]
            probe: Default::default(),
        }
    }

    /// Has every sealing key depend on `key` too. The host knows it, so that adds nothing to an
    /// enclave's, but it keeps the simulator's from being public.
    pub fn with_machine_key(self, key: &[u8]) -> Self {
        Self { machine_key: Arc::new(key.to_vec().into()), ..self }
    }

    /// The platform's sealing key, joined with the machine key. It goes through HKDF before any use.
    pub fn sealing_key(&self, request: Option<&[u8]>) -> Result<SealingKey> {
        let key = self.platform.sealing_key(request).map_err(|_| ErrorCode::Internal)?;
        Ok(SealingKey { secret: [&key.secret[..], &self.machine_key].concat().into(), ..key })
    }

    /// Fills `bytes` with randomness that the host cannot predict.
    pub fn fill_random(&self, bytes: &mut [u8]) -> Result<()> {
        self.platform.fill_random(bytes).map_err(|_| ErrorCode::Internal)
    }

    /// `N` bytes that the host cannot predict.
    pub fn random<const N: usize>(&self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill_random(&mut bytes).map(|()| bytes)
    }

    /// Answers a client's challenge with `claims`, which get its nonce.
    pub fn attest(&self, request: Attest, claims: Claims) -> Result<Attested> {
        require(request.nonce.len() == 32, Reason::BadNonce)?;
        self.report(&request.target, Claims { nonce: request.nonce, ..claims }.encode_to_vec())
    }

    /// Has the processor vouch for encoded `claims`.
    pub fn report(&self, target: &[u8], claims: Vec<u8>) -> Result<Attested> {
        let report = self.platform.report(target, &report_data(&claims));
        let report = report.map_err(|_| ErrorCode::Internal)?;
        Ok(Attested { claims: claims.into(), report: report.into(), view_version: None })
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

    /// Has the host put this thread to sleep for a moment.
    pub fn pause(&self) {
        self.call(Call::Pause(internal::Pause {})).ok();
    }

    /// Tells the host that the core will append no more to the log until it is opened again.
    pub fn halt(&self) {
        self.call(Call::Halt(internal::Halt {})).ok();
    }

    /// Stores objects durably. A name that is taken gives [`ErrorCode::Conflict`].
    pub fn create(&self, objects: Vec<NewObject>) -> Result<()> {
        self.command(Call::Create(internal::CreateObjects { objects }))
    }

    /// Deletes objects of one kind.
    pub fn remove(&self, kind: ObjectKind, ids: impl IntoIterator<Item = ObjectId>) -> Result<()> {
        let names = ids.into_iter().map(|id| object_name(kind, id)).collect();
        self.command(Call::Remove(internal::RemoveObjects { names }))
    }

    /// Reads objects or ranges of them, with one part for each read.
    pub fn read(&self, reads: Vec<ObjectRead>) -> Result<Vec<Part>> {
        self.parts(reads.len(), Call::Read(internal::ReadObjects { reads }))
    }

    /// Reads all of one object.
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
        self.parts(ids.len(), Call::ReadTables(internal::ReadTables { containers }))
    }

    /// The catalog's encrypted record of each of these segments.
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

    /// Has the host keep an encrypted page that does not fit in memory, until [`Host::tidy`].
    pub fn write_scratch(&self, slot: u32, page: Bytes) -> Result<()> {
        self.command(Call::WriteScratch(internal::WriteScratch { slot, page }))
    }

    /// The page that the host says was written to `slot`.
    pub fn read_scratch(&self, slot: u32) -> Result<Bytes> {
        self.records(Call::ReadScratch(internal::ReadScratch { slot }))?
            .pop()
            .ok_or(ErrorCode::Damaged)
    }

    /// What the host says is in this range of upkeep's ledger, or with no range its root.
    pub fn read_ledger(&self, page: Option<internal::PayloadRange>) -> Result<Bytes> {
        Ok(self.records(Call::ReadLedger(internal::ReadLedger { page }))?.pop().unwrap_or_default())
    }

    /// Has the host keep an encrypted page of upkeep's ledger.
    pub fn write_ledger(&self, offset: u64, page: Bytes) -> Result<()> {
        self.command(Call::WriteLedger(internal::WriteLedger { offset, page }))
    }

    /// Has the host replace the ledger's root once its pages are durable. An empty one deletes all.
    pub fn save_ledger(&self, root: Bytes) -> Result<()> {
        self.command(Call::SaveLedger(internal::SaveLedger { root }))
    }

    /// The encrypted value in each of these slots of a table of counts, or an empty one.
    pub fn read_counts(&self, table: CountTable, slots: Vec<u64>) -> Result<Vec<Bytes>> {
        let (count, table) = (slots.len(), table.into());
        let values = self.records(Call::ReadCounts(internal::ReadCounts { table, slots }))?;
        require(values.len() == count, ErrorCode::Damaged).map(|()| values)
    }

    /// Replaces values in a table of counts.
    pub fn write_counts(&self, write: internal::WriteCounts) -> Result<()> {
        self.command(Call::WriteCounts(write))
    }

    /// Has the host read all of an object's file, and if it `repairs`, put right what it can.
    pub fn inspect(&self, kind: ObjectKind, id: ObjectId, repairs: bool) -> Result<Inspection> {
        let name = Some(object_name(kind, id));
        let wants_payload = matches!(kind, ObjectKind::Container | ObjectKind::KeyHeader);
        let call = internal::InspectObject { name, mends: repairs, wants_payload };
        self.inspection(Call::Inspect(call))
    }

    /// Has the host verify its index and catalog, and if it `repairs`, give up a damaged one.
    pub fn inspect_caches(&self, repairs: bool) -> Result<Inspection> {
        self.inspection(Call::InspectCaches(internal::InspectCaches { mends: repairs }))
    }

    /// Says which containers will soon be read whole, and of which only the tables.
    pub fn prefetch(&self, whole: &[ObjectId], tables: &[ObjectId]) -> Result<()> {
        let [whole, tables] = [whole, tables].map(|ids| ids.iter().map(|&id| id.into()).collect());
        self.command(Call::Prefetch(internal::Prefetch { whole, tables }))
    }

    /// Has later reads go to the store itself, past what the host keeps of a bucket.
    pub fn forget_frames(&self) -> Result<()> {
        self.command(Call::ForgetFrames(internal::ForgetFrames {}))
    }

    /// Has the host note what is suspected of damage, for every process that opens the store.
    pub fn note_suspects(&self, suspects: internal::Suspects) -> Result<()> {
        self.command(Call::NoteSuspects(suspects))
    }

    /// Has the host drop its notes of these suspects.
    pub fn dismiss_suspects(&self, suspects: internal::Suspects) -> Result<()> {
        self.command(Call::DismissSuspects(suspects))
    }

    /// What this process or any other has noted as suspect.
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

    /// Says that upkeep has ended, so that the host may drop scratch pages and shrink its caches.
    pub fn tidy(&self, changes_nothing: bool) -> Result<()> {
        self.command(Call::Tidy(internal::Tidy { changes_nothing }))
    }

    /// The encrypted records of one snapshot list, in order from `first` on.
    pub fn read_catalog(&self, list: Bytes, first: u64, limit: u32) -> Result<Vec<Bytes>> {
        self.records(Call::ReadCatalog(internal::ReadCatalog { list, first, limit }))
    }

    /// How far the host's catalog and index have each followed the log.
    pub fn cursors(&self) -> Result<internal::Cursors> {
        match self.call(Call::GetCursors(internal::GetCursors {}))? {
            Reply::Cursors(cursors) => Ok(cursors),
            _ => Err(ErrorCode::Damaged),
        }
    }

    /// Changes the catalog together with its cursor, atomically.
    pub fn update_catalog(&self, update: internal::UpdateCatalog) -> Result<()> {
        self.command(Call::UpdateCatalog(update))
    }

    /// Adds tags to the host's index.
    pub fn update_index(&self, update: internal::UpdateIndex) -> Result<()> {
        self.command(Call::UpdateIndex(update))
    }

    fn inspection(&self, call: Call) -> Result<Inspection> {
        let Reply::Inspection(found) = self.call(call)? else {
            return Err(ErrorCode::StorageFailed);
        };
        Ok(found)
    }

    fn parts(&self, count: usize, call: Call) -> Result<Vec<Part>> {
        match self.call(call)? {
            Reply::Parts(found) if found.parts.len() == count => Ok(found.parts),
            _ => Err(ErrorCode::Damaged),
        }
    }

    fn records(&self, call: Call) -> Result<Vec<Bytes>> {
        let Reply::Records(found) = self.call(call)? else { return Err(ErrorCode::Damaged) };
        Ok(found.records)
    }

    /// Makes an OCall that has no answer but that it is done.
    pub fn command(&self, call: Call) -> Result<()> {
        require(matches!(self.call(call)?, Reply::Done(_)), ErrorCode::StorageFailed)
    }

    /// Makes any OCall, and turns a failure that the host reports into an error.
    pub fn call(&self, call: Call) -> Result<Reply> {
        // Damage to the catalog calls for rebuilding it, and must not pass for a lost log entry.
        let is_for_catalog = matches!(
            call,
            Call::ReadDirectory(_)
                | Call::ListSegments(_)
                | Call::ReadCatalog(_)
                | Call::UpdateCatalog(_)
        );

        let reply = self.platform.call_host(call.into()).map_err(|_| ErrorCode::StorageFailed)?;
        let reply = internal::HostReply::decode(reply).ok().and_then(|reply| reply.reply);
        match reply.ok_or(ErrorCode::StorageFailed)? {
            Reply::Failure(failure) => Err(match HostFailure::try_from(failure) {
                Ok(HostFailure::Damaged) if is_for_catalog => ErrorCode::StaleCatalog,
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
