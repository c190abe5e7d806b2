//! Checks evidence against each rule of a policy.

use std::time::{SystemTime, UNIX_EPOCH};

use dcap_qvl::quote::{EnclaveReport, Quote, Report};
use dcap_qvl::verify::QuoteVerifier;
use sealstore_proto::v1::{DcapEvidence, Evidence, evidence::Kind};

use crate::AttestationError::{self, Malformed, NotSgx, Untrusted};
use crate::{EnclavePolicy, EvidenceKind, Measurement, PlatformId, Proof, TcbStatus, collateral};

/// The number of Intel's TCB evaluation of February 2026. Raise it for each release, from Intel's
/// `tcbevaluationdatanumbers`.
const KNOWN_TCB_EVALUATION: u32 = 21;
const DEBUG_ATTRIBUTE: u8 = 2;
const MODE_64_BIT_ATTRIBUTE: u8 = 4;
/// Where an `sgx_report_t` has MRENCLAVE and ISVSVN.
pub(crate) const MEASUREMENT_AT: usize = 64;
pub(crate) const SECURITY_VERSION_AT: usize = 258;
const REPORT_DATA_AT: usize = 320;

/// Judges evidence with Intel's root certificate; see [`Verifier::verify`].
pub fn verify(
    evidence: &Evidence,
    report_data: &[u8; 64],
    policy: Option<&EnclavePolicy>,
    now: SystemTime,
) -> Result<Proof, AttestationError> {
    Verifier::default().verify(evidence, report_data, policy, now)
}

/// Judges evidence. The default trusts Intel's root certificate and nothing else.
#[derive(Clone, Debug)]
pub struct Verifier {
    root: Option<Vec<u8>>,
    known_tcb_evaluation: u32,
}

impl Default for Verifier {
    fn default() -> Self {
        Self { root: None, known_tcb_evaluation: KNOWN_TCB_EVALUATION }
    }
}

impl Verifier {
    /// Trusts this DER certificate instead of Intel's. Whoever has its key can forge any proof.
    pub fn with_root(der: impl Into<Vec<u8>>) -> Self {
        Self { root: Some(der.into()), known_tcb_evaluation: 0 }
    }

    /// Says that the root's owner has published the TCB evaluation with this number.
    #[must_use]
    pub fn with_known_tcb_evaluation(self, known_tcb_evaluation: u32) -> Self {
        Self { known_tcb_evaluation, ..self }
    }

    /// The latest TCB evaluation that is known to exist without asking any host. A new store requires
    /// it, unless its owner names another.
    pub fn known_tcb_evaluation(&self) -> u32 {
        self.known_tcb_evaluation
    }

    /// With a policy, accepts only an SGX quote on `report_data` that passes every rule.
    /// Without one, describes any evidence as unshielded, checks nothing and never fails.
    pub fn verify(
        &self,
        evidence: &Evidence,
        report_data: &[u8; 64],
        policy: Option<&EnclavePolicy>,
        now: SystemTime,
    ) -> Result<Proof, AttestationError> {
        match (policy, &evidence.kind) {
            (None, _) => Ok(describe(evidence)),
            (Some(policy), Some(Kind::Dcap(dcap))) => self.judge(dcap, report_data, policy, now),
            (Some(_), _) => Err(AttestationError::Unshielded(describe(evidence).kind)),
        }
    }

    /// Checks that a report of the simulator names `report_data` and an enclave of `policy`. That
    /// catches mistakes and proves nothing, since anyone can write such a report.
    pub fn check_simulated(
        report: &[u8],
        report_data: &[u8; 64],
        policy: &EnclavePolicy,
    ) -> Result<(), AttestationError> {
        let identity = simulated_identity(report).ok_or(Malformed("report"))?;
        if report.get(REPORT_DATA_AT..).and_then(<[_]>::first_chunk) != Some(report_data) {
            return Err(AttestationError::WrongReportData);
        }
        check_identity(identity, policy)
    }

    fn judge(
        &self,
        evidence: &DcapEvidence,
        report_data: &[u8; 64],
        policy: &EnclavePolicy,
        now: SystemTime,
    ) -> Result<Proof, AttestationError> {
        // These come before the signatures, which would fail too but with a less helpful error.
        sgx_report(Quote::parse(&evidence.quote).map_err(|_| Malformed("quote"))?.report)?;
        let collateral = evidence.collateral.clone().ok_or(Malformed("collateral"))?;
        let date = collateral::check_age(&collateral, policy.max_collateral_age_days(), now)?;
        let evaluation = collateral::evaluation(&collateral).ok_or(Malformed("TCB info"))?;

        let seconds = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let verified = (self.root.clone())
            .map_or_else(QuoteVerifier::new_prod, QuoteVerifier::new)
            // A debug enclave is let through here and refused below, with a clearer error.
            .allow_debug(true)
            .verify(&evidence.quote, &collateral::for_qvl(collateral), seconds)
            .map_err(|error| Untrusted(escape(&format!("{error:#}"))))?;

        let report = sgx_report(verified.report)?;
        check_enclave(&report, report_data, policy)?;
        let platform = PlatformId::try_from(&verified.ppid[..]).map_err(|_| Malformed("quote"))?;
        if !policy.platforms().is_empty() && !policy.platforms().contains(&platform) {
            return Err(AttestationError::UnknownPlatform(platform));
        }
        let minimum = policy.min_tcb_evaluation();
        if evaluation < minimum {
            return Err(AttestationError::OldTcbEvaluation { found: evaluation, minimum });
        }
        let status: TcbStatus =
            verified.status.parse().map_err(|_| Untrusted(escape(&verified.status)))?;
        let advisories: Vec<_> = verified.advisory_ids.iter().map(|id| escape(id)).collect();
        if !policy.accepts_tcb(status, &advisories) {
            return Err(AttestationError::TcbStatus { status, advisories, evaluation });
        }
        Ok(Proof {
            platform: Some(platform),
            tcb_evaluation: Some(evaluation),
            tcb_status: Some(status),
            advisories,
            collateral_date: Some(date),
            shielded: true,
            ..Proof::claimed(EvidenceKind::Dcap, Some(identity(&report)))
        })
    }
}

fn check_enclave(
    report: &EnclaveReport,
    report_data: &[u8; 64],
    policy: &EnclavePolicy,
) -> Result<(), AttestationError> {
    if report.report_data != *report_data {
        Err(AttestationError::WrongReportData)
    } else if report.attributes[0] & DEBUG_ATTRIBUTE != 0 {
        Err(AttestationError::Debug)
    } else if report.attributes[0] & MODE_64_BIT_ATTRIBUTE == 0 {
        // The measurement does not cover the enclave's attributes, and the same bytes would run as
        // different code in 32-bit mode.
        Err(AttestationError::Not64Bit)
    } else {
        check_identity(identity(report), policy)
    }
}

fn check_identity(
    (measurement, found): (Measurement, u16),
    policy: &EnclavePolicy,
) -> Result<(), AttestationError> {
    let minimum = policy.min_security_version();
    if !policy.measurements().contains(&measurement) {
        Err(AttestationError::UnknownMeasurement(measurement))
    } else if found < minimum {
        Err(AttestationError::OldSecurityVersion { found, minimum })
    } else {
        Ok(())
    }
}

fn describe(evidence: &Evidence) -> Proof {
    match &evidence.kind {
        None => Proof::claimed(EvidenceKind::Unknown, None),
        Some(Kind::InProcess(_)) => Proof::claimed(EvidenceKind::InProcess, None),
        Some(Kind::Simulator(simulator)) => {
            Proof::claimed(EvidenceKind::Simulator, simulated_identity(&simulator.report))
        }
        Some(Kind::Dcap(dcap)) => {
            let report = Quote::parse(&dcap.quote).ok().and_then(|q| sgx_report(q.report).ok());
            Proof::claimed(EvidenceKind::Dcap, report.as_ref().map(identity))
        }
    }
}

fn sgx_report(report: Report) -> Result<EnclaveReport, AttestationError> {
    if let Report::SgxEnclave(report) = report { Ok(report) } else { Err(NotSgx) }
}

fn identity(report: &EnclaveReport) -> (Measurement, u16) {
    (report.mr_enclave.into(), report.isv_svn)
}

fn simulated_identity(report: &[u8]) -> Option<(Measurement, u16)> {
    let measurement: [u8; 32] = *report.get(MEASUREMENT_AT..)?.first_chunk()?;
    let version = *report.get(SECURITY_VERSION_AT..)?.first_chunk()?;
    Some((measurement.into(), u16::from_le_bytes(version)))
}

/// A parser's error can quote the server's text, which must not reach a terminal raw or unbounded.
fn escape(text: &str) -> String {
    text.chars().take(300).flat_map(char::escape_debug).collect()
}
