//! Keeps the credentials in a client-encrypted store's policy in step with its rights and read keys.
//!
//! The key header says which generation of read keys is in force, since clients notice if that goes
//! back. It changes first. Until the policy follows, writers wait rather than use a key that a
//! revoked reader has.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use sealstore_authority::{KeyHeader, PublicKey, encryption::read_key_generation};
use sealstore_proto::v1::{self, Right};

use super::{ATTEMPTS, Owner};
use crate::{
    Error, Result,
    encryption::{
        credential::{self, Allowed, Credential, Subject},
        secrets::RootSecret,
    },
};

impl Owner {
    /// Starts a generation of read keys if `next` takes the right to read from anyone who has it in
    /// `present`. Returns whether it did.
    pub(super) async fn shut_readers_out(
        &self,
        present: &v1::Policy,
        next: &v1::Policy,
    ) -> Result<bool> {
        let staying: HashSet<_> = readers(next).collect();
        let gone = readers(present).filter(|reader| !staying.contains(reader));
        let gone = gone.map(|(key, _)| short_name(key)).collect::<Result<Vec<_>>>()?;
        if gone.is_empty() {
            return Ok(false);
        }
        let change = self.change_header(&self.key, |_, proposal| {
            let encryption =
                proposal.client_encryption.as_mut().ok_or(Error::NotClientEncrypted)?;
            if present.read_key_generation >= encryption.revoked_until {
                encryption.revoked_since = present.read_key_generation;
                encryption.revoked_readers.clear();
            }
            encryption.revoked_readers.extend(gone.iter().cloned());
            next_generation(encryption);
            encryption.revoked_until = read_key_generation(encryption);
            Ok(())
        });
        change.await.map(|_| true)
    }

    /// Gives each identity of a tenant a credential for its rights and for the present read keys.
    pub(super) fn issue_credentials(
        &self,
        header: &KeyHeader,
        policy: &mut v1::Policy,
    ) -> Result<()> {
        let encryption = header.client_encryption().ok_or(Error::NotClientEncrypted)?;
        // An unshielded daemon could show an older policy, to have a revoked reader given the new keys.
        if policy.read_key_generation < encryption.revoked_since
            && !self.connection.options.accept_rollback
        {
            return Err(Error::RolledBack);
        }
        if policy.read_key_generation < encryption.revoked_until {
            for identity in &mut policy.identities {
                if encryption.revoked_readers.contains(&short_name(&identity.key)?) {
                    identity.rights.retain(|&right| right != i32::from(Right::Read));
                }
            }
            policy.identities.retain(|identity| !identity.rights.is_empty());
        }
        let root = RootSecret::open(&self.key, header)?.ok_or(Error::NotClientEncrypted)?;
        let generation = read_key_generation(encryption);
        let names: HashMap<_, _> = policy.tenants.iter().map(|it| (&it.id, &it.name)).collect();
        let mut keys = HashMap::new();
        for identity in &mut policy.identities {
            let Some(&tenant) = names.get(&identity.tenant) else { continue };
            let key = PublicKey::try_from(&identity.key[..])?;
            let allowed =
                Allowed { reads: has(identity, Right::Read), writes: has(identity, Right::Write) };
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

    /// Brings the credentials up to the key header, if they lag.
    pub(super) async fn renew_credentials(&self) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let (header, policy) =
                (self.connection.attest_ready().await?.1, self.policy().await?.0);
            let mut renewed = policy.clone();
            self.issue_credentials(&header, &mut renewed)?;
            // Signing a policy that has lost a change would bring back whatever that change revoked.
            if renewed == policy || self.client().await?.status().await?.is_policy_outdated {
                return Ok(());
            }
            renewed.version = renewed.version.saturating_add(1);
            match self.send_with_credentials(renewed).await {
                Err(Error::Conflict) => {}
                done => return done,
            }
        }
        Err(Error::Conflict)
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

fn short_name(key: &Bytes) -> Result<Bytes> {
    Ok(PublicKey::try_from(&key[..])?.id().as_bytes().to_vec().into())
}
