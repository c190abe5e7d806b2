//! What looking at every byte of something finds.

use crate::Part;

/// The state of an object, or of a store's caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Every byte is as it was written.
    Sound,
    /// Something is wrong that redundancy can put right. Reads give the right bytes meanwhile.
    Mendable,
    /// It was mendable, and has been put right.
    Mended,
    /// It is beyond its redundancy, and was left as it is.
    Damaged,
    /// Nothing is left of it.
    Missing,
}

/// What reading all of an object found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// Its state.
    pub health: Health,
    /// The whole payload, with zeros in the sectors that are lost. Nothing if the header is lost.
    pub part: Option<Part>,
    /// How many of the payload's last bytes are its tail.
    pub tail_length: u32,
    /// What the inspection read from the storage.
    pub bytes_read: u64,
}
