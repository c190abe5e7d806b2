//! When and how a session makes way for others, and when its client is given up on.

use std::time::Duration;

use bytes::Bytes;
use sealstore_proto::{internal::Rpc, limits::MAX_STEP_BYTES};
use tokio::time::Instant;
use tonic::Status;

use super::{Driver, Purpose};
use crate::budget::Waiters;

/// While others wait, a session yields its slot once its client has stalled for this long,
const STALL: Duration = Duration::from_secs(1);
/// or once it has had the slot for this long.
const TIME_SLICE: Duration = Duration::from_secs(60);
/// A client that moves less than this has stalled all the same.
const TRICKLE_BYTES: usize = 16 << 10;
/// How long a session that yields tries to empty its buffers before it asks to keep them,
const DRAIN: Duration = Duration::from_secs(4);
/// and if there is no room for them, how long it goes on trying,
const PATIENCE: Duration = Duration::from_secs(30);
/// or for a client that has stalled, this long.
const STALLED_PATIENCE: Duration = Duration::from_secs(5);
/// What any session may keep without a slot.
const SMALL_BYTES: usize = 96 << 10;
/// With a TLS record that was left over, it is still small.
const SIP_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Running,
    /// Finishes the request that is half received, and sends the replies that are made.
    Draining(Instant),
    /// Has the core finish what it holds.
    Parking,
}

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

impl Driver<'_> {
    pub(super) fn may_work(&self) -> bool {
        match self.phase {
            Phase::Running => self.can_work(),
            // An upload's jobs use buffers up, and the others' fill them.
            Phase::Draining(_) => self.can_work() && self.rpc == Rpc::Upload,
            // An upload must finish what it holds, heard or not; the others just let go of it.
            Phase::Parking => self.state.holds_memory && self.rpc == Rpc::Upload,
        }
    }

    /// How much the core may be fed now.
    pub(super) fn feed_bytes(&self) -> Option<usize> {
        match self.phase {
            Phase::Running => Some(MAX_STEP_BYTES),
            Phase::Draining(_) if self.inflow.is_backed_up() => Some(MAX_STEP_BYTES),
            // With no work left, what it keeps is half a request. Sips stop just past its end.
            Phase::Draining(_) if self.jobs == 0 && self.kept_bytes() > SMALL_BYTES => {
                Some(SIP_BYTES)
            }
            Phase::Draining(_) | Phase::Parking => None,
        }
    }

    pub(super) fn go_on_yielding(&mut self) {
        if self.kept_bytes() <= SMALL_BYTES {
            self.leftovers.resize(0);
            let is_drained = self.is_settled() && !self.inflow.is_backed_up();
            if matches!(self.phase, Phase::Draining(_)) && is_drained {
                self.park();
            }
        }
        if self.phase == Phase::Parking && self.steps.is_empty() {
            if !self.state.holds_memory || self.state.failure.is_some() {
                (self.slot, self.phase) = (None, Phase::Running);
            } else if self.state.runnable == 0 {
                self.start(Purpose::Park, Bytes::new());
            }
        }
    }

    pub(super) fn look_at_the_clock(&mut self, is_queueing: bool) -> Result<(), Status> {
        // Time that the daemon takes is not held against the client.
        if is_queueing || !self.steps.is_empty() {
            self.activity.worked();
        }
        let (limits, stalled) = (&self.shared.limits, self.activity.last_progress.elapsed());
        // Only one run of upkeep goes on at a time, so a deaf client must not keep it for long.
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
            Phase::Running if slot.since.elapsed() >= STALL => {
                let whom = match slot.since.elapsed() >= TIME_SLICE {
                    _ if stalled >= STALL => Waiters::All,
                    true => Waiters::Equals,
                    false => Waiters::Poorer,
                };
                if slot.must_yield(whom) {
                    self.phase = Phase::Draining(Instant::now());
                }
            }
            Phase::Draining(_) if !limits.budget(self.rpc).is_contended() => {
                slot.stay();
                self.phase = Phase::Running;
            }
            Phase::Draining(since) if stalled >= STALL || since.elapsed() >= DRAIN => {
                let is_hopeless = stalled >= STALLED_PATIENCE || since.elapsed() >= PATIENCE;
                if is_settled && (self.leftovers.resize(kept) || !self.party.is_remote()) {
                    self.park();
                } else if is_settled && is_hopeless {
                    return Err(Status::deadline_exceeded(
                        "the client stalled while others waited",
                    ));
                }
            }
            // Requests that had come before may have made it take memory again.
            Phase::Parking => self.park(),
            _ => {}
        }
        Ok(())
    }

    fn park(&mut self) {
        self.phase = Phase::Parking;
        if self.state.holds_memory {
            self.start(Purpose::Park, Bytes::new());
        }
    }

    /// What the session would keep of requests and replies if it yielded now.
    fn kept_bytes(&self) -> usize {
        self.state.kept_bytes as usize + self.outflow.bytes()
    }

    /// Whether no step is under way that could add much to that.
    fn is_settled(&self) -> bool {
        !self.is_feeding && (self.jobs == 0 || self.rpc == Rpc::Upload)
    }
}
