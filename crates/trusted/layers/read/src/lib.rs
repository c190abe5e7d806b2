//! From a chunk's id to its bytes, and from a snapshot's offsets to its chunks: tables, frames, the
//! cache, delta chains, recipes, and the planning of downloads.
//!
//! It never writes an object, and never puts a chunk in a reply without checking its fingerprint.
//! Start at [`ChunkStore`] and [`Reader`], and read `sealstore-write` next.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod chunk_store;
mod container_cache;
mod download;
mod frame;
mod loaded_table;
mod reader;
mod recipe;
mod table_loader;
mod tag_lookup;

pub use self::{
    chunk_store::ChunkStore,
    container_cache::{Cache, MIN_CACHE_BYTES},
    download::{Piece, Planner, Ranges},
    frame::{Body, Frame, FrameLocation, Record, locate_frames},
    loaded_table::{Table, count_frame, read_table},
    reader::{Overlay, Reader, chains::Chains, frames::ReadAhead},
    recipe::{
        checker::{CheckedNodes, RecipeCheck, RecipeChecker, Sample},
        cursor::{Cursor, parse_ranges},
        hash_tree::{GatheredPages, HashTree},
        nodes::{Extent, read_node},
        reconstruct::{link_to, renumbered},
    },
    table_loader::TableLoader,
};
