//! Back up to and restore from a sealstore daemon.
//!
//! Most programs want `sealstore-agent`, which re-exports this crate and adds incremental backups
//! and file trees.
//!
//! ```no_run
//! use sealstore_client::{Client, ConnectOptions, Identity};
//!
//! # async fn run() -> Result<(), sealstore_client::Error> {
//! let identity = Identity::load("web1.identity")?;
//! let client = Client::connect("https://backup.example:7457", &identity, ConnectOptions::default()).await?;
//!
//! let snapshot = client.backup("greeting", &b"any AsyncRead"[..]).await?;
//! let mut restored = Vec::new();
//! client.restore(snapshot.id, &mut restored).await?;
//! # Ok(()) }
//! ```
//!
//! With the `embedded` feature, `Client::embedded` runs the daemon in the calling process behind
//! the same API. [`Owner`] sets a store up and manages its tenants and keys.
//!
//! This crate never sends a byte of a backup before it has checked who is at the other end. It
//! never reads the environment or prompts, and knows nothing of files.
//!
//! To read the source, start with `client`, and then `upload` and `download`. They get their
//! sessions from `connection`, which attests the daemon and runs on `transport`. `seen` is how a
//! rollback is noticed. `encryption` and `key_service` matter only in a client-encrypted store.
//! `owner` and `volume` build on all of these.

mod backup;
mod check;
mod client;
mod clock;
mod connection;
mod download;
mod edit;
#[cfg(feature = "embedded")]
mod embedded;
mod encryption;
mod error;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod jobs;
mod journal;
mod key_service;
mod keys;
mod listing;
mod options;
mod owner;
#[cfg(feature = "embedded")]
mod places;
mod policy;
mod proof_enclave;
mod random;
mod restore;
mod seen;
mod snapshot;
mod stats;
mod status;
mod timeout;
mod transport;
mod upkeep;
mod upload;
mod volume;

pub use backup::StreamBackup;
pub use bytes::Bytes;
pub use check::{Check, CheckReport, Damage, DamagedObject, DamagedSnapshot, ObjectState, Repair};
pub use client::Client;
pub use clock::ClockSkew;
pub use connection::details::{Attestation, Exposure, KeyGeneration, StoreDetails, StoreState};
pub use download::{Download, MANIFEST_MAGIC};
pub use edit::TagEdit;
#[cfg(feature = "embedded")]
pub use embedded::EmbeddedOptions;
pub use encryption::settings::{Encryption, KeyServer, Provers};
pub use error::{Error, Reason, Result};
pub use futures_util::{Stream, StreamExt, TryStreamExt};
pub use jobs::{Health, Job, JobState};
pub use journal::{Appended, Journal, JournalWriter, Journals};
#[doc(hidden)]
pub use key_service::source::KeySource;
pub use keys::{identity::Identity, owner_key::OwnerKey};
pub use listing::{SnapshotQuery, Snapshots, TimeWindow};
pub use options::{ConnectOptions, Progress};
pub use owner::{Owner, StoreSetup};
#[cfg(feature = "embedded")]
pub use places::KnownPlaces;
pub use policy::{Grant, Limits, NamedRetention, Policy, Right, Tenant};
pub use proof_enclave::ProofEnclave;
pub use restore::StreamRestore;
pub use sealstore_attestation::{
    Advisory, AttestationError, EnclavePolicy, EvidenceKind, Measurement, PlatformId, PolicyError,
    Proof, TcbStatus, Verifier,
};
pub use sealstore_authority::{
    Digest, Invalid, KeyId, PublicKey, StoreId,
    privacy::{Access, Bound, Eviction, Method, Privacy, Scheme},
    retention::Rule,
};
pub use sealstore_chunking::{self as chunking, Chunker};
pub use sealstore_common::with_causes;
pub use sealstore_ecall::LoadError;
/// The daemon, to serve a store from this program.
#[cfg(feature = "embedded")]
pub use sealstore_server as server;
pub use snapshot::{Description, Piece, Selector, Snapshot, SnapshotId, SnapshotState};
pub use stats::{Stats, StoreTotals};
pub use status::{
    CopyStatus, Status, StoreProblem, TenantProblem, TenantStatus, UpkeepRun, UpkeepTask,
};
pub use timeout::Timeout;
pub use upkeep::{Gc, Optimize, UpkeepProgress, UpkeepReport, UpkeepStage};
pub use upload::{Baseline, Upload};
pub use volume::{Disk, DiskOptions, Extent, Part, Volume};
