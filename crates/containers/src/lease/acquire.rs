//! Waits for a bucket's writer to stop, and takes the lease.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Lease, RENEWALS_PER_LEASE,
    record::{self, LeaseRecord},
};
use crate::{
    BucketOptions, Error, ObjectKind, ObjectName, OpenError, Storage, Takeover,
    environment::Environment,
};

/// The longest pause between two looks at the writer, for a command that somebody is waiting for.
const COMMAND_PAUSE: Duration = Duration::from_secs(1);
/// The same for a standby, which may look for months and pays for each request.
const STANDBY_PAUSE: Duration = Duration::from_secs(6);
/// How often a pause is interrupted to ask whether the process is stopping.
const TICK: Duration = Duration::from_millis(250);
/// How often a number that is known to be taken is tried again, if no record is found under it.
const HIDDEN_RETRIES: u32 = 5;

/// A process that wants to become a bucket's writer.
pub(crate) struct Applicant<'a> {
    pub(crate) environment: &'a Arc<dyn Environment>,
    pub(crate) storage: &'a Arc<dyn Storage>,
    /// The bucket's name in messages.
    pub(crate) url: &'a str,
}

/// The last sign of life of another writer.
#[derive(Clone, Copy)]
struct Sighting {
    number: u128,
    renewals: u32,
    duration: Duration,
    /// When it was first seen.
    time: Instant,
}

impl Applicant<'_> {
    /// Takes the lease, once `options` allow it. `cache_slot` is the id of this process's cache
    /// slot: an earlier writer with the same one must be dead, so there is no need to wait for it.
    pub(crate) fn acquire(
        &self,
        cache_slot: u128,
        is_brief: bool,
        options: &BucketOptions,
    ) -> Result<Arc<Lease>, OpenError> {
        self.acquire_unless(cache_slot, is_brief, options, &|| false)
    }

    /// Like [`acquire`](Self::acquire), but takes nothing once `is_stopping` returns true.
    pub(crate) fn acquire_unless(
        &self,
        cache_slot: u128,
        is_brief: bool,
        options: &BucketOptions,
        is_stopping: &dyn Fn() -> bool,
    ) -> Result<Arc<Lease>, OpenError> {
        let (mut last_seen, mut taken, mut retries) = (None, 0, 0);
        loop {
            let (number, newest) =
                self.wait(cache_slot, options, is_stopping, taken, &mut last_seen)?;
            let own = LeaseRecord {
                is_brief,
                ..LeaseRecord::new(&**self.environment, cache_slot, options.lease)
            };
            let (lease, refusal) = match self.succeed(number, &newest, own) {
                Err(Error::AlreadyExists | Error::Fenced) if number >= taken => {
                    (taken, retries) = (number.saturating_add(1), 0);
                    continue;
                }
                Err(Error::AlreadyExists | Error::Fenced) if retries < HIDDEN_RETRIES => {
                    retries += 1;
                    self.sleep(COMMAND_PAUSE, is_stopping)?;
                    continue;
                }
                Err(Error::AlreadyExists | Error::Fenced) => {
                    return Err(self.failure(record::hidden()));
                }
                Err(error) => return Err(self.failure(error)),
                Ok((lease, false)) => (lease, OpenError::IgnoresConditions(self.url.into())),
                // The order to stop came while the put was under way.
                Ok((lease, true)) if is_stopping() => (lease, OpenError::Stopping(self.url.into())),
                Ok((lease, true)) => return Ok(lease.start_renewing()?),
            };
            // If this fails, the next writer only has to wait.
            lease.release().ok();
            return Err(refusal);
        }
    }

    /// Returns the newest record and its number, once its writer may be replaced. `taken` is the
    /// greatest number that an earlier attempt has found in use.
    fn wait(
        &self,
        cache_slot: u128,
        options: &BucketOptions,
        is_stopping: &dyn Fn() -> bool,
        taken: u128,
        last_seen: &mut Option<Sighting>,
    ) -> Result<(u128, LeaseRecord), OpenError> {
        let Self { environment, url, .. } = *self;
        let (is_standby, mut has_listed) = (options.takeover == Takeover::Standby, false);
        let mut pause = Duration::ZERO;
        loop {
            self.sleep(pause, is_stopping)?;
            let asked = environment.now();
            let found = match last_seen.filter(|_| has_listed) {
                // A record that has missed a renewal may have been followed by another.
                Some(seen) if !is_standby || environment.since(seen.time) > seen.duration / 2 => {
                    self.last_record_from(seen.number, options.lease)
                }
                Some(seen) => self.record_or_newest(seen.number, options.lease),
                None => self.first_look(taken, options.lease),
            };
            self.sleep(Duration::ZERO, is_stopping)?;
            // The writer could not renew during an outage either, so it gets a whole lease after
            // one.
            let had_outage = match &found {
                Ok((_, newest)) => environment.since(asked) > newest.duration / RENEWALS_PER_LEASE,
                Err(_) => true,
            };
            if let Some(seen) = last_seen.as_mut().filter(|_| had_outage) {
                seen.time = environment.now();
            }
            let (number, newest) = match found {
                Err(error @ Error::Io(_)) if last_seen.is_some() && is_standby => {
                    tracing::warn!("the standby cannot see the writer: {error}");
                    pause = pause.max(COMMAND_PAUSE);
                    continue;
                }
                found => found.map_err(|error| self.failure(error))?,
            };
            has_listed = true;
            if newest.is_released
                || newest.cache_slot == cache_slot
                || options.takeover == Takeover::Now
            {
                return Ok((number, newest));
            }
            let LeaseRecord { ref holder, duration, renewals, .. } = newest;
            let refusal = || Err(OpenError::HasWriter(url.into(), holder.clone()));
            let fresh = Sighting { number, renewals, duration, time: environment.now() };
            let seen = match *last_seen {
                _ if options.takeover == Takeover::Never => return refusal(),
                Some(seen) if (seen.number, seen.renewals) == (number, renewals) => seen,
                Some(_) if !is_standby && !newest.is_brief => return refusal(),
                Some(_) => fresh,
                None => {
                    tracing::warn!(
                        "{holder} has claimed {url}; waiting until it ends or is silent for {duration:?}"
                    );
                    fresh
                }
            };
            *last_seen = Some(seen);
            // The silence counts only up to the question, since a renewal may have come after it.
            if asked.saturating_duration_since(seen.time) >= duration {
                return Ok((number, newest));
            }
            let longest = if is_standby { STANDBY_PAUSE } else { COMMAND_PAUSE };
            let left = duration.saturating_sub(environment.since(seen.time));
            pause = longest.min(duration / 5).min(left);
        }
    }

    /// Fails as soon as the process is stopping, even if there is no time to pass.
    fn sleep(&self, mut left: Duration, is_stopping: &dyn Fn() -> bool) -> Result<(), OpenError> {
        while !is_stopping() {
            if left.is_zero() {
                return Ok(());
            }
            self.environment.sleep(left.min(TICK));
            left = left.saturating_sub(TICK);
        }
        Err(OpenError::Stopping(self.url.into()))
    }

    fn failure(&self, error: Error) -> OpenError {
        match error {
            Error::NewerFormat => OpenError::NewerFormat(self.url.into()),
            error => OpenError::from_bucket(error),
        }
    }

    /// The error for a writer whose cache slot is locked by another process on this machine.
    pub(crate) fn refusal(&self) -> OpenError {
        match self.first_look(0, Duration::ZERO) {
            // If the lease is released, that process is about to take it, or has just given it up.
            Ok((_, record)) if record.is_brief || record.is_released => {
                OpenError::Busy(self.url.into())
            }
            Ok(_) => OpenError::InUse(self.url.into()),
            Err(error) => OpenError::from_bucket(error),
        }
    }

    /// Creates the record after `newest`. Also says whether the server honours conditional puts.
    fn succeed(
        &self,
        number: u128,
        newest: &LeaseRecord,
        own: LeaseRecord,
    ) -> Result<(Lease, bool), Error> {
        let Self { environment, storage, .. } = *self;
        // The last writer's put of this key header may land at any time, and would void any log
        // entries made under the old keys meanwhile. So the header is stored first.
        if let Some((id, file)) = &newest.header {
            match storage.create(ObjectName { kind: ObjectKind::KeyHeader, id: *id }, &[file]) {
                Ok(()) | Err(Error::AlreadyExists) => {}
                Err(error) => return Err(error),
            }
        }
        let number = record::number_after(number)?;
        let create =
            |record: &LeaseRecord| storage.create(record::name(number), &[&record.encode()]);
        create(&own)?;
        // Creating the record again tests that the server refuses a name that is taken. The bytes
        // must differ, or a retried put would take the first record for its own and report success.
        let probe =
            LeaseRecord { duration: own.duration + Duration::from_millis(1), ..own.clone() };
        let lease =
            Lease::new(environment.clone(), storage.clone(), number, own, newest.is_settled);
        // Writers of version 1 deleted their records, so a name can be free although later ones are
        // taken. Only a listing shows that, and from this record on there are no such gaps.
        let list = || storage.list(ObjectKind::Lease, None, 1);
        let (again, listed) = environment.both(storage.width(), || create(&probe), list);
        if listed?.first().is_some_and(|newest| newest.0 > number) {
            return Err(Error::Fenced);
        }
        match again {
            Err(Error::AlreadyExists) => Ok((lease, true)),
            again => again.map(|()| (lease, false)),
        }
    }

    /// Finds the newest record, which some servers leave out of a listing.
    fn first_look(&self, taken: u128, duration: Duration) -> Result<(u128, LeaseRecord), Error> {
        match self.newest_record(duration)? {
            (number, _) if number < taken => self.last_record_from(taken, duration),
            // If a record follows this one, the attempt to create it will tell.
            listed if listed.1.is_released => Ok(listed),
            listed => self.read_on(listed, duration),
        }
    }

    /// The record with this number, or the newest if that one is gone.
    fn record_or_newest(
        &self,
        number: u128,
        duration: Duration,
    ) -> Result<(u128, LeaseRecord), Error> {
        match self.record(number, duration) {
            Err(Error::NotFound) => self.newest_record(duration),
            read => Ok((number, read?)),
        }
    }

    /// Finds the newest record by reading on from the one with this number.
    fn last_record_from(
        &self,
        number: u128,
        duration: Duration,
    ) -> Result<(u128, LeaseRecord), Error> {
        self.read_on(self.record_or_newest(number, duration)?, duration)
    }

    fn read_on(
        &self,
        mut last: (u128, LeaseRecord),
        duration: Duration,
    ) -> Result<(u128, LeaseRecord), Error> {
        loop {
            let next = record::number_after(last.0)?;
            match self.record(next, duration) {
                Err(Error::NotFound) => return Ok(last),
                read => last = (next, read?),
            }
        }
    }

    /// Finds the newest record by a listing. A bucket with no record counts as released.
    fn newest_record(&self, duration: Duration) -> Result<(u128, LeaseRecord), Error> {
        let mut gone = None;
        loop {
            let Some(newest) = self.storage.list(ObjectKind::Lease, None, 1)?.pop() else {
                return Ok((0, LeaseRecord { is_released: true, ..self.unknown(duration) }));
            };
            match self.record(newest.0, duration) {
                // A writer of version 1 has renewed its lease and deleted this record meanwhile.
                Err(Error::NotFound) if gone.replace(newest) != Some(newest) => {}
                read => return Ok((newest.0, read?)),
            }
        }
    }

    /// A damaged record counts as an unknown writer's, whose lease lasts for `duration`.
    fn record(&self, number: u128, duration: Duration) -> Result<LeaseRecord, Error> {
        Ok(LeaseRecord::read(&**self.storage, number)?.unwrap_or_else(|| self.unknown(duration)))
    }

    fn unknown(&self, duration: Duration) -> LeaseRecord {
        let holder = "an unknown process".into();
        LeaseRecord { holder, ..LeaseRecord::new(&**self.environment, 0, duration) }
    }
}
