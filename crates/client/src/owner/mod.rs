//! The owner's view of a store: setting it up, its policy and its keys.

mod credentials;
mod encryption;
mod header;
pub(crate) mod key;
mod pins;
pub(crate) mod policy;

use std::{fmt, sync::Arc};

use prost::Message;
use ring::rand::{SecureRandom, SystemRandom};
use sealstore_attestation::EnclavePolicy;
use sealstore_authority::{Context, Digest, KeyHeader};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use self::{
    key::OwnerKey,
    policy::{Grant, Policy, Right},
};
use crate::{
    Attestation, Client, ConnectOptions, Encryption, Error, Identity, Privacy, Result, StoreState,
    channel::{Anchor, Connection, attest::Attested, link::Link},
    encryption::secrets::RootSecret,
};

/// How often a change is tried again when the store changes under it.
const ATTEMPTS: usize = 20;
/// Leaves room in its message for the signature.
const MAX_POLICY_BYTES: usize = sealstore_proto::limits::MAX_MESSAGE_BYTES - 1024;

/// What a new store starts with.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct StoreSetup {
    hosts: Vec<String>,
    enclave_policy: Option<EnclavePolicy>,
    privacy: Privacy,
    encryption: Option<Encryption>,
    has_public_cuts: bool,
}

impl StoreSetup {
    /// The names and addresses under which clients reach the daemon, besides loopback.
    pub fn hosts(mut self, hosts: Vec<String>) -> Self {
        self.hosts = hosts;
        self
    }

    /// How much the host may learn from deduplication.
    pub fn privacy(mut self, privacy: impl Into<Privacy>) -> Self {
        self.privacy = privacy.into();
        self
    }

    /// Has data cut as [`Chunker::default`](crate::Chunker) does, for good, instead of by a secret of
    /// the store's. Sizes then repeat from store to store, which suits a measurement, and lets the
    /// host recognise a file that it has a copy of.
    pub fn public_cuts(mut self) -> Self {
        self.has_public_cuts = true;
        self
    }

    /// Makes the store client-encrypted, for good: its daemon is never sent plaintext.
    pub fn client_encrypted(mut self, encryption: Encryption) -> Self {
        self.encryption = Some(encryption);
        self
    }

    /// Makes the store shielded: only the enclaves that `policy` accepts ever hold its keys.
    /// If it names no platform or no TCB evaluation, those of the daemon are pinned.
    pub fn shielded(mut self, policy: EnclavePolicy) -> Self {
        self.enclave_policy = Some(policy);
        self
    }
}

/// A connection to a store as its owner. The key stays in this process.
#[derive(Clone)]
pub struct Owner {
    connection: Arc<Connection>,
    key: OwnerKey,
    /// Where an embedded store is, to be remembered once the store is set up.
    #[cfg(feature = "embedded")]
    pub(crate) place: Option<(crate::KnownPlaces, sealstore_server::Location)>,
}

impl Owner {
    /// Connects to the daemon at `url`, whose store may be blank, locked or ready.
    pub async fn connect(url: &str, key: OwnerKey, options: ConnectOptions) -> Result<Self> {
        // The key pins no certificate, so it first learns the store's from the header it signed.
        let first =
            Self::over(Link::remote(url, &key.signing, None)?, key.clone(), options.clone())?;
        let claimed = first.connection.claims().await.map_err(|error| match error {
            Error::UnknownIdentity => Error::WrongOwnerKey,
            other => other,
        })?;
        let Ok(header) = claimed.ready_header() else { return Ok(first) };
        let gate = header.body().gate_certificate[..].into();
        Self::over(Link::remote(url, &key.signing, Some(&gate))?, key, options)
    }

    pub(crate) fn over(link: Link, key: OwnerKey, options: ConnectOptions) -> Result<Self> {
        let connection = Connection::new(link, &key.signing, Anchor::Owner(key.clone()), options)?;
        Ok(Self {
            connection: Arc::new(connection),
            key,
            #[cfg(feature = "embedded")]
            place: None,
        })
    }

    /// What the daemon says of its store. Nothing is proved by that.
    pub async fn state(&self) -> Result<StoreState> {
        Ok(self.connection.claims().await?.state)
    }

    /// Attests the daemon of a ready or locked store, and returns what was proved.
    pub async fn attest(&self) -> Result<Attestation> {
        self.connection.attestation().await
    }

    /// A client with every right, for the tenant in the options.
    pub async fn client(&self) -> Result<Client> {
        Client::attested(self.connection.clone()).await
    }

    /// Stops an embedded daemon and releases its store. Does nothing to a remote one.
    pub async fn close(self) -> Result<()> {
        self.connection.link.close().await
    }

    /// The policy in force.
    pub async fn policy(&self) -> Result<Policy> {
        let (signed, header) = self.signed_policy().await?;
        if signed.body.is_empty() {
            let store = header.store().as_bytes().to_vec().into();
            return Ok(Policy(v1::Policy { store, ..sealstore_authority::policy::initial() }));
        }
        header.owners().check_stored_policy(&signed).map(Policy).map_err(Error::protocol)
    }

    async fn signed_policy(&self) -> Result<(v1::Signed, KeyHeader)> {
        let (core, header) = self.connection.attest_ready().await?;
        let mut session = self.connection.session_with(&core, Rpc::Manage).await?;
        let reply::Kind::Policy(signed) =
            session.call(request::Kind::GetPolicy(v1::GetPolicy {})).await?
        else {
            return Err(Error::unexpected_reply());
        };
        // With a leaked key, an unshielded daemon could list a reader of its own, to be given new keys.
        let inherited = header.client_encryption().map_or(&[][..], |it| &it.inherited_policy);
        let is_believed = inherited.is_empty()
            || inherited == Digest::of(&[&signed.body]).as_bytes()
            || header.owners().check_signed(Context::Policy, &signed).is_ok()
            || self.connection.options.accept_rollback;
        if is_believed { Ok((signed, header)) } else { Err(Error::FormerOwnersPolicy) }
    }

    /// Signs an edited policy and puts it in force. Gives [`Error::Conflict`] if the store's
    /// policy has changed since this one was read.
    ///
    /// In a client-encrypted store, taking the right to read from an identity starts a new generation
    /// of read keys. The other identities get them from the daemon.
    pub async fn set_policy(&self, policy: &Policy) -> Result<()> {
        let next = v1::Policy { version: policy.version().saturating_add(1), ..policy.0.clone() };
        sealstore_authority::policy::check(&next)?;
        let (core, header) = self.connection.attest_ready().await?;
        if header.client_encryption().is_none() {
            return self.send_policy(&core, &next).await;
        }
        sealstore_authority::encryption::check_privacy(&policy.privacy()?)?;
        let present = self.policy().await?;
        if present.version() != policy.version() {
            return Err(Error::Conflict);
        }
        let has_new_keys = self.shut_readers_out(&present.0, &next).await?;
        let signed = self.send_with_credentials(next).await;
        if has_new_keys && signed.is_err() {
            // Writers wait for the new keys, whatever becomes of this change.
            self.renew_credentials().await.ok();
        }
        signed
    }

    /// For a client-encrypted store, whose key header may just have changed.
    async fn send_with_credentials(&self, mut policy: v1::Policy) -> Result<()> {
        let (core, header) = self.connection.attest_ready().await?;
        self.issue_credentials(&header, &mut policy)?;
        self.send_policy(&core, &policy).await
    }

    async fn send_policy(&self, core: &Attested, policy: &v1::Policy) -> Result<()> {
        if policy.encoded_len() > MAX_POLICY_BYTES {
            return Err(Error::invalid(
                "the policy would be over 2 MB; revoke the identities that are not in use, or shorten their labels",
            ));
        }
        let signed = Context::Policy.sign(policy.encode_to_vec(), &[&self.key.signing])?;
        let mut session = self.connection.session_with(core, Rpc::Manage).await?;
        session.change(request::Kind::SetPolicy(signed)).await
    }

    /// Reads the policy, edits it and puts it in force, starting over if it changes meanwhile.
    pub async fn edit_policy(&self, mut edit: impl FnMut(&mut Policy) -> Result<()>) -> Result<()> {
        for _ in 0..ATTEMPTS {
            let mut policy = self.policy().await?;
            edit(&mut policy)?;
            match self.set_policy(&policy).await {
                Err(Error::Conflict) => {}
                done => return done,
            }
        }
        Err(Error::Conflict)
    }

    /// Makes an identity for each tenant and rights, where `None` stands for upkeep. They can do
    /// nothing until the policy grants them rights. In a client-encrypted store, only one that is
    /// made here with the right to read gets the key to do so.
    pub async fn new_identities(
        &self,
        wanted: &[(Option<&str>, &[Right])],
    ) -> Result<Vec<Identity>> {
        let (_, header) = self.connection.attest_ready().await?;
        let root = RootSecret::open(&self.key, &header)?;
        let identity = |&(tenant, rights): &(Option<&str>, &[Right])| {
            tenant.map(sealstore_authority::policy::check_name).transpose()?;
            let key = root.as_ref().zip(tenant).map(|(root, tenant)| root.read_key(tenant));
            let key =
                key.map(|key| if rights.contains(&Right::Read) { key } else { key.public_half() });
            Identity::generate(&header, tenant.unwrap_or_default(), key)
        };
        wanted.iter().map(identity).collect()
    }

    /// Adds a tenant and returns its first identity.
    pub async fn add_tenant(&self, name: &str, rights: &[Right]) -> Result<Identity> {
        let identity = self
            .new_identities(&[(Some(name), rights)])
            .await?
            .pop()
            .ok_or_else(Error::unexpected_reply)?;
        let grant = Grant::new(identity.public_key(), Some(name), rights, "");
        self.edit_policy(|policy| policy.add_tenant(name).and_then(|()| policy.grant(&grant)))
            .await?;
        Ok(identity)
    }
}

impl fmt::Debug for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owner").field("key", &self.key).finish_non_exhaustive()
    }
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Error::invalid("the system gave no randomness"))?;
    Ok(bytes)
}
