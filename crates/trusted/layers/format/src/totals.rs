//! Sums of the store's totals.

use sealstore_proto::v1::StoreTotals;

/// Adds `gained` to `totals`, field by field.
pub fn add_totals(totals: &mut StoreTotals, gained: &StoreTotals) {
    combine(totals, gained, u64::saturating_add);
}

/// Takes `lost` from `totals`, field by field. None goes below 0.
pub fn subtract_totals(totals: &mut StoreTotals, lost: &StoreTotals) {
    combine(totals, lost, u64::saturating_sub);
}

fn combine(totals: &mut StoreTotals, other: &StoreTotals, operation: fn(u64, u64) -> u64) {
    for (total, other) in [
        (&mut totals.received_bytes, other.received_bytes),
        (&mut totals.unique_bytes, other.unique_bytes),
        (&mut totals.after_delta_bytes, other.after_delta_bytes),
        (&mut totals.after_compression_bytes, other.after_compression_bytes),
        (&mut totals.metadata_bytes, other.metadata_bytes),
        (&mut totals.chunks, other.chunks),
        (&mut totals.delta_chunks, other.delta_chunks),
        (&mut totals.containers, other.containers),
        (&mut totals.deferred_bytes, other.deferred_bytes),
    ] {
        *total = operation(*total, other);
    }
}
