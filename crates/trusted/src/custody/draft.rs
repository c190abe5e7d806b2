//! Drafts key headers. The core decides when a change calls for a new key generation.

use alloc::{vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::{
    KeyHeader, OwnerChain, PublicKey, SigningKey, certificate, escrow, keyring_digest,
};
use sealstore_proto::v1::{self, Exposure};

use crate::{
    ErrorCode, Result,
    host::Host,
    keys::{Keys, keyring::Keyring},
    require,
};

/// A key header that waits for the owner's signature, with its keyring.
pub(crate) struct Draft {
    encoded: Bytes,
    keyring: Keyring,
}

impl Draft {
    pub(super) fn first(
        host: &Host,
        caller: &PublicKey,
        mut proposal: v1::ProposeHeader,
    ) -> Result<Self> {
        require(proposal.replaces == 0, ErrorCode::Conflict)?;
        let owners = verify_owners(&proposal)?;
        require(owners.includes(caller), ErrorCode::BadRequest)?;
        let secrets = proposal.key_secrets.take();
        require(secrets.is_some() == proposal.client_encryption.is_some(), ErrorCode::BadRequest)?;
        let keyring = Keyring::generate(host, secrets)?;
        let gate =
            SigningKey::from_pkcs8(keyring.gate_key()).and_then(|key| certificate::gate(&key));
        let header = v1::KeyHeader {
            serial: 1,
            generations: vec![new_generation(&proposal)],
            gate_certificate: gate.map_err(|_| ErrorCode::Internal)?.to_vec().into(),
            ..Default::default()
        };
        Self::complete(header, proposal, &owners, keyring)
    }

    pub(super) fn next(host: &Host, keys: &Keys, proposal: v1::ProposeHeader) -> Result<Self> {
        let (current, owners) = (keys.header.body(), verify_owners(&proposal)?);
        require(proposal.replaces == current.serial, ErrorCode::Conflict)?;
        let stays_shielded = proposal.enclave_policy.is_some() || !keys.header.is_shielded();
        let keeps_mode =
            proposal.client_encryption.is_some() == current.client_encryption.is_some();
        require(
            stays_shielded && keeps_mode && owners.continues(&keys.header.owners().digest()),
            ErrorCode::BadRequest,
        )?;

        let (mut generations, mut keyring) = (current.generations.clone(), keys.keyring.clone());
        let exposures = exposures(&keys.header, &proposal, &owners);
        for generation in &mut generations {
            generation.exposures.extend(exposures.iter().map(|&exposure| i32::from(exposure)));
            generation.exposures.sort_unstable();
            generation.exposures.dedup();
        }
        if proposal.rotate || !exposures.is_empty() {
            generations.push(new_generation(&proposal));
            keyring = keyring.with_new_generation(host)?;
        }
        let header = v1::KeyHeader {
            serial: current.serial.checked_add(1).ok_or(ErrorCode::BadRequest)?,
            generations,
            gate_certificate: current.gate_certificate.clone(),
            ..Default::default()
        };
        Self::complete(header, proposal, &owners, keyring)
    }

    pub(crate) fn encoded(&self) -> Bytes {
        self.encoded.clone()
    }

    pub(super) fn into_keyring(self) -> Keyring {
        self.keyring
    }

    fn complete(
        header: v1::KeyHeader,
        proposal: v1::ProposeHeader,
        owners: &OwnerChain,
        keyring: Keyring,
    ) -> Result<Self> {
        KeyHeader::check_hosts(&proposal.hosts).map_err(|_| ErrorCode::BadRequest)?;
        let escrows = owners
            .keys()
            .iter()
            .map(|key| escrow::seal(&key.escrow, &escrow::info(owners), keyring.encoded()));
        let header = v1::KeyHeader {
            owners: proposal.owners,
            enclave_policy: proposal.enclave_policy,
            hosts: proposal.hosts,
            client_encryption: proposal.client_encryption,
            escrows: escrows
                .collect::<core::result::Result<_, _>>()
                .map_err(|_| ErrorCode::BadRequest)?,
            keyring_digest: Bytes::copy_from_slice(keyring_digest(keyring.encoded()).as_bytes()),
            ..header
        };
        Ok(Self { encoded: header.encode_to_vec().into(), keyring })
    }
}

fn verify_owners(proposal: &v1::ProposeHeader) -> Result<OwnerChain> {
    OwnerChain::verify(&proposal.owners).map_err(|_| ErrorCode::BadRequest)
}

fn new_generation(proposal: &v1::ProposeHeader) -> v1::KeyGeneration {
    let exposure = proposal.enclave_policy.is_none().then_some(Exposure::Unshielded.into());
    v1::KeyGeneration { exposures: exposure.into_iter().collect() }
}

/// Why `proposal` stops trusting something that may know the present keys.
fn exposures(
    current: &KeyHeader,
    proposal: &v1::ProposeHeader,
    owners: &OwnerChain,
) -> Vec<Exposure> {
    let mut exposures = Vec::new();
    match (&current.body().enclave_policy, &proposal.enclave_policy) {
        (None, Some(_)) => exposures.push(Exposure::Unshielded),
        (Some(old), Some(new))
            if old.measurements.iter().any(|old| !new.measurements.contains(old)) =>
        {
            exposures.push(Exposure::DroppedMeasurement);
        }
        _ => {}
    }
    if current.owners().keys().iter().any(|key| !owners.keys().contains(key)) {
        exposures.push(Exposure::ReplacedOwnerKey);
    }
    exposures
}
