//! The streaming RPCs. Each is a tunnel that carries one session between a client and the core. With
//! the core in an enclave that is always inner TLS, so nothing here can read what it passes on.
//!
//! This file starts a session and counts its bytes. `driver` decides when the session runs.

mod driver;
mod inflow;
mod link_estimate;
mod outflow;
mod rates;
mod session_limits;

use std::sync::Arc;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sealstore_proto::{internal::Rpc, v1::ErrorCode};
use tokio::sync::mpsc;

pub(crate) use self::driver::{Messages, SessionRequest};
use self::{driver::SessionDriver, rates::RateLimiter, session_limits::SessionLimits};
use crate::{
    error::status,
    fairness::{Admission, Party},
    reader_rest::ReaderRest,
    runner::CoreRunner,
    settings::Settings,
    traffic::{SessionMeter, Traffic},
    upkeep_throttle::UpkeepThrottle,
};

/// Opens sessions with one core.
pub(crate) struct Tunnels {
    core: CoreRunner,
    throttle: UpkeepThrottle,
    limits: SessionLimits,
    rates: Arc<RateLimiter>,
    traffic: Arc<Traffic>,
}

impl Tunnels {
    pub(crate) fn new(core: CoreRunner, settings: &Settings) -> Self {
        let limits = SessionLimits::new(settings);
        let transfers = limits.transfers.clone();
        let throttle = UpkeepThrottle::new(core.clone(), transfers, settings);
        let rates = Arc::new(RateLimiter::new(core.ecalls().watch_view()));
        Self { core, throttle, limits, rates, traffic: Arc::default() }
    }

    /// Keeps upkeep out of the way of these sessions' transfers.
    pub(crate) fn throttle(&self) -> &UpkeepThrottle {
        &self.throttle
    }

    pub(crate) fn rest(&self) -> &Arc<ReaderRest> {
        self.core.rest()
    }

    pub(crate) fn traffic(&self) -> &Arc<Traffic> {
        &self.traffic
    }

    /// Counts `bytes` against a rate of `party`, whose sessions pause while it is over that.
    pub(crate) fn charge(&self, party: Party, rpc: Rpc, bytes: usize) {
        self.rates.charge(party, rpc, bytes);
    }

    /// Resolves once `party` is not over that rate.
    pub(crate) async fn until_within_rate(&self, party: Party, rpc: Rpc) {
        // The rate may be changed at any time, so the wait cannot be worked out in advance.
        while self.rates.is_over_rate(party, rpc) {
            tokio::time::sleep(driver::TICK).await;
        }
    }

    /// Starts a session and returns its replies. A client in this process has no `admission`.
    pub(crate) fn open(
        self: &Arc<Self>,
        admission: Option<Admission>,
        request: SessionRequest,
        input: Messages,
    ) -> Messages {
        let SessionRequest { rpc, is_vouched, .. } = request;
        let peer = admission.as_ref().map(|admission| admission.peer);
        let party = peer.map_or(Party::Host, |peer| peer.party);
        let meter = SessionMeter::start(self.traffic.clone(), peer, rpc);
        let counter = |count: fn(&SessionMeter, usize)| {
            let (meter, rates) = (meter.clone(), self.rates.clone());
            move |bytes| {
                count(&meter, bytes);
                if !is_vouched {
                    rates.charge(party, rpc, bytes);
                }
            }
        };
        let (received, sent) = (counter(SessionMeter::received), counter(SessionMeter::sent));
        let input = input.inspect_ok(move |message| received(message.tls.len())).boxed();

        let (tunnels, busy) = (self.clone(), self.core.shutdown().busy_guard());
        let reserve = (rpc == Rpc::Maintain).then(|| self.core.ecalls().unlock_disk_reserve());
        let (output, mut replies) = mpsc::channel(1);
        let session = tokio::spawn(async move {
            let _kept_until_the_end = (busy, admission, reserve, tunnels.rest().prevent());
            tunnels.rest().end().await;
            let Self { core, throttle, limits, rates, .. } = &*tunnels;
            let ended =
                match SessionDriver::begin(core, throttle, limits, rates, party, request).await {
                    Ok(driver) => driver.run(input, &output).await,
                    Err(failure) => Err(status(failure)),
                };
            meter.end(&ended);
            ended
        });
        // An error is appended to the stream instead of being sent through the channel, so that
        // the session can end without waiting for a slow client to make room there.
        let ending = session
            .map(|ended| ended.unwrap_or_else(|_| Err(status(ErrorCode::Internal))).err().map(Err));
        stream::poll_fn(move |context| replies.poll_recv(context))
            .inspect_ok(move |message| sent(message.tls.len()))
            .chain(ending.map(stream::iter).flatten_stream())
            .boxed()
    }
}
