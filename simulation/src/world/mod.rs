//! What every part of a run shares: its randomness, its clock, its tasks, its faults and its trace.
//!
//! A run has a thread to itself, and all of this is local to that thread. The product reaches it
//! through traits that must be `Send` and `Sync`, so nothing is gained by passing it around.

pub(crate) mod clock;
pub(crate) mod dice;
pub(crate) mod faults;
pub(crate) mod tally;
pub(crate) mod tasks;
pub(crate) mod trace;
