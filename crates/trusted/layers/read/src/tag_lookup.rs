//! Questions to the host's tag index. Its answers are hints, confirmed here against tables.

use alloc::{sync::Arc, vec::Vec};
use core::hash::Hash;

use hashbrown::HashMap;
use sealstore_format::{ChunkId, DomainId, Label, ObjectId};
use sealstore_similarity::SuperFeature;

use crate::{chunk_store::ChunkStore, frame::Record, loaded_table::Table};

impl ChunkStore {
    /// The ids under which these chunks were last stored. They may have been dropped since.
    pub fn find_stored(&self, labels: &[Label]) -> HashMap<Label, ChunkId> {
        let keys = self.log.keys();
        let tag = |label: &Label| {
            let tag = keys.chunk_tag(label)?;
            #[cfg(feature = "probe")]
            self.log.host.probe.tagged(&label.fingerprint, tag);
            Some(tag)
        };
        self.look_up(labels, tag, |table, label| table.find(label))
    }

    /// The last chunk that was stored with each of these features.
    pub fn find_similar(
        &self,
        features: &[(DomainId, SuperFeature)],
    ) -> HashMap<(DomainId, SuperFeature), ChunkId> {
        let keys = self.log.keys();
        let tag = |&(domain, feature): &_| Some(keys.feature_tag(domain, feature));
        self.look_up(features, tag, |table, &(domain, feature)| table.find_similar(domain, feature))
    }

    /// Asks about `keys` in one call. An index that fails costs space, not the backup.
    fn look_up<K: Copy + Eq + Hash>(
        &self,
        keys: &[K],
        tag: impl Fn(&K) -> Option<u64>,
        confirm: impl for<'t> Fn(&'t Table, &K) -> Option<&'t Record>,
    ) -> HashMap<K, ChunkId> {
        // The tags go sorted and each once, so that the host sees neither order nor repeats.
        let mut tagged: Vec<(u64, &K)> =
            keys.iter().filter_map(|key| Some((tag(key)?, key))).collect();
        tagged.sort_unstable_by_key(|(tag, _)| *tag);
        tagged.dedup_by_key(|(tag, _)| *tag);
        let hits = self.log.host.find_tags(tagged.iter().map(|(tag, _)| *tag).collect());
        let mut by_container: HashMap<ObjectId, Vec<&K>> = HashMap::new();
        for ((_, key), hit) in tagged.into_iter().zip(hits.unwrap_or_default()) {
            if let Some(container) = hit {
                by_container.entry(container).or_default().push(key);
            }
        }
        let mut found = HashMap::new();
        let visit = |id, table: &Arc<Table>| {
            for &key in by_container.get(&id).into_iter().flatten() {
                found.extend(confirm(table, key).map(|record| (*key, record.row.id)));
            }
        };
        self.reader().visit_tables(by_container.keys().copied(), visit).ok();
        found
    }
}
