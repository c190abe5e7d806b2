//! An upload's own latest chunks. The host learns of them only once the log has.

use alloc::{collections::VecDeque, sync::Arc, vec::Vec};

use hashbrown::HashMap;
use sealstore_format::{ChunkId, Label, Places, Result, SegmentId};
use sealstore_log::{Log, Version};
use sealstore_read::{Overlay, Record};
use sealstore_similarity::SuperFeature;

/// Published chunks stay a while, since batches that were looked up before may still come.
const MIN_CHUNKS_KEPT: usize = 8192;

#[derive(Default)]
pub(crate) struct Recent {
    /// The records of each segment, by ordinal.
    segments: HashMap<SegmentId, Vec<Arc<Record>>>,
    order: VecDeque<SegmentId>,
    /// Segments that upkeep may have moved, so that only the directory knows where they are.
    outdated: Vec<SegmentId>,
    version: Option<Version>,
    by_label: HashMap<Label, ChunkId>,
    by_feature: HashMap<SuperFeature, ChunkId>,
}

impl Recent {
    pub(crate) fn find(&self, label: &Label) -> Option<ChunkId> {
        self.by_label.get(label).copied()
    }

    pub(crate) fn find_similar(&self, feature: SuperFeature) -> Option<ChunkId> {
        self.by_feature.get(&feature).copied()
    }

    pub(crate) fn add(&mut self, record: &Arc<Record>) {
        let id = record.row.id;
        if id.ordinal == 0 {
            self.order.push_back(id.segment);
        }
        self.segments.entry(id.segment).or_default().push(record.clone());
        self.by_label.insert(record.label(), id);
        self.by_feature.extend(record.row.features().map(|feature| (feature, id)));
    }

    /// Returns a version of the directory at which all that this tells a reader is true.
    pub(crate) fn refresh(&mut self, log: &Log) -> Result<Version> {
        let version = log.directory.version();
        if self.version != Some(version) {
            let (ids, mut published): (Vec<_>, _) =
                (self.order.iter().copied().collect(), Vec::new());
            log.directory.load(&ids, |id, _| published.push(id))?;
            (self.outdated, self.version) = (published, Some(version));
        }
        Ok(version)
    }

    /// Drops the oldest segments, but none of the last `unpublished`.
    pub(crate) fn trim(&mut self, unpublished: usize) {
        while self.order.len() > unpublished
            && self.by_label.len() > MIN_CHUNKS_KEPT
            && let Some(oldest) = self.order.pop_front()
        {
            for record in self.segments.remove(&oldest).unwrap_or_default() {
                self.by_label.remove(&record.label());
                for feature in record.row.features() {
                    if self.find_similar(feature) == Some(record.row.id) {
                        self.by_feature.remove(&feature);
                    }
                }
            }
        }
    }
}

impl Overlay for Recent {
    fn record(&self, id: ChunkId) -> Option<Arc<Record>> {
        let records =
            self.segments.get(&id.segment).filter(|_| !self.outdated.contains(&id.segment));
        records?.get(id.ordinal as usize).cloned()
    }

    fn places(&self, id: SegmentId) -> Result<Option<Arc<Places>>> {
        let is_own = self.segments.contains_key(&id) && !self.outdated.contains(&id);
        Ok(is_own.then(Arc::default))
    }
}
