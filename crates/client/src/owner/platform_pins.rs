//! Pins an enclave policy to the platforms and the TCB evaluation that the owner has seen.

use sealstore_attestation::{EnclavePolicy, Proof, Verifier};

use crate::{Error, Result};

/// Returns `new`, with the platforms and the TCB evaluation of `old` where `new` names none.
pub(super) fn carry_over(
    new: &EnclavePolicy,
    old: Option<&EnclavePolicy>,
) -> Result<EnclavePolicy> {
    let (mut new, Some(old)) = (new.clone(), old) else { return Ok(new.clone()) };
    if new.platforms().is_empty() {
        new = new.with_platforms(old.platforms().iter().copied());
    }
    let least = old.min_tcb_evaluation();
    match new.min_tcb_evaluation() {
        0 => Ok(new.with_min_tcb_evaluation(least)),
        wanted if wanted < least => Err(Error::invalid(format!(
            "the least TCB evaluation is {least} and can only rise, so it cannot become {wanted}; leave it out, and have the operator fetch newer collateral"
        ))),
        _ => Ok(new),
    }
}

/// The policy that a host must meet before its TCB evaluation is first pinned. The host chooses
/// which evaluation to show, so it must not be one that is known to be outdated.
pub(super) fn for_first_pin(policy: EnclavePolicy, verifier: &Verifier) -> EnclavePolicy {
    match policy.min_tcb_evaluation() {
        0 => policy.with_min_tcb_evaluation(verifier.known_tcb_evaluation()),
        _ => policy,
    }
}

/// Returns `policy`, pinned to the platform and the TCB evaluation in `proof` where it names none.
pub(super) fn complete(mut policy: EnclavePolicy, proof: &Proof) -> EnclavePolicy {
    if policy.platforms().is_empty() {
        policy = policy.with_platforms(proof.platform);
    }
    match policy.min_tcb_evaluation() {
        0 => policy.with_min_tcb_evaluation(proof.tcb_evaluation.unwrap_or(0)),
        _ => policy,
    }
}
