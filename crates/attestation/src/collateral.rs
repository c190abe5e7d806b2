//! The dates and numbers in Intel's collateral, and its form for `dcap-qvl`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use dcap_qvl::QuoteCollateralV3;
use sealstore_proto::v1::Collateral;
use x509_cert::crl::CertificateList;
use x509_cert::der::{DateTime, Decode};

use crate::AttestationError::{self, FutureCollateral, Malformed, StaleCollateral};

pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);

struct Validity {
    issued: SystemTime,
    expires: SystemTime,
}

/// Returns when the oldest part was issued, if the collateral is fresh.
///
/// The root's revocation list is left out: Intel issues it yearly, and `dcap-qvl` checks its expiry.
pub(crate) fn check_age(
    collateral: &Collateral,
    max_days: u32,
    now: SystemTime,
) -> Result<SystemTime, AttestationError> {
    let a = document(&collateral.tcb_info).ok_or(Malformed("TCB info"))?;
    let b = document(&collateral.qe_identity).ok_or(Malformed("quoting enclave identity"))?;
    let c = revocation_list(&collateral.pck_crl).ok_or(Malformed("revocation list"))?;
    let newest = a.issued.max(b.issued).max(c.issued);
    if now < newest {
        return Err(FutureCollateral { issued: newest });
    }
    let issued = a.issued.min(b.issued).min(c.issued);
    let expires = a.expires.min(b.expires).min(c.expires);
    let good_until = issued.checked_add(DAY * max_days).map_or(expires, |end| end.min(expires));
    if now > good_until { Err(StaleCollateral { issued, good_until }) } else { Ok(issued) }
}

/// The number of the TCB evaluation that the collateral is from. Its two documents are signed
/// separately, so a host can mix evaluations. The older one therefore counts.
pub(crate) fn evaluation(collateral: &Collateral) -> Option<u32> {
    let number = |json| {
        let fields: serde_json::Value = serde_json::from_str(json).ok()?;
        u32::try_from(fields.get("tcbEvaluationDataNumber")?.as_u64()?).ok()
    };
    Some(number(&collateral.tcb_info)?.min(number(&collateral.qe_identity)?))
}

fn document(json: &str) -> Option<Validity> {
    let fields: serde_json::Value = serde_json::from_str(json).ok()?;
    let date = |name| {
        let date: DateTime = fields.get(name)?.as_str()?.parse().ok()?;
        UNIX_EPOCH.checked_add(date.unix_duration())
    };
    Some(Validity { issued: date("issueDate")?, expires: date("nextUpdate")? })
}

fn revocation_list(der: &[u8]) -> Option<Validity> {
    let list = <CertificateList>::from_der(der).ok()?.tbs_cert_list;
    Some(Validity {
        issued: UNIX_EPOCH.checked_add(list.this_update.to_unix_duration())?,
        expires: UNIX_EPOCH.checked_add(list.next_update?.to_unix_duration())?,
    })
}

pub(crate) fn for_qvl(collateral: Collateral) -> QuoteCollateralV3 {
    QuoteCollateralV3 {
        pck_crl_issuer_chain: collateral.pck_crl_issuer_chain,
        root_ca_crl: collateral.root_ca_crl.into(),
        pck_crl: collateral.pck_crl.into(),
        tcb_info_issuer_chain: collateral.tcb_info_issuer_chain,
        tcb_info: collateral.tcb_info,
        tcb_info_signature: collateral.tcb_info_signature.into(),
        qe_identity_issuer_chain: collateral.qe_identity_issuer_chain,
        qe_identity: collateral.qe_identity,
        qe_identity_signature: collateral.qe_identity_signature.into(),
        pck_certificate_chain: None,
    }
}
