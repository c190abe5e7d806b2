//! The chunk table of one container, ready for look-ups.

use alloc::{sync::Arc, vec::Vec};

use sealstore_proto::v1::StoreTotals;
use sealstore_similarity::SuperFeature;

use crate::{
    container::{FrameRecords, Record, count_frame},
    ids::{ChunkId, DomainId, Fingerprint},
};

/// Its rows may be dead; only the directory says which are not.
pub(crate) struct Table {
    /// What the container adds to the store's totals.
    pub(crate) totals: StoreTotals,
    /// As they lie in the container.
    records: Vec<Arc<Record>>,
    /// Places in `records`, sorted for binary search.
    by_id: Vec<(ChunkId, u16)>,
    by_fingerprint: Vec<(u32, u16)>,
    by_feature: Vec<([u8; 5], u16)>,
}

impl Table {
    pub(super) fn new(frames: Vec<FrameRecords>, stored_length: usize) -> Self {
        let mut totals = StoreTotals {
            containers: 1,
            metadata_bytes: stored_length as u64,
            ..Default::default()
        };
        for records in &frames {
            let place = records.first().and_then(|first| first.frame.place());
            count_frame(records, place.map_or(0, |place| place.stored_length), &mut totals);
        }
        let records: Vec<_> = frames.into_iter().flatten().collect();
        let (mut by_id, mut by_fingerprint, mut by_feature) =
            (Vec::with_capacity(records.len()), Vec::with_capacity(records.len()), Vec::new());
        for (record, place) in records.iter().zip(0..=u16::MAX) {
            by_id.push((record.row.id, place));
            by_fingerprint.push((short(&record.row.fingerprint), place));
            let features = record.row.sketch.iter().flat_map(|sketch| sketch.features());
            by_feature.extend(features.map(|feature| (feature.to_bytes(), place)));
        }
        by_id.sort_unstable();
        by_fingerprint.sort_unstable();
        by_feature.sort_unstable();
        by_feature.shrink_to_fit();
        Self { totals, records, by_id, by_fingerprint, by_feature }
    }

    /// Roughly the memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        512 + self.records.len() * (size_of::<Record>() + 80) + self.by_feature.len() * 8
    }

    pub(crate) fn records(&self) -> &[Arc<Record>] {
        &self.records
    }

    pub(super) fn get(&self, id: ChunkId) -> Option<&Arc<Record>> {
        let found = self.by_id.binary_search_by_key(&id, |entry| entry.0).ok()?;
        self.records.get(usize::from(self.by_id.get(found)?.1))
    }

    pub(crate) fn find(&self, fingerprint: &Fingerprint) -> Option<&Arc<Record>> {
        let key = short(fingerprint);
        let start = self.by_fingerprint.partition_point(|entry| entry.0 < key);
        let matches = self.by_fingerprint.get(start..)?.iter().take_while(|entry| entry.0 == key);
        let mut records = matches.filter_map(|entry| self.records.get(usize::from(entry.1)));
        records.find(|record| record.row.fingerprint == *fingerprint)
    }

    /// The last chunk of `domain` that has `feature`.
    pub(crate) fn find_similar(
        &self,
        domain: DomainId,
        feature: SuperFeature,
    ) -> Option<&Arc<Record>> {
        let key = feature.to_bytes();
        let end = self.by_feature.partition_point(|entry| entry.0 <= key);
        let matches = self.by_feature.get(..end)?.iter().rev().take_while(|entry| entry.0 == key);
        let mut records = matches.filter_map(|entry| self.records.get(usize::from(entry.1)));
        records.find(|record| record.frame.lane.domain == domain)
    }
}

fn short(fingerprint: &Fingerprint) -> u32 {
    fingerprint.words().next().unwrap_or_default()
}
