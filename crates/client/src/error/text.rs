//! The text and the source of each error.
//!
//! These are not derived, because `thiserror` would give the `Arc` around a cause as the source, and
//! callers could then not downcast it to the cause's own type.

use std::{error, fmt};

use super::Error;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreachable(reason) => write!(f, "cannot reach the daemon{}", reason.as_suffix()),
            Self::Busy => f.write_str("the daemon is restarting or repairing its log, or has too many sessions of this tenant or in all; try again"),
            Self::Stalled => f.write_str("the daemon ended the session because this side stalled; check the network and any program that feeds it or reads from it, and try again"),
            Self::WrongStore => f.write_str("this identity is for another store than the one that the daemon serves; check the address and the identity file"),
            Self::WrongHost(host) => write!(f, "the daemon's certificate does not cover {host:?}; use a name that it covers"),
            Self::UnknownIdentity => f.write_str("the store does not know this identity, or has revoked it; ask the owner for a new one"),
            Self::MissingRight => f.write_str("this identity lacks the right to do that; use one that has it, or the owner's key"),
            Self::WrongOwnerKey => f.write_str("this owner key does not own the store; use the key that created it, or a recovery key"),
            Self::UnknownTenant => f.write_str("there is no such tenant, or it was removed"),
            Self::Unshielded => f.write_str("the server is unshielded: no enclave protects your backups from whoever runs it"),
            Self::Downgraded => f.write_str("this store is pinned as shielded, but the server presents it as unshielded; do not use it, and tell the owner"),
            Self::UnprovenDaemon => f.write_str("nothing proves who this daemon is"),
            Self::Impostor => f.write_str("the server cannot prove that it holds this store's present keys, so it may be an impostor; send it nothing, check the address and that the daemon is as new as this client, and tell the owner"),
            Self::UnnamedPlatform(platform) => write!(f, "the store is not tied to a machine yet, so any SGX machine could get its keys; this daemon is on the platform {platform}: check that id on the machine itself"),
            Self::Attestation(error) => error.fmt(f),
            Self::RolledBack => f.write_str("THE STORE HAS GONE BACK to an older state, so backups or revocations may be lost"),
            Self::FormerOwnersPolicy => f.write_str("the policy may be forged, since an owner key that has been removed signed it"),
            Self::Blank => f.write_str("the store is not set up yet"),
            Self::Locked => f.write_str("the store is locked, since its keys were sealed to another machine or enclave"),
            Self::AlreadySetUp => f.write_str("the store is already set up; choose an empty folder for a new one"),
            Self::ReadOnly => f.write_str("the store is open for reading only; open it normally to change it"),
            Self::SnapshotNotFound => f.write_str("no snapshot has that name or id"),
            Self::AmbiguousSnapshot => f.write_str("that is ambiguous, since it fits the name or id of more than one snapshot; give the whole id"),
            Self::Pinned => f.write_str("a pinned snapshot cannot be forgotten"),
            Self::PinnedByOwner => f.write_str("the owner has pinned that snapshot, so only the owner can unpin or rewrite it"),
            Self::TooManyTags => f.write_str("a snapshot can have at most 64 tags; remove some first"),
            Self::TooManyEdits => f.write_str("too many snapshots have been rewritten or given other tags since the last garbage collection"),
            Self::VolumeNotFound => f.write_str("there is no such volume"),
            Self::VolumeExists => f.write_str("a volume of that name exists; choose another name, or delete it first"),
            Self::TooManyVolumes => f.write_str("a tenant can have 256 volumes and a store 16,384; delete one first"),
            Self::VolumeInUse(writer) => write!(f, "the volume is in use by {}", writer.escape_debug()),
            Self::Fenced => f.write_str("the volume has been taken from this writer, so what was not flushed here is lost; use it where it is now served"),
            Self::OutOfRange => f.write_str("the range goes past the end; ask for less"),
            Self::IsTree => f.write_str("the snapshot is of files, and not a stream; open it with `sealstore_agent::Archive`, whose `open_file(None)` reads a backup of one file"),
            Self::Damaged => f.write_str("stored data is missing or was altered"),
            Self::LogDamaged => f.write_str("the store's log has lost entries; put them back from a copy"),
            Self::StaleCatalog => f.write_str("the store's catalog disagrees with its log, and could not be rebuilt; see the daemon's log"),
            Self::DiskFull => f.write_str("the store's disk is full, or its bucket's quota is spent; free some space and try again"),
            Self::OverQuota => f.write_str("this would exceed the tenant's quota"),
            Self::StorageFailed => f.write_str("the store could not be read or written; see the daemon's log"),
            Self::BucketUnreachable(bucket) => write!(f, "the store's bucket {bucket:?} does not answer; check its server and the network"),
            Self::BucketTakenOver(bucket) => write!(f, "another writer has taken the store's bucket {bucket:?} over, or a change of keys was cut short; open the store again"),
            Self::NewerFormat => f.write_str("the store was written by a newer sealstore; upgrade the daemon"),
            Self::Conflict => f.write_str("the store changed meanwhile, or found damage in what this relied on; try again"),
            Self::UpkeepRunning => f.write_str("other upkeep is running; try again when it has finished"),
            Self::NotClientEncrypted => f.write_str("this store is not client-encrypted"),
            Self::NoReadKey => f.write_str("this identity file lacks the key to do that in a client-encrypted store; ask the owner for a new identity with the rights that it needs"),
            Self::KeysOutdated => f.write_str("the store has new keys, and its daemon has not given them to this identity; try again"),
            Self::Forged(flaw) => write!(f, "the server shows a snapshot that may be forged: {flaw}; use another snapshot or a copy of the store, and tell the owner"),
            Self::KeyServerUnreachable(reason) => write!(f, "cannot reach the key server{}", reason.as_suffix()),
            Self::KeyServerUnshielded => f.write_str("the key server is unshielded: whoever runs it can find out whether your backups hold a file that they know"),
            Self::ModeChanged => f.write_str("the store at this address was client-encrypted, and this one would be sent plaintext"),
            Self::ModeUnrecorded { folder, .. } => write!(f, "cannot note in {folder:?} that this store is client-encrypted, so a server could later be sent plaintext unnoticed"),
            Self::KeyServerAttestation(_) => f.write_str("at the key server"),
            Self::KeyServerUnready => f.write_str("the key server does not have this store's present secrets, or its clock is ahead; check that"),
            Self::Unprovisioned(reason) => write!(f, "the store is changed, but its key server was not told{}", reason.as_suffix()),
            Self::ProofEnclave(error) => error.fmt(f),
            Self::InvalidInput(problem) => f.write_str(problem),
            Self::Protocol(problem) => write!(f, "the daemon and this client do not understand each other ({}); check that both are current", problem.escape_debug()),
            Self::KeyFile { path, problem } => write!(f, "{path:?}: {problem}"),
            Self::Passphrase => f.write_str("the owner key needs its passphrase, which is missing or wrong"),
            Self::Read(_) => f.write_str("cannot read the data to back up"),
            Self::Write(_) => f.write_str("cannot write the restored data"),
            #[cfg(feature = "embedded")]
            Self::StoreVanished(place) => write!(f, "{place:?} is not a store, though this client has used one there: its disk may be unmounted, so mount that and try again; to start anew there, use `EmbeddedOptions::create_anew`"),
            #[cfg(feature = "embedded")]
            Self::Embedded(error) => error.fmt(f),
        }
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::Unreachable(reason)
            | Self::KeyServerUnreachable(reason)
            | Self::Unprovisioned(reason)
            | Self::KeyFile { problem: reason, .. } => reason.cause(),
            Self::Read(error) | Self::Write(error) | Self::ModeUnrecorded { error, .. } => {
                Some(&**error)
            }
            Self::KeyServerAttestation(error) => Some(&**error),
            // These show the text of the error that they hold, so its source is theirs.
            Self::Attestation(error) => error.source(),
            Self::ProofEnclave(error) => error.source(),
            #[cfg(feature = "embedded")]
            Self::Embedded(error) => error.source(),
            _ => None,
        }
    }
}
