//! How a daemon says that a session failed because of the store's bucket.
//!
//! The core knows only that its storage failed. So the host ends such a session itself, with a
//! status that reads `CODE: PROBLEM: s3://BUCKET/PREFIX`. A bucket that is full or refuses a request
//! needs none, since the core's own code says what a client has to know.

use sealstore_proto::v1::ErrorCode;
use tonic::{Code, Status};

/// What is wrong with a store's bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BucketProblem {
    /// Its server gave no answer, or was too busy, for as long as it was asked.
    Unreachable,
    /// The daemon has lost its lease.
    TakenOver,
}

impl BucketProblem {
    const ALL: [Self; 2] = [Self::Unreachable, Self::TakenOver];

    /// The status that ends a session because of this problem with `bucket`.
    pub fn status(self, bucket: &str) -> Status {
        // Clients try again after `Unavailable`, even if they do not know the problem's name.
        let code =
            if self == Self::Unreachable { Code::Unavailable } else { Code::FailedPrecondition };
        Status::new(code, self.prefix() + bucket)
    }

    /// The problem and the bucket that a status names. That name is the host's word.
    pub fn of(status: &Status) -> Option<(Self, &str)> {
        Self::ALL
            .into_iter()
            .find_map(|it| Some((it, status.message().strip_prefix(&it.prefix())?)))
    }

    fn prefix(self) -> String {
        let name = match self {
            Self::Unreachable => "BUCKET_UNREACHABLE",
            Self::TakenOver => "BUCKET_TAKEN_OVER",
        };
        format!("{}: {name}: ", ErrorCode::StorageFailed.as_str_name())
    }
}
