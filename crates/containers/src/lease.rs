//! Keeps a bucket to one writer.
//!
//! A writer takes the lease by creating the next numbered record with a conditional put, and renews
//! it by overwriting that record. No record is ever deleted, so to **confirm** the lease, a writer
//! only has to find its own record, and that the next one does not exist. That needs no listing,
//! which the delete markers of a versioned bucket would slow down.
//!
//! A writer that fails to confirm is **fenced**, and never writes again. Clocks only decide when
//! another writer takes over, so safety does not depend on them. `docs/internals/buckets.md` gives
//! the argument.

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

use self::record::LeaseRecord;
pub(crate) use self::{acquire::Applicant, record::newest_is_of_this_version};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    environment::{Environment, Task},
};

const RENEWALS_PER_LEASE: u32 = 3;
/// A versioned bucket keeps each overwritten record, and some servers slow down as one key's
/// versions pile up. So after this many renewals, a writer moves on to a new record.
const RENEWALS_PER_RECORD: u32 = 512;

/// The newest record that is known to be a writer's. Later ones compare as greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct OwnRecord {
    number: u128,
    /// The bucket shows at least this count, unless it has been rolled back.
    renewals: u32,
}

/// The lease of a bucket. As a [`Storage`], it is that bucket with every write guarded by the
/// lease.
pub(crate) struct Lease {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    /// The random id that tells this writer's records from any other's.
    writer: u128,
    /// What the next record will say. It stays locked while a record is written.
    record: Mutex<LeaseRecord>,
    /// Whether an attempt to put a record has failed. It may still land, so that name is not
    /// overwritten again.
    is_record_in_doubt: AtomicBool,
    own: Mutex<OwnRecord>,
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
            is_record_in_doubt: AtomicBool::new(false),
            own: Mutex::new(OwnRecord { number, renewals: 0 }),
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
            let begun = lease.environment.now();
            let renewed = lease.renew(&mut lease.record.lock());
            match renewed {
                Ok(()) => *lease.renewed.lock() = begun,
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
        let released = self.look_for_own_record().and_then(|()| {
            if self.is_record_in_doubt.load(SeqCst) {
                return self.create_record(&mut record);
            }
            let name = record::name(self.own.lock().number);
            self.storage.replace(name, &[&record.encode()])
        });
        match released {
            Err(Error::Fenced) => Ok(()),
            released => released,
        }
    }

    fn check(&self) -> Result<(), Error> {
        if self.is_fenced() { Err(Error::Fenced) } else { Ok(()) }
    }

    fn fence(&self) -> Error {
        self.give_up();
        Error::Fenced
    }

    /// Succeeds only if no other writer had taken the lease when it was called.
    fn confirm(&self) -> Result<(), Error> {
        self.check()?;
        let (successor, own) = self.environment.both(
            self.storage.width(),
            || self.look_for_successor(),
            || self.look_for_own_record(),
        );
        successor.and(own)
    }

    /// Fences this writer if the bucket has been emptied or rolled back. What it knows of the store
    /// is then void, and another writer may hold a lower number.
    ///
    /// This also comes before each put of a record, which would otherwise hide the loss.
    fn look_for_own_record(&self) -> Result<(), Error> {
        let OwnRecord { number, renewals } = *self.own.lock();
        match LeaseRecord::read(&*self.storage, number) {
            Ok(Some(stored)) if stored.writer == self.writer && stored.renewals >= renewals => {
                Ok(())
            }
            // The record is damaged, and the next renewal mends it.
            Ok(None) => Ok(()),
            Ok(Some(_)) | Err(Error::NotFound | Error::NewerFormat) => Err(self.fence()),
            Err(error) => Err(error),
        }
    }

    /// Fences this writer if another one's record follows its own.
    fn look_for_successor(&self) -> Result<(), Error> {
        loop {
            let next = self.next_number()?;
            match LeaseRecord::read(&*self.storage, next) {
                Err(Error::NotFound) => return Ok(()),
                // This writer has created it, and the answer is late or was lost.
                Ok(Some(record)) if record.writer == self.writer => self.note_own(next, 0),
                Ok(_) | Err(Error::NewerFormat) => return Err(self.fence()),
                Err(error) => return Err(error),
            }
        }
    }

    fn next_number(&self) -> Result<u128, Error> {
        record::number_after(self.own.lock().number)
    }

    fn note_own(&self, number: u128, renewals: u32) {
        let mut own = self.own.lock();
        *own = OwnRecord { number, renewals }.max(*own);
    }

    /// Shows that this writer is alive, and confirms the lease.
    fn renew(&self, record: &mut LeaseRecord) -> Result<(), Error> {
        self.check()?;
        self.look_for_own_record()?;
        if self.is_record_in_doubt.load(SeqCst) || record.renewals >= RENEWALS_PER_RECORD {
            self.create_record(record)?;
        } else {
            record.renewals += 1;
            let number = self.own.lock().number;
            let attempts =
                self.storage.replace_counting_attempts(record::name(number), &[&record.encode()]);
            // An attempt that landed after a later renewal would look like a rollback.
            self.is_record_in_doubt.store(!matches!(attempts, Ok(1)), SeqCst);
            attempts?;
            self.note_own(number, record.renewals);
        }
        self.look_for_successor()
    }

    /// Stores `record` under a new number, which no successor can then take without having read it.
    fn create_record(&self, record: &mut LeaseRecord) -> Result<(), Error> {
        self.is_record_in_doubt.store(true, SeqCst);
        record.renewals = 0;
        loop {
            let number = self.next_number()?;
            match self.storage.create(record::name(number), &[&record.encode()]) {
                Ok(()) => {
                    self.note_own(number, 0);
                    self.is_record_in_doubt.store(false, SeqCst);
                    return Ok(());
                }
                Err(Error::AlreadyExists) => self.look_for_successor()?,
                Err(error) => return Err(error),
            }
            if self.next_number()? == number {
                return Err(record::hidden());
            }
        }
    }

    /// Stores a key header. It goes into a lease record first, so that a successor stores it if
    /// this writer does not.
    fn create_header(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let mut record = self.record.lock();
        record.header = Some((name.id, pieces.concat()));
        let created = self.check().and_then(|()| self.look_for_own_record());
        let created = created.and_then(|()| self.create_record(&mut record));
        let created = created.and_then(|()| self.confirm());
        let created = created.and_then(|()| self.storage.create(name, pieces));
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
