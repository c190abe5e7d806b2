//! The list of the containers that the log named as of one entry. It saves the next inventory from
//! reading the whole log.
//!
//! It is a [`SortedMap`] from the complement of each id, so that the greatest comes first, to its
//! [`Presence`] (1) and the length of its file (4), if that is known. The map's note is the
//! entry's number (8) and digest (32), and the count (8).

use std::{collections::BTreeMap, io, ops::RangeInclusive};

use bytes::Bytes;
use sealstore_authority::Digest;

use crate::{
    LogSummary, ObjectId,
    access::Access,
    encoding::Fields,
    sorted::{RunWriter, SortedMap},
};

const FOLDER: &str = "roster";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Expected {
    pub(super) id: ObjectId,
    /// The state in which it has already been reported, so that it is not reported again.
    pub(super) presence: Presence,
    /// The length that its header gives its file, once an inventory has read that.
    pub(super) length: Option<u32>,
}

impl Expected {
    fn new(id: ObjectId) -> Self {
        Self { id, presence: Presence::Whole, length: None }
    }

    fn value(&self) -> Bytes {
        let length = self.length.into_iter().flat_map(u32::to_le_bytes);
        [self.presence as u8].into_iter().chain(length).collect()
    }
}

/// How much of a container's file there is, from the best to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Whole = 0,
    Short = 1,
    Gone = 2,
}

/// For each container that some log entries add or retire, whether it is needed after them.
pub(super) type Changes = BTreeMap<ObjectId, bool>;

pub(super) struct ExpectedList {
    map: SortedMap,
    pub(super) entry: u64,
    pub(super) digest: Digest,
    pub(super) count: u64,
}

impl ExpectedList {
    /// Opens the list, unless it is missing or known to be damaged.
    pub(super) fn open(access: &Access) -> Option<Self> {
        let map = SortedMap::open(access.environment.clone(), &access.index_folder().join(FOLDER));
        let mut fields = Fields(map.note());
        let (entry, digest, count) = (fields.u64()?, fields.array::<32>()?.into(), fields.u64()?);
        Some(Self { map, entry, digest, count })
    }

    /// Whether reading it has failed.
    pub(super) fn is_damaged(&self) -> bool {
        self.map.is_damaged()
    }

    /// Moves the list on to the entry `last`, with the `changes` up to there and what was `found`.
    pub(super) fn advance(
        &self,
        last: &LogSummary,
        changes: &Changes,
        found: &[Expected],
    ) -> io::Result<()> {
        let (mut map, mut count) = (self.map.clone(), self.count);
        let keys: Vec<_> = changes.keys().map(|&id| key_of(id)).collect();
        let (known, mut entries) = (self.map.get(keys.iter().map(Vec::as_slice))?, BTreeMap::new());
        for ((key, known), (&id, &is_needed)) in keys.into_iter().zip(known).zip(changes) {
            if is_needed == known.is_empty() {
                count = count.saturating_add_signed(if is_needed { 1 } else { -1 });
                entries
                    .insert(key, if is_needed { Expected::new(id).value() } else { Bytes::new() });
            }
        }
        entries.extend(found.iter().map(|it| (key_of(it.id), it.value())));
        map.remove_strays()?;
        map.add(entries.into_iter().map(Ok), note(last, count))?;
        map.merge_briefly();
        Ok(())
    }
}

/// The containers among `ids` that are expected after `changes`, from the greatest id down.
pub(super) fn expected_in<'a>(
    saved: Option<&ExpectedList>,
    changes: &'a Changes,
    ids: RangeInclusive<u128>,
) -> impl Iterator<Item = io::Result<Expected>> + use<'a> {
    let (least, greatest) = (ObjectId(*ids.start()), ObjectId(*ids.end()));
    let keys = key_of(greatest)..[key_of(least), vec![0]].concat();
    let listed = saved.map(|saved| saved.map.scan(keys)).into_iter().flatten();
    let mut listed = listed.map(|entry| entry.map(|(key, value)| decode(&key, &value))).peekable();
    let mut changes = changes.range(least..=greatest).rev().peekable();
    std::iter::from_fn(move || {
        loop {
            let Some(&(&id, &is_needed)) = changes.peek() else { return listed.next() };
            if let Some(earlier) = listed.next_if(|it| !it.as_ref().is_ok_and(|it| it.id <= id)) {
                return Some(earlier);
            }
            changes.next();
            let known = listed.next_if(|it| it.as_ref().is_ok_and(|it| it.id == id));
            if is_needed {
                return known.or(Some(Ok(Expected::new(id))));
            }
        }
    })
}

/// Writes a new list. Dropping it before it is finished leaves the old list in place.
pub(super) struct ExpectedWriter {
    map: SortedMap,
    run: RunWriter,
    count: u64,
}

impl ExpectedWriter {
    pub(super) fn new(access: &Access) -> io::Result<Self> {
        let map = SortedMap::empty(access.environment.clone(), &access.index_folder().join(FOLDER));
        Ok(Self { run: map.writer()?, map, count: 0 })
    }

    /// Containers must come from the greatest id down.
    pub(super) fn push(&mut self, container: Expected) -> io::Result<()> {
        self.count += 1;
        self.run.push(&key_of(container.id), &container.value())
    }

    pub(super) fn finish(mut self, last: &LogSummary) -> io::Result<()> {
        self.map.replace_all(self.run, note(last, self.count))
    }
}

fn note(last: &LogSummary, count: u64) -> Bytes {
    [&last.number.to_le_bytes()[..], last.digest.as_bytes(), &count.to_le_bytes()].concat().into()
}

fn key_of(id: ObjectId) -> Vec<u8> {
    (!id.0).to_be_bytes().into()
}

fn decode(key: &[u8], value: &[u8]) -> Expected {
    let id = ObjectId(!u128::from_be_bytes(Fields(key).array().unwrap_or_default()));
    let mut fields = Fields(value);
    let presence = match fields.array() {
        Some([0]) => Presence::Whole,
        Some([1]) => Presence::Short,
        _ => Presence::Gone,
    };
    Expected { id, presence, length: fields.u32() }
}
