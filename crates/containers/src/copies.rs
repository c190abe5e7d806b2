//! What a store and its copies know of each other, and how a copy lies in a bucket.
//!
//! The crate `sealstore-replication` makes copies. These parts are here because whoever opens a
//! store or a copy needs them too.

#[cfg(feature = "s3")]
mod locked;
mod object_lock;

pub use sealstore_proto::v1::CopyStatus;

#[cfg(feature = "s3")]
pub(crate) use self::locked::LockedCopy;
pub use self::object_lock::{LOCKED_ADVICE, ObjectLock};
pub use crate::copy_notes::{CopyNotes, RecentCopies};
