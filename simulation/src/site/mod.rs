//! The product under test, and all that it runs on.

pub(crate) mod bucket;
pub(crate) mod chores;
pub(crate) mod daemon;
pub(crate) mod environment;
mod key_value;
mod ledger;
pub(crate) mod outcome;
mod platform;
pub(crate) mod process;
pub(crate) mod supervisor;
