//! What only the owner does: setting a store up, signing its policy and rotating its keys.
//!
//! The bytes of signatures are random, but their lengths must not be: they decide how long files
//! are, and so where faults fall. So whatever is stored is signed until it has the usual length.

use bytes::Bytes;
use prost::Message;
use sealstore_authority::{Context, KeyHeader, OwnerPublicKey, PublicKey, policy};
use sealstore_proto::{
    internal::Rpc,
    v1::{self, Right, reply, request},
};

use super::{
    identity::{Identity, TENANTS},
    requests::Client,
    session::Session,
};
use crate::{plan::Terms, site::outcome::Outcome, world::tasks::fail};

/// Half of all P-256 signatures are this long in DER.
const SIGNATURE_BYTES: usize = 71;

pub(crate) fn public_key() -> PublicKey {
    Identity::owner().key().public()
}

/// Sets up a blank store, unless the certificate that the core signs into its first header has an
/// unusual length. The run must then begin again.
pub(crate) fn set_up(owner: &Client<'_>) -> Outcome<bool> {
    // Nothing is ever recovered, so the escrow may go to the curve's base point.
    let escrow = std::array::from_fn(|place| if place == 0 { 9 } else { 0 });
    let keys = vec![(&OwnerPublicKey { signing: public_key(), escrow }).into()];
    let owners = v1::Owners { previous: vec![7; 32].into(), keys };
    let owners = vec![sign(Context::Owners, owners.encode_to_vec().into())];
    let proposal = v1::ProposeHeader { owners, ..Default::default() };
    let mut session = owner.open(Rpc::Manage)?;
    let header = propose(&mut session, proposal)?;
    if has_usual_length(&header) { adopt(&mut session, header).map(|()| true) } else { Ok(false) }
}

/// Starts a new key generation, and returns the serial of its header.
pub(crate) fn rotate_keys(owner: &Client<'_>) -> Outcome<u64> {
    let header = key_header(owner)?;
    let v1::KeyHeader { serial, owners, .. } = header.body().clone();
    let proposal =
        v1::ProposeHeader { owners, rotate: true, replaces: serial, ..Default::default() };
    let mut session = owner.open(Rpc::Manage)?;
    let header = propose(&mut session, proposal)?;
    adopt(&mut session, header).map(|()| serial + 1)
}

pub(crate) fn key_header(owner: &Client<'_>) -> Outcome<KeyHeader> {
    let header = KeyHeader::verify(owner.daemon.attest()?.key_header);
    Ok(header.unwrap_or_else(|error| fail!("the core shows a bad key header: {error}")))
}

/// The version of the policy in force.
pub(crate) fn policy_version(owner: &Client<'_>) -> Outcome<u64> {
    let reply::Kind::Policy(signed) = owner.manage(request::Kind::GetPolicy(v1::GetPolicy {}))?
    else {
        fail!("GetPolicy gave no policy")
    };
    Ok(v1::Policy::decode(signed.body).map_or(0, |policy| policy.version))
}

/// Signs the next policy, and returns its version.
pub(crate) fn set_policy(owner: &Client<'_>, terms: Terms) -> Outcome<u64> {
    let mut policy = v1::Policy {
        store: key_header(owner)?.store().as_bytes().to_vec().into(),
        version: policy_version(owner)? + 1,
        undo_seconds: Some(terms.undo_seconds),
        privacy: terms.privacy,
        ..policy::initial()
    };
    for place in 0..TENANTS {
        let id = Bytes::from(vec![place as u8 + 1; 16]);
        let is_sharing = terms.has_sharing_group && place < 2;
        policy.tenants.push(v1::Tenant {
            id: id.clone(),
            name: format!("tenant{place}"),
            sharing_group: if is_sharing { "group".into() } else { String::new() },
            ..Default::default()
        });
        policy.identities.push(v1::Identity {
            key: Identity::tenant(place).key().public().as_bytes().to_vec().into(),
            tenant: id,
            rights: [Right::Write, Right::Read, Right::Delete].map(Into::into).into(),
            ..Default::default()
        });
    }
    let signed = sign(Context::Policy, policy.encode_to_vec().into());
    owner.manage(request::Kind::SetPolicy(signed)).map(|_| policy.version)
}

fn propose(session: &mut Session<'_>, proposal: v1::ProposeHeader) -> Outcome<Bytes> {
    match session.call(request::Kind::ProposeHeader(proposal))? {
        reply::Kind::Header(header) => Ok(header),
        other => fail!("ProposeHeader was answered by {other:?}"),
    }
}

fn adopt(session: &mut Session<'_>, header: Bytes) -> Outcome<()> {
    session.call(request::Kind::AdoptHeader(sign(Context::KeyHeader, header))).map(drop)
}

fn sign(context: Context, body: Bytes) -> v1::Signed {
    loop {
        match context.sign(body.clone(), &[Identity::owner().key()]) {
            Ok(signed) if signed.signatures[0].value.len() != SIGNATURE_BYTES => {}
            Ok(signed) => return signed,
            Err(error) => fail!("cannot sign: {error}"),
        }
    }
}

/// Whether the certificate in a drafted header ends in a signature of the usual length.
fn has_usual_length(header: &Bytes) -> bool {
    // A bit string, with no unused bits, that holds a sequence.
    const START: [u8; 5] = [3, SIGNATURE_BYTES as u8 + 1, 0, 0x30, SIGNATURE_BYTES as u8 - 2];
    let certificate = v1::KeyHeader::decode(header.clone()).unwrap_or_default().gate_certificate;
    certificate.last_chunk::<{ SIGNATURE_BYTES + 3 }>().is_some_and(|end| end.starts_with(&START))
}
