//! Why a daemon cannot start or stop, and how the core's codes read in gRPC.

use std::{io, path::PathBuf};

use sealstore_common::refusal;
use sealstore_proto::v1::{self, BadRequestReason, ErrorCode};
use tonic::{Code, Status};

/// Why a daemon cannot start or stop.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DaemonError {
    /// The store cannot be opened.
    #[error(transparent)]
    Store(#[from] sealstore_containers::OpenError),
    /// The daemon may no longer write to its bucket, and has stopped.
    #[error(
        "stopped, since another writer has taken the store over or a change of keys was cut short; no acknowledged backup is lost"
    )]
    Fenced,
    /// The enclave cannot be started.
    #[error(transparent)]
    Enclave(#[from] sealstore_ecall::LoadError),
    /// An enclave was asked for, and this build cannot run one.
    #[error("this build has no SGX support; build it with the feature `sgx`")]
    NoSgx,
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// The machine's key cannot be read or made.
    #[error("cannot use {path:?}")]
    Home {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong.
        #[source]
        error: io::Error,
    },
    /// A file of a key server cannot be read or made.
    #[error("cannot use {path:?}")]
    KeyServerFile {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        #[source]
        error: io::Error,
    },
    /// The audit log's file cannot be opened.
    #[error("cannot write the audit log {path:?}")]
    AuditLog {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        #[source]
        error: io::Error,
    },
    /// The keys would be kept inside the store.
    #[error("the keys in {0:?} would be inside the store")]
    HomeInStore(PathBuf),
    /// The store's key header or log is missing or fails authentication.
    #[error(
        "the store's key header or log is damaged or incomplete; put its keys and log folders back from a copy"
    )]
    Damaged,
    /// The store's log has lost entries, and only its owner can have it written anew.
    #[error("the store's log has lost entries; put them back from a copy")]
    LogDamaged,
    /// The store holds an object of a newer format.
    #[error("the store was written by a newer sealstore; upgrade to open it")]
    NewerFormat,
    /// The trusted core failed in another way.
    #[error("the trusted core failed ({0}); see the log above")]
    Core(&'static str),
    /// The system refused a thread or a socket.
    #[error("the daemon cannot run")]
    Io(#[from] io::Error),
}

impl DaemonError {
    pub(crate) fn from_code(code: ErrorCode) -> Self {
        match code {
            ErrorCode::Damaged => Self::Damaged,
            ErrorCode::LogDamaged => Self::LogDamaged,
            ErrorCode::NewerFormat => Self::NewerFormat,
            other => Self::Core(other.as_str_name()),
        }
    }
}

/// A code of the core, with its reason if it is `BAD_REQUEST`.
#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub(crate) code: ErrorCode,
    reason: BadRequestReason,
}

impl From<v1::Failure> for Failure {
    fn from(failure: v1::Failure) -> Self {
        Self { code: failure.code(), reason: failure.reason() }
    }
}

impl From<ErrorCode> for Failure {
    fn from(code: ErrorCode) -> Self {
        Self { code, reason: BadRequestReason::Unspecified }
    }
}

impl From<BadRequestReason> for Failure {
    fn from(reason: BadRequestReason) -> Self {
        Self { code: ErrorCode::BadRequest, reason }
    }
}

impl From<Failure> for ErrorCode {
    fn from(failure: Failure) -> Self {
        failure.code
    }
}

/// The code that [`status`] has made a status of.
pub(crate) fn code_of(status: &Status) -> Option<ErrorCode> {
    ErrorCode::from_str_name(status.message().split(':').next()?)
}

pub(crate) fn status(failure: impl Into<Failure>) -> Status {
    let Failure { code, reason } = failure.into();
    let grpc = match code {
        ErrorCode::Internal | ErrorCode::StorageFailed | ErrorCode::StaleCatalog => Code::Internal,
        ErrorCode::BadRequest | ErrorCode::AmbiguousSnapshot => Code::InvalidArgument,
        ErrorCode::UnknownIdentity => Code::Unauthenticated,
        ErrorCode::MissingRight
        | ErrorCode::PinnedByOwner
        | ErrorCode::WrongKey
        | ErrorCode::BadProof => Code::PermissionDenied,
        ErrorCode::UnknownTenant | ErrorCode::SnapshotNotFound | ErrorCode::VolumeNotFound => {
            Code::NotFound
        }
        ErrorCode::VolumeExists => Code::AlreadyExists,
        ErrorCode::OutOfRange => Code::OutOfRange,
        ErrorCode::Damaged | ErrorCode::LogDamaged | ErrorCode::RolledBack => Code::DataLoss,
        ErrorCode::DiskFull
        | ErrorCode::OverQuota
        | ErrorCode::TooManySessions
        | ErrorCode::TooManyTags
        | ErrorCode::TooManyEdits
        | ErrorCode::TooManyVolumes => Code::ResourceExhausted,
        ErrorCode::Locked
        | ErrorCode::ReadOnly
        | ErrorCode::NewerFormat
        | ErrorCode::Fenced
        | ErrorCode::Pinned => Code::FailedPrecondition,
        ErrorCode::Conflict | ErrorCode::UpkeepRunning => Code::Aborted,
        ErrorCode::Restarted => Code::Unavailable,
    };
    match refusal::describe(reason) {
        Some(reason) => Status::new(grpc, format!("{}: {reason}", code.as_str_name())),
        None => Status::new(grpc, code.as_str_name()),
    }
}
