//! Questions to the host's tag index. Its answers are hints, confirmed here against tables.

use alloc::{sync::Arc, vec::Vec};

use hashbrown::HashMap;
use sealstore_similarity::SuperFeature;

use crate::{
    Clue,
    ids::{ChunkId, DomainId, ObjectId},
    keys::{Keys, Tag},
    privacy::Label,
    read::{Reader, Table},
    store::Store,
};

impl Store {
    /// The ids under which these chunks were last stored. They may have been dropped since.
    pub(crate) fn find_stored(&self, labels: &[Label]) -> HashMap<Label, ChunkId> {
        let (keys, mut found) = (self.keys(), HashMap::new());
        let tag = |label: &Label| {
            let tag = keys.chunk_tag(label)?;
            self.host.platform().reveal(&label.fingerprint.0, Clue::Tag(tag.into()));
            Some(tag)
        };
        self.look_up(labels, tag, |label, table| {
            found.extend(table.find(label).map(|record| (*label, record.row.id)));
        });
        found
    }

    /// The last chunk that was stored with each of these features.
    pub(crate) fn find_similar(
        &self,
        features: &[(DomainId, SuperFeature)],
    ) -> HashMap<(DomainId, SuperFeature), ChunkId> {
        let (keys, mut found) = (self.keys(), HashMap::new());
        let tag = |&(domain, feature): &_| Some(keys.feature_tag(domain, feature));
        self.look_up(features, tag, |&key, table| {
            found.extend(table.find_similar(key.0, key.1).map(|record| (key, record.row.id)));
        });
        found
    }

    /// Asks about `keys` in one call. An index that fails costs space, not the backup.
    fn look_up<K>(
        &self,
        keys: &[K],
        tag: impl Fn(&K) -> Option<Tag>,
        mut confirm: impl FnMut(&K, &Table),
    ) {
        // Sorted and each once, so that the host sees neither their order nor their repeats.
        let mut tagged: Vec<(Tag, &K)> =
            keys.iter().filter_map(|key| Some((tag(key)?, key))).collect();
        tagged.sort_unstable_by_key(|(tag, _)| u64::from(*tag));
        tagged.dedup_by_key(|(tag, _)| u64::from(*tag));
        let hits = self.host.find_tags(tagged.iter().map(|(tag, _)| *tag).collect());
        let mut by_container: HashMap<ObjectId, Vec<&K>> = HashMap::new();
        for ((_, key), hit) in tagged.into_iter().zip(hits.unwrap_or_default()) {
            if let Some(container) = hit {
                by_container.entry(container).or_default().push(key);
            }
        }
        let visit = |id, table: &Arc<Table>| {
            by_container.get(&id).into_iter().flatten().for_each(|key| confirm(key, table))
        };
        Reader::new(self).visit_tables(by_container.keys().copied(), visit).ok();
    }
}

/// What the index learns of a container. Sorted, so that the host cannot tell which tags belong
/// to one chunk.
pub(crate) fn tags(keys: &Keys, table: &Table) -> Vec<u64> {
    let mut tags = Vec::new();
    for record in table.records() {
        tags.extend(keys.chunk_tag(&record.label()).map(u64::from));
        let features = record.row.sketch.iter().flat_map(|sketch| sketch.features());
        let domain = record.frame.lane.domain;
        tags.extend(features.map(|feature| u64::from(keys.feature_tag(domain, feature))));
    }
    tags.sort_unstable();
    tags.dedup();
    tags
}
