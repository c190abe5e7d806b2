//! Drives one session: feeds it the client's bytes, lends it threads, and sends what it says.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{BoxStream, FuturesUnordered},
};
use sealstore_proto::{
    internal::{Progress, Rpc, Step},
    v1::{ErrorCode, Tunnel},
};
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior},
};
use tonic::Status;

use crate::{budget::Slot, core, daemon::Shared, error::status};

/// While others wait, a transfer gives up its slot once its client has stalled for this long,
const STALL: Duration = Duration::from_secs(1);
/// or once it has had the slot for this long.
const TIME_SLICE: Duration = Duration::from_secs(60);

pub(crate) type Messages = BoxStream<'static, Result<Tunnel, Status>>;
pub(crate) type Output = mpsc::Sender<Result<Tunnel, Status>>;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Feed,
    Job,
    Park,
}

struct Driver<'a> {
    shared: &'a Shared,
    session: u64,
    needs_slot: bool,
    is_upkeep: bool,
    slot: Option<Slot<'a>>,
    is_yielding: bool,
    last_activity: Instant,
    steps: FuturesUnordered<BoxFuture<'a, (Purpose, core::Result<Progress>)>>,
    jobs: usize,
    /// Steps that ended before one with an earlier turn was seen to.
    early: BTreeMap<u64, (Purpose, Progress)>,
    /// The state after the last step, less the jobs started since.
    state: Progress,
    received: Option<Bytes>,
    is_feeding: bool,
    unsent: VecDeque<Bytes>,
}

/// Runs a session to its end.
pub(crate) async fn run(
    shared: &Shared,
    rpc: Rpc,
    input: Messages,
    output: &Output,
) -> Result<(), Status> {
    let session = shared.on_worker(move |core| core.begin(rpc)).await.map_err(status)?;
    let mut driver = Driver {
        shared,
        session,
        needs_slot: matches!(rpc, Rpc::Upload | Rpc::Download),
        is_upkeep: rpc == Rpc::Maintain,
        slot: None,
        is_yielding: false,
        last_activity: Instant::now(),
        steps: FuturesUnordered::new(),
        jobs: 0,
        early: BTreeMap::new(),
        state: Progress { wants_input: true, ..Default::default() },
        received: None,
        is_feeding: false,
        unsent: VecDeque::new(),
    };
    let ended = tokio::select! {
        ended = driver.drive(input, output) => ended,
        () = output.closed() => Ok(()),
        () = shared.stopping() => Err(Status::unavailable("the daemon is stopping")),
    };
    while driver.steps.next().await.is_some() {}
    shared.on_worker(move |core| core.end(session)).await.ok();
    ended
}

impl Driver<'_> {
    async fn drive(&mut self, input: Messages, output: &Output) -> Result<(), Status> {
        let (mut input, budget) = (input.fuse(), &self.shared.budget);
        let mut queueing = None;
        let mut ticks = tokio::time::interval(STALL / 2);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if self.slot.is_some() || !self.needs_slot {
                self.start_steps();
            }
            let has_work =
                self.received.is_some() || (self.state.runnable > 0 && self.unsent.is_empty());
            if has_work && self.needs_slot && self.slot.is_none() {
                queueing.get_or_insert_with(|| Box::pin(budget.slot()));
            }
            if self.steps.is_empty() && self.unsent.is_empty() {
                match self.state.failure {
                    Some(failure) => return Err(self.report(failure.code())),
                    None if input.is_done() && !has_work => return Ok(()),
                    None => {}
                }
            }
            let may_receive = self.state.wants_input && self.received.is_none() && !input.is_done();
            tokio::select! {
                Some((purpose, stepped)) = self.steps.next() => self.absorb(purpose, stepped.map_err(status)?),
                Ok(permit) = output.reserve(), if !self.unsent.is_empty() => {
                    permit.send(Ok(Tunnel { tls: self.unsent.pop_front().unwrap_or_default() }));
                }
                message = input.next(), if may_receive => {
                    self.received = message.transpose()?.map(|message| message.tls).filter(|bytes| !bytes.is_empty());
                }
                Some(slot) = OptionFuture::from(queueing.as_mut()) => (self.slot, queueing) = (Some(slot), None),
                _ = ticks.tick() => {
                    self.consider_yielding();
                    let is_unheard = !self.unsent.is_empty() && self.last_activity.elapsed() > TIME_SLICE;
                    // Only one run of upkeep goes on at a time, so a deaf client must not keep it.
                    if self.is_upkeep && is_unheard {
                        return Err(Status::unavailable("the client took no progress reports"));
                    }
                    continue;
                }
            }
            self.last_activity = Instant::now();
        }
    }

    fn start_steps(&mut self) {
        if self.is_yielding && self.steps.is_empty() && !self.state.holds_memory {
            (self.slot, self.is_yielding) = (None, false);
            return;
        }
        // An upload must finish what it holds before it yields, heard or not; a download just stops.
        let may_work =
            if self.is_yielding { self.state.holds_memory } else { self.unsent.is_empty() };
        while may_work && self.state.runnable > 0 && self.jobs < self.shared.threads {
            self.state.runnable -= 1;
            self.jobs += 1;
            self.start(Purpose::Job, Bytes::new());
        }
        if !self.is_yielding
            && self.state.wants_input
            && !self.is_feeding
            && let Some(input) = self.received.take()
        {
            self.is_feeding = true;
            self.start(Purpose::Feed, input);
        }
    }

    fn start(&mut self, purpose: Purpose, input: Bytes) {
        let (shared, park) = (self.shared, purpose == Purpose::Park);
        let step = Step { session: self.session, input, now: core::now(), park };
        let stepped = match self.is_upkeep && purpose == Purpose::Job {
            true => shared.throttled(move |core| core.step(step)).boxed(),
            false => shared.on_worker(move |core| core.step(step)).boxed(),
        };
        self.steps.push(stepped.map(move |stepped| (purpose, stepped)).boxed());
    }

    fn absorb(&mut self, purpose: Purpose, progress: Progress) {
        self.early.insert(progress.turn, (purpose, progress));
        while let Some((purpose, mut progress)) = self.early.remove(&(self.state.turn + 1)) {
            self.is_feeding &= purpose != Purpose::Feed;
            self.jobs -= usize::from(purpose == Purpose::Job);
            self.unsent.extend(progress.output.drain(..));
            self.state = progress;
        }
    }

    fn consider_yielding(&mut self) {
        let has_stalled = self.steps.is_empty() && self.last_activity.elapsed() >= STALL;
        let is_due = self
            .slot
            .as_ref()
            .is_some_and(|slot| has_stalled || slot.since.elapsed() >= TIME_SLICE);
        self.is_yielding |= is_due && self.shared.budget.is_contended();
        if self.is_yielding && self.state.holds_memory {
            self.start(Purpose::Park, Bytes::new());
        }
    }

    fn report(&self, code: ErrorCode) -> Status {
        if matches!(code, ErrorCode::Internal | ErrorCode::Damaged | ErrorCode::StaleCatalog) {
            tracing::warn!("a session failed with {}", code.as_str_name());
        }
        status(code)
    }
}
