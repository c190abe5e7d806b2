//! Finds out whether the bucket is to blame when the core says that its storage failed.

use std::{io::ErrorKind, sync::Arc, time::Instant};

use sealstore_common::bucket_problem::BucketProblem;
use sealstore_containers::{Location, OpenError, Store};
use sealstore_proto::v1::ErrorCode;
use tonic::Status;

use crate::{error::DaemonError, fairness::Party};

enum Cause {
    Unreachable,
    Full,
    Refused,
    TakenOver,
}

/// A store in a bucket, and that bucket's name.
pub(crate) struct BucketWatch {
    store: Arc<Store>,
    url: String,
}

impl BucketWatch {
    /// A store in a folder has none.
    pub(crate) fn of(store: &Arc<Store>, location: &Location) -> Option<Self> {
        location
            .folder()
            .is_none()
            .then(|| Self { store: store.clone(), url: location.to_string() })
    }

    /// The status for a session that began at `start` and failed with `code`, if the bucket is away
    /// or taken over. In any other case the client gets the core's own report.
    pub(crate) fn status(&self, code: ErrorCode, start: Instant, party: Party) -> Option<Status> {
        Some(match self.cause(code, start)? {
            // The daemon is about to stop, and the client's next attempt may reach its successor.
            Cause::TakenOver if party.is_remote() => {
                Status::unavailable("it is stopping, since it may no longer write to its bucket")
            }
            Cause::TakenOver => BucketProblem::TakenOver.status(&self.url),
            Cause::Unreachable => BucketProblem::Unreachable.status(&self.url),
            Cause::Full | Cause::Refused => return None,
        })
    }

    /// The error for a core that failed with `code` to open the store, if the bucket is why.
    pub(crate) fn open_error(&self, code: ErrorCode, start: Instant) -> Option<DaemonError> {
        let text = |problem| format!("the bucket {} {problem}; see the log above", self.url);
        Some(match self.cause(code, start)? {
            Cause::Unreachable => OpenError::Unreachable(text("does not answer")).into(),
            Cause::Full => OpenError::Bucket(text("is full")).into(),
            Cause::Refused => OpenError::Bucket(text("refused a request")).into(),
            Cause::TakenOver => DaemonError::Fenced,
        })
    }

    fn cause(&self, code: ErrorCode, start: Instant) -> Option<Cause> {
        match (code, self.store.bucket_failure_since(start)) {
            (ErrorCode::DiskFull, Some(ErrorKind::StorageFull)) => Some(Cause::Full),
            (ErrorCode::StorageFailed, _) if self.store.is_fenced() => Some(Cause::TakenOver),
            (ErrorCode::StorageFailed, Some(ErrorKind::NotConnected)) => Some(Cause::Unreachable),
            (ErrorCode::StorageFailed, Some(_)) => Some(Cause::Refused),
            _ => None,
        }
    }
}
