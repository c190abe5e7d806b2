//! The client's end of a session, and the host that carries it.

use std::{
    io::{Read, Write},
    sync::{Arc, LazyLock},
};

use prost::Message;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore,
    sign::{CertifiedKey, SingleCertAndKey},
};
use sealstore_authority::{KeyHeader, certificate};
use sealstore_client::fuzzing::{identity_key, signing_key};
use sealstore_common::tls;
use sealstore_proto::{
    framing::Deframer,
    internal::{Attest, Begin, End, Progress, Step, core_reply::Reply, core_request::Call},
    v1::{self, ErrorCode, reply},
};
use sealstore_trusted::Core;

use super::{completion::Known, requests::NOW};
use crate::{host::call, site::TEMPLATE};

/// A download of a long range need never end.
const MAX_JOBS: usize = 200;

// The flags that follow the RPC's number in the first piece.
pub(super) const AS_TENANT: u8 = 1;
pub(super) const PARKS: u8 = 2;
/// Requests do not wait for the jobs of earlier ones.
pub(super) const HURRIES: u8 = 4;
/// The pieces bring their own lengths.
pub(super) const UNFRAMED: u8 = 8;

struct Session<'a> {
    core: &'a Core,
    id: u64,
    tls: ClientConnection,
    progress: Progress,
    jobs: usize,
    replies: Deframer,
    known: Known,
    last: Option<reply::Kind>,
}

/// Holds a session in which each piece after the first is a request, and returns the last reply.
pub(super) fn converse(
    core: &Core,
    pieces: &[impl AsRef<[u8]>],
) -> Result<Option<reply::Kind>, ErrorCode> {
    let pieces: Vec<_> = pieces.iter().map(AsRef::as_ref).collect();
    let [&[rpc, flags, ..], ref requests @ ..] = pieces[..] else {
        return Err(ErrorCode::BadRequest);
    };
    let Reply::Session(id) =
        call(core, Call::Begin(Begin { rpc: rpc.into(), ..Default::default() }))
    else {
        return Err(ErrorCode::BadRequest);
    };
    let attest = Attest { nonce: vec![0; 32].into(), ..Default::default() };
    let Reply::Attested(attested) = call(core, Call::Attest(attest)) else { panic!("no claims") };
    let claims = v1::Claims::decode(attested.claims).unwrap();
    let mut session = Session {
        core,
        id,
        tls: connection(Some(&claims.certificate), flags & AS_TENANT != 0),
        progress: Progress::default(),
        jobs: 0,
        replies: Deframer::default(),
        known: Known::new(KeyHeader::verify(claims.key_header).ok()),
        last: None,
    };
    let outcome = session.hold(requests, flags);
    call(core, Call::End(End { session: id }));
    outcome.map(|()| session.last)
}

pub(super) fn client_hello() -> Vec<u8> {
    let mut records = Vec::new();
    connection(None, false).write_tls(&mut records).unwrap();
    records
}

fn connection(core: Option<&[u8]>, as_tenant: bool) -> ClientConnection {
    static CREDENTIALS: LazyLock<[Arc<CertifiedKey>; 2]> = LazyLock::new(|| {
        [signing_key(&TEMPLATE.owner), identity_key(&TEMPLATE.identity)]
            .map(|key| tls::client_credentials(key).unwrap())
    });
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(core.map(Into::into));
    let credentials = SingleCertAndKey::from(CREDENTIALS[usize::from(as_tenant)].clone());
    let config = ClientConfig::builder_with_provider(tls::provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .with_root_certificates(roots)
        .with_client_cert_resolver(Arc::new(credentials));
    let name = certificate::CORE_NAME.try_into().unwrap();
    let mut connection = ClientConnection::new(Arc::new(config), name).unwrap();
    connection.set_buffer_limit(None);
    connection
}

impl Session<'_> {
    fn hold(&mut self, requests: &[&[u8]], flags: u8) -> Result<(), ErrorCode> {
        while self.tls.wants_write() {
            self.send(&[])?;
        }
        for &request in requests {
            let whole = self.known.completed(self.core, request);
            let framed = [&(whole.len() as u32).to_be_bytes(), &whole[..]].concat();
            self.send(if flags & UNFRAMED != 0 { request } else { &framed })?;
            if flags & PARKS != 0 {
                self.step(Step { park: true, ..Default::default() })?;
            }
            self.run_jobs(|progress| flags & HURRIES != 0 && progress.wants_input)?;
        }
        self.run_jobs(|_| false)
    }

    fn send(&mut self, plaintext: &[u8]) -> Result<(), ErrorCode> {
        self.tls.writer().write_all(plaintext).unwrap();
        let mut records = Vec::new();
        while self.tls.wants_write() {
            self.tls.write_tls(&mut records).unwrap();
        }
        self.step(Step { input: vec![records.into()], ..Default::default() })
    }

    fn run_jobs(&mut self, is_enough: impl Fn(&Progress) -> bool) -> Result<(), ErrorCode> {
        while self.progress.runnable > 0 && !is_enough(&self.progress) && self.jobs < MAX_JOBS {
            self.jobs += 1;
            self.step(Step::default())?;
        }
        Ok(())
    }

    /// Whatever the core sends must be TLS, with replies in it.
    fn step(&mut self, step: Step) -> Result<(), ErrorCode> {
        let step = Call::Step(Step { session: self.id, now: NOW, ..step });
        let Reply::Progress(progress) = call(self.core, step) else { panic!("no progress") };
        let mut records = &progress.output.concat()[..];
        while !records.is_empty() {
            self.tls.read_tls(&mut records).unwrap();
            let state = self.tls.process_new_packets().unwrap();
            let mut plaintext = vec![0; state.plaintext_bytes_to_read()];
            self.tls.reader().read_exact(&mut plaintext).unwrap();
            self.replies.push(&plaintext).unwrap();
            while let Some(reply) = self.replies.pop::<v1::Reply>().unwrap() {
                self.known.learn(self.last.insert(reply.kind.unwrap()));
            }
        }
        self.progress = progress;
        self.progress.failure.map_or(Ok(()), |failure| Err(failure.code()))
    }
}
