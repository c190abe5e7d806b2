//! What can go wrong, each worded as one line that says what to do.

use std::{io, path::PathBuf, sync::Arc};

use sealstore_authority::Invalid;
use sealstore_proto::v1::ErrorCode;

const UNCONNECTED: &str = "no connection to ";

/// The result of a client operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed. Text that came from a user or a server is shown escaped.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The daemon cannot be reached, or went away.
    #[error("cannot reach the daemon ({}); check the address and that `sealstore serve` runs", .0.escape_debug())]
    Unreachable(String),
    /// The daemon or this tenant has too many sessions, or the core was restarted.
    #[error(
        "the daemon is restarting or repairing its log, or has too many sessions of this tenant or in all; try again"
    )]
    Busy,
    /// The daemon ended a session that had stopped sending, or stopped taking what it was sent.
    #[error(
        "the daemon ended the session because this side stalled; check the network and any program that feeds it or reads from it, and try again"
    )]
    Stalled,
    /// The daemon serves a store that this identity or key does not belong to.
    #[error(
        "this identity is for another store than the one that the daemon serves; check the address and the identity file"
    )]
    WrongStore,
    /// The daemon's certificate does not cover the name that was dialled.
    #[error(
        "the daemon's certificate does not cover {0:?}; use a name that it covers, or restart the daemon with --host"
    )]
    WrongHost(String),
    /// The store's policy does not list this identity.
    #[error(
        "the store does not know this identity, or has revoked it; ask the owner for a new one"
    )]
    UnknownIdentity,
    /// The identity lacks a right that the operation needs.
    #[error("this identity lacks the right to do that; use one that has it, or the owner's key")]
    MissingRight,
    /// The owner key does not own the store.
    #[error(
        "this owner key does not own the store; use the key that created it, or a recovery key; a copy from before a `key replace` needs the old key"
    )]
    WrongOwnerKey,
    /// There is no such tenant.
    #[error("there is no such tenant, or it was removed; `sealstore tenant list` shows them")]
    UnknownTenant,
    /// The daemon is unshielded, and the caller did not allow that.
    #[error(
        "the server is unshielded: no enclave protects your backups from whoever runs it; if you trust them, pass --allow-unshielded"
    )]
    Unshielded,
    /// The store was shielded and now claims not to be.
    #[error(
        "this store is pinned as shielded, but the server presents it as unshielded; do not use it, and tell the owner"
    )]
    Downgraded,
    /// An unshielded daemon that waits for its owner cannot prove who it is.
    #[error(
        "nothing proves who this daemon is; pass the --daemon-key that `sealstore serve` printed when it last started"
    )]
    UnprovenDaemon,
    /// The server shows the store's key header, and lacks the keys that the header names.
    #[error(
        "the server cannot prove that it holds this store's present keys, so it may be an impostor; send it nothing, check the address and that the daemon is as new as this client, and tell the owner"
    )]
    Impostor,
    /// The store's policy names no platform, and its keys were about to be sent to this one.
    #[error(
        "the store is not tied to a machine yet, so any SGX machine could get its keys; this daemon is on the platform {0}: check that id on the machine itself, and then pass it with --platform"
    )]
    UnnamedPlatform(sealstore_attestation::PlatformId),
    /// The enclave's evidence fails the owner's policy.
    #[error("{0}")]
    Attestation(Arc<sealstore_attestation::AttestationError>),
    /// The store is in an older state than this client has seen.
    #[error(
        "THE STORE HAS GONE BACK to an older state, so backups or revocations may be lost; if it was restored from a copy, have the owner run `sealstore accept-rollback`, or pass --accept-rollback once; to read a copy that lags, pass --allow-stale"
    )]
    RolledBack,
    /// A removed owner key has signed the policy, and it is not the one that was in force at the removal.
    #[error(
        "the policy may be forged, since an owner key that has been removed signed it; check it with `sealstore policy show --accept-rollback`; if it is right, run `encryption renew --accept-rollback`, and if it has a reader that you do not know, `identity revoke --accept-rollback`"
    )]
    FormerOwnersPolicy,
    /// The store has no keys yet.
    #[error("the store is not set up yet; the owner must run `sealstore init`")]
    Blank,
    /// The daemon cannot unseal the store's keys.
    #[error(
        "the store is locked, since its keys were sealed to another machine or enclave; the owner must run `sealstore recover --owner-key FILE`"
    )]
    Locked,
    /// The store has been set up before.
    #[error("the store is already set up; choose an empty folder for a new one")]
    AlreadySetUp,
    /// The store is open for reading only.
    #[error("the store is open for reading only; open it normally to change it")]
    ReadOnly,
    /// No snapshot matches.
    #[error("no snapshot has that name or id; `sealstore snapshots` lists them")]
    SnapshotNotFound,
    /// The text starts several ids, or it is one snapshot's name and starts another's id.
    #[error(
        "that is ambiguous, since it fits the name or id of more than one snapshot; give the whole id, which `sealstore snapshots --json` shows"
    )]
    AmbiguousSnapshot,
    /// A snapshot that was to be forgotten is pinned, so none of its batch was.
    #[error("a pinned snapshot cannot be forgotten; `sealstore unpin` takes its pin away")]
    Pinned,
    /// The owner has pinned the snapshot, and the caller is not the owner.
    #[error("the owner has pinned that snapshot, so only the owner can unpin or rewrite it")]
    PinnedByOwner,
    /// An edit would leave a snapshot with too many tags.
    #[error("a snapshot can have at most 64 tags; remove some first")]
    TooManyTags,
    /// The tenant's list of snapshots has to be compacted before it takes more edits.
    #[error(
        "too many snapshots have been rewritten or given other tags since the last `sealstore gc`; run that, and go on with fewer at a time"
    )]
    TooManyEdits,
    /// No volume matches.
    #[error("there is no such volume; `sealstore volume list` shows them")]
    VolumeNotFound,
    /// The tenant has a volume of that name.
    #[error("a volume of that name exists; choose another name, or delete it first")]
    VolumeExists,
    /// The tenant or the store has all the volumes that it may have.
    #[error("a tenant can have 256 volumes and a store 16,384; delete one first")]
    TooManyVolumes,
    /// Another writer has the volume's lease. The text is the name that it gave.
    #[error("the volume is in use by {}; stop that, or run `sealstore volume evict`", .0.escape_debug())]
    VolumeInUse(String),
    /// This writer has lost the volume's lease.
    #[error(
        "the volume has been taken from this writer, so what was not flushed here is lost; use it where it is now served"
    )]
    Fenced,
    /// A range goes past the end of its snapshot or volume.
    #[error("the range goes past the end; ask for less")]
    OutOfRange,
    /// Something stored is missing or fails authentication.
    #[error(
        "stored data is missing or was altered; `sealstore check` says what, and `sealstore repair` mends what it can"
    )]
    Damaged,
    /// The store's log has lost entries, and only its owner can have it written anew.
    #[error(
        "the store's log has lost entries; put them back from a copy, or have the owner run `sealstore repair`, which brings back all that is left"
    )]
    LogDamaged,
    /// The daemon's catalog disagrees with its log.
    #[error(
        "the store's catalog disagrees with its log, and could not be rebuilt; see the daemon's log, and run `sealstore repair`"
    )]
    StaleCatalog,
    /// The daemon's disk is full.
    #[error("the store's disk is full; free some space and try again")]
    DiskFull,
    /// The snapshot would take its tenant over its quota.
    #[error(
        "this would exceed the tenant's quota, which `sealstore status` shows; have the owner raise it with `sealstore tenant limit`, or forget snapshots, which count until `gc` purges them after the undo period"
    )]
    OverQuota,
    /// The daemon could not read or write its storage.
    #[error("the store's disk failed to read or write; see the daemon's log")]
    StorageFailed,
    /// The store was written by a newer sealstore.
    #[error("the store was written by a newer sealstore; upgrade the daemon")]
    NewerFormat,
    /// Someone else changed the policy or the keys meanwhile, or the store found damage in data
    /// that this relied on.
    #[error("the store changed meanwhile, or found damage in what this relied on; try again")]
    Conflict,
    /// Another client is running upkeep.
    #[error(
        "another `gc`, `optimize`, `check` or `repair` is running; try again when it has finished"
    )]
    UpkeepRunning,
    /// The store's daemon encrypts, and the operation is for one whose clients do.
    #[error(
        "this store is not client-encrypted; make one that is with `sealstore init --mode client-encrypted`"
    )]
    NotClientEncrypted,
    /// The identity lacks its tenant's key in a client-encrypted store.
    #[error(
        "this identity file lacks the key to do that in a client-encrypted store; ask the owner for a new identity with the rights that it needs"
    )]
    NoReadKey,
    /// The policy has not brought this identity the read keys that the key header calls for.
    #[error(
        "the store has new keys, and its daemon has not given them to this identity; try again, and if that lasts, have the owner run `sealstore encryption renew`"
    )]
    KeysOutdated,
    /// A snapshot of a client-encrypted store is not what any of its tenant's writers made.
    #[error(
        "the server shows a snapshot that may be forged: {0}; use another snapshot or a copy of the store, and tell the owner"
    )]
    Forged(&'static str),
    /// The store's key server cannot be reached, or went away.
    #[error("cannot reach the key server ({}); check that `sealstore key-server` runs; restores do not need it", .0.escape_debug())]
    KeyServerUnreachable(String),
    /// The key server is unshielded, and the caller did not allow that.
    #[error(
        "the key server is unshielded: whoever runs it can find out whether your backups hold a file that they know; if you trust them, pass --allow-unshielded"
    )]
    KeyServerUnshielded,
    /// The owner has seen a client-encrypted store at this address, and this one is not.
    #[error(
        "the store at this address was client-encrypted, and this one would be sent plaintext; if you have replaced it, pass --accept-rollback once"
    )]
    ModeChanged,
    /// The owner's client cannot record that the store is client-encrypted.
    #[error(
        "cannot note in {folder:?} that this store is client-encrypted ({error}), so a server could later be sent plaintext unnoticed; make that folder writable, or back up with an identity"
    )]
    ModeUnrecorded {
        /// Where the client remembers its stores.
        folder: PathBuf,
        /// Why it cannot.
        error: Arc<io::Error>,
    },
    /// The key server's evidence fails the owner's policy for it.
    #[error("at the key server: {0}")]
    KeyServerAttestation(Arc<sealstore_attestation::AttestationError>),
    /// The key server lacks the store's secrets or newest settings, or its clock is ahead.
    #[error(
        "the key server does not have this store's present secrets, or its clock is ahead; check that, and have the owner run `sealstore encryption renew`"
    )]
    KeyServerUnready,
    /// The store has its new settings, but sending them to the key server failed for this reason.
    #[error(
        "the store is changed, but its key server was not told: {0}; then run `sealstore encryption renew`"
    )]
    Unprovisioned(String),
    /// The proof enclave cannot be started.
    #[error("{0}")]
    ProofEnclave(Arc<sealstore_ecall::LoadError>),
    /// The caller passed something that cannot be used.
    #[error("{0}")]
    InvalidInput(String),
    /// The other end broke the protocol, or says that this client did.
    #[error("the daemon and this client do not understand each other ({}); check that both are current", .0.escape_debug())]
    Protocol(String),
    /// An identity file or an owner key file cannot be read or written.
    #[error("{path:?}: {problem}")]
    KeyFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// The owner key is encrypted, and the passphrase is missing or wrong.
    #[error("the owner key needs its passphrase, which is missing or wrong")]
    Passphrase,
    /// The caller's reader failed.
    #[error("cannot read the data to back up: {0}")]
    Read(Arc<io::Error>),
    /// The caller's writer failed.
    #[error("cannot write the restored data: {0}")]
    Write(Arc<io::Error>),
    /// This client has used a store at this place, which is now gone. No new one was made.
    #[cfg(feature = "embedded")]
    #[error(
        "{0:?} is not a store, though this client has used one there: its disk may be unmounted, so mount that and try again; to start anew there, run `sealstore init` or use `EmbeddedOptions::create_anew`"
    )]
    StoreVanished(String),
    /// The embedded daemon cannot open or close the store.
    #[cfg(feature = "embedded")]
    #[error("{0}")]
    Embedded(Arc<sealstore_server::DaemonError>),
}

impl Error {
    /// Whether the same operation may well succeed a little later.
    pub fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_)
                | Self::KeyServerUnreachable(_)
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

    pub(crate) fn unconnected(reason: &str) -> Self {
        Self::Unreachable(format!("{UNCONNECTED}{reason}"))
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
    /// never becomes an error that says anything about the store.
    pub(crate) fn from_status(status: &tonic::Status) -> Self {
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
                Self::Unreachable(cause.to_string())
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

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::invalid(invalid)
    }
}
