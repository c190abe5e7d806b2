//! The RPCs that are one request and one reply: `Attest`, `MaskedKeys` and `Vouch`.

use std::{sync::Arc, time::SystemTime};

use sealstore_attestation::{EnclavePolicy, Verifier};
use sealstore_authority::report_data;
use sealstore_proto::{
    internal::Vouch,
    v1::{
        AttestReply, AttestRequest, ErrorCode, KeysReply, MaskedRequest, Provers, Warrant,
        evidence::Kind, keys_reply,
    },
};
use tonic::Status;

use crate::{
    ecalls::Ecalls,
    error::status,
    fairness::{Party, SlotPool},
    runner::CoreRunner,
};

/// How many quotes may be made or verified at once.
const ATTESTATION_SLOTS: usize = 4;

pub(crate) struct UnaryRpcs {
    core: CoreRunner,
    attestations: SlotPool,
    /// Verifies the evidence of clients' proof enclaves.
    verifier: Arc<Verifier>,
    precomputes_masks: bool,
}

impl UnaryRpcs {
    pub(crate) fn new(core: CoreRunner, verifier: Verifier, precomputes_masks: bool) -> Self {
        let attestations = SlotPool::new(ATTESTATION_SLOTS);
        Self { core, attestations, verifier: Arc::new(verifier), precomputes_masks }
    }

    /// Returns the core's claims about itself, with the platform's evidence for them.
    pub(crate) async fn attest(
        &self,
        party: Party,
        request: AttestRequest,
    ) -> Result<AttestReply, Status> {
        self.require_running()?;
        self.core.rest().end().await;
        let (core, slot) = (self.core.ecalls().clone(), self.attestations.slot(party).await);
        // Fetching collateral may wait for the network, so this must not occupy a worker thread.
        let attested = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            let no_evidence = |error| {
                tracing::error!("{error}");
                Status::unavailable(format!("the daemon has no evidence: {error}"))
            };
            let target = core.backend().quoting_target().map_err(no_evidence)?;
            let attested = core.attest(request.nonce, target.into()).map_err(status)?;
            let evidence = core.backend().evidence(attested.report.into()).map_err(no_evidence)?;
            Ok(AttestReply { claims: attested.claims, evidence: Some(evidence) })
        });
        attested.await.unwrap_or_else(|_| Err(status(ErrorCode::Internal)))
    }

    /// Derives the keys of chunks for a client on the speculative channel.
    pub(crate) async fn masked_keys(
        &self,
        party: Party,
        request: MaskedRequest,
    ) -> Result<KeysReply, Status> {
        self.require_running()?;
        let reply = self.core.run(party, |core| core.derive_masked(request)).await;
        if self.precomputes_masks
            && matches!(reply, Ok(KeysReply { kind: Some(keys_reply::Kind::Keys(_)) }))
        {
            // The call runs without being awaited, so the core makes the next masks while the
            // client uses these keys.
            drop(self.core.run(party, Ecalls::precompute));
        }
        reply.map_err(status)
    }

    /// Verifies the evidence of a client's proof enclave, and has the core issue a warrant for it.
    pub(crate) async fn vouch(
        &self,
        party: Party,
        attested: AttestReply,
    ) -> Result<Warrant, Status> {
        let provers = self.core.ecalls().view().provers.clone();
        let (verifier, slot) = (self.verifier.clone(), self.attestations.slot(party).await);
        let vouched = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            verify_prover(&verifier, &attested, provers.as_ref())
                .map_err(Status::permission_denied)?;
            Ok::<_, Status>(Vouch { claims: attested.claims, provers })
        });
        let vouch = vouched.await.unwrap_or_else(|_| Err(status(ErrorCode::Internal)))?;
        self.core.run(party, |core| core.vouch(vouch)).await.map_err(status)
    }

    fn require_running(&self) -> Result<(), Status> {
        if self.core.shutdown().is_stopping() {
            return Err(Status::unavailable("the daemon has stopped"));
        }
        Ok(())
    }
}

fn verify_prover(
    verifier: &Verifier,
    attested: &AttestReply,
    provers: Option<&Provers>,
) -> Result<(), String> {
    let policy = provers.and_then(|it| EnclavePolicy::try_from(it.enclave_policy.as_ref()?).ok());
    let (provers, policy) = provers.zip(policy).ok_or("the owner accepts no proof enclave")?;
    let (evidence, data) =
        (attested.evidence.clone().unwrap_or_default(), report_data(&attested.claims));
    let verified = match &evidence.kind {
        Some(Kind::Dcap(_)) => {
            verifier.verify(&evidence, &data, Some(&policy), SystemTime::now()).map(drop)
        }
        Some(Kind::Simulator(it)) if provers.allows_simulator => {
            Verifier::check_simulated(&it.report, &data, &policy)
        }
        _ => return Err("it does not run on SGX hardware".into()),
    };
    verified.map_err(|error| error.to_string())
}
