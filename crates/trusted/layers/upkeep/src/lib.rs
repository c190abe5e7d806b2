//! Upkeep: garbage collection, optimizing, checking and repairing, beside uploads and downloads.
//!
//! Each brings a ledger up to the log, decides chunk by chunk, and then uses one mechanism: it writes
//! new containers, and appends an entry that moves chunks there. Every entry leaves a sound store,
//! so a run can stop anywhere. It never deletes on the word of an index or a listing.
//!
//! Start at `Ledger`, `RunState` and `resume`, then `Collector`, `Optimizer`, `Checker` and `Repairer`, and read
//! `sealstore-trusted` next. docs/internals/upkeep.md has the reasoning.

#![no_std]
#![forbid(unsafe_code)]
#![warn(clippy::indexing_slicing)]

extern crate alloc;

mod automatic_repair;
mod check;
mod collect;
mod context;
mod encode;
mod expire;
mod heal;
mod inspect;
mod job;
mod ledger;
mod lists;
mod log_usage;
mod losses;
mod optimize;
mod orphans;
mod progress;
mod rebuild;
mod repair;
mod request;
mod restate_list;
mod resume;
mod rewriter;
mod rules;
mod run;
mod run_history;
mod scheduler;
mod shorten;
mod side_work;
mod stack;
mod sweep;
mod verdicts;
mod walk;

pub use self::{
    context::UpkeepContext, job::UpkeepJob, request::runs_past_gap, scheduler::UpkeepScheduler,
    side_work::SideWork, verdicts::Audience,
};
