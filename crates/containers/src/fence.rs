//! Keeps a bucket to one writer, with no appeal to time. docs/s3.md has the argument.

mod claim;
mod take;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use self::claim::Claim;
use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    environment::{Environment, Task},
};

const RENEWALS_PER_LEASE: u32 = 3;
const CLAIMS_REMOVED_AT_ONCE: usize = 100;

/// The storage as its writer sees it.
pub(crate) struct Fence {
    environment: Arc<dyn Environment>,
    storage: Arc<dyn Storage>,
    opening: u128,
    /// What the next claim will say. It is held while one is created.
    claim: Mutex<Claim>,
    /// The newest claim that is known to be this opening's.
    number: Mutex<u128>,
    lease: Duration,
    /// When the last renewal that succeeded was begun.
    renewed: Mutex<Instant>,
    /// No log entry of this or an earlier writer can still land.
    is_settled: AtomicBool,
    /// Nothing more is written.
    is_fenced: AtomicBool,
    /// The background task that renews the claim.
    renewing: Mutex<Option<Box<dyn Task>>>,
}

impl Fence {
    fn new(
        environment: Arc<dyn Environment>,
        storage: Arc<dyn Storage>,
        number: u128,
        claim: Claim,
        is_settled: bool,
    ) -> Self {
        Self {
            storage,
            opening: claim.opening,
            lease: claim.lease,
            renewed: Mutex::new(environment.now()),
            environment,
            claim: Mutex::new(claim),
            number: Mutex::new(number),
            is_settled: AtomicBool::new(is_settled),
            is_fenced: AtomicBool::new(false),
            renewing: Mutex::default(),
        }
    }

    fn start_renewing(self) -> io::Result<Arc<Self>> {
        let (pause, fence) = (self.lease / RENEWALS_PER_LEASE, Arc::new(self));
        let weak = Arc::downgrade(&fence);
        let step = move || {
            let fence = weak.upgrade()?;
            let (begun, renewed) = (fence.environment.now(), fence.renew(&fence.claim.lock()));
            let renewed = renewed.inspect(|()| *fence.renewed.lock() = begun);
            match renewed.and_then(|()| fence.remove_old_claims()) {
                Ok(()) => {}
                Err(Error::Fenced) => return None,
                Err(error) => tracing::warn!("cannot renew the claim to write: {error}"),
            }
            Some(pause)
        };
        *fence.renewing.lock() =
            Some(fence.environment.spawn("sealstore-lease", pause, Box::new(step))?);
        Ok(fence)
    }

    fn stop_renewing(&self) {
        if let Some(task) = self.renewing.lock().take() {
            task.cancel();
        }
    }

    pub(crate) fn is_fenced(&self) -> bool {
        self.is_fenced.load(SeqCst)
    }

    /// Whether a successor may have come without this writer being able to tell.
    pub(crate) fn is_cut_off(&self) -> bool {
        self.environment.since(*self.renewed.lock()) > self.lease
    }

    /// Stops writing and renewing, so that the store goes to a writer that can use it.
    pub(crate) fn give_up(&self) {
        self.is_fenced.store(true, SeqCst);
    }

    /// If not, an entry must be appended before anything relies on where the log ends.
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
        let mut claim = self.claim.lock();
        // In this order, so that no entry sets out after the claim has said that none will land.
        if self.is_fenced.swap(true, SeqCst) {
            return Ok(());
        }
        (claim.is_released, claim.is_settled) = (true, self.is_settled());
        let create = || self.storage.create(self.next_claim(), &[&claim.encode()]);
        match self.environment.both(self.width(), create, || self.remove_old_claims()).0 {
            Err(Error::AlreadyExists) => Ok(()),
            created => created,
        }
    }

    fn check(&self) -> Result<(), Error> {
        if self.is_fenced() { Err(Error::Fenced) } else { Ok(()) }
    }

    /// Succeeds only if no successor had come when it was called.
    fn confirm(&self) -> Result<(), Error> {
        self.check()?;
        let mut gone = None;
        loop {
            let known = *self.number.lock();
            let newest = self.storage.list(ObjectKind::Claim, None, 1)?.pop().map_or(0, |id| id.0);
            if newest == known {
                return Ok(());
            }
            // It may be a renewal whose answer is late, or was lost.
            let claim = if newest > known { Claim::read(&*self.storage, newest) } else { Ok(None) };
            match claim {
                Ok(Some(claim)) if claim.opening == self.opening => {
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

    fn next_claim(&self) -> ObjectName {
        claim::name(self.number.lock().saturating_add(1))
    }

    /// Makes `claim` the newest.
    fn renew(&self, claim: &Claim) -> Result<(), Error> {
        self.check()?;
        loop {
            let name = self.next_claim();
            match self.storage.create(name, &[&claim.encode()]) {
                Ok(()) => return self.confirm(),
                Err(Error::AlreadyExists) => self.confirm()?,
                Err(error) => return Err(error),
            }
            if self.next_claim() == name {
                return Err(io::Error::other("the server does not list a claim that it has").into());
            }
        }
    }

    /// The one before stays, so that no listing under way can miss both.
    fn remove_old_claims(&self) -> Result<(), Error> {
        let below = ObjectId(self.number.lock().saturating_sub(1));
        let old = self.storage.list(ObjectKind::Claim, Some(below), CLAIMS_REMOVED_AT_ONCE)?;
        self.storage.remove_all(&old.iter().map(|id| claim::name(id.0)).collect::<Vec<_>>())
    }

    /// The header goes into a claim first, so that a successor stores it if this writer does not.
    fn create_header(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let mut claim = self.claim.lock();
        claim.header = Some((name.id, pieces.concat()));
        let created = self.renew(&claim).and_then(|()| self.storage.create(name, pieces));
        match created {
            Ok(()) | Err(Error::AlreadyExists) => claim.header = None,
            // It may yet come into force, and only the next opening can settle that.
            Err(_) => self.give_up(),
        }
        created
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.stop_renewing();
    }
}

impl Storage for Fence {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        match name.kind {
            ObjectKind::KeyHeader => return self.create_header(name, pieces),
            ObjectKind::Stripe => self.confirm()?,
            // Nothing names these until a log entry does, or they only repeat what is true.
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
