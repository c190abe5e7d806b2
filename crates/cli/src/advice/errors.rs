//! The advice for each error of the libraries. It goes right after the error's text and causes, so
//! it begins with its own punctuation.

use std::{error::Error, io};

use sealstore_agent::Error as AgentError;
use sealstore_attestation::AttestationError;
use sealstore_client::Error as ClientError;
use sealstore_containers::OpenError;
use sealstore_replication::ReplicaError;
use sealstore_server::DaemonError;

type Advice = Option<&'static str>;

const REPAIR_LOG: &str =
    ", or have the owner run `sealstore repair`, which brings back all that is left";

/// The advice for `error` itself, and not for its sources.
pub(super) fn advice_for(error: &(dyn Error + 'static)) -> Advice {
    None.or_else(|| client(error.downcast_ref()?))
        .or_else(|| agent(error.downcast_ref()?))
        .or_else(|| daemon(error.downcast_ref()?))
        .or_else(|| store(error.downcast_ref()?))
        .or_else(|| replica(error.downcast_ref()?))
        .or_else(|| attestation(error.downcast_ref()?))
        .or_else(|| advice_for(error.downcast_ref::<io::Error>()?.get_ref()?))
}

fn client(error: &ClientError) -> Advice {
    Some(match error {
        ClientError::Attestation(error) => return attestation(error),
        ClientError::Embedded(error) => return daemon(error),
        ClientError::WrongHost(_) => ", or restart the daemon with --host",
        ClientError::WrongOwnerKey => "; a copy from before a `key replace` needs the old key",
        ClientError::UnknownTenant => "; `sealstore tenant list` shows them",
        ClientError::Unshielded | ClientError::KeyServerUnshielded => {
            "; if you trust them, pass --allow-unshielded"
        }
        ClientError::UnprovenDaemon => {
            "; pass the --daemon-key that `sealstore serve` printed when it last started"
        }
        ClientError::UnnamedPlatform(_) => ", and then pass it with --platform",
        ClientError::RolledBack => {
            "; if it was restored from a copy, have the owner run `sealstore accept-rollback`, or pass --accept-rollback once; to read a copy that lags, pass --allow-stale"
        }
        ClientError::FormerOwnersPolicy => {
            "; check it with `sealstore policy show --accept-rollback`; if it is right, run `encryption renew --accept-rollback`, and if it has a reader that you do not know, `identity revoke --accept-rollback`"
        }
        ClientError::Blank => "; the owner must run `sealstore init`",
        ClientError::Locked => "; the owner must run `sealstore recover --owner-key FILE`",
        ClientError::SnapshotNotFound => "; `sealstore snapshots` lists them",
        ClientError::AmbiguousSnapshot => ", which `sealstore snapshots --json` shows",
        ClientError::Pinned => "; `sealstore unpin` takes its pin away",
        ClientError::VolumeNotFound => "; `sealstore volume list` shows them",
        ClientError::Damaged => {
            "; `sealstore check` says what, and `sealstore repair` mends what it can"
        }
        ClientError::LogDamaged => REPAIR_LOG,
        ClientError::StaleCatalog => ", and run `sealstore repair`",
        ClientError::OverQuota => {
            ", which `sealstore status` shows; have the owner raise it with `sealstore tenant limit`, or forget snapshots, which count until `gc` purges them after the undo period"
        }
        ClientError::NotClientEncrypted => {
            "; make one that is with `sealstore init --mode client-encrypted`"
        }
        ClientError::KeysOutdated => {
            ", and if that lasts, have the owner run `sealstore encryption renew`"
        }
        ClientError::ModeChanged => "; if you have replaced it, pass --accept-rollback once",
        ClientError::KeyServerUnready => ", and have the owner run `sealstore encryption renew`",
        ClientError::Unreachable(_) => "; check the address and that `sealstore serve` runs",
        ClientError::KeyServerUnreachable(_) => {
            "; check that `sealstore key-server` runs; restores do not need it"
        }
        ClientError::Unprovisioned(_) => "; then run `sealstore encryption renew`",
        ClientError::TooManyEdits => "; run `sealstore gc`, and go on with fewer at a time",
        ClientError::VolumeInUse(_) => "; stop that, or run `sealstore volume evict`",
        ClientError::ModeUnrecorded { .. } => {
            "; make that folder writable, or back up with an identity"
        }
        _ => return None,
    })
}

fn agent(error: &AgentError) -> Advice {
    Some(match error {
        AgentError::Client(error) => return client(error),
        AgentError::NoData(_) => ": pass --allow-empty if that is right",
        AgentError::ContentLost { .. } => ": run `repair`; `restore` keeps what can still be read",
        AgentError::NotFound(_) | AgentError::NothingMatched => {
            "; `sealstore ls SNAPSHOT` lists its paths"
        }
        _ => return None,
    })
}

fn daemon(error: &DaemonError) -> Advice {
    Some(match error {
        DaemonError::Store(error) => return store(error),
        DaemonError::Fenced => "; to wait for the store, start with --standby",
        DaemonError::Home { .. } => {
            "; check $SEALSTORE_HOME, or remove a damaged file and run `sealstore recover`"
        }
        DaemonError::KeyServerFile { .. } => "; check the key server's --dir",
        DaemonError::AuditLog { .. } => "; make its folder, or choose another --audit-log",
        DaemonError::HomeInStore(_) => "; set $SEALSTORE_HOME to a folder outside it",
        DaemonError::LogDamaged => REPAIR_LOG,
        _ => return None,
    })
}

fn store(error: &OpenError) -> Advice {
    Some(match error {
        OpenError::NotAStore(_) => " with `sealstore init`",
        OpenError::InUse(_) => ": reach the daemon with --server, or stop it",
        OpenError::HasWriter(..) => {
            ", reach a running daemon with --server, or stop it writing with --take-over"
        }
        OpenError::Io(_) => ": check the path, its permissions and the free space",
        OpenError::Unlisted(_) => {
            ": check that folder's permissions and the disk; if it is beyond repair, move it out of the store, and run `sealstore repair` to make it anew from its twin"
        }
        _ => return None,
    })
}

fn replica(error: &ReplicaError) -> Advice {
    Some(match error {
        ReplicaError::RolledBack | ReplicaError::Forked => " with --rewind and --discard-later",
        ReplicaError::SourceDamaged(_) => {
            ": run `sealstore repair` on the source, and then this again"
        }
        ReplicaError::CopyDamaged(_) => ": run this with --verify, or choose a new target",
        ReplicaError::NoSuchPoint => ": give a time after one of those that --list shows",
        _ => return None,
    })
}

fn attestation(error: &AttestationError) -> Advice {
    matches!(error, AttestationError::UnknownPlatform(_)).then_some(" with --platform")
}
