//! What exists in a store: the hash-chained [`Log`] with its checkpoints, and what follows from it.
//! That is the policy, each tenant's snapshot list, the clock, and where each chunk lies.
//!
//! It never reads or writes a container, and never believes the host's catalog without checking it
//! against the log. Start at [`Log`], go on to its writer, and read `sealstore-read` next.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod access;
mod clock;
mod directory;
mod entry;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod history;
mod job_name;
mod jobs;
mod list_block;
mod list_head;
mod list_links;
mod log;
mod open;
mod outline;
mod salvage;
mod snapshots;
mod state;
mod suspects;
mod writer;

pub use self::{
    access::{Permissions, Policy, Tenant},
    clock::Moment,
    directory::Version,
    entry::{
        Entry, PAGE_PREFIXES, Position, TRAIL_PAGE_BYTES, UNKNOWN_PREFIX, prefix_of, store_header,
    },
    history::History,
    job_name::JobName,
    jobs::{
        JobCache,
        health::{Deadline, JobReport},
    },
    list_block::{IndexRow, SearchKey},
    list_head::{
        check_amendments, counted_bytes, has_many_amendments, kept_bytes, last_journal_backup,
        logical_bytes, quota_overhead, quota_room, volume_lengths,
    },
    log::{Condition, DamageVersion, Log, LogOptions, TagSource},
    salvage::Counts,
    snapshots::{
        SnapshotList,
        chain::{Chain, again_if_restated},
        index::visit_index,
        info::SnapshotInfo,
        remains::Remains,
        scan::ListScan,
        search::{ListSearch, SearchState},
        volume_state,
    },
    state::UNKNOWN_DIGEST,
    suspects::Suspicion,
    writer::Change,
};
