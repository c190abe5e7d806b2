//! The owner's operations on a client-encrypted store.

use std::time::SystemTime;

use sealstore_authority::{Digest, KeyHeader, OwnerChain, encryption::read_key_generation, tls};
use sealstore_proto::v1::{self, request};

use super::{Owner, pins};
use crate::{
    Encryption, Error, KeyServer, OwnerKey, Result, StoreDetails, StoreId,
    encryption::{
        key_server::{Reached, require_allowed},
        key_source::fetch_pass,
        secrets::RootSecret,
    },
    snapshot::unix_seconds,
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
        let pass = fetch_pass(&self.connection, &self.connection.attest_ready().await?.0).await?;
        let change = self.change_header(&self.key, |_, proposal| {
            let present = proposal.client_encryption.as_ref().ok_or(Error::NotClientEncrypted)?;
            let mut next = encryption.to_wire(present);
            renew_after(&pass, &mut next);
            proposal.client_encryption = Some(next);
            self.require_key_server_allowed(proposal)
        });
        let store = change.await?;
        self.provision_key_server(&self.connection.attest_ready().await?.1, &self.key).await?;
        Ok(store)
    }

    /// Renews the blinded key now, which shuts revoked identities out of a key server, and gives
    /// that the store's secrets and settings. If only the key server fails, call this again.
    /// It also gives identities the present read keys, if that was interrupted.
    pub async fn renew_keys(&self) -> Result<StoreDetails> {
        self.renew_credentials().await?;
        // That also pins a key server from before platforms were pinned.
        let present = self.attest().await?.store.encryption;
        self.set_encryption(&present.ok_or(Error::NotClientEncrypted)?).await
    }

    /// Gives the root secret to the owners of `proposal`. It gets a new part if a key that knows it is
    /// removed, or if the store has gone back: the read keys that it would give next may be in use.
    pub(super) async fn carry_root_secret(
        &self,
        header: &KeyHeader,
        proposal: &mut v1::ProposeHeader,
    ) -> Result<()> {
        let (Some(encryption), Some(mut root)) =
            (&mut proposal.client_encryption, RootSecret::open(&self.key, header)?)
        else {
            return Ok(());
        };
        let owners = OwnerChain::verify(&proposal.owners)?;
        let loses_owner = owners.lacks_any_of(header.owners());
        if loses_owner {
            let policy = Digest::of(&[&self.signed_policy().await?.0.body]);
            encryption.inherited_policy = policy.as_bytes().to_vec().into();
        }
        if loses_owner || proposal.rollback_accepted_at != header.body().rollback_accepted_at {
            root.renew(encryption)?;
            proposal.key_secrets = Some(root.key_secrets(None));
            let core = self.connection.attest_ready().await?.0;
            renew_after(&fetch_pass(&self.connection, &core).await?, encryption);
        }
        encryption.escrows = root.escrows(&owners)?;
        Ok(())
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
        wire.renewal.get_or_insert_default().began = unix_seconds(SystemTime::now());
        (proposal.client_encryption, proposal.key_secrets) =
            (Some(wire), Some(root.key_secrets(None)));
        Ok(())
    }

    /// What else a new header means for a client-encrypted store. It is in force, so this only warns.
    pub(super) async fn follow_up(&self, old: &KeyHeader, new: &KeyHeader, signer: &OwnerKey) {
        let Some((before, after)) = old.client_encryption().zip(new.client_encryption()) else {
            return;
        };
        let trusted =
            |it: &KeyHeader| it.body().generations.iter().position(|it| it.exposures.is_empty());
        let has_other_keys = match after.key_server {
            None => trusted(old) != trusted(new),
            Some(_) => before.key_server_exposures != after.key_server_exposures,
        };
        if has_other_keys {
            tracing::warn!(
                "chunks now get other keys, so what is read anew is stored anew; all snapshots stay readable"
            );
        }
        // A revocation brings a policy of its own.
        if read_key_generation(before) != read_key_generation(after)
            && before.revoked_until == after.revoked_until
            && let Err(error) = async { self.as_key(signer, new)?.renew_credentials().await }.await
        {
            tracing::warn!(
                "identities have not been given the new read keys ({error}), and cannot back up until you run `sealstore encryption renew`"
            );
        }
        // Until it is told, a removed key owns the key server, and the daemon's passes do not fit it.
        if before.renewal != after.renewal
            && before.read_key_generations != after.read_key_generations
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
        let verifier = &self.connection.options.verifier;
        let required = server.enclave_policy.clone().map(|it| pins::for_first_pin(it, verifier));
        let required = KeyServer { enclave_policy: required, ..server.clone() };
        let reached = Reached::attest(&self.connection, &required.to_wire()).await?;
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
            secrets: Some(root.key_secrets(header.client_encryption())),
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

/// Has the blinded key's next version begin now. The daemon's clock is the one that has given passes out.
fn renew_after(pass: &v1::Pass, encryption: &mut v1::ClientEncryption) {
    let renewal = encryption.renewal.get_or_insert_default();
    (renewal.first_version, renewal.began) = (pass.version.saturating_add(1), pass.now);
}
