//! The owner's operations on the key header: the core drafts one, the owner checks and signs it.

use std::time::SystemTime;

use prost::Message;
use sealstore_attestation::EnclavePolicy;
use sealstore_authority::{Context, KeyHeader, KeyId, OwnerChain, OwnerPublicKey};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use super::{ATTEMPTS, Owner, OwnerKey, StoreSetup, credentials, pins, random_bytes};
use crate::{
    Error, Privacy, Result, StoreDetails, StoreState,
    channel::attest::{Claimed, enclave_policy},
    encryption::secrets::RootSecret,
    snapshot::unix_seconds,
};

impl Owner {
    /// Sets up a blank store. Its keys are born in the attested core and escrowed to this key.
    ///
    /// The privacy settings and a key server's secrets are later steps. If only those fail, the
    /// store exists without them.
    pub async fn init(&self, setup: StoreSetup) -> Result<StoreDetails> {
        setup.privacy.check()?;
        let claimed = self.connection.claims().await?;
        if claimed.state != StoreState::Blank {
            return Err(Error::AlreadySetUp);
        }
        let first = owners_link(&random_bytes::<32>()?, &[self.key.public()], &[&self.key])?;
        let mut proposal = v1::ProposeHeader {
            owners: vec![first],
            enclave_policy: setup.enclave_policy.as_ref().map(Into::into),
            hosts: setup.hosts,
            has_public_cuts: setup.has_public_cuts,
            ..Default::default()
        };
        if let Some(encryption) = &setup.encryption {
            sealstore_authority::encryption::check_privacy(&setup.privacy)?;
            self.begin_encryption(encryption, &mut proposal).await?;
        }
        let header = self.propose(&claimed, proposal, &self.key).await?;
        #[cfg(feature = "embedded")]
        if let Some((places, place)) = &self.place {
            places.add(place, Some(header.store()));
        }
        // The store exists now, so this is no failure of `init`.
        if let Err(error) = self.connection.remember_mode(&header) {
            tracing::warn!("{error}");
        }
        if setup.privacy != Privacy::default() {
            self.edit_policy(|policy| policy.set_privacy(setup.privacy)).await?;
        }
        self.provision_key_server(&header, &self.key).await?;
        StoreDetails::of(&header)
    }

    /// Gives a locked daemon the store's keys, which it seals for its next starts.
    ///
    /// The daemon is judged by the store's own enclave policy, or by `new_policy`, which then
    /// replaces it. That is how a store moves to an enclave or a platform that its policy did not
    /// foresee. The keys of a shielded store go to no platform that the owner has not named.
    pub async fn recover(&self, new_policy: Option<EnclavePolicy>) -> Result<StoreDetails> {
        let claimed = self.connection.claims().await?;
        let header = claimed.header.as_ref().ok_or(Error::Blank)?;
        let old = enclave_policy(header)?;
        let new_policy = new_policy.map(|new| pins::carry_over(&new, old.as_ref())).transpose()?;
        let policy = new_policy.as_ref().or(old.as_ref());
        let core = self.connection.judge(&claimed, policy)?;
        if claimed.state == StoreState::Locked {
            let accepts_any = old.is_some() && policy.is_some_and(|it| it.platforms().is_empty());
            if let Some(platform) = core.proof().platform
                && accepts_any
                && !self.connection.link.is_embedded()
            {
                return Err(Error::UnnamedPlatform(platform));
            }
            self.connection.unlock(&core, header, &self.key).await?;
        }
        match new_policy {
            Some(new) if old.as_ref() != Some(&new) => self.set_enclave_policy(&new).await,
            _ => StoreDetails::of(header),
        }
    }

    /// Proves that this key could recover the store, by opening its escrow. No secret is sent.
    pub async fn verify_key(&self) -> Result<StoreDetails> {
        let header = self.connection.claims().await?.header.ok_or(Error::Blank)?;
        self.key.open_escrow(header.owners(), header.body())?;
        RootSecret::open(&self.key, &header)?;
        StoreDetails::of(&header)
    }

    /// Starts an independently random key generation for new data. Old data stays readable. In a
    /// client-encrypted store it starts a generation of read keys too.
    pub async fn rotate_key(&self) -> Result<StoreDetails> {
        self.change_header(&self.key, |_, proposal| {
            proposal.rotate = true;
            proposal.client_encryption.iter_mut().for_each(credentials::next_generation);
            Ok(())
        })
        .await
    }

    /// Sets the enclaves that may serve the store, which must include the one that runs.
    /// Refusing an enclave or a machine that was accepted, or leaving unshielded mode, starts a new
    /// key generation. If `policy` names no platform or no TCB evaluation, the store keeps its own.
    pub async fn set_enclave_policy(&self, policy: &EnclavePolicy) -> Result<StoreDetails> {
        self.change_header(&self.key, |_, proposal| {
            let old = proposed_policy(proposal)?;
            proposal.enclave_policy = Some((&pins::carry_over(policy, old.as_ref())?).into());
            Ok(())
        })
        .await
    }

    /// Signs that the store has been put back from an older copy, as after a failover. Each client
    /// then gives up the newer state that it saw before now, with a warning, and goes on.
    ///
    /// All that was revoked after the copy was made is accepted again, so check the policy. If this
    /// client has seen a later key header, exposed keys and refused enclaves would come back too. It
    /// then takes [`ConnectOptions::accept_rollback`](crate::ConnectOptions::accept_rollback).
    pub async fn accept_rollback(&self) -> Result<StoreDetails> {
        // This also loads what was seen in earlier runs.
        self.connection.attest_ready().await?;
        let now = unix_seconds(SystemTime::now());
        let accept = self.change_header(&self.key, |_, proposal| {
            proposal.rollback_accepted_at =
                now.max(proposal.rollback_accepted_at.saturating_add(1));
            self.require_key_server_allowed(proposal)
        });
        self.connection.memory.giving_up_witnesses(accept).await
    }

    /// Sets the names that the daemon's certificate covers. Identities need not change.
    pub async fn set_hosts(&self, hosts: &[String]) -> Result<StoreDetails> {
        self.change_header(&self.key, |_, proposal| {
            proposal.hosts = hosts.into();
            Ok(())
        })
        .await
    }

    /// Adds a spare key, which alone can do all that this one can.
    pub async fn add_key(&self, spare: &OwnerKey) -> Result<StoreDetails> {
        self.change_owners(Some(spare), None).await
    }

    /// Removes another owner key and starts a new key generation.
    pub async fn remove_key(&self, id: KeyId) -> Result<StoreDetails> {
        if id == self.key.id() {
            return Err(Error::invalid(
                "a key cannot remove itself; replace it, or use another owner key",
            ));
        }
        self.change_owners(None, Some(id)).await
    }

    /// Puts `new` in the place of this key and starts a new key generation. This connection is
    /// of no use afterwards.
    pub async fn replace_key(&self, new: &OwnerKey) -> Result<StoreDetails> {
        self.change_owners(Some(new), Some(self.key.id())).await
    }

    async fn change_owners(
        &self,
        added: Option<&OwnerKey>,
        removed: Option<KeyId>,
    ) -> Result<StoreDetails> {
        let signer = added.filter(|_| removed == Some(self.key.id())).unwrap_or(&self.key);
        self.change_header(signer, |owners, proposal| {
            if added.is_some_and(|key| owners.includes(&key.public_key())) {
                return Err(Error::invalid("that key owns the store already"));
            }
            let mut keys = owners.keys().to_vec();
            keys.retain(|key| Some(key.signing.id()) != removed);
            if removed.is_some() && keys.len() == owners.keys().len() {
                return Err(Error::invalid(
                    "no owner key has that id; `sealstore key list` shows them",
                ));
            }
            removed.map(|_| self.require_key_server_allowed(proposal)).transpose()?;
            keys.extend(added.map(OwnerKey::public));
            let signers: Vec<_> = [&self.key].into_iter().chain(added).collect();
            proposal.owners.push(owners_link(owners.digest().as_bytes(), &keys, &signers)?);
            Ok(())
        })
        .await
    }

    pub(super) async fn change_header(
        &self,
        signer: &OwnerKey,
        edit: impl Fn(&OwnerChain, &mut v1::ProposeHeader) -> Result<()>,
    ) -> Result<StoreDetails> {
        for _ in 0..ATTEMPTS {
            let claimed = self.connection.claims().await?;
            let header = claimed.ready_header()?;
            let v1::KeyHeader { serial, owners, enclave_policy, hosts, client_encryption, .. } =
                header.body().clone();
            let mut proposal = v1::ProposeHeader {
                owners,
                enclave_policy,
                hosts,
                client_encryption,
                replaces: serial,
                rollback_accepted_at: header.body().rollback_accepted_at,
                ..Default::default()
            };
            edit(header.owners(), &mut proposal)?;
            self.carry_root_secret(header, &mut proposal).await?;
            let next = match self.propose(&claimed, proposal, signer).await {
                Err(Error::Conflict) => continue,
                proposed => proposed?,
            };
            self.follow_up(header, &next, signer).await;
            return StoreDetails::of(&next);
        }
        Err(Error::Conflict)
    }

    async fn propose(
        &self,
        claimed: &Claimed,
        mut proposal: v1::ProposeHeader,
        signer: &OwnerKey,
    ) -> Result<KeyHeader> {
        KeyHeader::check_hosts(&proposal.hosts)?;
        let owners = OwnerChain::verify(&proposal.owners)?;
        if let Some(encryption) = &proposal.client_encryption {
            sealstore_authority::encryption::check(encryption, &owners)?;
        }
        // A new key is born in this core, so it is the new policy that the core must meet.
        let policy = proposed_policy(&proposal)?;
        let is_first = claimed.header.as_ref().is_none_or(|header| !header.is_shielded());
        let verifier = &self.connection.options.verifier;
        let required =
            policy.clone().map(|it| if is_first { pins::for_first_pin(it, verifier) } else { it });
        let core = self.connection.judge(claimed, required.as_ref())?;
        proposal.enclave_policy = policy.map(|it| (&pins::complete(it, core.proof())).into());
        let mut session = self.connection.session_with(&core, Rpc::Manage).await?;
        let reply::Kind::Header(encoded) =
            session.call(request::Kind::ProposeHeader(proposal.clone())).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let draft = v1::KeyHeader::decode(encoded.clone()).map_err(Error::protocol)?;
        let is_as_asked = draft.owners == proposal.owners
            && draft.enclave_policy == proposal.enclave_policy
            && draft.hosts == proposal.hosts
            && draft.client_encryption == proposal.client_encryption
            && draft.rollback_accepted_at == proposal.rollback_accepted_at
            && draft.serial.checked_sub(1) == Some(proposal.replaces)
            && !draft.tls_key.is_empty()
            && !draft.core_key.is_empty();
        if !is_as_asked {
            return Err(Error::protocol("the drafted key header is not the one asked for"));
        }
        signer.open_escrow(&owners, &draft)?;
        let signed = Context::KeyHeader.sign(encoded, &[&signer.signing])?;
        let header = KeyHeader::verify(signed.encode_to_vec().into())?;
        session.change(request::Kind::AdoptHeader(signed)).await?;
        self.connection.remember(&header);
        Ok(header)
    }
}

fn proposed_policy(proposal: &v1::ProposeHeader) -> Result<Option<EnclavePolicy>> {
    proposal.enclave_policy.as_ref().map(TryInto::try_into).transpose().map_err(Error::invalid)
}

fn owners_link(
    previous: &[u8],
    keys: &[OwnerPublicKey],
    signers: &[&OwnerKey],
) -> Result<v1::Signed> {
    let owners = v1::Owners {
        previous: previous.to_vec().into(),
        keys: keys.iter().map(Into::into).collect(),
    };
    let signers: Vec<_> = signers.iter().map(|key| &key.signing).collect();
    Ok(Context::Owners.sign(owners.encode_to_vec(), &signers)?)
}
