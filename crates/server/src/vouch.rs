//! Judges the evidence of clients' proof enclaves, for the core.

use std::{sync::Arc, time::SystemTime};

use sealstore_attestation::{EnclavePolicy, Verifier};
use sealstore_authority::report_data;
use sealstore_proto::{
    internal::Vouch,
    v1::{AttestReply, ErrorCode, Provers, Warrant, evidence::Kind},
};
use tonic::Status;

use crate::{error::status, gate::Party, shared::Shared};

impl Shared {
    pub(crate) async fn vouch_for(
        self: &Arc<Self>,
        party: Party,
        attested: AttestReply,
    ) -> Result<Warrant, Status> {
        let provers = self.core.gate().borrow().provers.clone();
        let (shared, slot) = (self.clone(), self.limits.attestations.slot(party).await);
        let vouched = tokio::task::spawn_blocking(move || {
            let _slot = slot;
            judge(&shared.verifier, &attested, provers.as_ref())
                .map_err(Status::permission_denied)?;
            Ok::<_, Status>(Vouch { claims: attested.claims, provers })
        });
        let vouch = vouched.await.unwrap_or_else(|_| Err(status(ErrorCode::Internal)))?;
        self.on_worker_for(party, |core| core.vouch(vouch)).await.map_err(status)
    }
}

fn judge(
    verifier: &Verifier,
    attested: &AttestReply,
    provers: Option<&Provers>,
) -> Result<(), String> {
    let policy = provers.and_then(|it| EnclavePolicy::try_from(it.enclave_policy.as_ref()?).ok());
    let (provers, policy) = provers.zip(policy).ok_or("the owner accepts no proof enclave")?;
    let (evidence, data) =
        (attested.evidence.clone().unwrap_or_default(), report_data(&attested.claims));
    let judged = match &evidence.kind {
        Some(Kind::Dcap(_)) => {
            verifier.verify(&evidence, &data, Some(&policy), SystemTime::now()).map(drop)
        }
        Some(Kind::Simulator(it)) if provers.allows_simulator => {
            Verifier::check_simulated(&it.report, &data, &policy)
        }
        _ => return Err("it does not run on SGX hardware".into()),
    };
    judged.map_err(|error| error.to_string())
}
