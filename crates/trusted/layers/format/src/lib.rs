//! The first layer of sealstore's trusted core: ids, chunk tables, compressed frames and recipe
//! nodes, as pure functions of bytes.
//!
//! A *container* is a stored object of *frames*, each some chunks compressed and encrypted together,
//! and a *table* that has a row for each chunk. A *recipe* lists the chunks of a snapshot.
//!
//! It never sees a key, and never calls the host. Read `sealstore-boundary` next.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;
#[cfg(test)]
extern crate std;

mod chunk;
mod codec;
mod error;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod ids;
mod label;
mod lru_budget;
mod noise;
mod places;
mod recipe;
mod table;
mod totals;
mod wire;

use alloc::vec::Vec;

pub use self::{
    chunk::{
        BLOCKS_FRAME_BYTES, Encoding, FrameClass, MAX_DELTA_DEPTH, MAX_FRAMES_NEEDED, Row,
        TAG_BYTES, Tier,
    },
    codec::{Codec, Codecs},
    error::{ErrorCode, Reason, Result, require},
    ids::{
        ChunkId, DomainId, Fingerprint, Generation, MAX_SEGMENT_CHUNKS, ObjectId, RealmId, Run,
        SegmentId, SnapshotId, TenantId,
    },
    label::{Label, TagDomain},
    lru_budget::{LRU_ENTRY_BYTES, LruBudget},
    places::{Home, Places, count_spans, for_each_move, placement, runs_of},
    recipe::{
        Link, MAX_LEVEL, Node,
        builder::{NodeSink, RecipeBuilder, raise},
        children_of, decode_either, last_first, leaf_digest,
        lock::Lock,
        total_surplus,
    },
    table::{FrameRows, TABLE_PART, decode_table, encode_table},
    totals::{add_totals, subtract_totals},
    wire::{Parser, WireWriter},
};

/// Turns damage into an absence, and leaves any other failure one.
pub fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(ErrorCode::Damaged) => Ok(None),
        read => read.map(Some),
    }
}

/// The `items`, sorted and each once.
pub fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items.dedup();
    items
}
