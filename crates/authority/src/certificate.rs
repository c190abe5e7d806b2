//! X.509 certificates for sealstore's keys.
//!
//! They never expire: the core has no clock, a daemon's key is good for as long as the key header
//! names it, and a client's for as long as the policy lists it.

use alloc::{string::String, vec, vec::Vec};

use rustls::pki_types::{CertificateDer, IpAddr, ServerName};

use crate::{
    Digest, Invalid, PublicKey, SigningKey,
    der::{self, sequence, value},
};

/// The name that the trusted core's certificate covers.
pub const CORE_NAME: &str = "core.sealstore";

/// The name of the outer TLS's certificate authority.
pub const OUTER_CA_NAME: &str = "sealstore gate";

const ECDSA_WITH_SHA256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 0x04, 0x03, 0x02];
const EC_PUBLIC_KEY: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 0x02, 0x01];
const P256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 0x03, 0x01, 0x07];
const COMMON_NAME: &[u8] = &[0x55, 0x04, 0x03];

// The last arcs of the extensions under 2.5.29.
const SUBJECT_KEY_ID: u8 = 14;
const KEY_USAGE: u8 = 15;
const ALTERNATIVE_NAMES: u8 = 17;
const BASIC_CONSTRAINTS: u8 = 19;
const AUTHORITY_KEY_ID: u8 = 35;

/// A certificate in DER, or why none could be made.
pub type Certificate = Result<CertificateDer<'static>, Invalid>;

/// The self-signed certificate of the trusted core, which evidence vouches for.
pub fn core(key: &SigningKey) -> Certificate {
    self_signed(CORE_NAME, key, vec![alternative_names(&[CORE_NAME.into()])?])
}

/// The store's own certificate authority, which identities pin for the outer TLS.
pub fn outer_ca(key: &SigningKey) -> Certificate {
    let is_authority = sequence(&[&value(der::BOOLEAN, &[&[0xff]])]);
    let signs_certificates = value(der::BIT_STRING, &[&[2, 0x04]]);
    let extensions = vec![
        extension(BASIC_CONSTRAINTS, true, &is_authority),
        extension(KEY_USAGE, true, &signs_certificates),
    ];
    self_signed(OUTER_CA_NAME, key, extensions)
}

/// The P-256 key in any certificate.
pub fn public_key(certificate: &CertificateDer<'_>) -> Result<PublicKey, Invalid> {
    const NOT_P256: Invalid = Invalid("the certificate holds no P-256 key");
    let parsed = webpki::EndEntityCert::try_from(certificate).map_err(|_| NOT_P256)?;
    let info = parsed.subject_public_key_info();
    let key = PublicKey(*info.last_chunk().ok_or(NOT_P256)?);
    if key_info(&key) == *info { Ok(key) } else { Err(NOT_P256) }
}

pub(crate) fn alternative_name(host: &str) -> Result<Vec<u8>, Invalid> {
    match ServerName::try_from(host) {
        Ok(ServerName::DnsName(name)) => Ok(value(0x82, &[name.as_ref().as_bytes()])),
        Ok(ServerName::IpAddress(IpAddr::V4(address))) => Ok(value(0x87, &[address.as_ref()])),
        Ok(ServerName::IpAddress(IpAddr::V6(address))) => Ok(value(0x87, &[address.as_ref()])),
        _ => Err(Invalid("a host is a DNS name or an IP address, with no scheme or port")),
    }
}

/// The extension that makes a certificate cover `hosts`.
pub fn alternative_names(hosts: &[String]) -> Result<Vec<u8>, Invalid> {
    let names: Vec<_> =
        hosts.iter().map(|host| alternative_name(host)).collect::<Result<_, _>>()?;
    Ok(extension(ALTERNATIVE_NAMES, false, &sequence(&[&names.concat()])))
}

/// A certificate for `key` that `key` itself signs.
pub fn self_signed(name: &str, key: &SigningKey, extensions: Vec<Vec<u8>>) -> Certificate {
    issue((name, &key.public()), (name, key), extensions)
}

/// A certificate for a named key, signed by a named issuer.
pub fn issue(
    (subject, key): (&str, &PublicKey),
    (issuer, issuer_key): (&str, &SigningKey),
    mut extensions: Vec<Vec<u8>>,
) -> Certificate {
    let key_id = value(der::OCTET_STRING, &[key.id().as_bytes()]);
    let issuer_id = sequence(&[&value(0x80, &[issuer_key.public().id().as_bytes()])]);
    extensions.push(extension(SUBJECT_KEY_ID, false, &key_id));
    extensions.push(extension(AUTHORITY_KEY_ID, false, &issuer_id));
    let algorithm = sequence(&[&value(der::OID, &[ECDSA_WITH_SHA256])]);
    let serial = Digest::of(&[key.as_bytes(), &extensions.concat()]);
    let body = sequence(&[
        &value(0xa0, &[&value(der::INTEGER, &[&[2]])]),
        &value(der::INTEGER, &[&[1], &serial.as_bytes()[..15]]),
        &algorithm,
        &name(issuer),
        &sequence(&[
            &value(der::UTC_TIME, &[b"700101000000Z"]),
            &value(der::GENERALIZED_TIME, &[b"99991231235959Z"]),
        ]),
        &name(subject),
        &key_info(key),
        &value(0xa3, &[&sequence(&[&extensions.concat()])]),
    ]);
    let signature = value(der::BIT_STRING, &[&[0], &issuer_key.sign(&body)?]);
    Ok(sequence(&[&body, &algorithm, &signature]).into())
}

fn name(common_name: &str) -> Vec<u8> {
    let text = value(der::UTF8_STRING, &[common_name.as_bytes()]);
    sequence(&[&value(der::SET, &[&sequence(&[&value(der::OID, &[COMMON_NAME]), &text])])])
}

fn key_info(key: &PublicKey) -> Vec<u8> {
    let algorithm = sequence(&[&value(der::OID, &[EC_PUBLIC_KEY]), &value(der::OID, &[P256])]);
    sequence(&[&algorithm, &value(der::BIT_STRING, &[&[0], key.as_bytes()])])
}

fn extension(arc: u8, critical: bool, contents: &[u8]) -> Vec<u8> {
    let critical = if critical { value(der::BOOLEAN, &[&[0xff]]) } else { Vec::new() };
    let id = value(der::OID, &[&[0x55, 0x1d, arc]]);
    sequence(&[&id, &critical, &value(der::OCTET_STRING, &[contents])])
}
