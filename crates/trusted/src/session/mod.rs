//! Sessions: a TLS channel, and the work that its requests ask for, cut into jobs.
//!
//! A session has no thread. The host lends one for a job at a time, so an idle session costs none.

pub(crate) mod caller;
pub(crate) mod download;
pub(crate) mod forget;
pub(crate) mod list;
pub(crate) mod maintain;
pub(crate) mod manage;
pub(crate) mod upload;
pub(crate) mod volumes;
pub(crate) mod work;

use alloc::{boxed::Box, sync::Arc, vec::Vec};
use core::{cell::RefCell, mem};

use bytes::Bytes;
use sealstore_boundary::Channel;
use sealstore_format::{ErrorCode, Result, require};
use sealstore_keys::KeySession;
use sealstore_log::History;
use sealstore_proto::{
    internal::{AuditEvent, ObjectKind, Progress, Rpc, Step},
    limits::{MAX_MESSAGE_BYTES, MAX_STEP_BYTES, MAX_WITNESSES},
    v1::{self, reply, request},
};
use spin::Mutex;

use self::{
    caller::{Caller, Peer},
    download::Download,
    list::List,
    maintain::Maintain,
    manage::Manage,
    upload::Upload,
    work::Work,
};
use crate::instance::Instance;

/// A session of any kind.
pub(crate) trait Session: Send + Sync {
    fn step(&self, instance: &Instance, step: Step) -> Progress;
    fn end(&self, instance: &Instance);
}

pub(crate) fn begin(instance: &Instance, rpc: Rpc) -> Result<Arc<dyn Session>> {
    fn with<W: Work>(mut channel: Channel) -> Arc<dyn Session> {
        channel.limit_requests(W::MAX_REQUEST_BYTES);
        let (work, phase) = (W::default(), Phase::Unknown);
        Arc::new(Mutex::new(State { channel, phase, work, turn: 0, failure: None }))
    }
    let channel = || Channel::new(instance.tls.clone());
    Ok(match rpc {
        Rpc::Upload => with::<Upload>(channel()?),
        Rpc::Download => with::<Download>(channel()?),
        Rpc::List => with::<List>(channel()?),
        Rpc::Manage => with::<Manage>(channel()?),
        Rpc::Maintain => with::<Maintain>(channel()?),
        Rpc::Keys => Arc::new(Mutex::new(KeySession::new(instance.tls.clone())?)),
        Rpc::Unspecified => return Err(ErrorCode::BadRequest),
    })
}

enum Phase {
    Unknown,
    Greeted(Box<Peer>),
    Admitting,
    Admitted(Arc<Peer>),
}

struct State<W> {
    channel: Channel,
    phase: Phase,
    work: W,
    turn: u64,
    failure: Option<ErrorCode>,
}

enum Job<W: Work> {
    Admit(Box<Peer>),
    Work(Arc<Peer>, W::Job),
}

enum Done<W: Work> {
    Admitted(Arc<Peer>, Box<v1::Welcome>, Box<W>),
    Work(W::Done),
}

impl<W: Work> Session for Mutex<State<W>> {
    fn step(&self, instance: &Instance, step: Step) -> Progress {
        let mut state = instance.host.wait_for(self);
        let (mut outcome, events) = (Ok(()), RefCell::default());
        if !step.input.is_empty() {
            outcome = state.receive(step.input);
        } else if step.park {
            state.work.park();
        } else if let Some(job) = state.take_job() {
            drop(state);
            let done = job.run(instance, step.now, &events);
            state = instance.host.wait_for(self);
            outcome = done.and_then(|done| state.finish(instance, done));
        }
        if let Err(code) = outcome.and_then(|()| state.accept_requests()) {
            state.fail(code);
        }
        state.progress(events.into_inner())
    }

    fn end(&self, instance: &Instance) {
        let mut state = instance.host.wait_for(self);
        state.failure.get_or_insert(ErrorCode::Restarted);
        let garbage = mem::take(&mut state.work).into_garbage();
        drop(state);
        if !garbage.is_empty() {
            instance.host.remove(ObjectKind::Container, garbage).ok();
        }
    }
}

impl<W: Work> Job<W> {
    fn run(
        self,
        instance: &Instance,
        now: i64,
        events: &RefCell<Vec<AuditEvent>>,
    ) -> Result<Done<W>> {
        let repairs_log = W::REPAIRS_LOG;
        match self {
            Self::Work(peer, job) => {
                let caller = Caller { instance, now, peer: &peer, events, repairs_log };
                W::run(job, &caller).map(Done::Work)
            }
            Self::Admit(mut peer) => {
                let may_sign =
                    instance.key_manager.store().is_ok_and(|it| it.log.is_client_encrypted());
                peer.signing = match peer.signing {
                    Some((nonce, _)) if may_sign => Some((nonce, instance.host.random()?)),
                    _ => None,
                };
                if let Ok(store) = instance.key_manager.store() {
                    if store.log.is_broken() {
                        // The writer beside this core may have repaired it since.
                        store.log.catch_caches_up();
                        let is_owner = instance.key_manager.require_owner(&peer.key).is_ok();
                        let may_go_on = (repairs_log && is_owner) || !store.log.is_broken();
                        require(may_go_on, ErrorCode::LogDamaged)?;
                    }
                    peer.tenant = store.log.access(&peer.key, &peer.tenant_name)?.tenant;
                    store.log.catch_caches_up();
                }
                let caller = Caller { instance, now, peer: &peer, events, repairs_log };
                let is_in_doubt = !caller.check_witnesses()?;
                let work = Box::new(W::admit(&caller)?);
                let welcome = caller.welcome().into();
                Ok(Done::Admitted(Arc::new(Peer { is_in_doubt, ..*peer }), welcome, work))
            }
        }
    }
}

impl<W: Work> State<W> {
    fn receive(&mut self, input: Bytes) -> Result<()> {
        let is_wanted = self.failure.is_none() && !self.channel.has_request();
        require(is_wanted && input.len() <= MAX_STEP_BYTES, ErrorCode::BadRequest)?;
        self.channel.receive(input)
    }

    fn has_room(&self) -> bool {
        match self.phase {
            _ if self.failure.is_some() => false,
            Phase::Unknown => true,
            Phase::Greeted(_) | Phase::Admitting => false,
            Phase::Admitted(_) => self.work.has_room(),
        }
    }

    fn accept_requests(&mut self) -> Result<()> {
        while self.has_room()
            && let Some(request) = self.channel.next_request()?
        {
            match (&self.phase, request) {
                (Phase::Unknown, request::Kind::Hello(hello))
                    if hello.witnesses.len() <= MAX_WITNESSES =>
                {
                    let peer = Peer {
                        key: self.channel.peer_key()?,
                        tenant_name: hello.tenant,
                        tenant: None,
                        witnesses: hello.witnesses,
                        signing: hello.nonce.as_ref().try_into().ok().map(|it| (it, [0; 32])),
                        is_in_doubt: false,
                    };
                    self.phase = Phase::Greeted(peer.into());
                }
                (Phase::Admitted(_), request) => self.work.accept(request)?,
                _ => return Err(ErrorCode::BadRequest),
            }
        }
        Ok(())
    }

    fn take_job(&mut self) -> Option<Job<W>> {
        match &self.phase {
            _ if self.failure.is_some() => None,
            Phase::Admitted(peer) => Some(Job::Work(peer.clone(), self.work.take_job()?)),
            Phase::Greeted(_) => match mem::replace(&mut self.phase, Phase::Admitting) {
                Phase::Greeted(peer) => Some(Job::Admit(peer)),
                _ => None,
            },
            Phase::Unknown | Phase::Admitting => None,
        }
    }

    fn finish(&mut self, instance: &Instance, done: Done<W>) -> Result<()> {
        let replies = match done {
            Done::Work(done) => self.work.finish(done),
            Done::Admitted(peer, welcome, work) => {
                // A policy can be long.
                if instance.key_manager.require_owner(&peer.key).is_ok() {
                    self.channel.limit_requests(MAX_MESSAGE_BYTES);
                }
                (self.phase, self.work) = (Phase::Admitted(peer), *work);
                alloc::vec![reply::Kind::Welcome(*welcome)]
            }
        };
        for kind in replies.into_iter().filter(|_| self.failure.is_none()) {
            let is_witnessed = matches!(
                kind,
                reply::Kind::Welcome(_) | reply::Kind::Snapshot(_) | reply::Kind::Accepted(_)
            );
            let is_in_doubt = matches!(&self.phase, Phase::Admitted(peer) if peer.is_in_doubt);
            let store = instance.key_manager.store().ok().filter(|_| is_witnessed && !is_in_doubt);
            let witness =
                store.map(|store| History(&store.log).witness()).transpose()?.unwrap_or_default();
            self.channel.send(&v1::Reply { kind: Some(kind), witness })?;
        }
        Ok(())
    }

    fn fail(&mut self, code: ErrorCode) {
        if self.failure.is_none() {
            self.failure = Some(code);
            let kind = Some(reply::Kind::Failure(v1::Failure { code: code.into() }));
            // If the channel itself is what failed, the host's status is all that the client gets.
            self.channel.send(&v1::Reply { kind, witness: Bytes::new() }).ok();
        }
    }

    fn progress(&mut self, events: Vec<AuditEvent>) -> Progress {
        self.turn += 1;
        let runnable = match self.phase {
            _ if self.failure.is_some() => 0,
            Phase::Greeted(_) => 1,
            _ => self.work.runnable(),
        };
        Progress {
            turn: self.turn,
            output: self.channel.take_output(),
            runnable: runnable as u32,
            wants_input: self.has_room() && !self.channel.has_request(),
            holds_memory: self.work.holds_memory(),
            failure: self.failure.map(|code| v1::Failure { code: code.into() }),
            gate_version: 0,
            kept_bytes: (self.channel.kept_bytes() + self.work.kept_bytes()) as u32,
            events,
        }
    }
}

impl Session for Mutex<KeySession> {
    fn step(&self, instance: &Instance, step: Step) -> Progress {
        let answer =
            |client: &_, request| instance.key_service.answer(instance, client, request, step.now);
        instance.host.wait_for(self).step(step.input.clone(), answer)
    }

    fn end(&self, _: &Instance) {}
}
