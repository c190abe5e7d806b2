//! A tenant's jobs.

/// What the last look at each tenant's snapshots found.
#[derive(Default)]
pub(crate) struct JobCache {}
