//! What replication may ask of a bucket's Object Lock.

use std::time::{Duration, SystemTime};

use sealstore_authority::Digest;

use crate::{Error, ObjectId, ObjectKind, ObjectName};

/// Why a locked copy refuses every writer but replication, and what to do about it.
pub const LOCKED_ADVICE: &str = "a locked copy, or a bucket as it was at some time, can only be \
    read: copy it to a new place, and use it there";

/// The Object Lock of the bucket that a copy is in. Only replication may use it.
pub trait ObjectLock: Send + Sync {
    /// Reads the state of the copy again. Call it once other writers are kept out.
    fn refresh(&self) -> Result<(), Error>;

    /// Whether the bucket has Object Lock turned on.
    fn is_available(&self) -> Result<bool, Error>;

    /// The spans that the copy was lately locked for, or nothing if it is not a locked copy.
    fn spans(&self) -> Option<Vec<Duration>>;

    /// Makes this a locked copy of `store` if it is none yet, and records `span`. From now on, all
    /// that is written or extended is locked until `until`.
    fn begin(&self, store: &Digest, span: Duration, until: SystemTime) -> Result<(), Error>;

    /// When the lock on an object ends, if it has one.
    fn end_of(&self, name: ObjectName) -> Result<Option<SystemTime>, Error>;

    /// Extends the lock on one file, if it is there.
    fn extend(&self, file: ObjectName) -> Result<(), Error>;

    /// Extends the lock on those of these files that are there. `ids` are sorted greatest first,
    /// and all that lies between them is listed.
    fn extend_all(&self, kind: ObjectKind, ids: &[ObjectId]) -> Result<(), Error>;

    /// Extends the lock on every object, whether or not the point that is shown needs or hides it.
    fn extend_everything(&self) -> Result<(), Error>;

    /// Whether a name was first written after the point that is shown.
    fn is_later(&self, name: ObjectName) -> Result<bool, Error>;

    /// Lists the containers that were there when the shown point was made, greatest first.
    fn earlier_containers(
        &self,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error>;

    /// Extends the lock on the records that say that the copy is locked, and for how long.
    fn extend_records(&self, span: Duration) -> Result<(), Error>;

    /// Whether the copy has log entries beyond the point that it shows, which it does not list.
    fn has_hidden_entries(&self) -> Result<bool, Error>;
}
