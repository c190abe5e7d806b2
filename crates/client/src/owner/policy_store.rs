//! Reads the store's policy from the daemon, and signs and sends a new one.

use std::sync::Arc;

use prost::Message;
use sealstore_authority::{Context, Digest, KeyHeader};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use super::credentials::CredentialIssuer;
use crate::{
    Client, Error, OwnerKey, Policy, Result,
    connection::{Connection, attest::AttestedCore},
};

/// How often a change is tried before giving up, if others keep changing the store meanwhile.
pub(super) const ATTEMPTS: usize = 20;
/// A policy must fit in one message together with its signature.
const MAX_POLICY_BYTES: usize = sealstore_proto::limits::MAX_MESSAGE_BYTES - 1024;

/// The policy that a daemon holds. Nothing here changes the key header.
pub(super) struct PolicyStore<'a> {
    connection: &'a Arc<Connection>,
    key: &'a OwnerKey,
}

impl<'a> PolicyStore<'a> {
    pub(super) fn new(connection: &'a Arc<Connection>, key: &'a OwnerKey) -> Self {
        Self { connection, key }
    }

    /// The policy in force.
    pub(super) async fn read(&self) -> Result<Policy> {
        let (signed, header) = self.read_signed().await?;
        if signed.body.is_empty() {
            let store = header.store().as_bytes().to_vec().into();
            return Ok(Policy::from_wire(v1::Policy {
                store,
                ..sealstore_authority::policy::initial()
            }));
        }
        header.owners().check_stored_policy(&signed).map(Policy::from_wire).map_err(Error::protocol)
    }

    pub(super) async fn read_signed(&self) -> Result<(v1::Signed, KeyHeader)> {
        let (core, header) = self.connection.attest_ready().await?;
        let mut session = self.connection.session_with(&core, Rpc::Manage).await?;
        let reply::Kind::Policy(signed) =
            session.call(request::Kind::GetPolicy(v1::GetPolicy {})).await?
        else {
            return Err(Error::unexpected_reply());
        };
        // An unshielded daemon that has a removed owner key could sign a policy with a reader of
        // its own, who would then be given the new keys. So accept only a policy that a present
        // owner has signed, or the one that was in force at the removal.
        let inherited = header.client_encryption().map_or(&[][..], |it| &it.inherited_policy);
        let is_believed = inherited.is_empty()
            || inherited == Digest::of(&[&signed.body]).as_bytes()
            || header.owners().check_signed(Context::Policy, &signed).is_ok()
            || self.connection.options.accept_rollback;
        if is_believed { Ok((signed, header)) } else { Err(Error::FormerOwnersPolicy) }
    }

    pub(super) async fn write(&self, core: &AttestedCore, policy: &v1::Policy) -> Result<()> {
        if policy.encoded_len() > MAX_POLICY_BYTES {
            return Err(Error::invalid(
                "the policy would be over 2 MB; revoke the identities that are not in use, or shorten their labels",
            ));
        }
        let signed = Context::Policy.sign(policy.encode_to_vec(), &[&self.key.signing])?;
        let mut session = self.connection.session_with(core, Rpc::Manage).await?;
        session.change(request::Kind::SetPolicy(signed)).await
    }

    /// Writes the policy of a client-encrypted store. It attests again, because the key header may
    /// just have changed.
    pub(super) async fn write_with_credentials(&self, mut policy: v1::Policy) -> Result<()> {
        let (core, header) = self.connection.attest_ready().await?;
        self.issuer(&header).update(&mut policy)?;
        self.write(&core, &policy).await
    }

    /// Reissues the credentials if they are older than the key header.
    pub(super) async fn renew_credentials(&self) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let (header, policy) = (self.connection.attest_ready().await?.1, self.read().await?.0);
            let mut renewed = policy.clone();
            self.issuer(&header).update(&mut renewed)?;
            // Signing a policy that has lost a change would bring back whatever that change revoked.
            if renewed == policy || self.is_outdated().await? {
                return Ok(());
            }
            renewed.version = renewed.version.saturating_add(1);
            match self.write_with_credentials(renewed).await {
                Err(Error::Conflict) => {}
                done => return done,
            }
        }
        Err(Error::Conflict)
    }

    async fn is_outdated(&self) -> Result<bool> {
        Ok(Client::attested(self.connection.clone())
            .await?
            .status_without_jobs()
            .await?
            .is_policy_outdated)
    }

    fn issuer<'h>(&'h self, header: &'h KeyHeader) -> CredentialIssuer<'h> {
        CredentialIssuer {
            key: self.key,
            header,
            accepts_rollback: self.connection.options.accept_rollback,
        }
    }
}
