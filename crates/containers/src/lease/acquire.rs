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

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A process that wants to become a bucket's writer.
pub(crate) struct Applicant<'a> {
    pub(crate) environment: &'a Arc<dyn Environment>,
    pub(crate) storage: &'a Arc<dyn Storage>,
    /// The bucket's name in messages.
    pub(crate) url: &'a str,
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
        let Self { environment, url, .. } = *self;
        let failed = |error| match error {
            Error::NewerFormat => OpenError::NewerFormat(url.into()),
            error => OpenError::from_bucket(error),
        };
        // This is the number of the other writer's newest record, and when it was first seen.
        let mut watched = None::<(u128, Instant)>;
        loop {
            let asked = environment.now();
            let found = self.newest_record(options.lease);
            // The writer could not renew during an outage either, so it gets a whole lease after
            // one.
            let had_outage = match &found {
                Ok((_, newest)) => environment.since(asked) > newest.duration / RENEWALS_PER_LEASE,
                Err(_) => true,
            };
            if let Some((_, since)) = watched.as_mut().filter(|_| had_outage) {
                *since = environment.now();
            }
            let (number, newest) = match found {
                Err(error @ Error::Io(_))
                    if watched.is_some() && options.takeover == Takeover::Standby =>
                {
                    tracing::warn!("the standby cannot see the writer: {error}");
                    environment.sleep(LONGEST_PAUSE);
                    continue;
                }
                found => found.map_err(failed)?,
            };
            if !newest.is_released
                && newest.cache_slot != cache_slot
                && options.takeover != Takeover::Now
            {
                let LeaseRecord { holder, duration, .. } = &newest;
                let refusal = || Err(OpenError::HasWriter(url.into(), holder.clone()));
                match watched {
                    _ if options.takeover == Takeover::Never => return refusal(),
                    Some((seen, _)) if seen == number => {}
                    Some(_) if options.takeover == Takeover::IfAbandoned && !newest.is_brief => {
                        return refusal();
                    }
                    Some(_) => watched = Some((number, environment.now())),
                    None => {
                        tracing::warn!(
                            "{holder} has claimed {url}; waiting until it ends or is silent for {duration:?}"
                        );
                        watched = Some((number, environment.now()));
                    }
                }
                if watched.is_some_and(|(_, since)| environment.since(since) < *duration) {
                    environment.sleep(LONGEST_PAUSE.min(*duration / 8));
                    continue;
                }
            }
            let own = LeaseRecord {
                is_brief,
                ..LeaseRecord::new(&**environment, cache_slot, options.lease)
            };
            match self.succeed(number, &newest, own) {
                Err(Error::AlreadyExists | Error::Fenced) => {}
                Ok(Some(lease)) => return Ok(lease.start_renewing()?),
                Ok(None) => return Err(OpenError::IgnoresConditions(url.into())),
                Err(error) => return Err(failed(error)),
            }
        }
    }

    /// The error for a writer whose cache slot is locked by another process on this machine.
    pub(crate) fn refusal(&self) -> OpenError {
        match self.newest_record(Duration::ZERO) {
            // If the lease is released, that process is about to take it, or has just given it up.
            Ok((_, record)) if record.is_brief || record.is_released => {
                OpenError::Busy(self.url.into())
            }
            Ok(_) => OpenError::InUse(self.url.into()),
            Err(error) => OpenError::from_bucket(error),
        }
    }

    /// Creates the record after `newest`. Returns nothing if the server ignores conditional puts.
    fn succeed(
        &self,
        number: u128,
        newest: &LeaseRecord,
        own: LeaseRecord,
    ) -> Result<Option<Lease>, Error> {
        let Self { environment, storage, .. } = *self;
        // The last writer's put of this key header may land at any time, and would void any log
        // entries made under the old keys meanwhile. So the header is stored first.
        if let Some((id, file)) = &newest.header {
            match storage.create(ObjectName { kind: ObjectKind::KeyHeader, id: *id }, &[file]) {
                Ok(()) | Err(Error::AlreadyExists) => {}
                Err(error) => return Err(error),
            }
        }
        let number =
            number.checked_add(1).ok_or(Error::Damaged("the lease numbers have run out"))?;
        let create =
            |record: &LeaseRecord| storage.create(record::name(number), &[&record.encode()]);
        create(&own)?;
        // Creating the record again tests that the server refuses a name that is taken. The bytes
        // must differ, or a retried put would take the first record for its own and report success.
        let probe =
            LeaseRecord { duration: own.duration + Duration::from_millis(1), ..own.clone() };
        let lease =
            Lease::new(environment.clone(), storage.clone(), number, own, newest.is_settled);
        let (again, confirmed) =
            environment.both(storage.width(), || create(&probe), || lease.confirm());
        confirmed?;
        match again {
            Err(Error::AlreadyExists) => Ok(Some(lease)),
            // The server is at fault, unless a successor has deleted the first record meanwhile.
            Ok(()) => lease.confirm().map(|()| None),
            Err(error) => Err(error),
        }
    }

    /// A bucket with no record counts as released. A damaged record counts as an unknown writer's,
    /// whose lease lasts for `duration`.
    fn newest_record(&self, duration: Duration) -> Result<(u128, LeaseRecord), Error> {
        let unknown = || LeaseRecord {
            holder: "an unknown process".into(),
            ..LeaseRecord::new(&**self.environment, 0, duration)
        };
        let mut gone = None;
        loop {
            let Some(newest) = self.storage.list(ObjectKind::Lease, None, 1)?.pop() else {
                return Ok((0, LeaseRecord { is_released: true, ..unknown() }));
            };
            match LeaseRecord::read(&**self.storage, newest.0) {
                // Its writer has renewed the lease and deleted this record since the listing.
                Err(Error::NotFound) if gone.replace(newest) != Some(newest) => {}
                read => return Ok((newest.0, read?.unwrap_or_else(unknown))),
            }
        }
    }
}
