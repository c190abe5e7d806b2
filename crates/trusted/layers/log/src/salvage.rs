//! What a repair needs to rebuild a log that has lost entries.
//!
//! Nothing here is proven by the hash chain: a lost entry may have revoked an identity, and the
//! host chooses which entries are lost. So a store that was opened this way serves only its owner's
//! `check` and `repair`.

use alloc::{collections::BTreeSet, vec::Vec};

use sealstore_format::{Result, TenantId, add_totals, subtract_totals};
use sealstore_proto::v1::StoreTotals;

use crate::{
    entry::{Entry, Position},
    log::Log,
};

/// What a log's entries add up to.
pub struct Counts {
    /// The totals of all containers.
    pub totals: StoreTotals,
    /// How many containers each key generation has.
    pub containers: Vec<u64>,
}

impl Log {
    /// The head of the log, and the counts as of it.
    pub fn counts(&self) -> (Position, Counts) {
        let state = self.state.lock();
        let containers = state.recorded.containers.clone();
        (state.head(), Counts { totals: state.totals, containers })
    }

    /// Corrects the counts by the difference between what the log `claimed` and what was `found`.
    pub fn correct(&self, claimed: &Counts, found: &Counts) {
        let mut state = self.state.lock();
        add_totals(&mut state.totals, &found.totals);
        subtract_totals(&mut state.totals, &claimed.totals);
        let counts = &mut state.recorded.containers;
        counts.resize(counts.len().max(found.containers.len()), 0);
        for (place, count) in counts.iter_mut().enumerate() {
            let [claimed, found] =
                [claimed, found].map(|it| *it.containers.get(place).unwrap_or(&0));
            *count = count.saturating_add(found).saturating_sub(claimed);
        }
    }

    /// Has a snapshot list go on at `place`, after records that only the catalog had.
    pub fn skip_records(&self, tenant: TenantId, place: u64) {
        let mut state = self.state.lock();
        let head = state.lists.entry(tenant).or_default();
        (head.tenant, head.records) = (tenant.into(), head.records.max(place));
    }

    /// Every tenant that has a snapshot list, or that the policy knows.
    pub fn tenants(&self) -> Result<BTreeSet<TenantId>> {
        let state = self.state.lock();
        let listed = state.policy.body.tenants.iter().map(|tenant| TenantId::try_from(&tenant.id));
        listed.chain(state.lists.keys().copied().map(Ok)).collect()
    }

    /// Puts an entry's list records in the catalog, beside those that only the catalog still has.
    pub fn restore_list_records(&self, entry: &Entry) -> Result<()> {
        let writer = self.writer();
        let cursor = self.host.cursors()?.catalog;
        self.directory.suspect_caches();
        writer.put_list_records(cursor, &entry.body)
    }
}
