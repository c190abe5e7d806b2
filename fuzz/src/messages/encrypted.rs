//! Sessions with a client-encrypted store, which include those with its key service.

use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::{
    internal::Rpc,
    v1::{self, request::Kind},
};

use super::requests::{self, chunks, session};
use crate::{
    Parser,
    input::{Seed, text},
    site::encrypt_at_clients,
};

/// A session's requests.
pub const PARSERS: &[Parser] = &[Parser { run: super::session, seeds: sessions }];

fn sessions() -> Vec<Seed> {
    encrypt_at_clients();
    let derive = v1::DeriveKeys { admission: None, requests: vec![5; 96].into() };
    let open = |counter| v1::OpenChannel { admission: None, nonce: vec![3; 12].into(), counter };
    let keys = [Kind::DeriveKeys(derive), Kind::OpenChannel(open(0)), Kind::OpenChannel(open(9))];

    let content = text(40, 8);
    let body = [Digest::of(&[&content]).as_bytes().as_slice(), &[0; 32]].concat().into();
    let commit =
        |partial| Kind::Commit(v1::Commit { name: "new".into(), partial, ..Default::default() });
    let proofs = [
        chunks(&content, &[content.len() as u32]),
        commit(true),
        Kind::BeginProofs(v1::Warrant::default()),
        Kind::Offer(v1::Signed { body, signatures: vec![] }),
        chunks(b"sent", &[4, 0]),
        commit(false),
    ];
    let child = v1::PageLink { length: 40, stored_bytes: 7, ..Default::default() };
    let parent = v1::HashPage { children: vec![child], ..Default::default() }.encode_to_vec();
    let tree = [
        Kind::GetPaths(v1::GetPaths {
            snapshot: requests::snapshot(1).into(),
            offsets: vec![0, 900],
        }),
        Kind::Pages(v1::Pages { pages: vec!["leaf".into(), parent.into()] }),
        chunks(b"sent", &[4]),
        commit(false),
    ];
    let uploads = [session(Rpc::Upload, 0, proofs), session(Rpc::Upload, 0, tree)];
    [requests::sessions(), vec![session(Rpc::Keys, 0, keys)], uploads.into()].concat()
}
