//! Which stripe each container is in, so that a store need not read them all after upkeep.
//!
//! It is a cache that a scan fills. It is believed only while it has seen every change since, so
//! after a crash the stripes are scanned again.

use std::{collections::BTreeMap, io, mem, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::{
    ObjectId,
    encoding::Fields,
    sorted::{SortedMap, is_present, newest_of},
};

/// A key is this byte and the id of a container that waits for a stripe.
const WAITING: u8 = 0;
/// A key is this byte, the id of a container and that of a stripe which it is in.
const MEMBER: u8 = 1;
/// A key is this byte and the id of a stripe.
const STRIPE: u8 = 2;
const MAX_UNSAVED: usize = 1 << 16;
/// A scan of so few containers costs no more than keeping their list.
const ALWAYS_SCANNED: u64 = 128;
/// In a large store only a scan finds a stripe whose own files are lost, so there is one this often.
const SCAN_INTERVAL: Duration = Duration::from_secs(30 * 24 * 3600);

/// It is empty unless the store is a folder, and open for writing.
#[derive(Default)]
pub(crate) struct Members(Mutex<Option<Cache>>);

struct Cache {
    map: SortedMap,
    unsaved: BTreeMap<Vec<u8>, Bytes>,
    state: State,
    /// Of a store with more containers than this, not even the stripes are listed.
    large_above: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unused,
    Filling,
    /// It was filled by a scan that ended at this time since 1970.
    Complete(Duration),
}

impl Members {
    /// Uses `map`. It is believed if the last writer left `mark`, from [`close`](Self::close).
    pub(crate) fn open(&self, map: SortedMap, mark: &[u8], large_above: u64) {
        let scanned = Fields(mark).u64().filter(|_| map.note() == mark).map(Duration::from_secs);
        let state = scanned.map_or(State::Unused, State::Complete);
        map.remove_strays().ok();
        *self.0.lock() = Some(Cache { map, unsaved: BTreeMap::new(), state, large_above });
    }

    /// Saves it, and returns a mark that fits only this state of it. `stamp` is a random number.
    pub(crate) fn close(&self, stamp: u128) -> Bytes {
        let Some(mut cache) = self.0.lock().take() else { return Bytes::new() };
        let State::Complete(scanned) = cache.state else { return Bytes::new() };
        if !cache.unsaved.is_empty() || cache.map.note().is_empty() {
            cache
                .save([&scanned.as_secs().to_le_bytes()[..], &stamp.to_le_bytes()].concat().into());
        }
        cache.map.note().clone()
    }

    /// Whether it can stand in for a scan at the time `now` since 1970.
    pub(super) fn is_complete(&self, now: Duration) -> bool {
        let state = self.0.lock().as_ref().map(|cache| cache.state);
        matches!(state, Some(State::Complete(scanned)) if scanned.abs_diff(now) < SCAN_INTERVAL)
    }

    /// Forgets everything. It then stays empty unless a scan `fills` it.
    pub(super) fn reset(&self, fills: bool) {
        if let Some(cache) = &mut *self.0.lock() {
            cache.reset();
            cache.state = if fills { State::Filling } else { State::Unused };
        }
    }

    /// Says that the scan has told it of every stripe.
    pub(super) fn end_scan(&self, now: Duration) {
        if let Some(cache) = self.0.lock().as_mut().filter(|it| it.state == State::Filling) {
            match cache.entries() > cache.large_above.min(ALWAYS_SCANNED) {
                true => cache.state = State::Complete(now),
                false => cache.reset(),
            }
        }
    }

    /// Whether it wants to hear of changes.
    pub(super) fn is_in_use(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|cache| cache.state != State::Unused)
    }

    /// Records that a stripe with these members exists, or no longer does.
    pub(super) fn set_stripe(&self, stripe: u128, members: &[ObjectId], exists: bool) {
        let keys =
            members.iter().map(|&id| [key(MEMBER, id), stripe.to_be_bytes().into()].concat());
        self.set(keys.chain([key(STRIPE, ObjectId(stripe))]), exists);
    }

    /// The ids of all stripes, least first, unless the store is large.
    pub(super) fn few_stripes(&self) -> io::Result<Option<Vec<u128>>> {
        let is_large = self.0.lock().as_ref().is_some_and(|it| it.entries() > it.large_above);
        (!is_large).then(|| self.ids_after(vec![STRIPE])).transpose()
    }

    /// Records that containers wait for a stripe, or no longer do.
    pub(super) fn set_waiting(&self, containers: &[ObjectId], are_waiting: bool) {
        self.set(containers.iter().map(|&id| key(WAITING, id)), are_waiting);
    }

    pub(super) fn waiting(&self) -> io::Result<Vec<ObjectId>> {
        Ok(self.ids_after(vec![WAITING])?.into_iter().map(ObjectId).collect())
    }

    pub(super) fn stripes_of(&self, container: ObjectId) -> io::Result<Vec<u128>> {
        self.ids_after(key(MEMBER, container))
    }

    /// The stripes of a container, or nothing unless all of them are known.
    pub(super) fn stripes_of_settled(&self, container: ObjectId) -> Vec<u128> {
        let state = self.0.lock().as_ref().map(|cache| cache.state);
        match state {
            Some(State::Complete(_)) => self.stripes_of(container).unwrap_or_default(),
            _ => Vec::new(),
        }
    }

    fn set(&self, keys: impl Iterator<Item = Vec<u8>>, are_present: bool) {
        let value = Bytes::from_static(if are_present { &[1] } else { &[] });
        if let Some(cache) = self.0.lock().as_mut().filter(|it| it.state != State::Unused) {
            cache.unsaved.extend(keys.map(|key| (key, value.clone())));
            if cache.unsaved.len() > MAX_UNSAVED {
                cache.save(Bytes::new());
            }
        }
    }

    /// The id that follows `prefix` in each key that starts with it.
    fn ids_after(&self, prefix: Vec<u8>) -> io::Result<Vec<u128>> {
        let cache = self.0.lock();
        let cache = cache.as_ref().filter(|it| it.state != State::Unused);
        let cache = cache.ok_or_else(|| io::Error::other("the list of their members was lost"))?;
        let keys = prefix.clone()..[&prefix[..], &[u8::MAX; 17]].concat();
        let unsaved = cache.unsaved.range(keys.clone()).map(|(k, v)| Ok((k.clone(), v.clone())));
        let entries = newest_of(vec![Box::new(unsaved), Box::new(cache.map.scan(keys))]);
        let id = |key: &[u8]| Fields(&key[prefix.len()..]).array().map_or(0, u128::from_be_bytes);
        entries.filter(is_present).map(|entry| Ok(id(&entry?.0))).collect()
    }
}

impl Cache {
    /// About one for each container.
    fn entries(&self) -> u64 {
        self.map.entries() + self.unsaved.len() as u64
    }

    fn save(&mut self, note: Bytes) {
        match self.map.add(mem::take(&mut self.unsaved).into_iter().map(Ok), note) {
            Ok(()) => self.map.merge_briefly(),
            Err(error) => {
                tracing::debug!(%error, "cannot save the members of the stripes");
                self.reset();
            }
        }
    }

    fn reset(&mut self) {
        self.state = State::Unused;
        self.unsaved.clear();
        // Whatever is left has a note that no later mark will equal.
        self.map.clear().ok();
    }
}

fn key(kind: u8, id: ObjectId) -> Vec<u8> {
    [&[kind][..], &id.0.to_be_bytes()].concat()
}
