//! Makes up for a server that ignores or refuses `If-None-Match` on a put.
//!
//! This is enough for a copy, whose one writer creates each name with the same bytes every time.
//! A store in use needs the real thing, since two of its writers may put different log entries.

use std::{io, sync::atomic::Ordering::Relaxed, thread, time::Duration};

use bytes::Bytes;
use object_store::{ObjectStoreExt, PutMode};

use super::{PAGE_KEYS, S3Storage, failure::Failure, keys, signing::Headers};
use crate::{Error, ObjectKind, ObjectName, Storage};

/// The start of the keys that this module writes for itself.
pub(super) const FOLDER: &str = "runs/";
/// A bid that is this much older than one's own, by the server's clock, is a dead process's.
const BID_LIFE_SECONDS: i64 = 30;
/// The pauses between this many bids outlast a dead process's bid.
const BIDS: usize = 300;
const LONGEST_PAUSE_MILLISECONDS: u64 = 500;

impl Failure {
    /// Whether the server may not know this kind of request, such as a put with a condition.
    pub(super) fn may_be_unsupported(&self) -> bool {
        matches!(self.status, Some(400 | 405 | 501)) && !self.is_transient()
    }
}

impl S3Storage {
    /// Tests the server, and from then on does without what it lacks.
    pub(crate) fn adapt_to_server(&self) -> Result<(), Error> {
        let (key, headers) = (format!("{FOLDER}probe"), Headers::default());
        let probe = Bytes::from_static(b"probe");
        for _ in 0..2 {
            match self.put_key(&key, &probe, PutMode::Create, &headers).0 {
                Ok(()) => {}
                Err(Failure { status: Some(304 | 412), .. }) => return Ok(()),
                Err(failure) if failure.may_be_unsupported() => break,
                Err(failure) => return Err(failure.into_error(&self.url)),
            }
        }
        self.has_conditions.store(false, Relaxed);
        // A new copy has no other key yet by which to test the order of listings.
        let put = self.put_key(&key, &probe, PutMode::Overwrite, &headers).0;
        put.map_err(|failure| failure.into_error(&self.url))?;
        self.test_order(FOLDER)
    }

    pub(super) fn create_unconditionally(
        &self,
        name: ObjectName,
        bytes: &Bytes,
    ) -> Result<(), Error> {
        let create = || match self.size(name) {
            Ok(_) => Err(Error::AlreadyExists),
            Err(Error::NotFound) => self.replace(name, &[bytes]),
            Err(error) => Err(error),
        };
        // Only a lease record is ever wanted by two processes at once.
        if name.kind == ObjectKind::Lease { self.alone_for(name, create) } else { create() }
    }

    /// Runs `work` while no other process does so for `name`. Each puts a bid and then lists the
    /// bids, so of two at least one sees the other. That one takes its bid back and tries again.
    fn alone_for(
        &self,
        name: ObjectName,
        work: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let start = format!("{FOLDER}{}-", keys::key(name).replace('/', "-"));
        for _ in 0..BIDS {
            let own = format!("{start}{:032x}", fastrand::u128(..));
            let bid = Bytes::from_static(b"bid");
            let put = self.put_key(&own, &bid, PutMode::Overwrite, &Headers::default()).0;
            put.map_err(|failure| failure.into_error(&self.url))?;
            let (bids, _) = self.page(&start, None, None, PAGE_KEYS)?;
            let time = bids.iter().find(|bid| bid.key == own).map(|bid| bid.second);
            let is_rival = |second| time.is_none_or(|time| second > time - BID_LIFE_SECONDS);
            let (rivals, spent): (Vec<_>, Vec<_>) =
                bids.iter().partition(|bid| bid.key != own && is_rival(bid.second));
            let outcome = (rivals.is_empty() && time.is_some()).then(&work);
            for bid in spent {
                // A bid that stays only delays others, so a failure must not hide the outcome.
                let path = self.path_of(&bid.key);
                let delete = |client: object_store::aws::AmazonS3| {
                    let path = path.clone();
                    async move { client.delete(&path).await }
                };
                self.request(delete).ok();
            }
            match outcome {
                Some(outcome) => return outcome,
                None => thread::sleep(Duration::from_millis(fastrand::u64(
                    ..LONGEST_PAUSE_MILLISECONDS,
                ))),
            }
        }
        let problem = "other runs keep claiming the copy, or the server does not list new objects";
        Err(io::Error::other(format!("{}: {problem}", self.url)).into())
    }
}
