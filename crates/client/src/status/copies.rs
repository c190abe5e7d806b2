//! The copies that replication keeps of a store.

use std::time::{Duration, SystemTime};

use sealstore_proto::v1;

use crate::clock::server_time;

/// The last good update of a copy. This is the host's word, since replication has no key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyStatus {
    /// Where the copy is, or nothing if the store is itself that copy.
    pub name: Option<String>,
    /// When that update began, by the clock of the machine that copies.
    pub updated: SystemTime,
    /// The last log entry that the copy holds.
    pub log_entry: u64,
    /// Until when Object Lock protects all that the copy shows, if it is locked.
    pub locked_until: Option<SystemTime>,
    /// Whether the store is a copy that shows an earlier restore point than its last update made.
    /// The time and the entry are then that point's.
    pub is_rewound: bool,
}

impl CopyStatus {
    /// How old it is at `now`.
    pub fn age(&self, now: SystemTime) -> Duration {
        now.duration_since(self.updated).unwrap_or_default()
    }

    /// Whether it is older than `max_age`, or dated so far ahead that its age is unknown.
    pub fn is_late(&self, now: SystemTime, max_age: Duration) -> bool {
        let ahead = self.updated.duration_since(now).unwrap_or_default();
        self.age(now) > max_age || ahead > Duration::from_secs(3600)
    }

    /// Whether it had a lock that has ended.
    pub fn has_lapsed(&self, now: SystemTime) -> bool {
        self.locked_until.is_some_and(|end| end < now)
    }

    pub(crate) fn from_wire(wire: v1::CopyStatus) -> Self {
        Self {
            name: Some(wire.name).filter(|name| !name.is_empty()),
            updated: server_time(wire.updated),
            log_entry: wire.log_entry,
            locked_until: wire.locked_until.map(server_time),
            is_rewound: wire.rewound,
        }
    }
}
