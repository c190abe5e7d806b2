//! What uploads and upkeep both need to store chunks: choosing the bases of deltas, writing
//! containers, and the pins that keep upkeep from taking away what an upload relies on.
//!
//! It never appends to the log, so nothing that it stores exists until its caller says so. Read
//! `sealstore-upload` next, and then `sealstore-upkeep`.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod bases;
mod container_writer;
mod pins;
mod reduction;
mod space;

pub use self::{
    bases::{Base, BaseHint, BasePosition, BaseRules, DeltaMaker},
    container_writer::{FrameRecords, PendingContainer, Written, lane_of, write_containers},
    pins::{Pin, PinTable, UploadPins},
    reduction::Reduction,
    space::Space,
};
