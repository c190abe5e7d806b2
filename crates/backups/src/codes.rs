//! The standard status code for each error, with what a caller of this service can do about it.

use std::io;

use sealstore_agent::Error as AgentError;
use sealstore_client::{Error as ClientError, with_causes};
use tonic::{Code, Status};

/// A reason travels in a header, where a byte may take three, and clients take about 8 KiB of those.
const MAX_REASON_BYTES: usize = 1500;

const MISSING_RIGHT: &str = "this identity lacks the right for this call: Upload takes the right write, Download and ListFiles take read, List takes read or delete, and Forget takes delete; ask the owner for an identity that has it";

/// The status with which the service answers when its client fails with `error`.
pub fn status_of(error: &ClientError) -> Status {
    use ClientError::*;
    let code = match error {
        Unreachable(_)
        | KeyServerUnreachable(_)
        | BucketUnreachable(_)
        | Busy
        | Stalled
        | KeysOutdated => Code::Unavailable,
        Conflict | UpkeepRunning => Code::Aborted,
        UnknownIdentity | WrongOwnerKey | WrongStore => Code::Unauthenticated,
        MissingRight | NoReadKey | PinnedByOwner | UnknownTenant => Code::PermissionDenied,
        SnapshotNotFound => Code::NotFound,
        InvalidInput(_) | AmbiguousSnapshot | TooManyTags => Code::InvalidArgument,
        OutOfRange => Code::OutOfRange,
        Damaged | LogDamaged | Forged(_) => Code::DataLoss,
        DiskFull | OverQuota => Code::ResourceExhausted,
        StorageFailed | BucketTakenOver(_) | StaleCatalog | Protocol(_) => Code::Internal,
        // Someone has to act before the call can work, as with a pin, a locked store, a rollback or
        // a daemon that fails attestation.
        _ => Code::FailedPrecondition,
    };
    let advice = match error {
        // The library's own words suggest the owner's key, which a daemon's port does not take.
        MissingRight => return Status::new(code, MISSING_RIGHT),
        SnapshotNotFound => "; List shows the snapshots",
        Pinned => "; unpin it first",
        OverQuota => ", which Status shows; have the owner raise it",
        Locked => "; its owner has to recover it",
        RolledBack => "; tell the owner, who can accept that",
        Damaged => "; use another snapshot, and have the owner repair the store",
        _ => "",
    };
    with_reason(code, format!("{}{advice}", with_causes(error)))
}

/// Turns an error of the libraries into a status.
pub(crate) trait IntoStatus {
    fn into_status(self) -> Status;
}

impl IntoStatus for ClientError {
    fn into_status(self) -> Status {
        status_of(&self)
    }
}

impl IntoStatus for AgentError {
    fn into_status(self) -> Status {
        use AgentError::*;
        let (code, reason) = match self {
            Client(error) => return status_of(&error),
            Input(error) => return error.into_status(),
            NoData(why) => (
                Code::InvalidArgument,
                format!("{why}, so no snapshot was made; set allow_empty if that is right"),
            ),
            NotFound(path) => {
                (Code::NotFound, format!("the snapshot has no {path}; ListFiles shows its paths"))
            }
            NotAFile(path) => (
                Code::InvalidArgument,
                format!(
                    "{path} is not a regular file; ListFiles shows what it is, and what it holds"
                ),
            ),
            SourceLost => (Code::Aborted, self.to_string()),
            ContentLost { .. } => (
                Code::DataLoss,
                format!("{self}; use another snapshot, or read on from a later offset"),
            ),
            ListingLost(_) | Malformed => (Code::DataLoss, self.to_string()),
            NewerFormat => (Code::FailedPrecondition, self.to_string()),
            WorkerLost => (Code::ResourceExhausted, self.to_string()),
            _ => (Code::Internal, with_causes(&self).to_string()),
        };
        with_reason(code, reason)
    }
}

/// A reader's error holds the one that caused it.
impl IntoStatus for io::Error {
    fn into_status(self) -> Status {
        self.downcast::<Status>()
            .or_else(|error| error.downcast().map(AgentError::into_status))
            .unwrap_or_else(|error| with_reason(Code::Internal, with_causes(&error).to_string()))
    }
}

/// A status whose reason may quote something long.
pub(crate) fn with_reason(code: Code, reason: String) -> Status {
    Status::new(code, shortened(reason, MAX_REASON_BYTES))
}

/// Cuts out the middle of a long line, since its cause or its advice is at the end.
pub(crate) fn shortened(mut line: String, max_bytes: usize) -> String {
    if line.len() > max_bytes {
        let start = line.floor_char_boundary(max_bytes / 2);
        let end = line.ceil_char_boundary(line.len() - max_bytes / 2);
        line.replace_range(start..end, "...");
    }
    line
}
