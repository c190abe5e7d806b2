//! Keeps a bucket to one writer.
//!
//! A writer takes, renews and releases the lease by creating the next numbered record with a
//! conditional put. To **confirm** the lease, it lists the newest record and finds its own. A
//! writer that fails to confirm is **fenced**, and never writes again. Clocks only decide when
//! another writer takes over, so safety does not depend on them. `docs/internals/buckets.md` gives the argument.

mod acquire;
mod record;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

pub(crate) use self::acquire::Applicant;
use self::record::LeaseRecord;
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    environment::{Environment, Task},
};

const RENEWALS_PER_LEASE: u32 = 3;
const RECORDS_REMOVED_AT_ONCE: usize = 100;

/// The lease of a bucket. As a [`Storage`], it is that bucket with every write guarded by the
/// lease.
pub(crate) struct Lease {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    /// The random id that tells this writer's records from any other's.
    writer: u128,
    /// What the next record will say. It stays locked while a record is created.
    record: Mutex<LeaseRecord>,
    /// The number of the newest record that is known to be this writer's.
    number: Mutex<u128>,
    duration: Duration,
    /// When the last renewal that succeeded was begun.
    renewed: Mutex<Instant>,
    /// Whether no log entry of this or an earlier writer can still be in flight.
    is_settled: AtomicBool,
    is_fenced: AtomicBool,
    /// The background task that renews the lease.
    renewing: Mutex<Option<Box<dyn Task>>>,
}

impl Lease {
    fn new(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
        number: u128,
        record: LeaseRecord,
        is_settled: bool,
    ) -> Self {
        Self {
            storage,
            writer: record.writer,
            duration: record.duration,
            renewed: Mutex::new(environment.now()),
            environment,
            record: Mutex::new(record),
            number: Mutex::new(number),
            is_settled: AtomicBool::new(is_settled),
            is_fenced: AtomicBool::new(false),
            renewing: Mutex::default(),
        }
    }

    fn start_renewing(self) -> io::Result<Arc<Self>> {
        let (pause, lease) = (self.duration / RENEWALS_PER_LEASE, Arc::new(self));
        let weak = Arc::downgrade(&lease);
        let step = move || {
            let lease = weak.upgrade()?;
            let (begun, renewed) = (lease.environment.now(), lease.renew(&lease.record.lock()));
            let renewed = renewed.inspect(|()| *lease.renewed.lock() = begun);
            match renewed.and_then(|()| lease.remove_old_records()) {
                Ok(()) => {}
                Err(Error::Fenced) => return None,
                Err(error) => tracing::warn!("cannot renew the lease: {error}"),
            }
            Some(pause)
        };
        *lease.renewing.lock() =
            Some(lease.environment.spawn("sealstore-lease", pause, Box::new(step))?);
        Ok(lease)
    }

    fn stop_renewing(&self) {
        if let Some(task) = self.renewing.lock().take() {
            task.cancel();
        }
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.is_fenced.load(SeqCst)
    }

    /// Whether the lease has gone unrenewed for so long that another writer may have taken it.
    pub(crate) fn is_overdue(&self) -> bool {
        self.environment.since(*self.renewed.lock()) > self.duration
    }

    /// Stops writing and renewing, so that the store goes to a writer that can use it.
    pub(crate) fn give_up(&self) {
        self.is_fenced.store(true, SeqCst);
    }

    /// Whether no log entry can still be in flight. If one can, an entry must be appended before
    /// anything relies on where the log ends.
    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled.load(SeqCst)
    }

    /// Runs `create` for a log entry. Whether it was stored or its name was taken, the caller may
    /// build on that only if no successor has come.
    pub(crate) fn append(&self, create: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        self.is_settled.store(false, SeqCst);
        let created = create();
        if let Ok(()) | Err(Error::AlreadyExists) = created {
            self.confirm()?;
        }
        created.inspect(|()| self.is_settled.store(true, SeqCst))
    }

    /// Lets the next writer start at once.
    pub(crate) fn release(&self) -> Result<(), Error> {
        self.stop_renewing();
        let mut record = self.record.lock();
        // Writes are stopped first, so that no entry is sent after the record says that none is in
        // flight.
        if self.is_fenced.swap(true, SeqCst) {
            return Ok(());
        }
        (record.is_released, record.is_settled) = (true, self.is_settled());
        let create = || self.storage.create(self.next_record(), &[&record.encode()]);
        match self.environment.both(self.width(), create, || self.remove_old_records()).0 {
            Err(Error::AlreadyExists) => Ok(()),
            created => created,
        }
    }

    fn check(&self) -> Result<(), Error> {
        if self.is_fenced() { Err(Error::Fenced) } else { Ok(()) }
    }

    /// Succeeds only if no other writer had taken the lease when it was called.
    fn confirm(&self) -> Result<(), Error> {
        self.check()?;
        let mut gone = None;
        loop {
            let known = *self.number.lock();
            let newest = self.storage.list(ObjectKind::Lease, None, 1)?.pop().map_or(0, |id| id.0);
            if newest == known {
                return Ok(());
            }
            // A newer record may be this writer's own renewal, whose answer is late or was lost.
            let record =
                if newest > known { LeaseRecord::read(&*self.storage, newest) } else { Ok(None) };
            match record {
                Ok(Some(record)) if record.writer == self.writer => {
                    let mut number = self.number.lock();
                    *number = newest.max(*number);
                    return Ok(());
                }
                Err(Error::NotFound) if gone.replace(newest) != Some(newest) => {}
                Ok(_) | Err(Error::NewerFormat) => {
                    self.is_fenced.store(true, SeqCst);
                    return Err(Error::Fenced);
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn next_record(&self) -> ObjectName {
        record::name(self.number.lock().saturating_add(1))
    }

    /// Makes `record` the newest.
    fn renew(&self, record: &LeaseRecord) -> Result<(), Error> {
        self.check()?;
        loop {
            let name = self.next_record();
            match self.storage.create(name, &[&record.encode()]) {
                Ok(()) => return self.confirm(),
                Err(Error::AlreadyExists) => self.confirm()?,
                Err(error) => return Err(error),
            }
            if self.next_record() == name {
                return Err(io::Error::other(
                    "the server does not list a lease record that it has",
                )
                .into());
            }
        }
    }

    /// The record before the newest stays, so that a listing that is under way finds at least one.
    fn remove_old_records(&self) -> Result<(), Error> {
        let below = ObjectId(self.number.lock().saturating_sub(1));
        let old = self.storage.list(ObjectKind::Lease, Some(below), RECORDS_REMOVED_AT_ONCE)?;
        self.storage.remove_all(&old.iter().map(|id| record::name(id.0)).collect::<Vec<_>>())
    }

    /// Stores a key header. It goes into a lease record first, so that a successor stores it if
    /// this writer does not.
    fn create_header(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let mut record = self.record.lock();
        record.header = Some((name.id, pieces.concat()));
        let created = self.renew(&record).and_then(|()| self.storage.create(name, pieces));
        match created {
            Ok(()) | Err(Error::AlreadyExists) => record.header = None,
            // The header may still arrive, and only the next writer can make sure that it does.
            Err(_) => self.give_up(),
        }
        created
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.stop_renewing();
    }
}

impl Storage for Lease {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        match name.kind {
            ObjectKind::KeyHeader => return self.create_header(name, pieces),
            ObjectKind::Stripe => self.confirm()?,
            // These need no confirmation. A late one is either named by no log entry, or is a copy
            // of something that is already true.
            _ => self.check()?,
        }
        self.storage.create(name, pieces)
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.confirm()?;
        self.storage.replace(name, pieces)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.storage.read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.storage.size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.storage.list(kind, below, limit)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.remove_all(&[name])
    }

    fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        if names.is_empty() {
            return Ok(());
        }
        self.confirm()?;
        self.storage.remove_all(names)
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        self.storage.total_size(kind)
    }

    fn width(&self) -> usize {
        self.storage.width()
    }
}
