//! Drives one session: feeds it the client's bytes, lends it threads, and sends what it says.

mod gauge;
mod inflow;
mod outflow;
mod yielding;

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{BoxStream, FuturesUnordered},
};
use sealstore_proto::{
    internal::{Progress, Rpc, Step},
    v1::Tunnel,
};
use tokio::{sync::mpsc, time::MissedTickBehavior};
use tonic::Status;

use self::{
    inflow::Inflow,
    outflow::Outflow,
    yielding::{Activity, Phase},
};
use crate::{budget::Slot, core, error::status, gate::Party, pool::Share, shared::Shared};

const TICK: Duration = Duration::from_millis(250);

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
    rpc: Rpc,
    party: Party,
    session: u64,
    slot: Option<Slot>,
    phase: Phase,
    /// Covers what the session keeps while it has no slot.
    leftovers: Share,
    activity: Activity,
    steps: FuturesUnordered<BoxFuture<'a, (Purpose, core::Result<Progress>)>>,
    jobs: usize,
    is_feeding: bool,
    /// Its tenant is ahead of its rate. The next tick looks again.
    is_paused: bool,
    /// Steps that ended before one with an earlier turn was seen to.
    early: BTreeMap<u64, (Purpose, Progress)>,
    /// The state after the last step, less the jobs started since.
    state: Progress,
    inflow: Inflow,
    outflow: Outflow,
}

/// Runs a session to its end.
pub(crate) async fn run(
    shared: &Shared,
    party: Party,
    rpc: Rpc,
    input: Messages,
    output: &Output,
) -> Result<(), Status> {
    let session = shared.on_worker_for(party, move |core| core.begin(rpc)).await.map_err(status)?;
    let mut driver = Driver {
        shared,
        rpc,
        party,
        session,
        slot: None,
        phase: Phase::Running,
        leftovers: shared.limits.leftovers.empty_share(party),
        activity: Activity::new(),
        steps: FuturesUnordered::new(),
        jobs: 0,
        is_feeding: false,
        is_paused: false,
        early: BTreeMap::new(),
        state: Progress { wants_input: true, ..Default::default() },
        inflow: match party.is_remote() {
            true => Inflow::metered(
                shared.limits.credit.empty_share(party),
                shared.limits.long_credit.empty_share(party),
            ),
            false => Inflow::default(),
        },
        outflow: Outflow::new(party.is_remote()),
    };
    let ended = tokio::select! {
        ended = driver.drive(input, output) => ended,
        () = output.closed() => Ok(()),
        () = shared.stopping() => Err(Status::unavailable("the daemon is stopping")),
    };
    while driver.steps.next().await.is_some() {}
    shared.on_worker_for(party, move |core| core.end(session)).await.ok();
    // The client may have left on hearing of the failure.
    driver.state.failure.map_or(ended, |failure| Err(status(failure.code())))
}

impl Driver<'_> {
    async fn drive(&mut self, input: Messages, output: &Output) -> Result<(), Status> {
        let (mut input, budget) = (input.fuse(), self.shared.limits.budget(self.rpc));
        let mut queueing = None;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.go_on_yielding();
            self.is_paused =
                self.phase == Phase::Running && self.shared.is_over_rate(self.party, self.rpc);
            if self.slot.is_some() && !self.is_paused {
                self.start_steps();
            }
            let may_borrow = self.slot.is_some() && self.phase == Phase::Running && !self.is_paused;
            self.outflow.grant(self.inflow.grant(may_borrow));
            let has_work = self.can_feed() || self.can_work();
            if has_work && self.is_paused {
                // It is not idle, but it has no use for a slot.
                self.activity.moved(0);
            } else if has_work && self.slot.is_none() {
                queueing.get_or_insert_with(|| Box::pin(budget.slot(self.party)));
            }
            if self.steps.is_empty() && !self.outflow.has_replies() {
                match self.state.failure {
                    Some(failure) => return Err(status(failure.code())),
                    None if input.is_done() && !has_work => return Ok(()),
                    None => {}
                }
            }
            tokio::select! {
                Some((purpose, stepped)) = self.steps.next() => self.absorb(purpose, stepped.map_err(status)?),
                Ok(permit) = output.reserve(), if self.outflow.has_message() => {
                    let message = self.outflow.next_message();
                    self.activity.moved(message.tls.len());
                    permit.send(Ok(message));
                }
                message = input.next(), if self.inflow.has_room() && !input.is_done() => {
                    let message = message.transpose()?.unwrap_or_default();
                    // A client that takes no replies is not kept alive by talking.
                    if !self.outflow.has_replies() {
                        self.activity.moved(message.tls.len());
                    }
                    self.inflow.push(message)?;
                }
                Some(slot) = OptionFuture::from(queueing.as_mut()) => {
                    (self.slot, queueing) = (Some(slot), None);
                    self.activity.worked();
                }
                _ = ticks.tick() => self.look_at_the_clock(queueing.is_some())?,
            }
        }
    }

    fn can_feed(&self) -> bool {
        self.state.wants_input && !self.inflow.is_empty() && !self.outflow.has_replies()
    }

    fn can_work(&self) -> bool {
        self.state.runnable > 0 && !self.outflow.has_replies()
    }

    fn start_steps(&mut self) {
        while self.state.runnable > 0 && self.jobs < self.shared.threads && self.may_work() {
            self.state.runnable -= 1;
            self.jobs += 1;
            self.start(Purpose::Job, Bytes::new());
        }
        if self.can_feed()
            && !self.is_feeding
            && let Some(input) = self.feed_bytes().and_then(|most| self.inflow.take(most))
        {
            self.is_feeding = true;
            self.start(Purpose::Feed, input);
        }
    }

    fn start(&mut self, purpose: Purpose, input: Bytes) {
        let (shared, party, park) = (self.shared, self.party, purpose == Purpose::Park);
        let step = Step { session: self.session, input, now: core::now(), park };
        let stepped = match self.rpc == Rpc::Maintain && purpose == Purpose::Job {
            true => shared.throttled_for(party, move |core| core.step(step)).boxed(),
            false => shared.on_worker_for(party, move |core| core.step(step)).boxed(),
        };
        self.steps.push(stepped.map(move |stepped| (purpose, stepped)).boxed());
    }

    fn absorb(&mut self, purpose: Purpose, progress: Progress) {
        self.early.insert(progress.turn, (purpose, progress));
        while let Some((purpose, mut progress)) = self.early.remove(&(self.state.turn + 1)) {
            self.is_feeding &= purpose != Purpose::Feed;
            if purpose == Purpose::Job {
                self.jobs -= 1;
                self.activity.worked();
            }
            progress.output.drain(..).for_each(|records| self.outflow.push(records));
            self.state = progress;
        }
    }
}
