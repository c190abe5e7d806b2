//! One session: the client's end of it, and the daemon's part in feeding it and lending it threads.

use std::{
    cell::RefCell,
    collections::VecDeque,
    io::{Read, Write},
    rc::Rc,
    sync::Arc,
};

use bytes::{Bytes, BytesMut};
use rustls::ClientConnection;
use sealstore_common::tunnel::MAX_TUNNEL_BYTES;
use sealstore_proto::{
    framing::{Deframer, frame},
    internal::{Begin, End, Progress, Rpc, Step, core_reply::Reply, core_request::Call},
    v1::{self, reply, request},
};

use super::identity::Identity;
use crate::{
    site::{
        daemon::Daemon,
        outcome::{Outcome, Stop},
    },
    world::{
        clock, dice,
        tally::Fault,
        tasks::{self, ensure, fail},
    },
};

/// How often a session is made to give its memory back, as when others wait for its slot.
const PARKING_CHANCE: f64 = 0.01;

pub(crate) struct Session<'a> {
    identity: &'a Identity,
    link: Rc<Link>,
    rpc: Rpc,
    tls: ClientConnection,
    unsent: BytesMut,
    replies: Deframer,
    _last_room: Option<Arc<()>>,
}

/// What the tasks that run the session's jobs share with it.
struct Link {
    daemon: Rc<Daemon>,
    id: u64,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// After the last step, less the jobs that were started since.
    progress: Progress,
    output: VecDeque<Bytes>,
    jobs: usize,
    stop: Option<Stop>,
}

impl<'a> Session<'a> {
    /// Shakes hands, and waits to be welcomed.
    pub(crate) fn open(daemon: &Rc<Daemon>, identity: &'a Identity, rpc: Rpc) -> Outcome<Self> {
        let tls = identity.connect(daemon.certificate());
        let tls = tls.unwrap_or_else(|error| fail!("cannot begin TLS: {error}"));
        let Reply::Session(id) =
            daemon.call(Call::Begin(Begin { rpc: rpc.into(), ..Default::default() }))?
        else {
            fail!("Begin gave no session")
        };
        let progress = Progress { wants_input: true, ..Default::default() };
        let state = RefCell::new(State { progress, ..Default::default() });
        let mut session = Self {
            identity,
            link: Rc::new(Link { daemon: daemon.clone(), id, state }),
            rpc,
            tls,
            unsent: BytesMut::new(),
            replies: Deframer::default(),
            _last_room: daemon.last_room().filter(|_| rpc == Rpc::Maintain),
        };
        // Signatures vary in length, so a handshake's flights go whole and are never cut by the seed.
        while session.tls.wants_write() {
            session.encrypt();
            session.link.step(session.unsent.split().freeze(), false);
            session.decrypt()?;
        }
        let witnesses = identity.witness.borrow().iter().cloned().collect();
        match session.call(request::Kind::Hello(v1::Hello { witnesses, ..Default::default() }))? {
            reply::Kind::Welcome(_) => Ok(session),
            other => fail!("Hello was answered by {other:?}"),
        }
    }

    /// Queues a request, which goes out while the client waits for a reply.
    pub(crate) fn send(&mut self, request: request::Kind) {
        let framed = frame(&v1::Request { kind: Some(request) });
        ensure!(self.tls.writer().write_all(&framed).is_ok(), "TLS takes no more");
        self.encrypt();
    }

    pub(crate) fn call(&mut self, request: request::Kind) -> Outcome<reply::Kind> {
        self.send(request);
        self.receive()
    }

    pub(crate) fn receive(&mut self) -> Outcome<reply::Kind> {
        loop {
            self.decrypt()?;
            match self.replies.pop() {
                Ok(None) => self.advance()?,
                Ok(Some(v1::Reply { kind: Some(reply::Kind::Failure(failure)), .. })) => {
                    return Err(Stop::Refused(failure.code()));
                }
                Ok(Some(v1::Reply { kind: Some(kind), witness })) => {
                    if !witness.is_empty() {
                        self.identity.witness.replace(Some(witness));
                    }
                    return Ok(kind);
                }
                Ok(Some(_)) | Err(_) => fail!("the core sent a malformed reply"),
            }
        }
    }

    /// Does one of the things that the daemon could do next for this session.
    fn advance(&mut self) -> Outcome<()> {
        tasks::pause();
        if self.link.daemon.process.suffers(Fault::Disconnect, self.rpc.as_str_name()) {
            return Err(Stop::Abandoned);
        }
        let state = self.link.state.borrow();
        if !state.output.is_empty() || state.stop.is_some() {
            return Ok(());
        }
        let Progress { runnable, wants_input, holds_memory, failure, turn, .. } = state.progress;
        let jobs = state.jobs;
        drop(state);
        let can_work = runnable > 0 && jobs < self.link.daemon.threads();
        let can_feed = wants_input && !self.unsent.is_empty();
        if let Some(failure) = failure {
            return Err(Stop::Refused(failure.code()));
        } else if holds_memory
            && (jobs == 0 || self.rpc == Rpc::Upload)
            && dice::chance(PARKING_CHANCE)
        {
            self.link.step(Bytes::new(), true);
        } else if can_feed && (!can_work || dice::chance(0.5)) {
            let most = dice::one_of([3000, 20_000, MAX_TUNNEL_BYTES, MAX_TUNNEL_BYTES]);
            self.link.step(self.unsent.split_to(most.min(self.unsent.len())).freeze(), false);
        } else if can_work {
            self.start_job();
        } else {
            ensure!(jobs > 0, "no progress: the session owes a reply, and has no job to run");
            let link = self.link.clone();
            tasks::wait_until(move || {
                let state = link.state.borrow();
                state.progress.turn != turn || state.stop.is_some()
            });
        }
        Ok(())
    }

    fn start_job(&self) {
        let (link, mut state) = (self.link.clone(), self.link.state.borrow_mut());
        state.progress.runnable -= 1;
        state.jobs += 1;
        tasks::spawn(tasks::current(), move || {
            link.step(Bytes::new(), false);
            link.state.borrow_mut().jobs -= 1;
        });
    }

    fn encrypt(&mut self) {
        let mut records = bytes::BufMut::writer(&mut self.unsent);
        while self.tls.wants_write() && self.tls.write_tls(&mut records).is_ok() {}
    }

    /// Takes in what the core has sent. A reply that left before the daemon died still counts.
    fn decrypt(&mut self) -> Outcome<()> {
        let mut state = self.link.state.borrow_mut();
        while let Some(records) = state.output.pop_front() {
            let mut records = &records[..];
            while !records.is_empty() {
                ensure!(self.tls.read_tls(&mut records).is_ok(), "TLS takes no more");
                let read = self.tls.process_new_packets();
                let read = read.unwrap_or_else(|error| fail!("the core broke TLS: {error}"));
                let mut plaintext = vec![0; read.plaintext_bytes_to_read()];
                let is_framed = self.tls.reader().read_exact(&mut plaintext).is_ok()
                    && self.replies.push(&plaintext).is_ok();
                ensure!(is_framed, "the core sent a malformed reply");
            }
        }
        state.stop.filter(|_| !self.replies.has_message()).map_or(Ok(()), Err)
    }
}

impl Link {
    fn step(&self, input: Bytes, park: bool) {
        let input = Vec::from_iter((!input.is_empty()).then_some(input));
        let step = Step { session: self.id, input, now: clock::now(), park };
        let reply = self.daemon.call(Call::Step(step));
        let mut state = self.state.borrow_mut();
        match reply {
            // A step takes its turn last of all, so on one thread they end in order.
            Ok(Reply::Progress(mut progress)) if progress.turn > state.progress.turn => {
                state.output.extend(progress.output.drain(..));
                state.progress = progress;
            }
            Ok(_) => fail!("a step was answered out of turn"),
            Err(stop) => state.stop = Some(stop),
        }
    }
}

impl Drop for Session<'_> {
    /// Like the daemon, it lets the jobs that are under way end first.
    fn drop(&mut self) {
        let link = self.link.clone();
        tasks::wait_until(move || link.state.borrow().jobs == 0);
        self.link.daemon.call(Call::End(End { session: self.link.id })).ok();
    }
}
