//! What says which snapshots exist and whose they are: the log, recipes, key headers and policies.

use std::sync::LazyLock;

use prost::Message;
use sealstore_authority::{Context, Digest, KeyHeader};
use sealstore_client::fuzzing::signing_key;
use sealstore_common::retention;
use sealstore_log::fuzzing;
use sealstore_proto::v1;
use sealstore_trusted::fuzzing::Opened;

use crate::{
    Parser,
    host::Host,
    input::{Seed, each, number, piece},
    site::{TEMPLATE, sample_policy},
};

/// The template's store, opened for good.
pub(crate) static OPENED: LazyLock<Opened> =
    LazyLock::new(|| Opened::of(&Host::with(|host| host.opened_core())));

/// A checkpoint and the log entries after it; a snapshot list record; a recipe node and its level; a
/// policy and times of snapshots; a key header as it is stored; and its body and lists of owners.
pub const PARSERS: &[Parser] = &[
    Parser {
        run: |it| OPENED.log().log(signing_key(&TEMPLATE.owner), it),
        seeds: || OPENED.log().logs(),
    },
    Parser { run: |it| fuzzing::list_record(it[0]), seeds: || each(OPENED.log().list_records()) },
    Parser {
        run: |it| sealstore_format::fuzzing::node(number(piece(it, 1)) as u8, it[0]),
        seeds: || OPENED.nodes(),
    },
    Parser { run: policy, seeds: policies },
    Parser { run: stored_keys, seeds: || vec![OPENED.stored_keys()] },
    Parser { run: header_parts, seeds: headers },
];

fn policy(pieces: &[&[u8]]) -> bool {
    let Some(policy) = fuzzing::policy(pieces[0]) else { return false };
    let mut times: Vec<_> = piece(pieces, 1).chunks(8).map(|time| number(time) as i64).collect();
    let now = times.pop().unwrap_or_default();
    let arrival = |time: i64| retention::Arrival {
        time,
        clock_time: time,
        is_imported: time & 1 == 1,
        is_complete: time & 2 == 0,
    };
    let arrivals: Vec<_> = times.into_iter().map(arrival).collect();
    let newest_complete =
        retention::newest_first(&arrivals).into_iter().find(|&place| arrivals[place].is_complete);
    for wire in policy.tenants.iter().flat_map(|tenant| tenant.retention.clone()) {
        let (rules, mut kept) = (retention::from_wire(&wire), Vec::new());
        assert_eq!(retention::to_wire(&rules), wire);
        retention::judge(&rules, &arrivals, now, |_| 0, |place, _| kept.push(place));
        assert!(arrivals.is_empty() || kept.contains(&0), "no rule may forget the latest");
        assert!(newest_complete.is_none_or(|place| kept.contains(&place)));
    }
    true
}

fn policies() -> Vec<Seed> {
    let times = [86_400_000i64, 86_000_000, 1000, 90_000_000].map(i64::to_le_bytes).concat();
    vec![vec![sample_policy().encode_to_vec(), times]]
}

fn stored_keys(pieces: &[&[u8]]) -> bool {
    fuzzing::stored_keys(pieces[0], piece(pieces, 1))
}

/// The owner signs each part, and stands in for each key that is empty.
fn header_parts(pieces: &[&[u8]]) -> bool {
    let Ok(mut body) = v1::KeyHeader::decode(pieces[0]) else { return false };
    let owner = signing_key(&TEMPLATE.owner);
    for mut owners in pieces[1..].iter().take(4).flat_map(|&piece| v1::Owners::decode(piece)) {
        for key in owners.keys.iter_mut().filter(|key| key.signing_key.is_empty()) {
            key.signing_key = owner.public().as_bytes().to_vec().into();
        }
        if let Some(previous) = body.owners.last().filter(|_| owners.previous.is_empty()) {
            owners.previous = Digest::of(&[&previous.body]).as_bytes().to_vec().into();
        }
        body.owners.push(Context::Owners.sign(owners.encode_to_vec(), &[owner]).unwrap());
    }
    let signed = Context::KeyHeader.sign(body.encode_to_vec(), &[owner]).unwrap();
    let Ok(header) = KeyHeader::verify(signed.encode_to_vec().into()) else { return false };
    assert!(*header.body() == body && header.owners().includes(&owner.public()));
    true
}

fn headers() -> Vec<Seed> {
    let body = v1::KeyHeader {
        serial: 2,
        hosts: ["backup.example", "10.0.0.1", "::1"].map(Into::into).into(),
        generations: vec![v1::KeyGeneration { exposures: vec![1] }],
        escrows: vec![v1::Escrow::default()],
        ..Default::default()
    };
    let owners = |escrow| {
        let key = v1::OwnerKey { escrow_key: vec![escrow; 32].into(), ..Default::default() };
        v1::Owners { keys: vec![key], ..Default::default() }.encode_to_vec()
    };
    vec![vec![body.encode_to_vec(), owners(1), owners(2)]]
}
