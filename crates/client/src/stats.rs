//! How much is stored, and what each stage of reduction saved.

use sealstore_proto::v1;

/// Totals of a tenant, or of the whole store for the owner and for upkeep identities.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The snapshots that exist.
    pub snapshots: u64,
    /// The sum of their sizes.
    pub logical_bytes: u64,
    /// What reduction did. A tenant gets none of it, since it depends on other tenants' data.
    pub store: Option<StoreTotals>,
}

/// The bytes left after each stage. Dead chunks count until their container is rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreTotals {
    /// What uploads appended, less what garbage collection has found to be in no snapshot.
    pub received_bytes: u64,
    /// The bytes left after deduplication.
    pub unique_bytes: u64,
    /// The bytes left after delta compression too.
    pub after_delta_bytes: u64,
    /// The bytes left after frame compression too.
    pub after_compression_bytes: u64,
    /// The bytes of recipes and chunk tables, which the other totals do not include.
    pub metadata_bytes: u64,
    /// The stored chunks of content.
    pub chunks: u64,
    /// How many of them are deltas.
    pub delta_chunks: u64,
    /// The containers.
    pub containers: u64,
    /// The bytes that uploads stored without deltas, for lack of locality, and that wait for
    /// `optimize`.
    pub deferred_bytes: u64,
}

impl Stats {
    pub(crate) fn from_wire(wire: v1::Stats) -> Self {
        let store = wire.store.map(|totals| StoreTotals {
            received_bytes: totals.received_bytes,
            unique_bytes: totals.unique_bytes,
            after_delta_bytes: totals.after_delta_bytes,
            after_compression_bytes: totals.after_compression_bytes,
            metadata_bytes: totals.metadata_bytes,
            chunks: totals.chunks,
            delta_chunks: totals.delta_chunks,
            containers: totals.containers,
            deferred_bytes: totals.deferred_bytes,
        });
        Self { snapshots: wire.snapshots, logical_bytes: wire.logical_bytes, store }
    }
}
