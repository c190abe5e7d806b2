//! Finds out whether the bucket is to blame when the core says that its storage failed.

use std::{io::ErrorKind, sync::Arc, time::Instant};

use sealstore_common::bucket_problem::BucketProblem;
use sealstore_containers::{Location, OpenError, Store};
use sealstore_proto::v1::ErrorCode;
use tonic::Status;

use crate::{error::DaemonError, fairness::Party};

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

    /// The status for a session that began at `start` and failed with `code`, if the bucket is why.
    pub(crate) fn status(&self, code: ErrorCode, start: Instant, party: Party) -> Option<Status> {
        Some(match self.problem(code, start)? {
            // The daemon is about to stop, and the client's next attempt may reach its successor.
            BucketProblem::TakenOver if party.is_remote() => {
                Status::unavailable("it is stopping, since it may no longer write to its bucket")
            }
            problem => problem.status(&self.url),
        })
    }

    /// The error for a core that failed with `code` to open the store, if the bucket is why.
    pub(crate) fn open_error(&self, code: ErrorCode, start: Instant) -> Option<DaemonError> {
        let text = |problem| format!("the bucket {} {problem}; see the log above", self.url);
        Some(match self.problem(code, start)? {
            BucketProblem::Unreachable => OpenError::Unreachable(text("does not answer")).into(),
            BucketProblem::Full => OpenError::Bucket(text("is full")).into(),
            BucketProblem::Refused => OpenError::Bucket(text("refused a request")).into(),
            BucketProblem::TakenOver => DaemonError::Fenced,
        })
    }

    fn problem(&self, code: ErrorCode, start: Instant) -> Option<BucketProblem> {
        match (code, self.store.bucket_failure_since(start)) {
            (ErrorCode::DiskFull, Some(ErrorKind::StorageFull)) => Some(BucketProblem::Full),
            (ErrorCode::StorageFailed, _) if self.store.is_fenced() => {
                Some(BucketProblem::TakenOver)
            }
            (ErrorCode::StorageFailed, Some(ErrorKind::NotConnected)) => {
                Some(BucketProblem::Unreachable)
            }
            (ErrorCode::StorageFailed, Some(_)) => Some(BucketProblem::Refused),
            _ => None,
        }
    }
}
