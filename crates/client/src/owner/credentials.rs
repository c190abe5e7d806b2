//! Keeps the credentials in a client-encrypted store's policy in step with its rights and read keys.
//!
//! The key header says which generation of read keys is in force, because clients notice if a
//! header is rolled back. The header changes first. Until the policy follows, writers wait, so that
//! they never use a key that a revoked reader has.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use sealstore_authority::{KeyHeader, PublicKey, encryption::read_key_generation};
use sealstore_proto::v1::{self, Right};

use crate::{
    Error, OwnerKey, Result,
    encryption::{
        credential::{self, Credential, CredentialRights, Subject},
        secrets::RootSecret,
    },
};

/// The identities that a change of the policy takes the right to read from.
pub(super) struct RevokedReaders {
    key_ids: Vec<Bytes>,
    /// The generation of read keys that they have.
    generation: u32,
}

impl RevokedReaders {
    /// Returns `None` if everyone who may read under `present` still may under `next`.
    pub(super) fn between(present: &v1::Policy, next: &v1::Policy) -> Result<Option<Self>> {
        let staying: HashSet<_> = readers(next).collect();
        let gone = readers(present).filter(|reader| !staying.contains(reader));
        let key_ids = gone.map(|(key, _)| key_id(key)).collect::<Result<Vec<_>>>()?;
        Ok((!key_ids.is_empty())
            .then_some(Self { key_ids, generation: present.read_key_generation }))
    }

    /// Lists them in a proposed key header, and starts a generation of read keys that they lack.
    pub(super) fn record_in(&self, proposal: &mut v1::ProposeHeader) -> Result<()> {
        let encryption = proposal.client_encryption.as_mut().ok_or(Error::NotClientEncrypted)?;
        if self.generation >= encryption.revoked_until {
            encryption.revoked_since = self.generation;
            encryption.revoked_readers.clear();
        }
        encryption.revoked_readers.extend(self.key_ids.iter().cloned());
        next_generation(encryption);
        encryption.revoked_until = read_key_generation(encryption);
        Ok(())
    }
}

/// Issues credentials for the read keys that one key header names.
pub(super) struct CredentialIssuer<'a> {
    pub(super) key: &'a OwnerKey,
    pub(super) header: &'a KeyHeader,
    pub(super) accepts_rollback: bool,
}

impl CredentialIssuer<'_> {
    /// Gives each identity of a tenant a credential for its rights and for the present read keys.
    pub(super) fn update(&self, policy: &mut v1::Policy) -> Result<()> {
        let header = self.header;
        let encryption = header.client_encryption().ok_or(Error::NotClientEncrypted)?;
        // An unshielded daemon could show an older policy, so that a revoked reader would be given
        // the new keys.
        if policy.read_key_generation < encryption.revoked_since && !self.accepts_rollback {
            return Err(Error::RolledBack);
        }
        if policy.read_key_generation < encryption.revoked_until {
            for identity in &mut policy.identities {
                if encryption.revoked_readers.contains(&key_id(&identity.key)?) {
                    identity.rights.retain(|&right| right != i32::from(Right::Read));
                }
            }
            policy.identities.retain(|identity| !identity.rights.is_empty());
        }
        let root = RootSecret::open(self.key, header)?.ok_or(Error::NotClientEncrypted)?;
        let generation = read_key_generation(encryption);
        let names: HashMap<_, _> = policy.tenants.iter().map(|it| (&it.id, &it.name)).collect();
        let mut keys = HashMap::new();
        for identity in &mut policy.identities {
            let Some(&tenant) = names.get(&identity.tenant) else { continue };
            let key = PublicKey::try_from(&identity.key[..])?;
            let allowed = CredentialRights {
                reads: has(identity, Right::Read),
                writes: has(identity, Right::Write),
            };
            let subject = Subject::new(header.store(), tenant, &key);
            let old = identity
                .credential
                .as_ref()
                .and_then(|it| Credential::verify(it, header, &subject));
            let is_current = old.is_some_and(|Credential { body, is_by_present_owner }| {
                is_by_present_owner
                    && body.read_key_generation == generation
                    && (body.may_read, body.may_write) == (allowed.reads, allowed.writes)
            });
            if !is_current {
                let keys =
                    keys.entry(tenant).or_insert_with(|| root.tenant_keys(encryption, tenant));
                let issued = credential::issue(&self.key.signing, (&subject, &key), allowed, keys)?;
                identity.credential = Some(issued);
            }
        }
        policy.read_key_generation = generation;
        Ok(())
    }
}

/// Has `encryption` name the next generation of read keys, under its newest secret.
pub(super) fn next_generation(encryption: &mut v1::ClientEncryption) {
    match encryption.read_key_generations.last_mut() {
        Some(count) => *count = count.saturating_add(1),
        None => encryption.read_key_generations.push(1),
    }
}

/// The key and the tenant of each identity that may read.
fn readers(policy: &v1::Policy) -> impl Iterator<Item = (&Bytes, &Bytes)> {
    policy.identities.iter().filter(|it| has(it, Right::Read)).map(|it| (&it.key, &it.tenant))
}

fn has(identity: &v1::Identity, right: Right) -> bool {
    identity.rights().any(|own| own == right)
}

fn key_id(key: &Bytes) -> Result<Bytes> {
    Ok(PublicKey::try_from(&key[..])?.id().as_bytes().to_vec().into())
}
