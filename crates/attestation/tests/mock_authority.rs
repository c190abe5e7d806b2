//! The cases for which there is no real quote.

#![allow(clippy::unwrap_used)]

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sealstore_attestation::testing::{MockAuthority, MockEnclave};
use sealstore_attestation::{AttestationError, EnclavePolicy, EvidenceKind, TcbStatus, verify};
use sealstore_proto::v1::{
    DcapEvidence, Evidence, InProcessEvidence, SimulatorEvidence, evidence::Kind,
};

const DATA: [u8; 64] = [4; 64];

fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_800_000_000)
}

fn enclave() -> MockEnclave {
    MockEnclave { measurement: [8; 32].into(), security_version: 3, debug: false }
}

fn policy() -> EnclavePolicy {
    EnclavePolicy::new([enclave().measurement]).unwrap().with_min_security_version(3)
}

fn wrap(dcap: DcapEvidence) -> Evidence {
    Evidence { kind: Some(Kind::Dcap(dcap)) }
}

#[test]
fn only_its_own_root_accepts_the_mock() {
    let authority = MockAuthority::new(now());
    let evidence = wrap(authority.evidence(&enclave(), &DATA));
    let proof = authority.verifier().verify(&evidence, &DATA, Some(&policy()), now()).unwrap();
    assert!(proof.is_shielded());
    assert_eq!((proof.security_version, proof.collateral_date), (Some(3), Some(now())));
    for stranger in [Default::default(), MockAuthority::new(now()).verifier()] {
        let refused = stranger.verify(&evidence, &DATA, Some(&policy()), now());
        assert!(matches!(refused, Err(AttestationError::Untrusted(_))));
    }
}

#[test]
fn refuses_a_debug_enclave() {
    let authority = MockAuthority::new(now());
    let evidence = wrap(authority.evidence(&MockEnclave { debug: true, ..enclave() }, &DATA));
    let refused = authority.verifier().verify(&evidence, &DATA, Some(&policy()), now());
    assert_eq!(refused, Err(AttestationError::Debug));
}

#[test]
fn refuses_an_unpatched_machine() {
    let authority = MockAuthority::new(now()).with_tcb_status(TcbStatus::OutOfDate);
    let evidence = wrap(authority.evidence(&enclave(), &DATA));
    let refused = authority.verifier().verify(&evidence, &DATA, Some(&policy()), now());
    assert!(matches!(refused, Err(AttestationError::TcbStatus { .. })));
}

#[test]
fn refuses_the_right_code_in_32_bit_mode() {
    let authority = MockAuthority::new(now()).in_32_bit_mode();
    let evidence = wrap(authority.evidence(&enclave(), &DATA));
    let refused = authority.verifier().verify(&evidence, &DATA, Some(&policy()), now());
    assert_eq!(refused, Err(AttestationError::Not64Bit));
}

#[test]
fn one_old_document_makes_the_collateral_old() {
    let old = MockAuthority::new(now()).with_tcb_evaluation(18);
    let new = old.clone().with_tcb_evaluation(20);
    let mut dcap = new.evidence(&enclave(), &DATA);
    let from = old.evidence(&enclave(), &DATA).collateral.unwrap();
    let to = dcap.collateral.as_mut().unwrap();
    (to.qe_identity, to.qe_identity_signature) = (from.qe_identity, from.qe_identity_signature);
    let policy = policy().with_min_tcb_evaluation(20);
    let refused = new.verifier().verify(&wrap(dcap), &DATA, Some(&policy), now());
    assert_eq!(refused, Err(AttestationError::OldTcbEvaluation { found: 18, minimum: 20 }));
}

#[test]
fn named_advisories_excuse_neither_a_missing_fix_nor_a_status_that_gives_no_reason() {
    let policy = policy().with_advisories(["INTEL-SA-00615".parse().unwrap()]);
    for (status, advisories, passes) in [
        (TcbStatus::SwHardeningNeeded, &["INTEL-SA-00615"][..], true),
        (TcbStatus::SwHardeningNeeded, &[], false),
        (TcbStatus::OutOfDate, &["INTEL-SA-00615"], false),
    ] {
        let authority =
            MockAuthority::new(now()).with_tcb_status(status).with_advisories(advisories);
        let evidence = wrap(authority.evidence(&enclave(), &DATA));
        let proof = authority.verifier().verify(&evidence, &DATA, Some(&policy), now());
        assert_eq!(proof.is_ok(), passes, "{status} {advisories:?}");
    }
}

#[test]
fn the_servers_text_is_escaped() {
    let authority = MockAuthority::new(now());
    let mut dcap = authority.evidence(&enclave(), &DATA);
    let collateral = dcap.collateral.as_mut().unwrap();
    collateral.tcb_info = collateral.tcb_info.replace("UpToDate", r"\u001b[2J");
    let refused = authority.verifier().verify(&wrap(dcap), &DATA, Some(&policy()), now());
    let shown = refused.unwrap_err().to_string();
    assert!(shown.contains("[2J") && !shown.contains('\x1b'), "{shown:?}");
}

#[test]
fn a_policy_refuses_all_but_hardware() {
    for (kind, expected) in [
        (None, EvidenceKind::Unknown),
        (Some(Kind::InProcess(InProcessEvidence {})), EvidenceKind::InProcess),
        (Some(Kind::Simulator(SimulatorEvidence::default())), EvidenceKind::Simulator),
    ] {
        let refused = verify(&Evidence { kind }, &DATA, Some(&policy()), now());
        assert_eq!(refused, Err(AttestationError::Unshielded(expected)));
    }
}

#[test]
fn without_a_policy_even_a_good_quote_is_unshielded() {
    let authority = MockAuthority::new(now());
    let dcap = authority.evidence(&enclave(), &DATA);
    let simulator = SimulatorEvidence { report: dcap.quote.slice(48..480) };
    for kind in [Kind::Dcap(dcap), Kind::Simulator(simulator)] {
        let evidence = Evidence { kind: Some(kind) };
        let proof = authority.verifier().verify(&evidence, &DATA, None, now()).unwrap();
        assert!(!proof.is_shielded() && proof.to_string().contains("unshielded"));
        assert_eq!(proof.measurement, Some(enclave().measurement));
        assert_eq!((proof.security_version, proof.tcb_status), (Some(3), None));
    }
}
