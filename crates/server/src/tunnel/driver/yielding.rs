//! When and how a session gives up its slot for others, and when its client times out.

use std::time::Duration;

use sealstore_proto::{internal::Rpc, limits::MAX_STEP_BYTES};
use tokio::time::Instant;
use tonic::Status;

use super::{SessionDriver, StepKind};
use crate::fairness::Waiters;

/// While others wait, a session yields its slot once its client has stalled for this long.
const STALL_TIME: Duration = Duration::from_secs(1);
/// While others wait, a session also yields once it has had its slot for this long.
const TIME_SLICE: Duration = Duration::from_secs(60);
/// A client that moves less than this still counts as stalled, so a trickle cannot keep a slot.
const TRICKLE_BYTES: usize = 16 << 10;
/// How long a yielding session tries to empty its buffers before it asks for room to keep them.
const DRAIN_TIME: Duration = Duration::from_secs(4);
/// If there is no such room, the session is dropped once it has been yielding for this long.
const YIELD_TIMEOUT: Duration = Duration::from_secs(30);
/// It is dropped sooner if its client has been stalled for this long.
const STALLED_YIELD_TIMEOUT: Duration = Duration::from_secs(5);
/// The bytes that any session may keep without a slot, and without asking for room.
const SMALL_BYTES: usize = 96 << 10;
/// This much, plus one partial TLS record, is still within [`SMALL_BYTES`].
const SMALL_FEED_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum YieldPhase {
    Running,
    /// The session finishes the request that is half received, and sends the replies that are
    /// ready.
    Draining(Instant),
    /// The core writes out or drops what it holds for the session.
    Parking,
}

/// When the client was last heard from, and when the session last made real progress.
pub(super) struct Activity {
    last_heard: Instant,
    last_progress: Instant,
    bytes_since_progress: usize,
}

impl Activity {
    pub(super) fn new() -> Self {
        Self { last_heard: Instant::now(), last_progress: Instant::now(), bytes_since_progress: 0 }
    }

    pub(super) fn worked(&mut self) {
        *self = Self::new();
    }

    pub(super) fn moved(&mut self, bytes: usize) {
        self.last_heard = Instant::now();
        self.bytes_since_progress += bytes;
        if self.bytes_since_progress >= TRICKLE_BYTES {
            self.worked();
        }
    }
}

impl SessionDriver<'_> {
    pub(super) fn may_work(&self) -> bool {
        match self.phase {
            YieldPhase::Running => self.can_work(),
            // An upload's jobs empty its buffers, while the jobs of other sessions would fill them.
            YieldPhase::Draining(_) => self.can_work() && self.rpc == Rpc::Upload,
            // An upload must write out what it holds, even if its client reads no replies. Other
            // sessions can simply drop what they hold.
            YieldPhase::Parking => self.state.holds_memory && self.rpc == Rpc::Upload,
        }
    }

    /// How much the core may be fed now.
    pub(super) fn feed_bytes(&self) -> Option<usize> {
        match self.phase {
            YieldPhase::Running => Some(MAX_STEP_BYTES),
            YieldPhase::Draining(_) if self.inflow.is_backed_up() => Some(MAX_STEP_BYTES),
            // With no job left, the core can only be keeping part of a request. Small feeds
            // complete that request without starting much of the next one.
            YieldPhase::Draining(_) if self.jobs == 0 && self.kept_bytes() > SMALL_BYTES => {
                Some(SMALL_FEED_BYTES)
            }
            YieldPhase::Draining(_) | YieldPhase::Parking => None,
        }
    }

    pub(super) fn continue_yielding(&mut self) {
        if self.kept_bytes() <= SMALL_BYTES {
            self.leftovers.resize(0);
            let is_drained = self.is_settled() && !self.inflow.is_backed_up();
            if matches!(self.phase, YieldPhase::Draining(_)) && is_drained {
                self.park();
            }
        }
        if self.phase == YieldPhase::Parking && self.steps.is_empty() {
            if !self.state.holds_memory || self.state.failure.is_some() {
                (self.slot, self.phase) = (None, YieldPhase::Running);
            } else if self.state.runnable == 0 {
                self.start(StepKind::Park, Vec::new());
            }
        }
    }

    pub(super) fn check_timeouts(&mut self, is_queueing: bool) -> Result<(), Status> {
        // Time that the daemon takes is not held against the client.
        if is_queueing || !self.steps.is_empty() {
            self.activity.worked();
        }
        let (limits, stalled) = (self.limits, self.activity.last_progress.elapsed());
        // Only one upkeep run can go on at a time, so a client that does not read must not block
        // the others for long.
        let idle_limit = match self.rpc == Rpc::Maintain && self.outflow.has_replies() {
            true => Some(limits.idle_timeout.min(TIME_SLICE)),
            false => self.party.is_remote().then_some(limits.idle_timeout),
        };
        let is_idle = idle_limit.is_some_and(|limit| self.activity.last_heard.elapsed() > limit);
        if is_idle {
            return Err(Status::deadline_exceeded("the client was idle for too long"));
        }

        let (kept, is_settled) = (self.kept_bytes(), self.is_settled());
        let Some(slot) = &mut self.slot else { return Ok(()) };
        match self.phase {
            YieldPhase::Running if slot.since.elapsed() >= STALL_TIME => {
                let whom = match slot.since.elapsed() >= TIME_SLICE {
                    _ if stalled >= STALL_TIME => Waiters::All,
                    true => Waiters::OwnOrFewer,
                    false => Waiters::FarFewer,
                };
                if slot.must_yield(whom) {
                    self.phase = YieldPhase::Draining(Instant::now());
                }
            }
            YieldPhase::Draining(_) if !limits.slots(self.rpc).is_contended() => {
                slot.stay();
                self.phase = YieldPhase::Running;
            }
            YieldPhase::Draining(since)
                if stalled >= STALL_TIME || since.elapsed() >= DRAIN_TIME =>
            {
                let has_timed_out =
                    stalled >= STALLED_YIELD_TIMEOUT || since.elapsed() >= YIELD_TIMEOUT;
                if is_settled && (self.leftovers.resize(kept) || !self.party.is_remote()) {
                    self.park();
                } else if is_settled && has_timed_out {
                    return Err(Status::deadline_exceeded(
                        "the client stalled while others waited",
                    ));
                }
            }
            // Requests that arrived earlier may have made the core take memory again.
            YieldPhase::Parking => self.park(),
            _ => {}
        }
        Ok(())
    }

    fn park(&mut self) {
        self.phase = YieldPhase::Parking;
        if self.state.holds_memory {
            self.start(StepKind::Park, Vec::new());
        }
    }

    /// What the session would keep of requests and replies if it yielded now.
    fn kept_bytes(&self) -> usize {
        self.state.kept_bytes as usize + self.outflow.bytes()
    }

    /// Whether no running step could add much to [`Self::kept_bytes`].
    fn is_settled(&self) -> bool {
        !self.is_feeding && (self.jobs == 0 || self.rpc == Rpc::Upload)
    }
}
