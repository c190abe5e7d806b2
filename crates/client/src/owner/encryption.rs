//! The owner's operations on a client-encrypted store.

use std::time::UNIX_EPOCH;

use sealstore_authority::{KeyHeader, OwnerChain, encryption::read_key_generation, tls};
use sealstore_proto::v1::{self, request};

use super::{Owner, pins};
use crate::{
    Encryption, Error, KeyServer, OwnerKey, Result, StoreDetails, StoreId,
    encryption::{
        key_server::{Reached, require_allowed},
        key_source::fetch_pass,
        secrets::RootSecret,
    },
};

impl Owner {
    /// Changes the settings of a client-encrypted store, and [renews](Self::renew_keys).
    ///
    /// Another key service, or any change to `uses_per_key` or `compresses`, gives chunks other
    /// keys. What is stored stays readable, but new chunks are no duplicates of it.
    pub async fn set_encryption(&self, encryption: &Encryption) -> Result<StoreDetails> {
        let store = self.attest().await?.store;
        let old = store.encryption.ok_or(Error::NotClientEncrypted)?.key_server;
        let mut encryption = encryption.clone();
        if let Some(new) = &mut encryption.key_server {
            let same = old.as_ref().filter(|old| old.host_key == new.host_key);
            let pinned = same.and_then(|old| old.enclave_policy.as_ref());
            let policy = new.enclave_policy.as_ref().map(|it| pins::carry_over(it, pinned));
            new.enclave_policy = policy.transpose()?;
            let is_unpinned = new.enclave_policy.iter().any(|it| it.platforms().is_empty());
            if old.as_ref() != Some(new) || is_unpinned {
                self.probe_key_server(new, Some(store.id)).await?;
            }
        }
        self.renew_with(|present| encryption.to_wire(present)).await
    }

    /// Renews the blinded key now, which shuts revoked identities out of a key server, and gives
    /// that the store's secrets and settings. If only the key server fails, call this again.
    /// It also gives identities the present read keys, if that was interrupted.
    pub async fn renew_keys(&self) -> Result<StoreDetails> {
        self.renew_credentials().await?;
        self.renew_with(Clone::clone).await
    }

    async fn renew_with(
        &self,
        edit: impl Fn(&v1::ClientEncryption) -> v1::ClientEncryption,
    ) -> Result<StoreDetails> {
        let (core, header) = self.connection.attest_ready().await?;
        header.client_encryption().ok_or(Error::NotClientEncrypted)?;
        // The daemon's clock is the one that has given passes out.
        let pass = fetch_pass(&self.connection, &core).await?;
        let change = self.change_header(&self.key, |_, proposal| {
            let mut next =
                edit(proposal.client_encryption.as_ref().ok_or(Error::NotClientEncrypted)?);
            let renewal = next.renewal.get_or_insert_default();
            (renewal.first_version, renewal.began) = (pass.version.saturating_add(1), pass.now);
            proposal.client_encryption = Some(next);
            self.require_key_server_allowed(proposal)
        });
        let store = change.await?;
        self.provision_key_server(&self.connection.attest_ready().await?.1, &self.key)
            .await
            .map(|()| store)
    }

    pub(super) async fn begin_encryption(
        &self,
        encryption: &Encryption,
        proposal: &mut v1::ProposeHeader,
    ) -> Result<()> {
        let mut encryption = encryption.clone();
        if let Some(server) = &mut encryption.key_server {
            self.probe_key_server(server, None).await?;
        }
        let root = RootSecret::generate()?;
        let mut wire = encryption.to_wire(&v1::ClientEncryption {
            escrows: root.escrows(&OwnerChain::verify(&proposal.owners)?)?,
            is_signed_from_start: true,
            has_chunking_seed: !proposal.has_public_cuts,
            ..Default::default()
        });
        wire.renewal.get_or_insert_default().began =
            UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs() as i64);
        (proposal.client_encryption, proposal.key_secrets) =
            (Some(wire), Some(root.key_secrets(None)));
        Ok(())
    }

    /// What else a new header means for a client-encrypted store. It is in force, so this only warns.
    pub(super) async fn follow_up(&self, old: &KeyHeader, new: &KeyHeader, signer: &OwnerKey) {
        let trusted =
            |it: &KeyHeader| it.body().generations.iter().position(|it| it.exposures.is_empty());
        if new.client_encryption().is_some_and(|it| it.key_server.is_none())
            && trusted(old) != trusted(new)
        {
            tracing::warn!(
                "chunks now get other keys, so what is read anew is stored anew; all snapshots stay readable"
            );
        }
        let generation = |it: &KeyHeader| it.client_encryption().map(read_key_generation);
        // A revocation brings a policy of its own, and starts no generation of the store's keys.
        if generation(old) != generation(new)
            && old.body().generations.len() != new.body().generations.len()
            && let Err(error) = async { self.as_key(signer, new)?.renew_credentials().await }.await
        {
            tracing::warn!(
                "identities have not been given the new read keys ({error}), and cannot back up until you run `sealstore encryption renew`"
            );
        }
        // Until it is told, a removed key owns the key server.
        if new.owners().lacks_any_of(old.owners())
            && let Err(error) = self.provision_key_server(new, signer).await
        {
            tracing::warn!("{error}");
        }
    }

    /// This connection, made anew with `key`, which may just have taken this one's place.
    fn as_key(&self, key: &OwnerKey, header: &KeyHeader) -> Result<Self> {
        let link = self
            .connection
            .link
            .as_key(&key.signing, &header.body().gate_certificate[..].into())?;
        Self::over(link, key.clone(), self.connection.options.clone())
    }

    /// Makes sure that a mistyped address changes nothing, and pins the platform that is found.
    async fn probe_key_server(&self, server: &mut KeyServer, store: Option<StoreId>) -> Result<()> {
        let reached = Reached::attest(&self.connection, &server.to_wire()).await?;
        if reached.store().is_some_and(|served| Some(served) != store) {
            return Err(Error::invalid(
                "that key server serves another store; start one for this store, with a --dir of its own",
            ));
        }
        server.enclave_policy =
            server.enclave_policy.take().map(|policy| pins::complete(policy, &reached.proof));
        Ok(())
    }

    /// Refuses a change that the key server could then not be told of.
    pub(super) fn require_key_server_allowed(&self, proposal: &v1::ProposeHeader) -> Result<()> {
        let server = proposal.client_encryption.as_ref().and_then(|it| it.key_server.as_ref());
        require_allowed(
            &self.connection.options,
            server.is_none_or(|it| it.enclave_policy.is_some()),
        )
    }

    pub(super) async fn provision_key_server(
        &self,
        header: &KeyHeader,
        key: &OwnerKey,
    ) -> Result<()> {
        let server = header.client_encryption().and_then(|it| it.key_server.as_ref());
        let Some((server, root)) = server.zip(RootSecret::open(key, header)?) else {
            return Ok(());
        };
        let provision = v1::Provision {
            header: header.encoded().clone(),
            secrets: Some(root.key_secrets(Some(server))),
        };
        let provisioned = async {
            let credentials = tls::client_credentials(&key.signing)?;
            let reached = Reached::attest_as(credentials, &self.connection.options, server).await?;
            let mut session = reached.session().await?;
            session.change(request::Kind::Provision(provision)).await
        };
        provisioned.await.map_err(|error| {
            Error::Unprovisioned(match error {
                Error::WrongOwnerKey => {
                    "it waits for another --owner, or has been told of a later state or another copy of this store; start it with this --owner and without its file secrets.sealed".into()
                }
                other => other.at_key_server().to_string(),
            })
        })
    }
}
