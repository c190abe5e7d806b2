//! Fetches the tables of containers from the host.

use alloc::{collections::BTreeMap, sync::Arc, vec::Vec};

use sealstore_boundary::Host;
use sealstore_format::{ObjectId, Result, distinct};
use sealstore_keys::Keys;
use sealstore_log::TagSource;

use crate::{container_cache::Cache, loaded_table::Table};

const TABLES_PER_CALL: usize = 16;

/// Fetches tables, and has the store's cache. The log has one too, to fill the host's index.
#[derive(Clone)]
pub struct TableLoader {
    /// Where the containers are stored.
    pub host: Host,
    /// Each of the host's reads waits for a network.
    pub is_remote: bool,
    /// The store's own cache.
    pub cache: Arc<Cache>,
}

impl TableLoader {
    /// Calls `visit` once with each of these tables that can be read, fetching in batches.
    pub(crate) fn visit(
        &self,
        keys: &Keys,
        cache: &Cache,
        ids: impl IntoIterator<Item = ObjectId>,
        mut visit: impl FnMut(ObjectId, &Arc<Table>),
    ) -> Result<()> {
        let mut ids = distinct(ids);
        ids.retain(|id| cache.tables.get(id).map(|table| visit(*id, &table)).is_none());
        if self.is_remote
            && let Some(later @ [_, ..]) = ids.get(TABLES_PER_CALL..)
        {
            self.host.prefetch(&[], later).ok();
        }
        for batch in ids.chunks(TABLES_PER_CALL) {
            for (&id, tail) in batch.iter().zip(self.host.read_tables(batch)?) {
                // A table that fails authentication is as good as missing.
                if let Ok(table) = cache.add_table(keys, id, &tail) {
                    visit(id, &table);
                }
            }
        }
        Ok(())
    }
}

impl TagSource for TableLoader {
    fn tags(&self, keys: &Keys, ids: Vec<ObjectId>) -> Result<BTreeMap<ObjectId, Vec<u64>>> {
        let mut all = BTreeMap::new();
        self.visit(keys, &self.cache, ids, |id, table| _ = all.insert(id, tags(keys, table)))?;
        Ok(all)
    }
}

/// The tags of a container, sorted so that the host cannot tell which belong to one chunk.
fn tags(keys: &Keys, table: &Table) -> Vec<u64> {
    let mut tags = Vec::new();
    for record in table.records() {
        tags.extend(keys.chunk_tag(&record.label()));
        let domain = record.frame.class.domain;
        tags.extend(record.row.features().map(|feature| keys.feature_tag(domain, feature)));
    }
    distinct(tags)
}
