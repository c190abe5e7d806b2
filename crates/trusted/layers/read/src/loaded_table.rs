//! The chunk table of one container, ready for look-ups.
//!
//! A table is often read for one row, so each kind of look-up sorts its keys only when first used.

use alloc::vec::Vec;

use sealstore_format::{
    ChunkId, DomainId, Encoding, ErrorCode, Fingerprint, Generation, Label, ObjectId, Result, Row,
    TABLE_PART, decode_table, require,
};
use sealstore_keys::Keys;
use sealstore_proto::{
    internal::{ObjectKind, Part},
    v1::StoreTotals,
};
use sealstore_similarity::{Sketch, SuperFeature};
use spin::Once;

use crate::frame::{Body, Frame, Record, locate_frames};

/// The chunks of one container. Some may be dead, and only the directory says which.
pub struct Table {
    /// The records, in the order of the container.
    records: Vec<Record>,
    stored_length: usize,
    by_id: SortedKeys,
    by_fingerprint: SortedKeys,
    by_feature: SortedKeys,
}

/// Keys of 48 bits, each above the 16-bit number of its record, and sorted.
#[derive(Default)]
struct SortedKeys(Once<Vec<u64>>);

impl SortedKeys {
    /// The places of the records that have `key` among their `keys`, in order.
    fn places<K: IntoIterator<Item = u64>>(
        &self,
        records: &[Record],
        keys: fn(&Record) -> K,
        key: u64,
    ) -> impl DoubleEndedIterator<Item = usize> {
        let entries = self.0.call_once(|| {
            let mut entries = Vec::with_capacity(records.len());
            for (record, place) in records.iter().zip(0..=u16::MAX) {
                entries.extend(keys(record).into_iter().map(|key| key << 16 | u64::from(place)));
            }
            entries.sort_unstable();
            entries.shrink_to_fit();
            entries
        });
        let start = entries.partition_point(|entry| entry >> 16 < key);
        let end = entries.partition_point(|entry| entry >> 16 <= key);
        entries.get(start..end).unwrap_or_default().iter().map(|&entry| usize::from(entry as u16))
    }
}

impl Table {
    pub(crate) fn new(records: Vec<Record>, stored_length: usize) -> Self {
        let (by_id, by_fingerprint, by_feature) = Default::default();
        Self { records, stored_length, by_id, by_fingerprint, by_feature }
    }

    /// What the container adds to the store's totals.
    pub fn totals(&self) -> StoreTotals {
        let metadata_bytes = self.stored_length as u64;
        let mut totals = StoreTotals { containers: 1, metadata_bytes, ..Default::default() };
        for records in self.records.chunk_by(|a, b| a.frame.serial == b.frame.serial) {
            let place = records.first().and_then(|first| first.frame.place());
            count_frame(records.iter(), place.map_or(0, |place| place.stored_length), &mut totals);
        }
        totals
    }

    /// Roughly the most memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        let sketches = self.records.iter().filter(|record| record.row.sketch.is_some()).count();
        512 + self.records.len() * (size_of::<Record>() + 16) + sketches * Sketch::FEATURES * 8
    }

    /// All its chunks, in order.
    pub fn records(&self) -> &[Record] {
        &self.records
    }

    /// The chunk with this id, and those that lie after it.
    pub(crate) fn starting_at(&self, id: ChunkId) -> &[Record] {
        let places = self.by_id.places(&self.records, |record| [id_key(record.row.id)], id_key(id));
        let mut rests = places.filter_map(|place| self.records.get(place..));
        rests.find(|rest| rest.first().is_some_and(|first| first.row.id == id)).unwrap_or_default()
    }

    pub(crate) fn find(&self, label: &Label) -> Option<&Record> {
        let keys = |record: &Record| [fingerprint_key(&record.row.fingerprint)];
        let places =
            self.by_fingerprint.places(&self.records, keys, fingerprint_key(&label.fingerprint));
        let mut records = places.filter_map(|place| self.records.get(place));
        records.find(|record| record.label() == *label)
    }

    /// The last chunk of `domain` that has `feature`.
    pub(crate) fn find_similar(&self, domain: DomainId, feature: SuperFeature) -> Option<&Record> {
        let keys = |record: &Record| record.row.features().map(feature_key);
        let places = self.by_feature.places(&self.records, keys, feature_key(feature));
        let mut records = places.rev().filter_map(|place| self.records.get(place));
        records.find(|record| record.frame.class.domain == domain)
    }
}

fn id_key(ChunkId { segment, ordinal }: ChunkId) -> u64 {
    let [a, b, c, d, ..] = segment.0;
    u64::from(u32::from_le_bytes([a, b, c, d])) << 16 | u64::from(ordinal as u16)
}

fn fingerprint_key(fingerprint: &Fingerprint) -> u64 {
    fingerprint.words().next().unwrap_or_default().into()
}

fn feature_key(feature: SuperFeature) -> u64 {
    feature.to_bytes().into_iter().fold(0, |key, byte| key << 8 | u64::from(byte))
}

/// Decrypts and parses the table that is the `tail` of `container`.
pub fn read_table(keys: &Keys, container: ObjectId, tail: &Part) -> Result<Vec<Record>> {
    let generation = Generation(tail.key_generation);
    let salt: [u8; 32] = tail.salt.as_ref().try_into().map_err(|_| ErrorCode::Damaged)?;
    let table = keys
        .cipher(ObjectKind::Container, container, generation, &salt)?
        .decrypt(TABLE_PART, &tail.payload)?;
    let frames = decode_table(&table)?;
    let mut records = Vec::with_capacity(frames.iter().map(|frame| frame.rows.len()).sum());
    let locations = locate_frames(container, generation, salt, &frames);
    for (listed, location) in frames.into_iter().zip(locations) {
        // Otherwise an exposed key could pass a forgery off as data that is still secret.
        require(listed.class.origin <= generation, ErrorCode::Damaged)?;
        let (frame, mut end) = (Frame::new(listed.class, Body::Stored(location)), 0);
        let record = |row: Row| {
            let offset = end;
            end += row.encoded_length;
            Record { row, frame: frame.clone(), offset }
        };
        records.extend(listed.rows.into_iter().map(record));
    }
    Ok(records)
}

/// Adds a frame with these `records` to `totals`.
pub fn count_frame<'a>(
    records: impl Iterator<Item = &'a Record> + Clone,
    stored_length: u32,
    totals: &mut StoreTotals,
) {
    if records.clone().any(|record| record.row.encoding == Encoding::Node) {
        totals.metadata_bytes += u64::from(stored_length);
        return;
    }
    totals.after_compression_bytes += u64::from(stored_length);
    for Record { row, .. } in records {
        totals.chunks += 1;
        totals.delta_chunks += u64::from(row.encoding.base().is_some());
        totals.unique_bytes += u64::from(row.length);
        totals.after_delta_bytes += u64::from(row.encoded_length);
    }
}
