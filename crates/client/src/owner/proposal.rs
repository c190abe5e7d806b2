//! The two steps by which a key header comes into force.
//!
//! Only the core can build a header, because it holds the store's keys. Only an owner can sign
//! one. So the owner asks for a header, checks what comes back, and returns it signed.

use prost::Message;
use sealstore_attestation::EnclavePolicy;
use sealstore_authority::{Context, KeyHeader, OwnerChain, OwnerPublicKey};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, reply, request},
};

use super::platform_pins;
use crate::{
    Error, OwnerKey, Result,
    connection::{Connection, attest::DaemonClaims},
    random::random_bytes,
};

/// A key header that the owner is about to ask a daemon for.
pub(super) struct HeaderProposal<'a> {
    claimed: &'a DaemonClaims,
    pub(super) request: v1::ProposeHeader,
}

impl<'a> HeaderProposal<'a> {
    /// Starts the header of a blank store, with `key` as its only owner.
    pub(super) fn first(claimed: &'a DaemonClaims, key: &OwnerKey) -> Result<Self> {
        let owners = vec![owners_link(&random_bytes::<32>()?, &[key.public()], &[key])?];
        Ok(Self { claimed, request: v1::ProposeHeader { owners, ..Default::default() } })
    }

    /// Starts the successor of a ready store's header, with the same settings.
    pub(super) fn next(claimed: &'a DaemonClaims) -> Result<Self> {
        let v1::KeyHeader {
            serial,
            owners,
            enclave_policy,
            hosts,
            client_encryption,
            rollback_accepted_at,
            ..
        } = claimed.ready_header()?.body().clone();
        let request = v1::ProposeHeader {
            owners,
            enclave_policy,
            hosts,
            client_encryption,
            replaces: serial,
            rollback_accepted_at,
            ..Default::default()
        };
        Ok(Self { claimed, request })
    }

    /// Has the core build the header, checks that it is the one that was asked for, and signs it.
    pub(super) async fn adopt(
        self,
        connection: &Connection,
        signer: &OwnerKey,
    ) -> Result<KeyHeader> {
        let Self { claimed, request: mut proposal } = self;
        KeyHeader::check_hosts(&proposal.hosts)?;
        let owners = OwnerChain::verify(&proposal.owners)?;
        if let Some(encryption) = &proposal.client_encryption {
            sealstore_authority::encryption::check(encryption, &owners)?;
        }
        // This core may generate a new key, so it has to meet the new policy and not the old one.
        let policy = proposed_policy(&proposal)?;
        let is_first = claimed.header.as_ref().is_none_or(|header| !header.is_shielded());
        let verifier = &connection.options.verifier;
        let required = policy
            .clone()
            .map(|it| if is_first { platform_pins::for_first_pin(it, verifier) } else { it });
        let core = connection.verify_evidence(claimed, required.as_ref())?;
        proposal.enclave_policy =
            policy.map(|it| (&platform_pins::complete(it, core.proof())).into());
        let mut session = connection.session_with(&core, Rpc::Manage).await?;
        let reply::Kind::Header(encoded) =
            session.call(request::Kind::ProposeHeader(proposal.clone())).await?
        else {
            return Err(Error::unexpected_reply());
        };
        let built = v1::KeyHeader::decode(encoded.clone()).map_err(Error::protocol)?;
        let is_as_asked = built.owners == proposal.owners
            && built.enclave_policy == proposal.enclave_policy
            && built.hosts == proposal.hosts
            && built.client_encryption == proposal.client_encryption
            && built.rollback_accepted_at == proposal.rollback_accepted_at
            && built.serial.checked_sub(1) == Some(proposal.replaces)
            && !built.tls_key.is_empty()
            && !built.core_key.is_empty();
        if !is_as_asked {
            return Err(Error::protocol("the proposed key header is not the one asked for"));
        }
        signer.open_escrow(&owners, &built)?;
        let signed = Context::KeyHeader.sign(encoded, &[&signer.signing])?;
        let header = KeyHeader::verify(signed.encode_to_vec().into())?;
        session.change(request::Kind::AdoptHeader(signed)).await?;
        connection.remember(&header);
        Ok(header)
    }
}

pub(super) fn proposed_policy(proposal: &v1::ProposeHeader) -> Result<Option<EnclavePolicy>> {
    proposal.enclave_policy.as_ref().map(TryInto::try_into).transpose().map_err(Error::invalid)
}

pub(super) fn owners_link(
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
