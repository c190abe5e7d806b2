//! Which bytes of an object to read, and what a read returns.

use bytes::Bytes;

/// Which bytes of a payload to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Span {
    /// All of it.
    Whole,
    /// The last bytes, as many as its creator said.
    Tail,
    /// A range, which must lie inside the payload.
    Range {
        /// Where it starts.
        offset: u64,
        /// How many bytes it has.
        length: u64,
    },
}

/// Some of an object's payload, with what is needed to decrypt it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// Which of the store's keys encrypted the payload.
    pub key_generation: u32,
    /// The salt from which the object's own key is derived.
    pub salt: [u8; 32],
    /// The bytes asked for.
    pub payload: Bytes,
}
