//! The ECalls, typed. They block, so they belong on a worker thread.

use std::{
    num::NonZeroU64,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use prost::Message;
use sealstore_ecall::{Backend, BackendKind, CallError};
use sealstore_proto::{
    internal::{
        self, Attested, Counters, Progress, Rpc, Step, Tend, Tended, core_reply::Reply,
        core_request::Call,
    },
    v1::{ErrorCode, KeysReply, MaskedRequest, Upkeep, Warrant},
};
use tokio::sync::watch;

use crate::{
    audit::AuditLog,
    gate::{Front, Gate, Party},
};

pub(crate) type Result<T> = std::result::Result<T, ErrorCode>;

pub(crate) struct Core {
    pub(crate) backend: Arc<dyn Backend>,
    open: Call,
    front: Front,
    audit: Arc<AuditLog>,
    gate: watch::Sender<Gate>,
    /// Keeps an older gate from overwriting a newer one.
    refreshing: Mutex<()>,
    pub(crate) calls: AtomicU64,
    /// Upkeep holds this while it runs, which lets it use the last room on a full disk.
    pub(crate) last_room: Weak<()>,
}

impl Core {
    pub(crate) fn open(
        backend: Arc<dyn Backend>,
        open: Call,
        front: Front,
        audit: Arc<AuditLog>,
    ) -> Result<Self> {
        let gate = watch::Sender::new(read_gate(&*backend, open.clone(), &front, None)?);
        Ok(Self {
            backend,
            open,
            front,
            audit,
            gate,
            refreshing: Mutex::new(()),
            calls: AtomicU64::new(0),
            last_room: Weak::new(),
        })
    }

    pub(crate) fn kind(&self) -> BackendKind {
        self.backend.kind()
    }

    pub(crate) fn gate(&self) -> watch::Receiver<Gate> {
        self.gate.subscribe()
    }

    pub(crate) fn rate(&self, party: Party, rpc: Rpc) -> Option<NonZeroU64> {
        self.gate.borrow().rates.get(&(party, rpc)).copied()
    }

    pub(crate) fn attest(&self, nonce: Bytes, target: Bytes) -> Result<Attested> {
        let request = Call::Attest(internal::Attest { nonce, target });
        let Reply::Attested(attested) = self.call_reopening(request)? else {
            return Err(ErrorCode::Internal);
        };
        // A client that finds a new TLS key in the header dials again at once, and must be shown it.
        if attested.gate_version.is_some_and(|version| version != self.gate.borrow().version) {
            self.refresh_gate(Call::GetGate(internal::GetGate {}))?;
        }
        Ok(attested)
    }

    pub(crate) fn begin(&self, rpc: Rpc) -> Result<u64> {
        match self.call_reopening(Call::Begin(internal::Begin { rpc: rpc.into() }))? {
            Reply::Session(session) => Ok(session),
            _ => Err(ErrorCode::Internal),
        }
    }

    pub(crate) fn step(&self, step: Step) -> Result<Progress> {
        let Reply::Progress(progress) = self.call(Call::Step(step))? else {
            return Err(ErrorCode::Internal);
        };
        self.audit.write(&progress.events);
        // Before the owner hears of success, so that a new identity works at once.
        if progress.gate_version != self.gate.borrow().version {
            self.refresh_gate(Call::GetGate(internal::GetGate {}))?;
        }
        Ok(progress)
    }

    pub(crate) fn end(&self, session: u64) -> Result<()> {
        self.call(Call::End(internal::End { session })).map(drop)
    }

    pub(crate) fn close(&self) -> Result<()> {
        self.call(Call::Close(internal::Close {})).map(drop)
    }

    pub(crate) fn derive_masked(&self, request: MaskedRequest) -> Result<KeysReply> {
        let call = internal::DeriveMasked { request: Some(request), now: now() };
        match self.call_reopening(Call::DeriveMasked(call))? {
            Reply::Keys(reply) => Ok(reply),
            _ => Err(ErrorCode::Internal),
        }
    }

    pub(crate) fn precompute(&self) -> Result<()> {
        self.call(Call::Precompute(internal::Precompute {})).map(drop)
    }

    pub(crate) fn vouch(&self, vouch: internal::Vouch) -> Result<Warrant> {
        match self.call_reopening(Call::Vouch(vouch))? {
            Reply::Warrant(warrant) => Ok(warrant),
            _ => Err(ErrorCode::Internal),
        }
    }

    pub(crate) fn counters(&self) -> Result<Counters> {
        match self.call_reopening(Call::GetCounters(internal::GetCounters {}))? {
            Reply::Counters(counters) => Ok(counters),
            _ => Err(ErrorCode::Internal),
        }
    }

    /// Follows the writer's log, or takes the index a step on. Says whether that has further to go.
    pub(crate) fn follow(&self) -> Result<bool> {
        let Reply::Followed(followed) = self.call_reopening(Call::Follow(internal::Follow {}))?
        else {
            return Err(ErrorCode::Internal);
        };
        if followed.gate_version != self.gate.borrow().version {
            self.refresh_gate(Call::GetGate(internal::GetGate {}))?;
        }
        Ok(followed.is_behind)
    }

    /// Takes a step of scheduled upkeep, which `start` begins.
    pub(crate) fn tend(&self, start: Option<Upkeep>) -> Result<Tended> {
        self.step_upkeep(Call::Tend(Tend { start, now: now() }))
    }

    /// Takes a step of the repair of what is suspected.
    pub(crate) fn mend(&self) -> Result<Tended> {
        self.step_upkeep(Call::Mend(internal::Mend { now: now() }))
    }

    fn step_upkeep(&self, call: Call) -> Result<Tended> {
        let _last_room = self.last_room.upgrade();
        match self.call_reopening(call)? {
            Reply::Tended(tended) => {
                self.audit.write(&tended.events);
                Ok(tended)
            }
            _ => Err(ErrorCode::Internal),
        }
    }

    fn call(&self, request: Call) -> Result<Reply> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        call(&*self.backend, request)
    }

    /// For calls that belong to no session, and so outlive a lost enclave.
    fn call_reopening(&self, request: Call) -> Result<Reply> {
        match self.call(request.clone()) {
            Err(ErrorCode::Restarted) => {
                tracing::warn!("the trusted core was restarted; opening the store again");
                self.refresh_gate(self.open.clone())?;
                self.call(request)
            }
            reply => reply,
        }
    }

    fn refresh_gate(&self, request: Call) -> Result<()> {
        let _refreshing = self.refreshing.lock().unwrap_or_else(PoisonError::into_inner);
        let gate = read_gate(&*self.backend, request, &self.front, Some(&self.gate.borrow()))?;
        self.gate.send_replace(gate);
        Ok(())
    }
}

/// Seconds since 1970, which the core takes the host's word for.
pub(crate) fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs() as i64)
}

fn read_gate(
    backend: &dyn Backend,
    request: Call,
    front: &Front,
    earlier: Option<&Gate>,
) -> Result<Gate> {
    match call(backend, request)? {
        Reply::Gate(gate) => Gate::new(&gate, front, earlier).map_err(|_| ErrorCode::Internal),
        _ => Err(ErrorCode::Internal),
    }
}

fn call(backend: &dyn Backend, call: Call) -> Result<Reply> {
    let reply = backend.call(internal::CoreRequest { call: Some(call) }.encode_to_vec()).map_err(
        |error| {
            tracing::error!("{error}");
            if matches!(error, CallError::Lost | CallError::Restart(_)) {
                ErrorCode::Restarted
            } else {
                ErrorCode::Internal
            }
        },
    )?;
    match internal::CoreReply::decode(Bytes::from(reply)).ok().and_then(|reply| reply.reply) {
        Some(Reply::Failure(failure)) => Err(failure.code()),
        reply => reply.ok_or(ErrorCode::Internal),
    }
}
