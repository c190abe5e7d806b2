//! Drives one session. It passes the client's bytes to the core, runs the session's jobs on the
//! worker threads, and sends the core's replies back.

mod yielding;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, OptionFuture},
    stream::{BoxStream, FuturesUnordered},
};
use sealstore_authority::PublicKey;
use sealstore_proto::{
    internal::{Progress, Rpc, Step},
    v1::{BadRequestReason, Tunnel},
};
use tokio::{sync::mpsc, time::MissedTickBehavior};
use tonic::Status;

use self::yielding::{Activity, YieldPhase};
use super::{inflow::Inflow, outflow::Outflow, rates::RateLimiter, session_limits::SessionLimits};
use crate::{
    clock::unix_time,
    ecalls,
    error::{Failure, status},
    fairness::{Party, SessionSlot, Share},
    runner::CoreRunner,
    upkeep_throttle::UpkeepThrottle,
};

/// How often a session checks its timeouts, and whether it should yield its slot.
pub(super) const TICK: Duration = Duration::from_millis(250);

pub(crate) type Messages = BoxStream<'static, Result<Tunnel, Status>>;
type ReplySender = mpsc::Sender<Result<Tunnel, Status>>;

/// What a client asks for when it opens a session.
#[derive(Clone, Copy)]
pub(crate) struct SessionRequest {
    pub(crate) rpc: Rpc,
    /// With this the session has no inner TLS, and the core believes that its client has this key.
    pub(crate) plain_client: Option<PublicKey>,
    pub(crate) takes_long_messages: bool,
    /// The daemon has opened it for a call of `Backups`, whose bytes count against the rates instead.
    pub(crate) is_vouched: bool,
}

/// What one `Step` ECall does.
#[derive(Clone, Copy, PartialEq)]
enum StepKind {
    /// Gives the core bytes from the client.
    Feed,
    /// Runs one of the session's waiting jobs.
    Job,
    /// Asks the core to release the session's memory, so that its slot can be given up.
    Park,
}

pub(super) struct SessionDriver<'a> {
    core: &'a CoreRunner,
    throttle: &'a UpkeepThrottle,
    limits: &'a SessionLimits,
    rates: &'a RateLimiter,
    rpc: Rpc,
    party: Party,
    session: u64,
    begun: Instant,
    /// How the session ends, if it has failed because the store's bucket is away or taken over.
    bucket_failure: Option<Status>,
    slot: Option<SessionSlot>,
    phase: YieldPhase,
    /// Accounts for the memory that the session keeps while it has no slot.
    leftovers: Share,
    activity: Activity,
    steps: FuturesUnordered<BoxFuture<'a, (StepKind, ecalls::Result<Progress>)>>,
    jobs: usize,
    is_feeding: bool,
    /// The tenant is over its rate limit, so no step starts until a later tick finds otherwise.
    is_paused: bool,
    /// The core numbers its replies, but threads return them in any order. These wait here until
    /// all earlier ones have been handled, so that their bytes leave in order.
    out_of_order: BTreeMap<u64, (StepKind, Progress)>,
    /// The session's state after the last step, less the jobs that have been started since.
    state: Progress,
    inflow: Inflow,
    outflow: Outflow,
}

impl<'a> SessionDriver<'a> {
    /// Has the core create a session.
    pub(super) async fn begin(
        core: &'a CoreRunner,
        throttle: &'a UpkeepThrottle,
        limits: &'a SessionLimits,
        rates: &'a RateLimiter,
        party: Party,
        request: SessionRequest,
    ) -> Result<Self, Failure> {
        let SessionRequest { rpc, plain_client, takes_long_messages, is_vouched } = request;
        // The core takes more kinds of plain session, but no client may ask for those.
        if plain_client.is_some() && !is_vouched && !matches!(rpc, Rpc::Upload | Rpc::Download) {
            return Err(BadRequestReason::NeedsInnerTls.into());
        }
        let begun = Instant::now();
        let session = core.run(party, move |core| core.begin(rpc, plain_client)).await?;
        Ok(Self {
            core,
            throttle,
            limits,
            rates,
            rpc,
            party,
            session,
            begun,
            bucket_failure: None,
            slot: None,
            phase: YieldPhase::Running,
            leftovers: limits.leftovers.empty_share(party),
            activity: Activity::new(),
            steps: FuturesUnordered::new(),
            jobs: 0,
            is_feeding: false,
            is_paused: false,
            out_of_order: BTreeMap::new(),
            state: Progress {
                wants_input: true,
                if_closed: BadRequestReason::NoHello.into(),
                ..Default::default()
            },
            inflow: match party.is_remote() {
                true => Inflow::metered(
                    limits.credit.empty_share(party),
                    limits.long_credit.empty_share(party),
                ),
                false => Inflow::default(),
            },
            outflow: match party.is_remote() {
                true => Outflow::remote(
                    takes_long_messages.then(|| limits.long_messages.empty_share(party)),
                ),
                false => Outflow::default(),
            },
        })
    }

    /// Runs the session to its end, and has the core forget it.
    pub(super) async fn run(mut self, input: Messages, output: &ReplySender) -> Result<(), Status> {
        let (core, session) = (self.core, self.session);
        let ended = tokio::select! {
            ended = self.drive(input, output) => ended,
            () = output.closed() => Ok(()),
            () = core.shutdown().stopping() => Err(Status::unavailable("the daemon is stopping")),
        };
        while self.steps.next().await.is_some() {}
        core.run(self.party, move |core| core.end(session)).await.ok();
        // A client that hears of a failure may hang up first, which must not hide that failure.
        self.bucket_failure.or(self.state.failure.map(status)).map_or(ended, Err)
    }

    async fn drive(&mut self, input: Messages, output: &ReplySender) -> Result<(), Status> {
        let (mut input, slots) = (input.fuse(), self.limits.slots(self.rpc));
        let mut queueing = None;
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.continue_yielding();
            self.is_paused =
                self.phase == YieldPhase::Running && self.rates.is_over_rate(self.party, self.rpc);
            if self.slot.is_some() && !self.is_paused {
                self.start_steps();
            }
            let may_borrow =
                self.slot.is_some() && self.phase == YieldPhase::Running && !self.is_paused;
            self.outflow.grant(self.inflow.grant(may_borrow));
            let has_work = self.can_feed() || self.can_work();
            if has_work && self.is_paused {
                // A paused session must not time out as idle. It makes no progress, so it yields
                // its slot if anyone waits.
                self.activity.moved(0);
            } else if has_work && self.slot.is_none() {
                queueing.get_or_insert_with(|| Box::pin(slots.slot(self.party)));
            }
            if self.steps.is_empty() && !self.outflow.has_replies() {
                match self.state.failure {
                    Some(failure) => return Err(status(failure)),
                    None if input.is_done() && !has_work => return self.end_of_input(),
                    None => {}
                }
            }
            tokio::select! {
                Some((kind, stepped)) = self.steps.next() => self.finish_step(kind, stepped.map_err(status)?),
                Ok(permit) = output.reserve(), if self.outflow.has_message() => {
                    let message = self.outflow.next_message();
                    self.activity.moved(message.tls.len());
                    permit.send(Ok(message));
                }
                message = input.next(), if self.inflow.has_room() && !input.is_done() => {
                    let message = message.transpose()?.unwrap_or_default();
                    // Sending does not count as activity while replies wait, or a client that never
                    // reads could stay forever.
                    if !self.outflow.has_replies() {
                        self.activity.moved(message.tls.len());
                    }
                    self.inflow.push(message)?;
                }
                Some(slot) = OptionFuture::from(queueing.as_mut()) => {
                    (self.slot, queueing) = (Some(slot), None);
                    self.activity.worked();
                }
                _ = ticks.tick() => self.check_timeouts(queueing.is_some())?,
            }
        }
    }

    /// A client may close its stream only between two requests, and after its Hello.
    fn end_of_input(&self) -> Result<(), Status> {
        match self.state.if_closed() {
            BadRequestReason::Unspecified => Ok(()),
            reason => Err(status(reason)),
        }
    }

    fn can_feed(&self) -> bool {
        self.state.wants_input && !self.inflow.is_empty() && !self.outflow.has_replies()
    }

    fn can_work(&self) -> bool {
        self.state.runnable > 0 && !self.outflow.has_replies()
    }

    fn start_steps(&mut self) {
        while self.state.runnable > 0 && self.jobs < self.limits.parallel_jobs && self.may_work() {
            self.state.runnable -= 1;
            self.jobs += 1;
            self.start(StepKind::Job, Vec::new());
        }
        if self.can_feed()
            && !self.is_feeding
            && let Some(most) = self.feed_bytes()
        {
            let input = self.inflow.take(most);
            self.is_feeding = true;
            self.start(StepKind::Feed, input);
        }
    }

    fn start(&mut self, kind: StepKind, input: Vec<Bytes>) {
        let (party, park) = (self.party, kind == StepKind::Park);
        let step = Step { session: self.session, input, now: unix_time(), park };
        let stepped = match self.rpc == Rpc::Maintain && kind == StepKind::Job {
            true => self.throttle.run(party, move |core| core.step(step)).boxed(),
            false => self.core.run(party, move |core| core.step(step)).boxed(),
        };
        self.steps.push(stepped.map(move |stepped| (kind, stepped)).boxed());
    }

    fn finish_step(&mut self, kind: StepKind, progress: Progress) {
        self.out_of_order.insert(progress.turn, (kind, progress));
        while let Some((kind, mut progress)) = self.out_of_order.remove(&(self.state.turn + 1)) {
            self.is_feeding &= kind != StepKind::Feed;
            if kind == StepKind::Job {
                self.jobs -= 1;
                self.activity.worked();
            }
            if let Some(failure) = progress.failure.filter(|_| self.state.failure.is_none()) {
                let bucket = self.core.ecalls().bucket();
                self.bucket_failure = bucket
                    .and_then(|it| it.status(Failure::from(failure).code, self.begun, self.party));
            }
            // A client stops at the core's own report of the failure, which says less than the
            // status. To the client, leaving it out is like a connection that breaks.
            if self.bucket_failure.is_some() {
                progress.output.clear();
            }
            progress.output.drain(..).for_each(|records| self.outflow.push(records));
            self.state = progress;
        }
    }
}
