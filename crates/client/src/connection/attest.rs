//! Finds out what is at the other end of a connection, and whether it may be trusted with data.

use std::{sync::Arc, time::SystemTime};

use rustls::pki_types::CertificateDer;
use sealstore_attestation::{AttestationError, EnclavePolicy, EvidenceKind, Proof};
use sealstore_authority::{Context, Digest, KeyHeader, report_data};
use sealstore_proto::{internal::Rpc, v1};

use super::{
    Connection, TrustAnchor,
    details::{Attestation, StoreDetails, StoreState, enclave_policy},
};
use crate::{
    Error, OwnerKey, Result,
    transport::link::{FreshClaims, PlainKeys},
};

/// The most connections that one attestation makes. Each change of the key header replaces the
/// daemon's keys, so a run of changes can outdate one connection after another.
const MAX_DIALS: usize = 32;

/// What a daemon says about itself. Its key header has been verified, but its evidence has not.
pub(crate) struct DaemonClaims {
    pub(crate) state: StoreState,
    pub(crate) header: Option<KeyHeader>,
    emptied_generations: u32,
    has_plain_sessions: bool,
    certificate: CertificateDer<'static>,
    evidence: v1::Evidence,
    report_data: [u8; 64],
}

/// A core that may be trusted with data. Only [`Connection::verify_evidence`] makes one, so a
/// session cannot be started without that check.
pub(crate) struct AttestedCore {
    certificate: CertificateDer<'static>,
    proof: Proof,
    /// Present if its transfers may go without the inner TLS.
    pub(super) plain_keys: Option<PlainKeys>,
}

impl AttestedCore {
    pub(crate) fn certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    pub(crate) fn proof(&self) -> &Proof {
        &self.proof
    }
}

impl Connection {
    /// Asks the daemon for its claims, and checks its key header against all that has been seen.
    pub(crate) async fn claims(&self) -> Result<DaemonClaims> {
        let is_current = |claimed: &DaemonClaims| {
            claimed.header.as_ref().is_none_or(|header| self.remember(header))
        };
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

    async fn ask_for_claims(&self) -> Result<DaemonClaims> {
        let mut refused = None;
        for _ in 0..MAX_DIALS {
            let fresh = self.link.fresh_claims().await?;
            let header = Some(fresh.claims.key_header.clone());
            match self.check_claims(fresh) {
                // This header may have replaced the daemon's keys after the connection was made, so
                // reconnect once for each header before giving up.
                Err(Error::Impostor) if refused != header => refused = header,
                checked => return checked,
            }
            self.link.dial_again();
        }
        Err(Error::Conflict)
    }

    fn check_claims(&self, fresh: FreshClaims) -> Result<DaemonClaims> {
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
        Ok(DaemonClaims {
            state,
            header,
            emptied_generations: claims.emptied_generations,
            has_plain_sessions: claims.has_plain_sessions,
            certificate: claims.certificate.to_vec().into(),
            evidence: reply.evidence.unwrap_or_default(),
            report_data: report_data(&reply.claims),
        })
    }

    /// Checks that the daemon has the private keys that the header names.
    ///
    /// Showing the header proves nothing, since it is public. An attacker may also have forged a
    /// quote, or have learned the key of the outer TLS's CA in the past. The keys in the header are
    /// replaced with each header, so an earlier leak does not reveal them.
    fn check_daemon_keys(&self, header: Option<&KeyHeader>, fresh: &FreshClaims) -> Result<()> {
        let is_pinned = !self.link.is_embedded() && self.link.is_authenticated();
        // A daemon with no header has no CA for the outer TLS either. If the connection was
        // verified against one, the daemon is lying.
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
            TrustAnchor::Owner(key) if !header.owners().includes(&key.public_key()) => {
                return Err(Error::WrongOwnerKey);
            }
            TrustAnchor::Owner(_)
                if !self.link.is_embedded()
                    && header.client_encryption().is_none()
                    && self.seen_state.was_client_encrypted() =>
            {
                return Err(Error::ModeChanged);
            }
            TrustAnchor::Identity(pin) if header.store() != pin.store => {
                return Err(Error::WrongStore);
            }
            TrustAnchor::Identity(pin) if pin.shielded && !header.is_shielded() => {
                return Err(Error::Downgraded);
            }
            TrustAnchor::Identity(pin)
                if pin.read_key.is_some() && header.client_encryption().is_none() =>
            {
                return Err(Error::WrongStore);
            }
            TrustAnchor::Identity(pin)
                if header.body().serial < pin.header_serial
                    || !header.owners().continues(&pin.owners) =>
            {
                return Err(Error::RolledBack);
            }
            _ => {}
        }
        // A failure is ignored, because a restore must work with a read-only home folder. An upload
        // repeats this call and does fail.
        self.remember_mode(&header).ok();
        Ok(header)
    }

    /// Records `header` as seen. Returns false if a later header has been seen already.
    pub(crate) fn remember(&self, header: &KeyHeader) -> bool {
        self.seen_state.advance_to(header)
    }

    /// Verifies the daemon's evidence against `policy`. With no policy, it applies the rules for an
    /// unshielded daemon.
    pub(crate) fn verify_evidence(
        &self,
        claimed: &DaemonClaims,
        policy: Option<&EnclavePolicy>,
    ) -> Result<AttestedCore> {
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
        // Require the newest TCB evaluation seen so far. Otherwise a host whose machine fails a new
        // evaluation could go back to the one before.
        let policy = policy.cloned().map(|policy| {
            let least = policy.min_tcb_evaluation().max(self.seen_state.tcb_evaluation());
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
            self.seen_state.raise_tcb_evaluation(*evaluation);
        }
        let proof = proof.map_err(|error| Error::Attestation(Arc::new(error)))?;
        Ok(AttestedCore {
            certificate: claimed.certificate.clone(),
            plain_keys: self.plain_keys(claimed, &proof),
            proof,
        })
    }

    /// Decides whether the inner TLS would protect nothing, because the process in which the outer
    /// one ends also runs the core.
    ///
    /// Anyone can claim that, so it counts only where the owner's header says that the store is
    /// unshielded. An identity that is pinned to a shielded store has refused such a header.
    fn plain_keys(&self, claimed: &DaemonClaims, proof: &Proof) -> Option<PlainKeys> {
        let header = claimed.header.as_ref().filter(|header| !header.is_shielded())?;
        let is_offered = claimed.has_plain_sessions && proof.kind == EvidenceKind::InProcess;
        self.link.plain_keys(self.key, &header.body().tls_key).filter(|_| is_offered)
    }

    /// Attests a daemon that can serve its store, and returns its key header too.
    pub(crate) async fn attest_ready(&self) -> Result<(AttestedCore, KeyHeader)> {
        let mut claimed = self.claims().await?;
        // An embedded read-only daemon is unlocked in memory. A real recovery writes to the store,
        // which may be on a read-only mount.
        if let (TrustAnchor::Owner(key), Some(header)) = (&self.anchor, &claimed.header)
            && claimed.state == StoreState::Locked
            && self.link.is_embedded_read_only()
        {
            let core = self.verify_evidence(&claimed, enclave_policy(header)?.as_ref())?;
            match self.unlock(&core, header, key).await {
                // A conflict means that another task has unlocked it first.
                Ok(()) | Err(Error::Conflict) => claimed = self.claims().await?,
                Err(error) => return Err(error),
            }
        }
        let header = claimed.ready_header()?;
        Ok((self.verify_evidence(&claimed, enclave_policy(header)?.as_ref())?, header.clone()))
    }

    /// Gives a locked core the keys that `header` has in escrow for the owner's `key`.
    pub(crate) async fn unlock(
        &self,
        core: &AttestedCore,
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
        let proof = self.verify_evidence(&claimed, store.enclave_policy.as_ref())?.proof;
        Ok(Attestation { proof, state: claimed.state, store })
    }
}

impl DaemonClaims {
    pub(crate) fn ready_header(&self) -> Result<&KeyHeader> {
        let header = self.header.as_ref().ok_or(Error::Blank)?;
        if self.state == StoreState::Ready { Ok(header) } else { Err(Error::Locked) }
    }
}
