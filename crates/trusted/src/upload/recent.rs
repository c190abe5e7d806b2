//! An upload's own latest chunks. The host's index learns of them only once the log has.

use alloc::{collections::VecDeque, sync::Arc};

use hashbrown::HashMap;
use sealstore_similarity::SuperFeature;

use crate::{
    container::Record,
    ids::{ChunkId, Fingerprint, SegmentId},
    read::OwnSegments,
};

/// Published chunks stay a while, since batches that were looked up before may still come.
const MIN_CHUNKS_KEPT: usize = 8192;

#[derive(Default)]
pub(super) struct Recent {
    segments: OwnSegments,
    order: VecDeque<SegmentId>,
    by_fingerprint: HashMap<Fingerprint, ChunkId>,
    by_feature: HashMap<SuperFeature, Arc<Record>>,
}

impl Recent {
    pub(super) fn segments(&self) -> &OwnSegments {
        &self.segments
    }

    pub(super) fn find(&self, fingerprint: &Fingerprint) -> Option<ChunkId> {
        self.by_fingerprint.get(fingerprint).copied()
    }

    pub(super) fn find_similar(&self, feature: SuperFeature) -> Option<Arc<Record>> {
        self.by_feature.get(&feature).cloned()
    }

    pub(super) fn add(&mut self, record: &Arc<Record>) {
        let id = record.row.id;
        if id.ordinal == 0 {
            self.order.push_back(id.segment);
        }
        self.segments.entry(id.segment).or_default().push(record.clone());
        self.by_fingerprint.insert(record.row.fingerprint, id);
        self.by_feature.extend(features(record).map(|feature| (feature, record.clone())));
    }

    /// Drops the oldest segments, but none of the last `unpublished`.
    pub(super) fn trim(&mut self, unpublished: usize) {
        while self.order.len() > unpublished
            && self.by_fingerprint.len() > MIN_CHUNKS_KEPT
            && let Some(oldest) = self.order.pop_front()
        {
            for record in self.segments.remove(&oldest).unwrap_or_default() {
                self.by_fingerprint.remove(&record.row.fingerprint);
                for feature in features(&record) {
                    if self
                        .by_feature
                        .get(&feature)
                        .is_some_and(|last| last.row.id == record.row.id)
                    {
                        self.by_feature.remove(&feature);
                    }
                }
            }
        }
    }
}

fn features(record: &Record) -> impl Iterator<Item = SuperFeature> {
    record.row.sketch.into_iter().flat_map(|sketch| sketch.features())
}
