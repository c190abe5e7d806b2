"""Judges an SGX quote, offline, by the rules of "Attestation" in docs/reference/sgx.md."""

import json
from datetime import datetime

import dcap_qvl
from cryptography import x509

from protocol import AgentError, authority, require, service

DEBUG_ATTRIBUTE = 0x02
MODE_64_BIT_ATTRIBUTE = 0x04
DAY_SECONDS = 24 * 3600


def check_quote(
    evidence: service.DcapEvidence,
    report_data: bytes,
    policy: authority.EnclavePolicy,
    now: datetime,
) -> None:
    collateral = evidence.collateral
    try:
        # This checks the signatures up to Intel's root, revocation and expiry.
        verified = dcap_qvl.verify(evidence.quote, for_qvl(collateral), int(now.timestamp()))
    except ValueError as error:
        raise AgentError(f"the enclave's quote does not verify: {error}") from None

    age = (now - oldest_issue(collateral)).total_seconds()
    require(
        age <= policy.max_collateral_age_days * DAY_SECONDS,
        "the server's collateral from Intel is too old: ask its operator to refresh it",
    )
    findings = json.loads(verified.to_json())
    report = findings["report"].get("SgxEnclave")
    require(report is not None, "the quote is not of an SGX enclave")
    require(bytes.fromhex(report["report_data"]) == report_data, "the quote is for other claims")
    attributes = bytes.fromhex(report["attributes"])
    require(not attributes[0] & DEBUG_ATTRIBUTE, "the enclave is in debug mode")
    require(bool(attributes[0] & MODE_64_BIT_ATTRIBUTE), "the enclave is not in 64-bit mode")
    require(
        bytes.fromhex(report["mr_enclave"]) in policy.measurements,
        f"the owner has not listed the measurement {report['mr_enclave']}",
    )
    require(
        report["isv_svn"] >= policy.min_security_version,
        "the enclave's security version is too low: ask its operator to upgrade",
    )
    require(
        not policy.platforms or bytes.fromhex(findings["ppid"]) in policy.platforms,
        f"the owner has not listed the platform {findings['ppid']}",
    )
    documents = (collateral.tcb_info, collateral.qe_identity)
    require(
        min(json.loads(text)["tcbEvaluationDataNumber"] for text in documents)
        >= policy.min_tcb_evaluation,
        "the server's collateral is from an old TCB evaluation: ask its operator for the early one",
    )
    advisories = set(findings["advisory_ids"])
    is_patched = not verified.status.startswith("OutOfDate")
    require(
        verified.status in policy.tcb_statuses
        or (is_patched and bool(advisories) and advisories <= set(policy.advisories)),
        f"the owner has listed neither the TCB status {verified.status} nor its advisories",
    )


def oldest_issue(collateral: service.Collateral) -> datetime:
    documents = (collateral.tcb_info, collateral.qe_identity)
    dates = [datetime.fromisoformat(json.loads(text)["issueDate"]) for text in documents]
    return min(*dates, x509.load_der_x509_crl(collateral.pck_crl).last_update_utc)


def for_qvl(collateral: service.Collateral) -> dcap_qvl.QuoteCollateralV3:
    return dcap_qvl.QuoteCollateralV3(
        collateral.pck_crl_issuer_chain,
        collateral.root_ca_crl,
        collateral.pck_crl,
        collateral.tcb_info_issuer_chain,
        collateral.tcb_info,
        collateral.tcb_info_signature,
        collateral.qe_identity_issuer_chain,
        collateral.qe_identity,
        collateral.qe_identity_signature,
    )
