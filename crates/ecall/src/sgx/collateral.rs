//! Turns collateral as Intel's library returns it into the protocol's form.

use std::collections::BTreeMap;

use bytes::Bytes;
use sealstore_proto::v1::Collateral;
use serde_json::value::RawValue;

use crate::EvidenceError;

/// The buffers of an `sgx_ql_qve_collateral_t`, in its order.
pub(super) struct Parts<'a>(pub(super) [&'a [u8]; 7]);

impl Parts<'_> {
    pub(super) fn decode(self) -> Result<Collateral, EvidenceError> {
        use EvidenceError::BadCollateral as Bad;
        let [crl_chain, root_crl, pck_crl, tcb_chain, tcb, qe_chain, qe] = self.0;
        let chain = |part| text(part).map(str::to_owned).ok_or(Bad("certificate chain"));
        let (tcb_info, tcb_info_signature) = signed(tcb, "tcbInfo").ok_or(Bad("TCB info"))?;
        let (qe_identity, qe_identity_signature) =
            signed(qe, "enclaveIdentity").ok_or(Bad("quoting enclave's identity"))?;
        Ok(Collateral {
            pck_crl_issuer_chain: chain(crl_chain)?,
            root_ca_crl: revocation_list(root_crl).ok_or(Bad("root revocation list"))?,
            pck_crl: revocation_list(pck_crl).ok_or(Bad("PCK revocation list"))?,
            tcb_info_issuer_chain: chain(tcb_chain)?,
            tcb_info,
            tcb_info_signature,
            qe_identity_issuer_chain: chain(qe_chain)?,
            qe_identity,
            qe_identity_signature,
        })
    }
}

fn text(part: &[u8]) -> Option<&str> {
    Some(str::from_utf8(part).ok()?.trim_end_matches('\0')).filter(|text| !text.is_empty())
}

/// Splits a document into its signature and the very bytes that were signed.
fn signed(part: &[u8], body: &str) -> Option<(String, Bytes)> {
    let fields: BTreeMap<&str, &RawValue> = serde_json::from_str(text(part)?).ok()?;
    let signature: &str = serde_json::from_str(fields.get("signature")?.get()).ok()?;
    Some((fields.get(body)?.get().to_owned(), hex::decode(signature).ok()?.into()))
}

/// Services send DER, raw or in hex. The library adds a zero byte, which DER may also end in.
fn revocation_list(part: &[u8]) -> Option<Bytes> {
    let length = match *part {
        [0x30, 0x81, low, ..] => 3 + usize::from(low),
        [0x30, 0x82, high, low, ..] => 4 + usize::from(u16::from_be_bytes([high, low])),
        _ => return hex::decode(text(part)?.trim()).ok().map(Bytes::from),
    };
    part.get(..length).map(Bytes::copy_from_slice)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) const SAMPLE: [&[u8]; 7] = [
        b"crl chain\0",
        b"30810100\0",
        b"\x30\x82\x00\x02\x07\0\0",
        b"tcb chain\0",
        b"{\"tcbInfo\":{\"z\":1, \"a\":2},\"signature\":\"0a0b\"}\0",
        b"qe chain\0",
        b"{\"enclaveIdentity\":{},\"signature\":\"0c\"}\0",
    ];

    #[test]
    fn signed_bytes_come_through_unchanged() {
        let expected = Collateral {
            pck_crl_issuer_chain: "crl chain".into(),
            root_ca_crl: vec![0x30, 0x81, 1, 0].into(),
            pck_crl: vec![0x30, 0x82, 0, 2, 7, 0].into(),
            tcb_info_issuer_chain: "tcb chain".into(),
            tcb_info: r#"{"z":1, "a":2}"#.into(),
            tcb_info_signature: vec![10, 11].into(),
            qe_identity_issuer_chain: "qe chain".into(),
            qe_identity: "{}".into(),
            qe_identity_signature: vec![12].into(),
        };
        assert_eq!(Parts(SAMPLE).decode().unwrap(), expected);
    }

    #[test]
    fn any_malformed_part_is_an_error() {
        for index in 0..SAMPLE.len() {
            for bad in [&b""[..], b"\x30\x82\xff\xff"] {
                let mut parts = SAMPLE;
                parts[index] = bad;
                assert!(Parts(parts).decode().is_err(), "part {index}");
            }
        }
    }
}
