//! Finds out what is at the far end, and whether it may be trusted with data.

use std::{
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use rustls::pki_types::CertificateDer;
use sealstore_attestation::{AttestationError, EnclavePolicy, Proof};
use sealstore_authority::{Context, Digest, KeyHeader, KeyId, StoreId, report_data};
use sealstore_proto::{internal::Rpc, v1};

use super::{Anchor, Connection, link::FreshClaims};
use crate::{Encryption, Error, OwnerKey, Result};

/// For one attestation, while the owner goes on replacing the daemon's keys.
const MAX_DIALS: usize = 32;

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
    /// Whether the daemon has to prove that it holds the store's keys. In a store of the first
    /// release that begins with the next change of the key header.
    pub certifies_daemon: bool,
    /// When the owner last accepted that the store had gone back.
    pub rollback_accepted_at: Option<SystemTime>,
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
    /// An enclave of a security version that the policy no longer accepts may have held it.
    RaisedSecurityVersion,
    /// A machine with flaws that the policy no longer accepts may have held it.
    StricterTcb,
    /// A machine that the policy no longer lists may have held it.
    DroppedPlatform,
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

    pub(crate) fn proof(&self) -> &Proof {
        &self.proof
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
        let mut refused = None;
        for _ in 0..MAX_DIALS {
            let fresh = self.link.fresh_claims().await?;
            let header = Some(fresh.claims.key_header.clone());
            match self.check_claims(fresh) {
                // The connection may be from before this header replaced the daemon's keys.
                Err(Error::Impostor) if refused != header => refused = header,
                checked => return checked,
            }
            self.link.dial_again();
        }
        Err(Error::Conflict)
    }

    fn check_claims(&self, fresh: FreshClaims) -> Result<Claimed> {
        let state = match fresh.claims.state() {
            v1::StoreState::Blank => StoreState::Blank,
            v1::StoreState::Locked => StoreState::Locked,
            v1::StoreState::Ready => StoreState::Ready,
            v1::StoreState::Unspecified => return Err(Error::unexpected_reply()),
        };
        let encoded = (state != StoreState::Blank).then(|| fresh.claims.key_header.clone());
        let header = encoded.map(|encoded| self.check_header(encoded)).transpose()?;
        self.check_daemon_keys(header.as_ref(), &fresh)?;
        let FreshClaims { claims, reply, .. } = fresh;
        Ok(Claimed {
            state,
            header,
            emptied_generations: claims.emptied_generations,
            certificate: claims.certificate.to_vec().into(),
            evidence: reply.evidence.unwrap_or_default(),
            report_data: report_data(&reply.claims),
        })
    }

    /// The header is public, and a quote can be forged or the gate's key be known from earlier. So
    /// the daemon must have the keys that the header names, which no exposure has outlasted.
    fn check_daemon_keys(&self, header: Option<&KeyHeader>, fresh: &FreshClaims) -> Result<()> {
        let is_pinned = !self.link.is_embedded() && self.link.is_authenticated();
        // A daemon with no header has no gate either, so it cannot be what the gate has vouched for.
        let Some(header) = header else { return (!is_pinned).then_some(()).ok_or(Error::Impostor) };
        let (v1::KeyHeader { tls_key, core_key, .. }, claims) = (header.body(), &fresh.claims);
        let has_tls_key = !is_pinned
            || tls_key.is_empty()
            || fresh.server_key.is_some_and(|shown| shown.as_bytes()[..] == tls_key[..]);
        let has_core_key = claims.state() != v1::StoreState::Ready
            || core_key.is_empty()
            || Context::Core
                .verify(&header.core_statement(claims), core_key, &claims.core_signature)
                .is_ok();
        (has_tls_key && has_core_key).then_some(()).ok_or(Error::Impostor)
    }

    fn check_header(&self, encoded: bytes::Bytes) -> Result<KeyHeader> {
        let header = KeyHeader::verify(encoded).map_err(Error::protocol)?;
        match &self.anchor {
            Anchor::Owner(key) if !header.owners().includes(&key.public_key()) => {
                return Err(Error::WrongOwnerKey);
            }
            Anchor::Owner(_)
                if !self.link.is_embedded()
                    && header.client_encryption().is_none()
                    && self.memory.was_client_encrypted() =>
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
        // A restore must work with a home folder that cannot be written. An upload insists.
        self.remember_mode(&header).ok();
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
        // Or a host whose machine fails a new evaluation could go back to the one before.
        let policy = policy.cloned().map(|policy| {
            let least = policy.min_tcb_evaluation().max(self.memory.tcb_evaluation());
            policy.with_min_tcb_evaluation(least)
        });
        let proof = self.options.verifier.verify(
            &claimed.evidence,
            &claimed.report_data,
            policy.as_ref(),
            SystemTime::now(),
        );
        if let Ok(Proof { tcb_evaluation: Some(evaluation), .. })
        | Err(AttestationError::TcbStatus { evaluation, .. }) = &proof
        {
            self.memory.raise_tcb_evaluation(*evaluation);
        }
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
            Ok(v1::Exposure::RaisedSecurityVersion) => Exposure::RaisedSecurityVersion,
            Ok(v1::Exposure::StricterTcb) => Exposure::StricterTcb,
            Ok(v1::Exposure::DroppedPlatform) => Exposure::DroppedPlatform,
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
            certifies_daemon: !header.body().core_key.is_empty(),
            rollback_accepted_at: (header.body().rollback_accepted_at.try_into().ok())
                .filter(|&seconds| seconds > 0)
                .and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds))),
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
