//! What an attestation shows about a daemon and its store.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sealstore_attestation::{EnclavePolicy, Proof};
use sealstore_authority::{KeyHeader, KeyId, StoreId};
use sealstore_proto::v1;

use crate::{Encryption, Error, Result};

/// Whether a daemon can serve its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreState {
    /// The store has no keys yet.
    Blank,
    /// The daemon cannot unseal the keys until the owner recovers the store.
    Locked,
    /// The daemon serves the store.
    Ready,
}

/// What attesting a daemon proved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attestation {
    /// What runs the trusted core.
    pub proof: Proof,
    /// Whether the daemon can serve the store.
    pub state: StoreState,
    /// What the owner signed about the store.
    pub store: StoreDetails,
}

/// The public facts of a store, from its key header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreDetails {
    /// The store's id.
    pub id: StoreId,
    /// The key header's serial number.
    pub header_serial: u64,
    /// The keys that own the store.
    pub owner_keys: Vec<KeyId>,
    /// The names that the daemon's certificate covers, besides loopback.
    pub hosts: Vec<String>,
    /// The enclaves that may serve the store; `None` for an unshielded one.
    pub enclave_policy: Option<EnclavePolicy>,
    /// The key generations, oldest first. New data goes under the last.
    pub generations: Vec<KeyGeneration>,
    /// How clients encrypt; `None` if the daemon does.
    pub encryption: Option<Encryption>,
    /// Whether the daemon has to prove that it holds the store's keys. A store that the first
    /// release made requires that only after its next change of the key header.
    pub certifies_daemon: bool,
    /// When the owner last accepted that the store had gone back.
    pub rollback_accepted_at: Option<SystemTime>,
}

/// One independently random key of a store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyGeneration {
    /// Its number, from 1.
    pub number: u32,
    /// Why something other than a trusted enclave may know it; empty if nothing should.
    pub exposures: Vec<Exposure>,
    /// Whether attesting has shown that no container is under it any more.
    pub is_emptied: bool,
}

/// Why a key generation may be known outside a trusted enclave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exposure {
    /// An unshielded daemon held it.
    Unshielded,
    /// An enclave that the policy no longer accepts may have held it.
    DroppedMeasurement,
    /// It was escrowed to an owner key that has been removed.
    ReplacedOwnerKey,
    /// An enclave of a security version that the policy no longer accepts may have held it.
    RaisedSecurityVersion,
    /// A machine with flaws that the policy no longer accepts may have held it.
    StricterTcb,
    /// A machine that the policy no longer lists may have held it.
    DroppedPlatform,
    /// A reason that this version does not know.
    Other,
}

impl StoreDetails {
    pub(crate) fn of(header: &KeyHeader) -> Result<Self> {
        let exposure = |&code: &i32| match v1::Exposure::try_from(code) {
            Ok(v1::Exposure::Unshielded) => Exposure::Unshielded,
            Ok(v1::Exposure::DroppedMeasurement) => Exposure::DroppedMeasurement,
            Ok(v1::Exposure::ReplacedOwnerKey) => Exposure::ReplacedOwnerKey,
            Ok(v1::Exposure::RaisedSecurityVersion) => Exposure::RaisedSecurityVersion,
            Ok(v1::Exposure::StricterTcb) => Exposure::StricterTcb,
            Ok(v1::Exposure::DroppedPlatform) => Exposure::DroppedPlatform,
            _ => Exposure::Other,
        };
        let generations =
            (1..).zip(&header.body().generations).map(|(number, generation)| KeyGeneration {
                number,
                is_emptied: false,
                exposures: generation.exposures.iter().map(exposure).collect(),
            });
        Ok(Self {
            id: header.store(),
            header_serial: header.body().serial,
            owner_keys: header.owners().keys().iter().map(|key| key.signing.id()).collect(),
            hosts: header.body().hosts.clone(),
            enclave_policy: enclave_policy(header)?,
            generations: generations.collect(),
            encryption: header.client_encryption().map(Encryption::from_wire).transpose()?,
            certifies_daemon: !header.body().core_key.is_empty(),
            rollback_accepted_at: (header.body().rollback_accepted_at.try_into().ok())
                .filter(|&seconds| seconds > 0)
                .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds))),
        })
    }
}

pub(crate) fn enclave_policy(header: &KeyHeader) -> Result<Option<EnclavePolicy>> {
    header
        .body()
        .enclave_policy
        .as_ref()
        .map(EnclavePolicy::try_from)
        .transpose()
        .map_err(Error::protocol)
}
