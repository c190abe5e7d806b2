//! The records that make a copy a locked one, and the extending of its locks.
//!
//! A record says all in its key, so that one listing reads them.

use std::{
    collections::BTreeMap,
    io,
    ops::ControlFlow,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use jiff::Timestamp;
use sealstore_authority::Digest;

use super::{LockedCopy, history::History};
use crate::{
    Error, ObjectId, ObjectKind, ObjectName,
    copies::ObjectLock,
    storage::s3::{
        PAGE_KEYS,
        versions::{Listing, Version},
    },
};

const FOLDER: &str = "locked/";
/// This is followed by the store's id. The oldest such record says since when the copy is locked.
const STORE: &str = "locked/store-";
/// This is followed by a number of seconds.
const SPAN: &str = "locked/span-";
/// More than one span already means that a run has to name its own.
const SPANS_KEPT: usize = 16;

#[derive(Clone)]
pub(super) struct Records {
    pub(super) store: Digest,
    first: Version,
    spans: BTreeMap<u64, Version>,
}

impl LockedCopy {
    pub(super) fn read_records(&self) -> Result<(), Error> {
        let (mut first, mut spans, mut after) = (None::<(Digest, Version)>, BTreeMap::new(), None);
        loop {
            let (versions, next) = match self.bucket.versions(FOLDER, after.as_ref(), PAGE_KEYS)? {
                Listing::Page(versions, next) => (versions, next),
                Listing::Denied(error) if self.bucket.has_key_under(FOLDER)? => {
                    let rights = "s3:ListBucketVersions and s3:GetObjectVersion";
                    Err(io::Error::other(format!("a locked copy needs {rights}: {error}")))?
                }
                Listing::Denied(_) => break,
                // The servers that are known to list out of order have no versions either, so
                // others are spared the test.
                Listing::Unsupported => break self.bucket.test_order("keys/")?,
            };
            for version in versions.into_iter().filter(|version| version.size.is_some()) {
                let seconds = version.key.strip_prefix(SPAN).and_then(|it| it.parse::<u64>().ok());
                if let Some(store) = version.key.strip_prefix(STORE).and_then(|it| it.parse().ok())
                {
                    if first.as_ref().is_none_or(|(_, first)| version.time < first.time) {
                        first = Some((store, version));
                    }
                } else if let Some(seconds) = seconds.filter(|_| spans.len() < SPANS_KEPT) {
                    spans.insert(seconds, version);
                }
            }
            after = next;
            if after.is_none() {
                break;
            }
        }
        self.histories.set_locked_since(first.as_ref().map_or(Timestamp::MAX, |it| it.1.time));
        *self.records.write() = first.map(|(store, first)| Records { store, first, spans });
        *self.shown.lock() = None;
        Ok(())
    }

    fn retain(&self, name: ObjectName, history: &History) -> Result<(), Error> {
        let until = self.until()?;
        // Any version of a point may be the one that counts.
        if name.kind == ObjectKind::Replica {
            return history.versions.iter().try_for_each(|it| self.bucket.retain(it, until));
        }
        self.bucket.retain(&self.histories.choose(name, history)?, until)
    }

    /// Extends the locks of a kind, from the id `first` down to `last`.
    fn retain_between(
        &self,
        kind: ObjectKind,
        (first, last): (ObjectId, ObjectId),
        wanted: usize,
        is_due: impl Fn(ObjectId) -> bool,
    ) -> Result<(), Error> {
        let mut due = Vec::new();
        let extend = |due: &mut Vec<(ObjectName, History)>| {
            self.histories.each(due, |(name, history)| self.retain(*name, history))?;
            due.clear();
            Ok::<_, Error>(())
        };
        let below = first.0.checked_add(1).map(ObjectId);
        self.histories.scan(kind, below, wanted, |id, history| {
            if is_due(id) {
                due.push((ObjectName { kind, id }, history));
            }
            if due.len() == PAGE_KEYS {
                extend(&mut due)?;
            }
            Ok(if id > last { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        extend(&mut due)
    }
}

impl ObjectLock for LockedCopy {
    fn refresh(&self) -> Result<(), Error> {
        self.read_records()
    }

    fn is_available(&self) -> Result<bool, Error> {
        self.bucket.has_object_lock()
    }

    fn spans(&self) -> Option<Vec<Duration>> {
        let records = self.records.read();
        Some(records.as_ref()?.spans.keys().copied().map(Duration::from_secs).collect())
    }

    fn begin(&self, store: &Digest, span: Duration, until: SystemTime) -> Result<(), Error> {
        let until =
            Timestamp::try_from(until).and_then(|it| Timestamp::from_second(it.as_second()));
        let until = *self.until.lock().insert(until.map_err(io::Error::other)?);
        let (known, seconds) = (self.records.read().clone(), span.as_secs());
        let put = |key: String| self.bucket.put_locked(&key, Bytes::from_static(b"locked"), until);
        if known.as_ref().is_some_and(|known| known.spans.contains_key(&seconds)) {
            return Ok(());
        }
        if known.is_none() {
            put(format!("{STORE}{}", hex::encode(store.as_bytes())))?;
        }
        put(format!("{SPAN}{seconds}"))?;
        self.read_records()?;
        // A server may take the headers of a lock and do nothing with them.
        let records = self.records.read().clone();
        let record = records.as_ref().map(|it| it.spans.get(&seconds).unwrap_or(&it.first));
        match record.map(|record| self.bucket.retention(record)).transpose()?.flatten() {
            Some((_, true)) => Ok(()),
            _ => Err(io::Error::other(
                "the server has not locked what it was told to, or its versions cannot be listed",
            ))?,
        }
    }

    fn end_of(&self, name: ObjectName) -> Result<Option<SystemTime>, Error> {
        let Some(version) = self.histories.chosen(name)? else { return Ok(None) };
        let retention = self.bucket.retention(&version)?.filter(|&(_, is_firm)| is_firm);
        Ok(retention.and_then(|(end, _)| end.try_into().ok()))
    }

    fn extend(&self, file: ObjectName) -> Result<(), Error> {
        self.histories.of(file)?.map_or(Ok(()), |history| self.retain(file, &history))
    }

    fn extend_all(&self, kind: ObjectKind, ids: &[ObjectId]) -> Result<(), Error> {
        let Some((first, last)) = ids.first().zip(ids.last()) else { return Ok(()) };
        let is_due = |id: ObjectId| ids.binary_search_by(|other| id.cmp(other)).is_ok();
        self.retain_between(kind, (*first, *last), ids.len(), is_due)
    }

    fn extend_everything(&self) -> Result<(), Error> {
        let others = ObjectKind::ALL.iter().copied().filter(|&kind| {
            !self.passes(kind) && !matches!(kind, ObjectKind::Stripe | ObjectKind::Replica)
        });
        let all = (ObjectId(u128::MAX), ObjectId(0));
        others.chain([ObjectKind::Replica]).try_for_each(|kind| {
            // The commit marker counts for nothing in a locked copy.
            self.retain_between(kind, all, usize::MAX, |id| kind != ObjectKind::Replica || id.0 > 0)
        })
    }

    fn is_later(&self, name: ObjectName) -> Result<bool, Error> {
        let (shown, history) = (self.shown()?, self.histories.of(name)?);
        Ok(shown.zip(history).is_some_and(|(shown, history)| !shown.includes(&history)))
    }

    fn earlier_containers(
        &self,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let (shown, mut ids) = (self.shown()?, Vec::new());
        self.histories.scan(ObjectKind::Container, below, limit, |id, history| {
            ids.extend(shown.is_none_or(|shown| shown.includes(&history)).then_some(id));
            Ok(if ids.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(ids)
    }

    fn extend_records(&self, span: Duration) -> Result<(), Error> {
        let (Some(records), until) = (self.records.read().clone(), self.until()?) else {
            return Ok(());
        };
        self.bucket.retain(&records.first, until)?;
        for (&seconds, version) in &records.spans {
            if seconds == span.as_secs() {
                self.bucket.retain(version, until)?;
            } else {
                // Credentials that may not delete only leave the next run to name its span.
                self.bucket.delete_version(version).ok();
            }
        }
        Ok(())
    }

    fn has_hidden_entries(&self) -> Result<bool, Error> {
        Ok(self.shown()?.is_some_and(|shown| shown.has_hidden_entries))
    }
}
