//! The chunk tables of one segment, ready for look-ups.

use alloc::{sync::Arc, vec::Vec};

use sealstore_similarity::SuperFeature;

use crate::{container::Record, ids::Fingerprint};

pub(crate) struct Segment {
    /// By ordinal.
    records: Vec<Arc<Record>>,
    /// Places in `records`, sorted for binary search.
    by_fingerprint: Vec<(u32, u16)>,
    by_feature: Vec<([u8; 5], u16)>,
}

impl Segment {
    pub(super) fn new(mut records: Vec<Arc<Record>>) -> Self {
        records.sort_by_key(|record| record.row.id.ordinal);
        records.dedup_by_key(|record| record.row.id.ordinal);
        let (mut by_fingerprint, mut by_feature) = (Vec::with_capacity(records.len()), Vec::new());
        for (place, record) in (0..).zip(&records) {
            by_fingerprint.push((short(&record.row.fingerprint), place));
            let features = record.row.sketch.iter().flat_map(|sketch| sketch.features());
            by_feature.extend(features.map(|feature| (feature.to_bytes(), place)));
        }
        by_fingerprint.sort_unstable();
        by_feature.sort_unstable();
        by_feature.shrink_to_fit();
        Self { records, by_fingerprint, by_feature }
    }

    /// Roughly the memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        self.records.len() * (size_of::<Record>() + 56) + self.by_feature.len() * 8
    }

    pub(crate) fn records(&self) -> &[Arc<Record>] {
        &self.records
    }

    pub(super) fn get(&self, ordinal: u32) -> Option<&Arc<Record>> {
        self.records
            .get(self.records.binary_search_by_key(&ordinal, |record| record.row.id.ordinal).ok()?)
    }

    pub(crate) fn find(&self, fingerprint: &Fingerprint) -> Option<&Arc<Record>> {
        let key = short(fingerprint);
        let start = self.by_fingerprint.partition_point(|entry| entry.0 < key);
        let matches = self.by_fingerprint.get(start..)?.iter().take_while(|entry| entry.0 == key);
        let mut records = matches.filter_map(|entry| self.records.get(usize::from(entry.1)));
        records.find(|record| record.row.fingerprint == *fingerprint)
    }

    /// The last chunk that has `feature`.
    pub(crate) fn find_similar(&self, feature: SuperFeature) -> Option<&Arc<Record>> {
        let key = feature.to_bytes();
        let end = self.by_feature.partition_point(|entry| entry.0 <= key);
        let entry = self.by_feature.get(end.checked_sub(1)?).filter(|entry| entry.0 == key)?;
        self.records.get(usize::from(entry.1))
    }
}

fn short(fingerprint: &Fingerprint) -> u32 {
    fingerprint.words().next().unwrap_or_default()
}
