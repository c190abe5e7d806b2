//! The deterministic simulation: the real trusted core and the real store, under faults, on one
//! thread. A seed decides the settings, the work, the faults and the order of everything, so any
//! failure can be replayed. `docs/internals/testing.md` says what it covers.
//!
//! A run never touches a real file, socket or clock. To learn how it works, read in this order:
//!
//! | module | holds |
//! |---|---|
//! | `run`, `plan` | a run from start to end, and what its seed chooses |
//! | `round`, `damage`, `audit` | work under faults, and the check of every promise that follows |
//! | `disaster` | what must still hold once any files are lost |
//! | `workload` | what clients do, and the model of what they have been promised |
//! | `client` | the inner session, as a client and the daemon drive it |
//! | `site` | the product with its platform, its environment and its bucket |
//! | `disk` | a disk that can lose power |
//! | `world` | the scheduler, the clock, the randomness and the trace |

mod audit;
mod client;
mod damage;
mod disaster;
mod disk;
mod plan;
#[cfg(test)]
mod regressions;
mod round;
mod run;
mod site;
mod workload;
mod world;

pub use run::{Failure, Report, run};
pub use world::{
    tally::{Fault, Tally, Work},
    trace::TraceDigest,
};
