//! Fills in what a fuzzer cannot guess: the ids of snapshots, the owners, passes and signatures.

use prost::{Message, bytes::Bytes};
use sealstore_authority::{
    Context, KeyHeader,
    renewal::{BlindedKey, accepted_version},
};
use sealstore_client::fuzzing::signing_key;
use sealstore_proto::{
    internal::{Rpc, Vouch, core_reply::Reply, core_request::Call},
    v1::{self, reply, request::Kind},
};
use sealstore_trusted::Core;

use super::{
    requests::{session, snapshot, snapshot_in_hex},
    session::converse,
};
use crate::{host::call, input::find, site::TEMPLATE};

/// What a client has been told in its session.
pub(super) struct Known {
    header: Option<KeyHeader>,
    /// The last key header that the core offered for signing.
    proposed: Bytes,
    challenge: Bytes,
}

impl Known {
    pub(super) fn new(header: Option<KeyHeader>) -> Self {
        Self { header, proposed: Bytes::new(), challenge: Bytes::new() }
    }

    pub(super) fn learn(&mut self, reply: &reply::Kind) {
        match reply {
            reply::Kind::Header(header) => self.proposed = header.clone(),
            reply::Kind::Challenge(challenge) => self.challenge = challenge.clone(),
            _ => {}
        }
    }

    /// The owner's key also stands in for a proof enclave's.
    pub(super) fn completed(&self, core: &Core, request: &[u8]) -> Vec<u8> {
        let bytes = with_real_ids(request);
        let (Ok(mut request), Some(header)) = (v1::Request::decode(&bytes[..]), &self.header)
        else {
            return bytes;
        };
        let sign =
            |context: Context, body| context.sign(body, &[signing_key(&TEMPLATE.owner)]).unwrap();
        match &mut request.kind {
            Some(Kind::SetPolicy(signed)) if signed.signatures.is_empty() => {
                let mut policy = v1::Policy::decode(signed.body.clone()).unwrap_or_default();
                policy.store = header.store().as_bytes().to_vec().into();
                // The template's tenants must stay.
                policy.tenants.extend(TEMPLATE.tenants.iter().cloned());
                *signed = sign(Context::Policy, policy.encode_to_vec());
            }
            Some(Kind::ProposeHeader(proposal)) => {
                proposal.owners.splice(..0, header.body().owners.iter().cloned());
                let present = header.client_encryption().cloned();
                proposal.client_encryption = proposal.client_encryption.take().or(present);
            }
            Some(Kind::AdoptHeader(signed)) if signed.signatures.is_empty() => {
                *signed = sign(Context::KeyHeader, [&self.proposed[..], &signed.body].concat());
            }
            Some(Kind::Offer(signed)) if signed.signatures.is_empty() => {
                *signed = sign(Context::Proof, [&self.challenge[..], &signed.body].concat());
            }
            Some(Kind::BeginProofs(given)) if given.token.is_empty() => {
                *given = warrant(core, header).unwrap_or_default();
            }
            Some(
                Kind::DeriveKeys(v1::DeriveKeys { admission: given @ None, .. })
                | Kind::OpenChannel(v1::OpenChannel { admission: given @ None, .. }),
            ) => *given = admission(core, header),
            _ => return bytes,
        }
        request.encode_to_vec()
    }
}

fn with_real_ids(request: &[u8]) -> Vec<u8> {
    let mut bytes = request.to_vec();
    for (number, id) in (0..).zip(&TEMPLATE.snapshots) {
        let hex = format!("{:032x}", u128::from_be_bytes(*id));
        let pairs = [(snapshot(number), &id[..]), (snapshot_in_hex(number), hex.as_bytes())];
        for (stand_in, real) in pairs {
            while let Some(at) = find(&bytes, &stand_in) {
                bytes[at..][..real.len()].copy_from_slice(real);
            }
        }
    }
    bytes
}

fn warrant(core: &Core, header: &KeyHeader) -> Option<v1::Warrant> {
    let claims = v1::ProverClaims {
        store: header.store().as_bytes().to_vec().into(),
        key: signing_key(&TEMPLATE.owner).public().as_bytes().to_vec().into(),
    };
    let provers = header.client_encryption()?.provers.clone();
    match call(core, Call::Vouch(Vouch { claims: claims.encode_to_vec().into(), provers })) {
        Reply::Warrant(warrant) => Some(warrant),
        _ => None,
    }
}

fn admission(core: &Core, header: &KeyHeader) -> Option<v1::Admission> {
    let asked = converse(core, &session(Rpc::Manage, 0, [Kind::GetPass(v1::GetPass {})]));
    let reply::Kind::Pass(pass) = asked.ok()?? else { return None };
    let version = accepted_version(&header.client_encryption()?.renewal?, pass.now);
    let mac = BlindedKey::from_pass(&pass, version)?.mac(&signing_key(&TEMPLATE.owner).public());
    Some(v1::Admission { ticket: pass.ticket, version, mac })
}
