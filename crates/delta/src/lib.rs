//! A fast delta codec for similar chunks.
//!
//! A delta describes a target as copies from a base, with new bytes between them. It is laid out
//! for a general compressor to finish, many deltas at a time. In particular, a few bytes changed
//! in place are stored as their difference from the base, so a thousand addresses that all moved
//! by the same amount, or timestamps that all advanced alike, become one repeated string.
//!
//! This crate never does entropy coding, asks the CPU what it supports, or panics on a malformed
//! delta. It never checks integrity either: the wrong base may decode to wrong bytes, so verify the
//! result.
//!
//! ```
//! use sealstore_delta::{Encoder, decode};
//!
//! let base: String = (0..500).map(|n| format!("line {n} of the report\n")).collect();
//! let target = base[4000..].replace("line 300 ", "the corrected line ");
//!
//! let mut encoder = Encoder::new();
//! let delta = encoder.encode(base.as_bytes(), target.as_bytes(), 100).expect("they are close");
//!
//! // Only the part of the base that the delta uses need be kept.
//! let used = delta.base_range();
//! let mut stored = Vec::new();
//! delta.write(used.start, &mut stored);
//!
//! let mut restored = Vec::new();
//! decode(&base.as_bytes()[used], &stored, target.len(), &mut restored)?;
//! assert_eq!(restored, target.as_bytes());
//! # Ok::<(), sealstore_delta::DecodeError>(())
//! ```
//!
//! # Format
//!
//! Three little-endian bytes place a cursor in the base. Steps follow until the delta ends.
//! Numbers are LEB128. A step is:
//!
//! 1. a number, `count << 2 | kind`;
//! 2. `count` bytes, which `kind` explains;
//! 3. for kind 2 only, a zigzag-coded number that is added to the cursor;
//! 4. a number of bytes to copy from the cursor, which moves past them.
//!
//! | kind | the bytes | the cursor |
//! |---|---|---|
//! | 0, patch | are added to as many at the cursor, as little-endian integers that wrap | moves by `count` |
//! | 1, replace | are output as they are | moves by `count` |
//! | 2, jump | are output as they are | moves by the number that follows |

#![no_std]

extern crate alloc;

mod compare;
mod decode;
mod encode;
mod format;
mod index;
mod search;

pub use decode::{DecodeError, decode, decode_from_parts};
pub use encode::{Delta, Encoder};
