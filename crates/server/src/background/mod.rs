//! The work that a serving daemon does without being asked.
//!
//! Each task is a future that loops until it is dropped, which is safe between any two steps. A
//! failure is logged and tried again later, and never stops the daemon.

mod auto_repair;
mod blocking;
mod bucket_writer;
mod log_follower;
mod probe;
mod scheduled_upkeep;
mod scrubber;

pub(crate) use self::{
    auto_repair::AutoRepair,
    bucket_writer::{keep_catalog_copy, wait_until_fenced},
    log_follower::follow_log,
    probe::StallProbe,
    scheduled_upkeep::run_scheduled_upkeep,
    scrubber::{keep_stripes, scrub},
};
