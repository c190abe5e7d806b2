//! Why a copy was not brought up to date.

use std::time::Duration;

use sealstore_containers::{Error, ObjectName, commit_marker::REWOUND_ADVICE};

pub(crate) type Result<T, E = ReplicaError> = std::result::Result<T, E>;

/// Why a call on a [`Replica`](super::Replica) failed. The copy still shows a whole restore
/// point.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplicaError {
    /// The source has no key header.
    #[error(
        "the source holds no store, so nothing was copied: check its path; if it was wiped, \
         restore from the copy"
    )]
    EmptySource,
    /// The target holds objects, but no key header.
    #[error("the target holds parts of a store but no keys: choose a new or empty target")]
    NotACopy,
    /// The two have different store ids.
    #[error(
        "the target is a copy of another store, and was left as it is: check both paths; if the \
         source was made anew, choose a new or empty target"
    )]
    OtherStore,
    /// The source is at an earlier state than the copy.
    #[error(
        "the source was rolled back: the copy holds later changes, and was left as it is; restore \
         from the copy, choose a new target, or give those changes up"
    )]
    RolledBack,
    /// The source has gone on from an earlier state than the copy's.
    #[error(
        "the source was rolled back and then written to: the copy holds changes that it lacks, \
         and was left as it is; choose a new target, or give those changes up"
    )]
    Forked,
    /// The target was opened for writing, and holds what the source does not.
    #[error(
        "the target has been in use as a store and holds changes that the source lacks, so it was \
         left as it is: check which is the source, or choose a new or empty target"
    )]
    Promoted,
    /// The source's log needs an object that no redundancy brings back.
    #[error("{0} is lost or damaged in the source, so the copy stays at its last restore point")]
    SourceDamaged(ObjectName),
    /// A restore point needs an object that the copy cannot read.
    #[error("{0} is lost or damaged in the copy")]
    CopyDamaged(ObjectName),
    /// Upkeep kept deleting objects before they could be copied.
    #[error(
        "upkeep changes the source faster than it can be copied: run this again, which goes on \
         from here"
    )]
    Busy,
    /// Changing the copy would lose the restore points after the one that it shows.
    #[error("{REWOUND_ADVICE}")]
    Rewound,
    /// No restore point is as old as was asked for.
    #[error("the copy has no restore point before that time")]
    NoSuchPoint,
    /// A lock was asked for on a folder, or on a bucket that has no Object Lock.
    #[error(
        "only a bucket that has Object Lock turned on can hold a locked copy, so nothing was \
         copied: make such a bucket, and name it as the target"
    )]
    CannotLock,
    /// The span of a lock is under a second, or over [`Replica::LONGEST_LOCK`](super::Replica).
    #[error("nobody can shorten a lock, so its span must be from a second to ten years")]
    BadLockSpan,
    /// A locked copy records several spans, and none was given.
    #[error(
        "the copy was lately locked for different spans{}, so its lock was not renewed and nothing \
         was copied: name the span",
        listed(.0)
    )]
    UnknownLockSpan(Vec<Duration>),
    /// A locked copy shows its latest restore point, whoever says otherwise.
    #[error("a locked copy cannot be rewound")]
    Locked,
    /// The source's storage failed.
    #[error("cannot read the source")]
    Source(#[source] Error),
    /// The target's storage failed.
    #[error("cannot update the copy")]
    Target(#[source] Error),
}

/// The spans in brackets, each in its largest whole unit.
fn listed(spans: &[Duration]) -> String {
    let text = |span: &Duration| {
        let units = [(86_400, 'd'), (3600, 'h')];
        let (unit, letter) = units
            .into_iter()
            .find(|(unit, _)| span.as_secs().is_multiple_of(*unit))
            .unwrap_or((1, 's'));
        format!("{}{letter}", span.as_secs() / unit)
    };
    let all = Vec::from_iter(spans.iter().map(text)).join(", ");
    if all.is_empty() { all } else { format!(" ({all})") }
}
