//! The real core on the real store, in the place of `sealstore-server`, which needs threads.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    sync::Arc,
};

use bytes::Bytes;
use prost::Message;
use sealstore_containers::Store;
use sealstore_proto::{
    internal::{Attest, Close, CoreReply, Open, core_reply::Reply, core_request::Call},
    v1::{Claims, ErrorCode, StoreState},
};
use sealstore_trusted::Core;

use super::{
    outcome::{Outcome, Stop},
    platform::SimulatedPlatform,
    process::Process,
};
use crate::world::tasks::{self, fail};

pub(crate) struct Daemon {
    pub(crate) process: Arc<Process>,
    core: Core,
    store: Arc<Store>,
    threads: usize,
    certificate: OnceCell<Bytes>,
    /// The calls that are under way, and the sessions that are open.
    users: Cell<usize>,
    is_stopping: Cell<bool>,
}

impl Daemon {
    /// Starts a core on a store that `process` has opened. A session may run `threads` jobs at once.
    pub(crate) fn start(
        process: Arc<Process>,
        store: Store,
        open: Open,
        threads: usize,
    ) -> Outcome<Rc<Self>> {
        let open = Open { settles_log: store.is_log_unsettled(), ..open };
        let store = Arc::new(store);
        let core = Core::new(Box::new(SimulatedPlatform::new(store.clone(), process.clone())));
        let (certificate, users, is_stopping) = Default::default();
        let daemon = Self { process, core, store, threads, certificate, users, is_stopping };
        let Reply::HostView(view) = daemon.call(Call::Open(open))? else {
            fail!("Open gave no view")
        };
        if view.state() == StoreState::Locked {
            return Err(Stop::Refused(ErrorCode::Locked));
        }
        let certificate = daemon.attest()?.certificate;
        daemon.certificate.get_or_init(|| certificate);
        Ok(Rc::new(daemon))
    }

    pub(crate) fn is_serving(&self) -> bool {
        self.process.is_alive() && !self.is_stopping.get()
    }

    pub(crate) fn threads(&self) -> usize {
        self.threads
    }

    pub(crate) fn certificate(&self) -> &[u8] {
        self.certificate.get().map_or(&[], |certificate| certificate)
    }

    /// Makes an ECall. A daemon that is stopping only ends sessions.
    pub(crate) fn call(&self, call: Call) -> Outcome<Reply> {
        let is_end = matches!(call, Call::End(_));
        if !self.process.is_alive() || (self.is_stopping.get() && !is_end) {
            return Err(Stop::Lost);
        }
        self.users.update(|users| users + 1);
        let reply = self.call_core(call);
        let has_begun = matches!(reply, Ok(Reply::Session(_)));
        self.users.update(|users| users + usize::from(has_begun) - usize::from(is_end) - 1);
        reply
    }

    pub(crate) fn attest(&self) -> Outcome<Claims> {
        let attest = Attest { nonce: vec![0; 32].into(), ..Default::default() };
        let Reply::Attested(attested) = self.call(Call::Attest(attest))? else {
            fail!("Attest gave no claims")
        };
        Ok(Claims::decode(attested.claims).unwrap_or_else(|_| fail!("the claims are malformed")))
    }

    /// Calls the store as the daemon's own threads do, unless the daemon is gone by then.
    pub(crate) fn on_store<T>(&self, call: impl FnOnce(&Store) -> T) -> Outcome<T> {
        self.process.wait_for_turn();
        let result = self.is_serving().then(|| call(&self.store));
        result.filter(|_| self.process.is_alive()).ok_or(Stop::Lost)
    }

    /// While upkeep holds this, its log entries may use the last room on a full disk.
    pub(crate) fn last_room(&self) -> Option<Arc<()>> {
        self.store.last_room().upgrade()
    }

    /// Ends the sessions, writes the caches out and exits.
    pub(crate) fn stop(self: &Rc<Self>) -> Outcome<()> {
        self.is_stopping.set(true);
        let daemon = self.clone();
        tasks::wait_until(move || daemon.users.get() == 0 || !daemon.process.is_alive());
        // As in the real daemon, a failure of either only leaves the caches behind.
        self.call_core(Call::Close(Close {})).ok();
        self.process.wait_for_turn();
        self.store.close().ok();
        let was_alive = self.process.is_alive();
        self.process.end();
        was_alive.then_some(()).ok_or(Stop::Lost)
    }

    fn call_core(&self, call: Call) -> Outcome<Reply> {
        tasks::count_step();
        let reply = self.core.call(call.into());
        match CoreReply::decode(reply).ok().and_then(|reply| reply.reply) {
            _ if !self.process.is_alive() => Err(Stop::Lost),
            Some(Reply::Failure(failure)) => Err(Stop::Refused(failure.code())),
            Some(reply) => Ok(reply),
            None => fail!("the core's reply is malformed"),
        }
    }
}
