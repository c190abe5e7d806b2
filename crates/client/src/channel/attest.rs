//! Finds out what is at the far end, and whether it may be trusted with data.

use std::{sync::Arc, time::SystemTime};

use rustls::pki_types::CertificateDer;
use sealstore_attestation::{EnclavePolicy, Proof};
use sealstore_authority::{Digest, KeyHeader, KeyId, StoreId, report_data};
use sealstore_proto::{internal::Rpc, v1};

use super::{Anchor, Connection};
use crate::{Encryption, Error, OwnerKey, Result};

/// Whether a daemon can serve its store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreState {
    /// The store has no keys yet.
    Blank,
    /// The daemon cannot unseal the keys until the owner recovers the store.
    Locked,
    /// The daemon serves the store.
    Ready,
}

/// What attesting a daemon proved.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attestation {
    /// What runs the trusted core.
    pub proof: Proof,
    /// Whether the daemon can serve the store.
    pub state: StoreState,
    /// What the owner signed about the store.
    pub store: StoreDetails,
}

/// The public facts of a store, from its key header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoreDetails {
    /// The store's id.
    pub id: StoreId,
    /// The key header's serial number.
    pub header_serial: u64,
    /// The keys that own the store.
    pub owner_keys: Vec<KeyId>,
    /// The names that the daemon's certificate covers, besides loopback.
    pub hosts: Vec<String>,
    /// The enclaves that may serve the store; `None` for an unshielded one.
    pub enclave_policy: Option<EnclavePolicy>,
    /// The key generations, oldest first. New data goes under the last.
    pub generations: Vec<KeyGeneration>,
    /// How clients encrypt; `None` if the daemon does.
    pub encryption: Option<Encryption>,
}

/// One independently random key of a store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyGeneration {
    /// Its number, from 1.
    pub number: u32,
    /// Why something other than a trusted enclave may know it; empty if nothing should.
    pub exposures: Vec<Exposure>,
    /// Whether attesting has shown that no container is under it any more.
    pub is_emptied: bool,
}

/// Why a key generation may be known outside a trusted enclave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exposure {
    /// An unshielded daemon held it.
    Unshielded,
    /// An enclave that the policy no longer accepts may have held it.
    DroppedMeasurement,
    /// It was escrowed to an owner key that has been removed.
    ReplacedOwnerKey,
    /// A reason that this version does not know.
    Other,
}

/// What a daemon says of itself. Its header is checked; its evidence is not.
pub(crate) struct Claimed {
    pub(crate) state: StoreState,
    pub(crate) header: Option<KeyHeader>,
    emptied_generations: u32,
    certificate: CertificateDer<'static>,
    evidence: v1::Evidence,
    report_data: [u8; 64],
}

/// A core that may be trusted with data. Only [`Connection::judge`] makes one.
pub(crate) struct Attested {
    certificate: CertificateDer<'static>,
    proof: Proof,
}

impl Attested {
    pub(crate) fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }
}

impl Connection {
    pub(crate) async fn claims(&self) -> Result<Claimed> {
        let is_current =
            |claimed: &Claimed| claimed.header.as_ref().is_none_or(|header| self.remember(header));
        // A newer header may have been seen while this one was on its way, so ask twice.
        for _ in 0..2 {
            let claimed = self.ask_for_claims().await?;
            if is_current(&claimed) {
                return Ok(claimed);
            }
        }
        self.on_rollback()?;
        Some(self.ask_for_claims().await?).filter(is_current).ok_or(Error::RolledBack)
    }

    async fn ask_for_claims(&self) -> Result<Claimed> {
        let (claims, reply) = self.link.fresh_claims().await?;
        let state = match claims.state() {
            v1::StoreState::Blank => StoreState::Blank,
            v1::StoreState::Locked => StoreState::Locked,
            v1::StoreState::Ready => StoreState::Ready,
            v1::StoreState::Unspecified => return Err(Error::unexpected_reply()),
        };
        let header = (state != StoreState::Blank).then(|| self.check_header(claims.key_header));
        Ok(Claimed {
            state,
            header: header.transpose()?,
            emptied_generations: claims.emptied_generations,
            certificate: claims.certificate.to_vec().into(),
            evidence: reply.evidence.unwrap_or_default(),
            report_data: report_data(&reply.claims),
        })
    }

    fn check_header(&self, encoded: bytes::Bytes) -> Result<KeyHeader> {
        let header = KeyHeader::verify(encoded).map_err(Error::protocol)?;
        match &self.anchor {
            Anchor::Owner(key) if !header.owners().includes(&key.public_key()) => {
                return Err(Error::WrongOwnerKey);
            }
            Anchor::Owner(_)
                if !self.link.is_embedded()
                    && !self.memory.keeps_mode(header.client_encryption().is_some()) =>
            {
                return Err(Error::ModeChanged);
            }
            Anchor::Pin(pin) if header.store() != pin.store => return Err(Error::WrongStore),
            Anchor::Pin(pin) if pin.shielded && !header.is_shielded() => {
                return Err(Error::Downgraded);
            }
            Anchor::Pin(pin) if pin.read_key.is_some() && header.client_encryption().is_none() => {
                return Err(Error::WrongStore);
            }
            Anchor::Pin(pin)
                if header.body().serial < pin.header_serial
                    || !header.owners().continues(&pin.owners) =>
            {
                return Err(Error::RolledBack);
            }
            _ => {}
        }
        Ok(header)
    }

    /// Returns false if a later header has been seen.
    pub(crate) fn remember(&self, header: &KeyHeader) -> bool {
        self.memory.advance_to(header)
    }

    /// Judges the evidence by `policy`, or with none, by the rules for an unshielded daemon.
    pub(crate) fn judge(
        &self,
        claimed: &Claimed,
        policy: Option<&EnclavePolicy>,
    ) -> Result<Attested> {
        let policy = policy.filter(|_| !self.link.is_rescue());
        if policy.is_none() && !self.link.is_embedded() {
            if !self.options.allow_unshielded {
                return Err(Error::Unshielded);
            }
            let is_named = self.options.daemon_key == Some(Digest::of(&[&claimed.certificate]));
            if !self.link.is_authenticated() && !is_named {
                return Err(Error::UnprovenDaemon);
            }
        }
        let proof = self.options.verifier.verify(
            &claimed.evidence,
            &claimed.report_data,
            policy,
            SystemTime::now(),
        );
        let proof = proof.map_err(|error| Error::Attestation(Arc::new(error)))?;
        Ok(Attested { certificate: claimed.certificate.clone(), proof })
    }

    pub(crate) async fn attest_ready(&self) -> Result<(Attested, KeyHeader)> {
        let mut claimed = self.claims().await?;
        // Reading needs no recovery, which a store that cannot be written would not allow.
        if let (Anchor::Owner(key), Some(header)) = (&self.anchor, &claimed.header)
            && claimed.state == StoreState::Locked
            && self.link.is_own_reader()
        {
            let core = self.judge(&claimed, enclave_policy(header)?.as_ref())?;
            match self.unlock(&core, header, key).await {
                // Another task was quicker.
                Ok(()) | Err(Error::Conflict) => claimed = self.claims().await?,
                Err(error) => return Err(error),
            }
        }
        let header = claimed.ready_header()?;
        Ok((self.judge(&claimed, enclave_policy(header)?.as_ref())?, header.clone()))
    }

    /// Gives a locked core the keys that `header` has in escrow for the owner's `key`.
    pub(crate) async fn unlock(
        &self,
        core: &Attested,
        header: &KeyHeader,
        key: &OwnerKey,
    ) -> Result<()> {
        let keyring = bytes::Bytes::from_owner(key.open_escrow(header.owners(), header.body())?);
        let mut session = self.session_with(core, Rpc::Manage).await?;
        match session.change(v1::request::Kind::Unlock(v1::Unlock { keyring })).await {
            Err(Error::RolledBack) => self.on_rollback(),
            unlocked => unlocked,
        }
    }

    pub(crate) async fn attestation(&self) -> Result<Attestation> {
        let claimed = self.claims().await?;
        let mut store = StoreDetails::of(claimed.header.as_ref().ok_or(Error::Blank)?)?;
        for generation in &mut store.generations {
            generation.is_emptied = generation.number <= claimed.emptied_generations;
        }
        let proof = self.judge(&claimed, store.enclave_policy.as_ref())?.proof;
        Ok(Attestation { proof, state: claimed.state, store })
    }
}

impl Claimed {
    pub(crate) fn ready_header(&self) -> Result<&KeyHeader> {
        let header = self.header.as_ref().ok_or(Error::Blank)?;
        if self.state == StoreState::Ready { Ok(header) } else { Err(Error::Locked) }
    }
}

impl StoreDetails {
    pub(crate) fn of(header: &KeyHeader) -> Result<Self> {
        let exposure = |&code: &i32| match v1::Exposure::try_from(code) {
            Ok(v1::Exposure::Unshielded) => Exposure::Unshielded,
            Ok(v1::Exposure::DroppedMeasurement) => Exposure::DroppedMeasurement,
            Ok(v1::Exposure::ReplacedOwnerKey) => Exposure::ReplacedOwnerKey,
            _ => Exposure::Other,
        };
        let generations =
            (1..).zip(&header.body().generations).map(|(number, generation)| KeyGeneration {
                number,
                is_emptied: false,
                exposures: generation.exposures.iter().map(exposure).collect(),
            });
        Ok(Self {
            id: header.store(),
            header_serial: header.body().serial,
            owner_keys: header.owners().keys().iter().map(|key| key.signing.id()).collect(),
            hosts: header.body().hosts.clone(),
            enclave_policy: enclave_policy(header)?,
            generations: generations.collect(),
            encryption: header.client_encryption().map(Encryption::from_wire).transpose()?,
        })
    }
}

pub(crate) fn enclave_policy(header: &KeyHeader) -> Result<Option<EnclavePolicy>> {
    header
        .body()
        .enclave_policy
        .as_ref()
        .map(EnclavePolicy::try_from)
        .transpose()
        .map_err(Error::protocol)
}
