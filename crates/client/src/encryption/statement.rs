//! The statement that the writer of a snapshot signs, and how a reader verifies it.

use std::{
    collections::{HashMap, HashSet},
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::{
    Context, Digest, KeyHeader, Secret, SigningKey, snapshot_id, verified_signers,
};
use sealstore_proto::{limits::RECOVERED_TAG, v1};

use super::{
    chunks::Decryptor,
    credential::{Credential, Subject},
};
use crate::{Error, Result, SnapshotId, keys::read_keys::TenantKeys};

const MAC_PURPOSE: &[u8] = b"sealstore statement mac v1";
const MAX_KNOWN: usize = 1 << 16;

/// Signs statements for one tenant, and verifies the statements of that tenant's other writers.
pub(crate) struct Authenticator {
    pub(crate) header: KeyHeader,
    pub(crate) tenant: String,
    pub(crate) keys: TenantKeys,
}

/// The snapshots that this client has seen to be signed. With it, the daemon cannot later show one
/// of them as unsigned, or show an earlier version of a volume.
#[derive(Default)]
pub(crate) struct KnownSnapshots {
    versions: Mutex<HashMap<SnapshotId, u64>>,
    warned_of: Mutex<HashSet<Digest>>,
}

/// A digest of a snapshot's name, tags and import time. A statement holds only this digest, because
/// identities that may only write are shown statements and must not learn names.
pub(crate) fn description_digest(name: &str, tags: &[String], imported_time: Option<i64>) -> Bytes {
    let (name, tags, time) = (name.into(), tags.into(), imported_time);
    let encoded = v1::Commit { name, tags, time, ..Default::default() }.encode_to_vec();
    Digest::of(&[b"sealstore description v1", &encoded]).as_bytes().to_vec().into()
}

/// The tags that a snapshot was made with. No signature covers later edits.
fn first_tags(snapshot: &v1::Snapshot) -> &[String] {
    snapshot.first_tags.as_ref().map_or(&snapshot.tags, |first| &first.tags)
}

/// The digest of the description that a snapshot was made with, by what the daemon says.
pub(crate) fn first_description(snapshot: &v1::Snapshot) -> Bytes {
    let imported_time = snapshot.imported.then_some(snapshot.time);
    description_digest(&snapshot.name, first_tags(snapshot), imported_time)
}

/// How the daemon describes a signed snapshot.
#[derive(PartialEq, Eq)]
pub(crate) enum Described {
    AsSigned,
    /// As a repair does, which has found it by its data alone.
    AsRecovered,
}

/// Checks what the daemon says of a snapshot against what its writer has `signed`.
pub(crate) fn check_description(signed: &v1::Statement, found: &v1::Snapshot) -> Result<Described> {
    let is_as_signed = signed.id == found.id
        && signed.description == first_description(found)
        && (signed.manifest_length, signed.incomplete) == (found.manifest_length, found.incomplete);
    // A repair makes up the id, name and tag of a snapshot whose description is lost. They are
    // derived from the signed id, so the snapshot cannot pass for another.
    let recovered = snapshot_id::recovered(&signed.id);
    let is_recovered = found.id == recovered[..]
        && found.name == snapshot_id::recovered_name(&recovered)
        && first_tags(found) == [RECOVERED_TAG];
    if signed.length != found.length || !(is_as_signed || is_recovered) {
        return Err(Error::Forged("it is not described as its writer signed it"));
    }
    Ok(if is_recovered { Described::AsRecovered } else { Described::AsSigned })
}

impl Authenticator {
    pub(crate) fn sign(&self, statement: v1::Statement, key: &SigningKey) -> Result<Bytes> {
        let statement = v1::Statement {
            store: self.header.store().as_bytes().to_vec().into(),
            tenant: self.tenant.clone(),
            read_key_generation: self.keys.generation,
            credential: self.keys.credential.clone(),
            ..statement
        };
        let signed = Context::Statement.sign(statement.encode_to_vec(), &[key])?;
        let mac = (&self.mac_key().derive(&[MAC_PURPOSE, &signed.body])).into();
        Ok(v1::SignedStatement { signed: Some(signed), mac }.encode_to_vec().into())
    }

    /// Checks that somebody whom the owner has let write for this tenant has signed `encoded`.
    ///
    /// That includes an identity that has since been revoked. Otherwise a lost machine's snapshots
    /// could not be restored.
    pub(crate) fn verify(&self, encoded: Bytes) -> Result<v1::Statement> {
        let forged = || Error::Forged("nobody who may write for this tenant has signed it");
        let v1::SignedStatement { signed, mac } = Message::decode(encoded).map_err(|_| forged())?;
        let signed = signed.ok_or_else(forged)?;
        let signers = verified_signers(Context::Statement, &signed).map_err(|_| forged())?;
        let statement = v1::Statement::decode(signed.body.clone()).map_err(|_| forged())?;
        let (header, signer) = (&self.header, signers.first().ok_or_else(forged)?);
        let may_write = match &statement.credential {
            _ if header.owners().ever_included(signer) => true,
            Some(credential) => {
                let subject = Subject::new(header.store(), &self.tenant, signer);
                Credential::verify(credential, header, &subject).is_some_and(|it| it.body.may_write)
            }
            // An older store's policy has no credentials until its owner next changes it. Until
            // then, the MAC shows that the signer belongs to the tenant.
            None => {
                !self.is_signed_from_start()
                    && self.mac_key().verifies(&[MAC_PURPOSE, &signed.body], &mac)
            }
        };
        let is_ours = statement.store == header.store().as_bytes()[..]
            && statement.tenant == self.tenant
            && statement.root.as_ref().map_or(0, |root| root.length) == statement.length;
        (may_write && is_ours).then_some(statement).ok_or_else(forged)
    }

    /// Checks that a snapshot with no statement can really come from an agent that did not sign.
    pub(crate) fn accept_unsigned(&self, sample: Option<&v1::SealedPart>) -> Result<()> {
        let is_old = |sample| Decryptor::new(&self.keys).is_ok_and(|mut it| it.is_unsigned(sample));
        (!self.is_signed_from_start() || sample.is_some_and(is_old)).then_some(()).ok_or(
            Error::Forged("it is not signed, and has nothing that an older agent has written"),
        )
    }

    fn is_signed_from_start(&self) -> bool {
        self.header.client_encryption().is_some_and(|it| it.is_signed_from_start)
    }

    /// The first public read key serves as the MAC key, because every identity of the tenant has it
    /// and no server does.
    fn mac_key(&self) -> Secret {
        (*self.keys.first.public.as_bytes()).into()
    }
}

impl KnownSnapshots {
    /// The newest signed version of a snapshot or volume that this client has seen.
    pub(crate) fn version(&self, id: SnapshotId) -> Option<u64> {
        lock(&self.versions).get(&id).copied()
    }

    pub(crate) fn add(&self, id: SnapshotId, version: u64) {
        let mut versions = lock(&self.versions);
        if versions.len() >= MAX_KNOWN {
            // Keep only the volumes, whose versions start at 1. There are few of them, and they
            // stay open for a long time.
            versions.retain(|_, &mut version| version > 0);
        }
        let known = versions.entry(id).or_default();
        *known = version.max(*known);
    }

    /// Logs a warning unless it has been logged before, since a snapshot may be opened many times.
    pub(crate) fn warn_once(&self, warning: &str) {
        let mut warned_of = lock(&self.warned_of);
        if warned_of.len() >= MAX_KNOWN {
            warned_of.clear();
        }
        if warned_of.insert(Digest::of(&[warning.as_bytes()])) {
            tracing::warn!("{warning}");
        }
    }
}

/// Checks that the statement which the daemon shows is no older than the version that was `known`
/// when the request was sent.
pub(crate) fn check_version(shown: Option<&v1::Statement>, known: Option<u64>) -> Result<()> {
    match (shown, known) {
        (None, Some(_)) => Err(Error::Forged("it was signed, and now is not")),
        (Some(shown), Some(known)) if shown.version < known => Err(Error::RolledBack),
        _ => Ok(()),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
