//! A quote from a real SGX machine, which ships in the package of `dcap-qvl`.

#![allow(clippy::unwrap_used)]

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sealstore_attestation::AttestationError::*;
use sealstore_attestation::{
    AttestationError, EnclavePolicy, Measurement, Proof, TcbStatus as Status, verify,
};
use sealstore_proto::v1::{Collateral, DcapEvidence, Evidence, evidence::Kind};

const DAY: Duration = Duration::from_secs(24 * 3600);
const STATUS: Status = Status::ConfigurationAndSwHardeningNeeded;

static SAMPLES: LazyLock<PathBuf> = LazyLock::new(|| {
    let arguments = ["metadata", "--format-version=1", "--filter-platform=host-tuple"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut packages = metadata["packages"].as_array().unwrap().iter();
    let package = packages.find(|package| package["name"] == "dcap-qvl").unwrap();
    PathBuf::from(package["manifest_path"].as_str().unwrap()).with_file_name("sample")
});

#[derive(Clone)]
struct Case {
    quote: Vec<u8>,
    collateral: Collateral,
    report_data: [u8; 64],
    measurement: Measurement,
    policy: EnclavePolicy,
    now: SystemTime,
}

impl Case {
    fn new(name: &str) -> Self {
        let read = |suffix| std::fs::read(SAMPLES.join(format!("{name}_{suffix}"))).unwrap();
        let quote = read("quote");
        let sample: dcap_qvl::QuoteCollateralV3 =
            serde_json::from_slice(&read("quote_collateral.json")).unwrap();
        let measurement = quote[112..144].try_into().unwrap();
        Self {
            report_data: quote[368..432].try_into().unwrap(),
            measurement,
            policy: EnclavePolicy::new([[0; 32].into(), measurement])
                .and_then(|policy| policy.with_tcb_statuses([STATUS]))
                .unwrap(),
            // 2025-07-01
            now: UNIX_EPOCH + Duration::from_secs(1_751_328_000),
            quote,
            collateral: Collateral {
                pck_crl_issuer_chain: sample.pck_crl_issuer_chain,
                root_ca_crl: sample.root_ca_crl.into(),
                pck_crl: sample.pck_crl.into(),
                tcb_info_issuer_chain: sample.tcb_info_issuer_chain,
                tcb_info: sample.tcb_info,
                tcb_info_signature: sample.tcb_info_signature.into(),
                qe_identity_issuer_chain: sample.qe_identity_issuer_chain,
                qe_identity: sample.qe_identity,
                qe_identity_signature: sample.qe_identity_signature.into(),
            },
        }
    }

    fn verify(self) -> Result<Proof, AttestationError> {
        let dcap = DcapEvidence { quote: self.quote.into(), collateral: Some(self.collateral) };
        let evidence = Evidence { kind: Some(Kind::Dcap(dcap)) };
        verify(&evidence, &self.report_data, Some(&self.policy), self.now)
    }
}

fn refusal(spoil: impl FnOnce(&mut Case)) -> AttestationError {
    let mut case = Case::new("sgx");
    spoil(&mut case);
    case.verify().unwrap_err()
}

fn flip_last(bytes: &[u8]) -> Vec<u8> {
    let (last, rest) = bytes.split_last().unwrap();
    [rest, &[last ^ 1]].concat()
}

#[test]
fn verifies_under_a_matching_policy() {
    let case = Case::new("sgx");
    let proof = case.clone().verify().unwrap();
    assert!(proof.is_shielded());
    assert_eq!((proof.measurement, proof.tcb_status), (Some(case.measurement), Some(STATUS)));
    let shown = proof.to_string();
    assert!(shown.contains("INTEL-SA-") && shown.contains("date   2025-06-19T"), "{shown}");
}

#[test]
fn refuses_other_report_data() {
    assert_eq!(refusal(|case| case.report_data[63] ^= 1), WrongReportData);
}

#[test]
fn refuses_an_unlisted_measurement() {
    let error =
        refusal(|c| c.policy = c.policy.clone().with_measurements([[0; 32].into()]).unwrap());
    assert_eq!(error, UnknownMeasurement(Case::new("sgx").measurement));
}

#[test]
fn refuses_an_old_security_version() {
    let error = refusal(|case| case.policy = case.policy.clone().with_min_security_version(1));
    assert_eq!(error, OldSecurityVersion { found: 0, minimum: 1 });
}

#[test]
fn the_default_policy_refuses_its_tcb_status() {
    let error = refusal(|case| case.policy = EnclavePolicy::new([case.measurement]).unwrap());
    assert!(matches!(error, TcbStatus { status: STATUS, .. }), "{error}");
}

#[test]
fn passes_by_its_advisories_only_if_all_are_named() {
    let naming = |ids: &[&str]| {
        let mut case = Case::new("sgx");
        let advisories = ids.iter().map(|id| id.parse().unwrap());
        case.policy = EnclavePolicy::new([case.measurement]).unwrap().with_advisories(advisories);
        case.verify()
    };
    assert!(naming(&["INTEL-SA-00289", "INTEL-SA-00615"]).unwrap().is_shielded());
    assert!(matches!(naming(&["INTEL-SA-00615"]), Err(TcbStatus { status: STATUS, .. })));
}

#[test]
fn is_held_to_its_platform_and_its_tcb_evaluation() {
    let mut case = Case::new("sgx");
    let proof = case.clone().verify().unwrap();
    assert_eq!(proof.tcb_evaluation, Some(17));
    let platform = proof.platform.unwrap();
    case.policy = case.policy.with_platforms([platform]).with_min_tcb_evaluation(17);
    assert!(case.verify().unwrap().to_string().contains(&platform.to_string()));

    let elsewhere = refusal(|c| c.policy = c.policy.clone().with_platforms([[7; 16].into()]));
    assert_eq!(elsewhere, UnknownPlatform(platform));
    let old = refusal(|case| case.policy = case.policy.clone().with_min_tcb_evaluation(18));
    assert_eq!(old, OldTcbEvaluation { found: 17, minimum: 18 });
}

#[test]
fn refuses_old_expired_and_future_collateral() {
    let at = |days, max_age| {
        refusal(|case| {
            case.now += DAY * days;
            case.policy = case.policy.clone().with_max_collateral_age_days(max_age).unwrap();
        })
    };
    assert!(matches!(at(0, 11), StaleCollateral { .. }));
    assert!(matches!(at(20, u32::MAX), StaleCollateral { .. }));
    assert!(matches!(refusal(|case| case.now -= DAY * 13), FutureCollateral { .. }));
}

#[test]
fn refuses_tdx() {
    assert_eq!(Case::new("tdx").verify(), Err(NotSgx));
}

#[test]
fn refuses_altered_collateral() {
    let spoilers: [fn(&mut Collateral); 5] = [
        |c| c.tcb_info = c.tcb_info.replace(STATUS.as_str(), "UpToDate"),
        |c| c.qe_identity = c.qe_identity.replace("2025-06-19", "2025-06-30"),
        |c| c.pck_crl = flip_last(&c.pck_crl).into(),
        |c| c.root_ca_crl = flip_last(&c.root_ca_crl).into(),
        |c| c.tcb_info_issuer_chain = c.pck_crl_issuer_chain.clone(),
    ];
    for spoil in spoilers {
        let error = refusal(|case| spoil(&mut case.collateral));
        assert!(matches!(error, Untrusted(_)), "{error}");
    }
}

#[test]
fn refuses_an_altered_or_cut_quote() {
    let error = refusal(|case| {
        case.quote[368] ^= 1;
        case.report_data[0] ^= 1;
    });
    assert!(matches!(error, Untrusted(_)), "{error}");
    // All that comes before the certificates is signed, or frames what is.
    for at in (0..1046).step_by(5) {
        refusal(|case| case.quote[at] ^= 0x80);
        assert_eq!(refusal(|case| case.quote.truncate(at)), Malformed("quote"));
    }
}
