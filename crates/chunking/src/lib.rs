//! Splits a stream into chunks, by content or at a fixed size.
//!
//! Content-defined cuts move with the data, so an insertion changes only the chunks around it and
//! the rest still deduplicate. They follow "The Design of Fast Content-Defined Chunking for Data
//! Deduplication Based Storage Systems" (FastCDC). Fixed-size chunks suit disk images, in which
//! nothing shifts.
//!
//! Cut points never depend on how the stream was split into reads. This crate never hashes,
//! stores or encrypts a chunk.
//!
//! ```
//! use sealstore_chunking::Chunker;
//!
//! let data = vec![7; 200_000];
//! let chunker = Chunker::default();
//!
//! // From memory.
//! assert_eq!(chunker.cuts(&data, true).sum::<usize>(), data.len());
//!
//! // From any reader.
//! let mut chunks = chunker.reader(data.as_slice());
//! while let Some(chunk) = chunks.next_chunk()? {
//!     assert!(chunk.len() <= chunker.max_len());
//! }
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]

mod chunker;
mod gear;
mod reader;

pub use chunker::{Chunker, SizeError};
pub use reader::ChunkReader;
