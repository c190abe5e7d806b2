//! What an update did, and how the source learns of it.

use std::time::SystemTime;

use sealstore_containers::{
    Error, ObjectId, Storage,
    commit_marker::{RestorePoint, RestorePoints},
    copies::CopyNotes,
};
use sealstore_proto::v1::CopyStatus;

/// What an update did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Copied {
    /// What the copy now shows.
    pub point: RestorePoint,
    /// When the update began. The copy has all that the source had by then.
    pub began: SystemTime,
    /// Until when Object Lock protects all that the copy shows, if it is locked.
    pub locked_until: Option<SystemTime>,
    /// The objects that it wrote.
    pub objects: u64,
    /// The length of their files.
    pub bytes: u64,
    /// The objects that it read back from the copy.
    pub verified_objects: u64,
    /// The objects that verifying has mended from the copy's own parity and spares.
    pub mended_objects: u64,
    /// The containers that are damaged in the source, and of which the copy has no good file.
    pub damaged_containers: Vec<ObjectId>,
}

impl Copied {
    /// Notes in the source that its copy called `name` is up to date, for the source's status and
    /// metrics. It writes one small object under `copies/`, unless the source is itself a copy.
    pub fn note_in(&self, source: &dyn Storage, name: &str) -> Result<(), Error> {
        if name.is_empty() {
            return Err(Error::BadRequest("a copy needs a name"));
        }
        if RestorePoints(source).marker()?.is_some() {
            return Ok(());
        }
        CopyNotes(source).record(&self.status(name))
    }

    pub(crate) fn status(&self, name: &str) -> CopyStatus {
        let seconds = |time: SystemTime| {
            let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            i64::try_from(since.as_secs()).unwrap_or(i64::MAX)
        };
        CopyStatus {
            name: name.into(),
            updated: seconds(self.began),
            log_entry: self.point.head,
            locked_until: self.locked_until.map(seconds),
            rewound: false,
        }
    }
}
