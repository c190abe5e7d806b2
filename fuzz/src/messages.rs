//! What crosses the enclave's boundary, and the requests of the session that ends inside it.

mod completion;
pub mod encrypted;
mod requests;
mod session;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use prost::Message;
use sealstore_proto::{
    internal::{
        Attest, Begin, CoreRequest, End, GetCounters, GetHostView, HostFailure, HostReply, Rpc,
        Step, StepUpkeep, core_reply::Reply, core_request::Call, host_reply,
    },
    v1::{self, ErrorCode, reply, request::Kind, upkeep::Task},
};

use self::session::{client_hello, converse};
use crate::{
    Parser,
    host::{Host, Tap, call, call_with, encoded, open},
    input::{Seed, number, piece},
};

/// ECalls on a new core; a session's requests; OCalls; and a session during which the host gives
/// one other reply.
pub const PARSERS: &[Parser] = &[
    Parser { run: ecalls, seeds: sample_ecalls },
    Parser { run: session, seeds: requests::sessions },
    Parser { run: ocalls, seeds: sample_ocalls },
    Parser { run: host_reply, seeds: sample_host_replies },
];

/// A session's number is its place among those that were begun.
fn ecalls(pieces: &[&[u8]]) -> bool {
    Host::with(|host| {
        let (core, mut sessions, mut is_valid) = (host.core(None), Vec::new(), true);
        for &piece in pieces {
            let mut request = CoreRequest::decode(piece).ok();
            if let Some(Call::Step(Step { session, .. }) | Call::End(End { session })) =
                request.as_mut().and_then(|request| request.call.as_mut())
            {
                *session = sessions.get(*session as usize).copied().unwrap_or(*session);
            }
            match call_with(&core, request.map_or(piece.into(), |it| it.encode_to_vec())) {
                Reply::Session(session) => sessions.push(session),
                // That is also the answer to a step after the last.
                Reply::Failure(failure) => is_valid &= failure.code() == ErrorCode::UpkeepRunning,
                _ => {}
            }
        }
        is_valid
    })
}

fn sample_ecalls() -> Vec<Seed> {
    let step =
        |input: Vec<u8>| Call::Step(Step { input: vec![input.into()], ..Default::default() });
    let begin = Call::Begin(Begin { rpc: Rpc::Upload.into(), ..Default::default() });
    let attest = Call::Attest(Attest { nonce: vec![1; 32].into(), ..Default::default() });
    let mut all = vec![
        vec![attest, Call::GetHostView(GetHostView {}), Call::GetCounters(GetCounters::default())],
        vec![begin, step(client_hello()), step(Vec::new()), Call::End(End { session: 0 })],
    ];
    for task in requests::upkeep().into_iter().take(2) {
        let step_upkeep = |start| Call::StepUpkeep(StepUpkeep { start, now: requests::NOW });
        all.push([step_upkeep(Some(task))].into_iter().chain(vec![step_upkeep(None); 8]).collect());
    }
    all.into_iter().map(|calls| [open()].into_iter().chain(calls).map(encoded).collect()).collect()
}

/// No request may pass for damage or a bug, or leave a store that cannot be collected and checked.
fn session(pieces: &[&[u8]]) -> bool {
    Host::with(|host| {
        let outcome = converse(&host.opened_core(), pieces);
        assert_sound(&outcome);
        if host.is_changed() {
            let core = host.opened_core();
            let collect =
                v1::Collect { now: true, max_waste_percent: Some(0), gives_up_lost: false };
            for task in [Task::Collect(collect), Task::Check(v1::Check::default())] {
                let upkeep = Kind::Upkeep(v1::Upkeep { task: Some(task), ..Default::default() });
                assert_sound(&converse(&core, &requests::session(Rpc::Maintain, 0, [upkeep])));
            }
        }
        outcome.is_ok()
    })
}

fn assert_sound(outcome: &Result<Option<reply::Kind>, ErrorCode>) {
    assert!(!matches!(outcome, Err(ErrorCode::Internal | ErrorCode::Damaged)), "{outcome:?}");
    if let Ok(Some(reply::Kind::Report(v1::UpkeepReport { findings: Some(found), .. }))) = outcome {
        let harmed = [found.damaged_snapshots, found.damaged_objects, found.lost_chunks];
        assert!(harmed == [0; 3] && !found.index_was_damaged, "{found:?}");
    }
}

fn ocalls(pieces: &[&[u8]]) -> bool {
    Host::with(|host| {
        let reply = |request: &&[u8]| HostReply::decode(&host.serve(request)[..]).unwrap().reply;
        let replies: Vec<_> = pieces.iter().map(|request| reply(request).unwrap()).collect();
        !replies.contains(&host_reply::Reply::Failure(HostFailure::BadRequest.into()))
    })
}

/// The shortest and the longest OCall of each kind that the sample sessions make.
fn sample_ocalls() -> Vec<Seed> {
    let mut kinds = BTreeMap::<u8, Vec<Vec<u8>>>::new();
    for (request, _) in requests::sessions().iter().flat_map(recorded) {
        kinds.entry(request[0]).or_default().push(request);
    }
    let ends = |mut all: Vec<Vec<u8>>| {
        all.sort_by_key(Vec::len);
        vec![all[0].clone(), all.pop().unwrap()]
    };
    kinds.into_values().map(ends).collect()
}

/// The first piece counts OCalls from the opening on, and the second replaces that one's reply.
fn host_reply(pieces: &[&[u8]]) -> bool {
    let (left, other) = (AtomicU64::new(number(pieces[0])), piece(pieces, 1).to_vec());
    let tap = move |_: &[u8], reply: &mut Vec<u8>| {
        if left.fetch_sub(1, Ordering::SeqCst) == 0 {
            reply.clone_from(&other);
        }
    };
    tapped(Box::new(tap), pieces.get(2..).unwrap_or_default());
    HostReply::decode(piece(pieces, 1)).is_ok()
}

/// The last reply to each kind of OCall in each sample session, if it is short.
fn sample_host_replies() -> Vec<Seed> {
    let mut seeds = Vec::new();
    for session in requests::sessions().into_iter().take(2) {
        let calls = recorded(&session).into_iter().zip(0u8..=u8::MAX);
        let last = calls.map(|((request, reply), count)| (request[0], vec![vec![count], reply]));
        let short = BTreeMap::from_iter(last.filter(|(_, seed)| seed[1].len() < 2000));
        seeds.extend(short.into_values().map(|seed| [seed, session.clone()].concat()));
    }
    seeds
}

/// The OCalls of opening a core and holding `session`, with their replies.
fn recorded(session: &Seed) -> Vec<(Vec<u8>, Vec<u8>)> {
    let calls = Arc::new(Mutex::new(Vec::new()));
    let seen = calls.clone();
    let tap = move |request: &[u8], reply: &mut Vec<u8>| {
        seen.lock().unwrap().push((request.to_vec(), reply.clone()));
    };
    tapped(Box::new(tap), &session.iter().map(Vec::as_slice).collect::<Vec<_>>());
    std::mem::take(&mut calls.lock().unwrap())
}

fn tapped(tap: Tap, session: &[&[u8]]) {
    Host::with(|host| {
        let core = host.core(Some(tap));
        if matches!(call(&core, open()), Reply::HostView(_)) {
            converse(&core, session).ok();
        }
    });
}
