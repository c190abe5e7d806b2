//! From a chunk's id to its bytes, and from a snapshot's offsets to its chunks: tables, frames, the
//! cache, delta chains, recipes, and the planning of downloads.
//!
//! It never writes an object, and never hands out a chunk without checking its fingerprint. Start at
//! [`ChunkStore`] and [`Reader`], and read `sealstore-write` next.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod cache;
mod chunk_store;
mod download;
mod frame;
mod index;
mod reader;
mod recipe;
mod table;
mod table_loader;

pub use self::{
    cache::{Cache, MIN_CACHE_BYTES},
    chunk_store::ChunkStore,
    download::{Piece, Planner, Ranges},
    frame::{Body, Frame, Place, Record},
    reader::{Overlay, Reader, chains::Chains, frames::ReadAhead},
    recipe::{
        audit::{CheckHints, RecipeCheck, RecipeChecker, Sample},
        cursor::{Cursor, parse_ranges},
        forensics::{Renumbering, link_to},
        hash_tree::{GatheredPages, HashTree},
        nodes::{Extent, read_node},
    },
    table::{Table, count_frame, read_table},
    table_loader::TableLoader,
};
