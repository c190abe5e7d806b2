//! A stand-in for Intel and an SGX machine, for tests. It will vouch for anything.

// Making keys and certificates from fixed values fails only if the system has no randomness.
#![allow(clippy::expect_used)]

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer,
    CustomExtension, DnType, IsCa, KeyIdMethod, KeyPair, KeyUsagePurpose, date_time_ymd,
};
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use sealstore_proto::v1::{Collateral, DcapEvidence};
use serde_json::json;
use x509_cert::der::oid::ObjectIdentifier;

use crate::collateral::DAY;
use crate::display::show_date;
use crate::verifier::{MEASUREMENT_AT, SECURITY_VERSION_AT};
use crate::{Measurement, PlatformId, TcbStatus, Verifier};

type Party = CertifiedIssuer<'static, KeyPair>;

/// The enclave that a mock quote describes.
#[derive(Clone, Copy, Debug)]
pub struct MockEnclave {
    /// Its MRENCLAVE.
    pub measurement: Measurement,
    /// Its ISVSVN.
    pub security_version: u16,
    /// Whether it runs in debug mode.
    pub debug: bool,
}

/// A root of its own, and one machine certified under it. Its clones share the root.
#[derive(Clone)]
pub struct MockAuthority {
    root: Arc<Party>,
    platform_ca: Arc<Party>,
    machine: Arc<Party>,
    collateral_signer: Arc<Party>,
    issued: SystemTime,
    status: TcbStatus,
    advisories: Vec<String>,
    evaluation: u32,
    is_64_bit: bool,
}

impl MockAuthority {
    /// Makes new keys. The machine is up to date, by collateral good for 30 days from `issued`.
    pub fn new(issued: SystemTime) -> Self {
        let root = CertifiedIssuer::self_signed(authority("root"), key()).expect("a certificate");
        let platform_ca = certify(authority("platform CA"), &root);
        Self {
            machine: certify(machine([0; 16].into()), &platform_ca).into(),
            collateral_signer: certify(subject("collateral signer"), &root).into(),
            root: root.into(),
            platform_ca: platform_ca.into(),
            issued,
            status: TcbStatus::UpToDate,
            advisories: Vec::new(),
            evaluation: 1,
            is_64_bit: true,
        }
    }

    /// Certifies another machine in the place of the first, whose id is all zeros.
    #[must_use]
    pub fn with_platform(self, platform: PlatformId) -> Self {
        Self { machine: certify(machine(platform), &self.platform_ca).into(), ..self }
    }

    /// Gives the reasons for the machine's status.
    #[must_use]
    pub fn with_advisories(self, ids: &[&str]) -> Self {
        Self { advisories: ids.iter().map(|&id| id.into()).collect(), ..self }
    }

    /// Gives the collateral another TCB evaluation number than 1.
    #[must_use]
    pub fn with_tcb_evaluation(self, evaluation: u32) -> Self {
        Self { evaluation, ..self }
    }

    /// Has the machine start its enclaves in 32-bit mode.
    #[must_use]
    pub fn in_32_bit_mode(self) -> Self {
        Self { is_64_bit: false, ..self }
    }

    /// Gives the machine another status.
    #[must_use]
    pub fn with_tcb_status(self, status: TcbStatus) -> Self {
        Self { status, ..self }
    }

    /// Returns the root certificate, in DER.
    pub fn root(&self) -> &[u8] {
        self.root.der()
    }

    /// Returns a verifier that trusts this authority.
    pub fn verifier(&self) -> Verifier {
        Verifier::with_root(self.root())
    }

    /// Quotes `report_data` as if `enclave` had reported it on the machine.
    pub fn evidence(&self, enclave: &MockEnclave, report_data: &[u8; 64]) -> DcapEvidence {
        DcapEvidence {
            quote: self.quote(enclave, report_data).into(),
            collateral: Some(self.collateral()),
        }
    }

    /// Lays out a version 3 ECDSA quote.
    fn quote(&self, enclave: &MockEnclave, report_data: &[u8; 64]) -> Vec<u8> {
        let header = [&[3, 0, 2, 0][..], &[0; 8], &dcap_qvl::INTEL_QE_VENDOR_ID, &[0; 20]].concat();
        let signed = [header, self.report(enclave, report_data)].concat();

        let attestation_key = key();
        let point = &attestation_key.public_key_raw()[1..];
        let authentication = [0; 32];
        let binding = digest(&SHA256, &[point, &authentication].concat());
        let quoter = MockEnclave { measurement: [0; 32].into(), security_version: 1, debug: false };
        let quoter_report = self.report(&quoter, binding.as_ref());
        let chain = [&self.machine, &self.platform_ca, &self.root].map(|it| it.pem()).concat();
        let signature = [
            &sign(&attestation_key, &signed)[..],
            point,
            &quoter_report,
            &sign(self.machine.key(), &quoter_report),
            &32u16.to_le_bytes(),
            &authentication,
            // The certification data is a PEM chain.
            &5u16.to_le_bytes(),
            &with_length(chain.as_bytes()),
        ];
        [signed, with_length(&signature.concat())].concat()
    }

    fn collateral(&self) -> Collateral {
        let (issued, expires) = (show_date(self.issued), show_date(self.issued + DAY * 30));
        let zeros = |bytes| "00".repeat(bytes);
        let tcb_info = json!({
            "id": "SGX", "version": 3, "issueDate": issued, "nextUpdate": expires,
            "fmspc": zeros(6), "pceId": zeros(2), "tcbType": 0,
            "tcbEvaluationDataNumber": self.evaluation,
            "tcbLevels": [{
                "tcb": { "sgxtcbcomponents": vec![json!({ "svn": 0 }); 16], "pcesvn": 0 },
                "tcbDate": issued, "tcbStatus": self.status.as_str(),
                "advisoryIDs": self.advisories,
            }],
        });
        let qe_identity = json!({
            "id": "QE", "version": 2, "issueDate": issued, "nextUpdate": expires,
            "tcbEvaluationDataNumber": self.evaluation, "mrsigner": zeros(32), "isvprodid": 0,
            "miscselect": zeros(4), "miscselectMask": zeros(4),
            "attributes": zeros(16), "attributesMask": zeros(16),
            "tcbLevels": [{ "tcb": { "isvsvn": 1 }, "tcbDate": issued, "tcbStatus": "UpToDate" }],
        });
        let (tcb_info, qe_identity) = (tcb_info.to_string(), qe_identity.to_string());
        let signer = &self.collateral_signer;
        Collateral {
            pck_crl_issuer_chain: self.platform_ca.pem() + &self.root.pem(),
            root_ca_crl: self.revocation_list(&self.root).into(),
            pck_crl: self.revocation_list(&self.platform_ca).into(),
            tcb_info_issuer_chain: signer.pem() + &self.root.pem(),
            tcb_info_signature: sign(signer.key(), tcb_info.as_bytes()).into(),
            tcb_info,
            qe_identity_issuer_chain: signer.pem() + &self.root.pem(),
            qe_identity_signature: sign(signer.key(), qe_identity.as_bytes()).into(),
            qe_identity,
        }
    }

    fn revocation_list(&self, issuer: &Party) -> Vec<u8> {
        let since_epoch = self.issued.duration_since(UNIX_EPOCH).unwrap_or_default();
        let this_update = date_time_ymd(1970, 1, 1) + since_epoch;
        let list = CertificateRevocationListParams {
            this_update,
            next_update: this_update + DAY * 30,
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: Vec::new(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(issuer).expect("a revocation list").der().to_vec()
    }

    /// Lays out an `sgx_report_body_t`.
    fn report(&self, enclave: &MockEnclave, data: &[u8]) -> Vec<u8> {
        let mut body = vec![0; 384];
        // The lowest bit says that the enclave is initialised.
        let attributes = 1 | u8::from(enclave.debug) << 1 | u8::from(self.is_64_bit) << 2;
        for (at, value) in [
            (48, &[attributes][..]),
            (MEASUREMENT_AT, enclave.measurement.as_bytes()),
            (SECURITY_VERSION_AT, &enclave.security_version.to_le_bytes()),
            (320, data),
        ] {
            body[at..][..value.len()].copy_from_slice(value);
        }
        body
    }
}

fn machine(platform: PlatformId) -> CertificateParams {
    let mut params = subject("machine");
    params.custom_extensions.push(platform_extension(platform));
    params
}

/// The extension in which Intel's certificate describes a machine; here all but its id is zero.
fn platform_extension(platform: PlatformId) -> CustomExtension {
    use dcap_qvl::oids::{CPUSVN, FMSPC, PCEID, PCESVN, PPID, SGX_EXTENSION, SGX_TYPE, TCB};
    // Every value here is shorter than 256 bytes.
    let der = |tag: u8, value: &[u8]| {
        let long: &[u8] = if value.len() < 128 { &[] } else { &[0x81] };
        [&[tag], long, &[value.len() as u8], value].concat()
    };
    let field = |id: ObjectIdentifier, tag, value: &[u8]| {
        der(0x30, &[der(6, id.as_bytes()), der(tag, value)].concat())
    };
    let fields = [
        field(PPID, 4, platform.as_bytes()),
        field(TCB, 0x30, &[field(PCESVN, 2, &[0]), field(CPUSVN, 4, &[0; 16])].concat()),
        field(PCEID, 4, &[0; 2]),
        field(FMSPC, 4, &[0; 6]),
        field(SGX_TYPE, 10, &[0]),
    ];
    let id: Vec<u64> = SGX_EXTENSION.arcs().map(u64::from).collect();
    CustomExtension::from_oid_content(&id, der(0x30, &fields.concat()))
}

fn subject(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("sealstore mock {name}"));
    params
}

fn authority(name: &str) -> CertificateParams {
    let mut params = subject(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn certify(params: CertificateParams, issuer: &Party) -> Party {
    CertifiedIssuer::signed_by(params, key(), issuer).expect("a certificate")
}

fn key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("randomness")
}

fn sign(key: &KeyPair, message: &[u8]) -> Vec<u8> {
    let random = SystemRandom::new();
    let key =
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der(), &random);
    key.expect("a P-256 key").sign(&random, message).expect("randomness").as_ref().to_vec()
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}
