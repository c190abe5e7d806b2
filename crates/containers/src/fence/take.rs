//! Becomes a bucket's writer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Fence, RENEWALS_PER_LEASE,
    claim::{self, Claim},
};
use crate::{
    BucketOptions, Error, ObjectKind, ObjectName, OpenError, Storage, Takeover,
    environment::Environment,
};

const LONGEST_REST: Duration = Duration::from_secs(1);

impl Fence {
    /// Creates the next claim, once `options` allow it.
    pub(crate) fn take(
        environment: &Arc<dyn Environment>,
        storage: &Arc<dyn Storage>,
        shown: &str,
        seat: u128,
        is_brief: bool,
        options: &BucketOptions,
    ) -> Result<Arc<Self>, OpenError> {
        let failed = |error| match error {
            Error::NewerFormat => OpenError::NewerFormat(shown.into()),
            error => OpenError::from_bucket(error),
        };
        let mut watched = None::<(u128, Instant)>;
        loop {
            let asked = environment.now();
            let found = newest_claim(&**environment, &**storage, options.lease);
            // An outage silences the writer too, so it gets a whole lease after one.
            let was_out = match &found {
                Ok((_, newest)) => environment.since(asked) > newest.lease / RENEWALS_PER_LEASE,
                Err(_) => true,
            };
            if let Some((_, since)) = watched.as_mut().filter(|_| was_out) {
                *since = environment.now();
            }
            let (number, newest) = match found {
                Err(error @ Error::Io(_))
                    if watched.is_some() && options.takeover == Takeover::Standby =>
                {
                    tracing::warn!("the standby cannot see the writer: {error}");
                    environment.sleep(LONGEST_REST);
                    continue;
                }
                found => found.map_err(failed)?,
            };
            if !newest.is_released && newest.seat != seat && options.takeover != Takeover::Now {
                let Claim { holder, lease, .. } = &newest;
                let refusal = || Err(OpenError::HasWriter(shown.into(), holder.clone()));
                match watched {
                    _ if options.takeover == Takeover::Never => return refusal(),
                    Some((seen, _)) if seen == number => {}
                    Some(_) if options.takeover == Takeover::IfAbandoned && !newest.is_brief => {
                        return refusal();
                    }
                    Some(_) => watched = Some((number, environment.now())),
                    None => {
                        tracing::warn!(
                            "{holder} has claimed {shown}; waiting until it ends or is silent for {lease:?}"
                        );
                        watched = Some((number, environment.now()));
                    }
                }
                if watched.is_some_and(|(_, since)| environment.since(since) < *lease) {
                    environment.sleep(LONGEST_REST.min(*lease / 8));
                    continue;
                }
            }
            let own = Claim { is_brief, ..Claim::new(&**environment, seat, options.lease) };
            match Self::succeed(environment, storage, number, &newest, own) {
                Err(Error::AlreadyExists | Error::Fenced) => {}
                Ok(Some(fence)) => return Ok(fence.start_renewing()?),
                Ok(None) => return Err(OpenError::IgnoresConditions(shown.into())),
                Err(error) => return Err(failed(error)),
            }
        }
    }

    /// What to tell a writer whose cache folder another process on this machine has.
    pub(crate) fn refusal(
        environment: &dyn Environment,
        storage: &dyn Storage,
        shown: &str,
    ) -> OpenError {
        match newest_claim(environment, storage, Duration::ZERO) {
            // If it is released, that process is about to claim the store, or has just left it.
            Ok((_, claim)) if claim.is_brief || claim.is_released => OpenError::Busy(shown.into()),
            Ok(_) => OpenError::InUse(shown.into()),
            Err(error) => OpenError::from_bucket(error),
        }
    }

    /// Nothing, if the server lets a taken name be created again.
    fn succeed(
        environment: &Arc<dyn Environment>,
        storage: &Arc<dyn Storage>,
        number: u128,
        newest: &Claim,
        own: Claim,
    ) -> Result<Option<Self>, Error> {
        // Its writer's put may land at any time, so the log must not go on under the old keys.
        if let Some((id, file)) = &newest.header {
            match storage.create(ObjectName { kind: ObjectKind::KeyHeader, id: *id }, &[file]) {
                Ok(()) | Err(Error::AlreadyExists) => {}
                Err(error) => return Err(error),
            }
        }
        let number = number.checked_add(1).ok_or(Error::Damaged("the claims have run out"))?;
        let create = |claim: &Claim| storage.create(claim::name(number), &[&claim.encode()]);
        create(&own)?;
        // Other bytes, or a repeated put would take the first claim for its own.
        let probe = Claim { lease: own.lease + Duration::from_millis(1), ..own.clone() };
        let fence = Self::new(environment.clone(), storage.clone(), number, own, newest.is_settled);
        let (again, confirmed) =
            environment.both(storage.width(), || create(&probe), || fence.confirm());
        confirmed?;
        match again {
            Err(Error::AlreadyExists) => Ok(Some(fence)),
            // Unless a successor has removed the first.
            Ok(()) => fence.confirm().map(|()| None),
            Err(error) => Err(error),
        }
    }
}

/// A bucket with no claim counts as released, and a damaged claim as a stranger's.
fn newest_claim(
    environment: &dyn Environment,
    storage: &dyn Storage,
    lease: Duration,
) -> Result<(u128, Claim), Error> {
    let unknown =
        || Claim { holder: "an unknown process".into(), ..Claim::new(environment, 0, lease) };
    let mut gone = None;
    loop {
        let Some(newest) = storage.list(ObjectKind::Claim, None, 1)?.pop() else {
            return Ok((0, Claim { is_released: true, ..unknown() }));
        };
        match Claim::read(storage, newest.0) {
            Err(Error::NotFound) if gone.replace(newest) != Some(newest) => {}
            read => return Ok((newest.0, read?.unwrap_or_else(unknown))),
        }
    }
}
