//! What can go wrong.

mod reason;
mod text;

use std::{io, path::PathBuf, sync::Arc};

use sealstore_authority::Invalid;
use sealstore_common::bucket_problem::BucketProblem;
use sealstore_proto::v1::ErrorCode;

pub use reason::Reason;

const UNCONNECTED: &str = "no connection to ";

/// The result of a client operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed. Text that came from a user or a server is shown escaped.
///
/// The text leaves out the [source](std::error::Error::source); [`with_causes`](crate::with_causes)
/// shows both.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The daemon cannot be reached, or went away.
    Unreachable(Reason),
    /// The daemon or this tenant has too many sessions, or the core was restarted.
    Busy,
    /// The daemon ended a session that had stopped sending, or stopped taking what it was sent.
    Stalled,
    /// The daemon serves a store that this identity or key does not belong to.
    WrongStore,
    /// The daemon's certificate does not cover the name that was dialled.
    WrongHost(String),
    /// The store's policy does not list this identity.
    UnknownIdentity,
    /// The identity lacks a right that the operation needs.
    MissingRight,
    /// The owner key does not own the store.
    WrongOwnerKey,
    /// There is no such tenant.
    UnknownTenant,
    /// The daemon is unshielded, and [`allow_unshielded`](crate::ConnectOptions::allow_unshielded) is not set.
    Unshielded,
    /// The store was shielded and now claims not to be.
    Downgraded,
    /// An unshielded daemon that waits for its owner cannot prove who it is. Set
    /// [`daemon_key`](crate::ConnectOptions::daemon_key).
    UnprovenDaemon,
    /// The server shows the store's key header, and lacks the keys that the header names.
    Impostor,
    /// The store's policy names no platform, and its keys were about to be sent to this one.
    UnnamedPlatform(sealstore_attestation::PlatformId),
    /// The enclave's evidence fails the owner's policy.
    Attestation(Arc<sealstore_attestation::AttestationError>),
    /// The store is in an older state than this client has seen. See
    /// [`accept_rollback`](crate::ConnectOptions::accept_rollback) and
    /// [`allow_stale`](crate::ConnectOptions::allow_stale).
    RolledBack,
    /// A removed owner key has signed the policy, and it is not the one that was in force at the removal.
    FormerOwnersPolicy,
    /// The store has no keys yet. [`Owner::init`](crate::Owner::init) makes them.
    Blank,
    /// The daemon cannot unseal the store's keys.
    Locked,
    /// The store has been set up before.
    AlreadySetUp,
    /// The store is open for reading only.
    ReadOnly,
    /// No snapshot matches.
    SnapshotNotFound,
    /// The text starts several ids, or it is one snapshot's name and starts another's id.
    AmbiguousSnapshot,
    /// A snapshot that was to be forgotten is pinned, so none of its batch was.
    Pinned,
    /// The owner has pinned the snapshot, and the caller is not the owner.
    PinnedByOwner,
    /// An edit would leave a snapshot with too many tags.
    TooManyTags,
    /// The tenant's list of snapshots has to be compacted before it takes more edits.
    TooManyEdits,
    /// No volume matches.
    VolumeNotFound,
    /// The tenant has a volume of that name.
    VolumeExists,
    /// The tenant or the store has all the volumes that it may have.
    TooManyVolumes,
    /// Another writer has the volume's lease. The text is the name that it gave.
    VolumeInUse(String),
    /// This writer has lost the volume's lease.
    Fenced,
    /// A range goes past the end of its snapshot or volume.
    OutOfRange,
    /// The snapshot is a tree, whose content as one stream would be its files joined together.
    /// A backup of one file is a tree too, and `Archive::open_file(None)` in `sealstore-agent` reads it.
    IsTree,
    /// Something stored is missing or fails authentication.
    Damaged,
    /// The store's log has lost entries, and only its owner can have it written anew.
    LogDamaged,
    /// The daemon's catalog disagrees with its log.
    StaleCatalog,
    /// The daemon's disk is full, or its bucket's quota is spent.
    DiskFull,
    /// The snapshot would take its tenant over its quota.
    OverQuota,
    /// The daemon could not read or write its storage.
    StorageFailed,
    /// The server of the store's bucket, which is named, does not answer the daemon.
    BucketUnreachable(String),
    /// The embedded daemon may no longer write to the store's bucket, which is named.
    BucketTakenOver(String),
    /// The store was written by a newer sealstore.
    NewerFormat,
    /// Someone else changed the policy or the keys meanwhile, or the store found damage in data
    /// that this relied on.
    Conflict,
    /// Another client is running upkeep.
    UpkeepRunning,
    /// The store's daemon encrypts, and the operation is for one whose clients do.
    NotClientEncrypted,
    /// The identity lacks its tenant's key in a client-encrypted store.
    NoReadKey,
    /// The policy has not brought this identity the read keys that the key header calls for.
    KeysOutdated,
    /// A snapshot of a client-encrypted store is not what any of its tenant's writers made.
    Forged(&'static str),
    /// The store's key server cannot be reached, or went away.
    KeyServerUnreachable(Reason),
    /// The key server is unshielded, and the caller did not allow that.
    KeyServerUnshielded,
    /// The owner has seen a client-encrypted store at this address, and this one is not.
    ModeChanged,
    /// The owner's client cannot record that the store is client-encrypted.
    ModeUnrecorded {
        /// Where the client remembers its stores.
        folder: PathBuf,
        /// Why it cannot.
        error: Arc<io::Error>,
    },
    /// The key server's evidence fails the owner's policy for it.
    KeyServerAttestation(Arc<sealstore_attestation::AttestationError>),
    /// The key server lacks the store's secrets or newest settings, or its clock is ahead.
    KeyServerUnready,
    /// The store has its new settings, but sending them to the key server failed for this reason.
    Unprovisioned(Reason),
    /// The proof enclave cannot be started.
    ProofEnclave(Arc<sealstore_ecall::LoadError>),
    /// The caller passed something that cannot be used.
    InvalidInput(String),
    /// The other end broke the protocol, or says that this client did.
    Protocol(String),
    /// An identity file or an owner key file cannot be read or written.
    KeyFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: Reason,
    },
    /// The owner key is encrypted, and the passphrase is missing or wrong.
    Passphrase,
    /// The caller's reader failed.
    Read(Arc<io::Error>),
    /// The caller's writer failed.
    Write(Arc<io::Error>),
    /// This client has used a store at this place, which is now gone. No new one was made.
    #[cfg(feature = "embedded")]
    StoreVanished(String),
    /// The embedded daemon cannot open or close the store.
    #[cfg(feature = "embedded")]
    Embedded(Arc<sealstore_server::DaemonError>),
}

impl Error {
    /// Whether the same operation may well succeed a little later.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_)
                | Self::KeyServerUnreachable(_)
                | Self::BucketUnreachable(_)
                | Self::Busy
                | Self::Stalled
                | Self::Conflict
                | Self::KeysOutdated
        )
    }

    /// Whether no daemon took the connection, as with a mistyped address. One that took it and
    /// then went away is [`Error::Unreachable`] too.
    pub fn is_unconnected(&self) -> bool {
        matches!(self, Self::Unreachable(reason) if reason.starts_with(UNCONNECTED))
    }

    /// The kind of the [`io::Error`] that this converts to.
    pub fn io_kind(&self) -> io::ErrorKind {
        match self {
            Self::Damaged | Self::LogDamaged | Self::Forged(_) => io::ErrorKind::InvalidData,
            Self::SnapshotNotFound | Self::VolumeNotFound => io::ErrorKind::NotFound,
            Self::UnknownIdentity | Self::MissingRight | Self::NoReadKey => {
                io::ErrorKind::PermissionDenied
            }
            Self::InvalidInput(_) | Self::OutOfRange => io::ErrorKind::InvalidInput,
            Self::IsTree => io::ErrorKind::IsADirectory,
            Self::Unreachable(_) | Self::BucketUnreachable(_) => io::ErrorKind::NotConnected,
            Self::Stalled => io::ErrorKind::TimedOut,
            Self::Busy => io::ErrorKind::ResourceBusy,
            Self::DiskFull => io::ErrorKind::StorageFull,
            Self::OverQuota => io::ErrorKind::QuotaExceeded,
            _ => io::ErrorKind::Other,
        }
    }

    pub(crate) fn unconnected(place: &str, cause: io::Error) -> Self {
        Self::Unreachable(Reason::caused(format!("{UNCONNECTED}{place}"), cause))
    }

    /// Rewords an error for the case that the other end is a key server and not the daemon.
    pub(crate) fn at_key_server(self) -> Self {
        match self {
            Self::Unreachable(reason) => Self::KeyServerUnreachable(reason),
            Self::Busy | Self::Stalled => {
                Self::KeyServerUnreachable("it is busy or restarting".into())
            }
            Self::Locked => Self::KeyServerUnready,
            other => other,
        }
    }

    pub(crate) fn protocol(problem: impl ToString) -> Self {
        Self::Protocol(problem.to_string())
    }

    pub(crate) fn invalid(problem: impl ToString) -> Self {
        Self::InvalidInput(problem.to_string())
    }

    pub(crate) fn unexpected_reply() -> Self {
        Self::protocol("an unexpected reply")
    }

    pub(crate) fn from_code(code: ErrorCode) -> Self {
        match code {
            ErrorCode::Internal => Self::protocol("the daemon failed"),
            ErrorCode::BadRequest => Self::protocol("the daemon refused a request"),
            ErrorCode::UnknownIdentity => Self::UnknownIdentity,
            ErrorCode::MissingRight => Self::MissingRight,
            ErrorCode::UnknownTenant => Self::UnknownTenant,
            ErrorCode::SnapshotNotFound => Self::SnapshotNotFound,
            ErrorCode::AmbiguousSnapshot => Self::AmbiguousSnapshot,
            ErrorCode::OutOfRange => Self::OutOfRange,
            ErrorCode::Damaged => Self::Damaged,
            ErrorCode::LogDamaged => Self::LogDamaged,
            ErrorCode::StorageFailed => Self::StorageFailed,
            ErrorCode::DiskFull => Self::DiskFull,
            ErrorCode::OverQuota => Self::OverQuota,
            ErrorCode::RolledBack => Self::RolledBack,
            ErrorCode::Locked => Self::Locked,
            ErrorCode::Conflict => Self::Conflict,
            ErrorCode::ReadOnly => Self::ReadOnly,
            ErrorCode::NewerFormat => Self::NewerFormat,
            ErrorCode::Restarted | ErrorCode::TooManySessions => Self::Busy,
            ErrorCode::WrongKey => Self::WrongOwnerKey,
            ErrorCode::StaleCatalog => Self::StaleCatalog,
            ErrorCode::UpkeepRunning => Self::UpkeepRunning,
            ErrorCode::VolumeNotFound => Self::VolumeNotFound,
            ErrorCode::VolumeExists => Self::VolumeExists,
            ErrorCode::BadProof => Self::protocol("the daemon refused a proof of ownership"),
            ErrorCode::Pinned => Self::Pinned,
            ErrorCode::PinnedByOwner => Self::PinnedByOwner,
            ErrorCode::TooManyTags => Self::TooManyTags,
            ErrorCode::TooManyEdits => Self::TooManyEdits,
            ErrorCode::Fenced => Self::Fenced,
            ErrorCode::TooManyVolumes => Self::TooManyVolumes,
        }
    }

    /// Converts a gRPC status. That comes from the untrusted host and not from the core, so it
    /// never becomes an error that says anything about the store's contents.
    pub(crate) fn from_status(status: &tonic::Status) -> Self {
        if let Some((problem, bucket)) = BucketProblem::of(status) {
            return match problem {
                BucketProblem::Unreachable => Self::BucketUnreachable(bucket.into()),
                BucketProblem::TakenOver => Self::BucketTakenOver(bucket.into()),
            };
        }
        let mut cause: &(dyn std::error::Error + 'static) = status;
        while let Some(deeper) = cause.source() {
            if let Some(ours) = deeper.downcast_ref::<Self>() {
                return ours.clone();
            }
            cause = deeper;
        }
        let io = cause.downcast_ref().and_then(h2::Error::get_io).or_else(|| cause.downcast_ref());
        match status.code() {
            // rustls would explain this with a link to its manual.
            _ if io.is_some_and(|it| it.kind() == std::io::ErrorKind::UnexpectedEof) => {
                Self::Unreachable("it closed the connection".into())
            }
            _ if std::error::Error::source(status).is_some() => {
                Self::Unreachable(cause.to_string().into())
            }
            tonic::Code::ResourceExhausted => Self::Busy,
            tonic::Code::DeadlineExceeded => Self::Stalled,
            tonic::Code::Unimplemented
            | tonic::Code::InvalidArgument
            | tonic::Code::FailedPrecondition => Self::protocol(status.message()),
            _ => Self::Unreachable(status.message().into()),
        }
    }
}

/// For `AsyncRead` and its kin. [`io::Error::downcast`] gives the error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.io_kind(), error)
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(invalid)
    }
}
