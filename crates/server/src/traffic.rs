//! Counts sessions and what they move, and logs how each ends.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use sealstore_proto::{internal::Rpc, v1::ErrorCode};
use tokio::time::Instant;
use tonic::Status;
use tracing::Level;

use crate::{
    audit::word,
    gate::{Party, Peer},
    shared::Shared,
};

pub(crate) const RPCS: [Rpc; 6] =
    [Rpc::Upload, Rpc::Download, Rpc::List, Rpc::Manage, Rpc::Maintain, Rpc::Keys];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Ok,
    Interrupted,
    Refused,
    OverQuota,
    DiskFull,
    Damaged,
    Failed,
}

impl Ending {
    pub(crate) const NAMES: [&str; 7] =
        ["ok", "interrupted", "refused", "over_quota", "disk_full", "damaged", "failed"];

    fn of(code: ErrorCode) -> Self {
        match code {
            ErrorCode::Restarted => Self::Interrupted,
            ErrorCode::OverQuota => Self::OverQuota,
            ErrorCode::DiskFull => Self::DiskFull,
            ErrorCode::Damaged | ErrorCode::RolledBack => Self::Damaged,
            ErrorCode::Internal
            | ErrorCode::StorageFailed
            | ErrorCode::StaleCatalog
            | ErrorCode::NewerFormat => Self::Failed,
            _ => Self::Refused,
        }
    }
}

#[derive(Default)]
pub(crate) struct Traffic {
    by_rpc: [Counts; RPCS.len()],
    pub(crate) refused_connections: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Counts {
    pub(crate) open: AtomicU64,
    /// In the order of [`Ending::NAMES`].
    pub(crate) ended: [AtomicU64; Ending::NAMES.len()],
    pub(crate) received: AtomicU64,
    pub(crate) sent: AtomicU64,
}

impl Traffic {
    pub(crate) fn of(&self, rpc: Rpc) -> &Counts {
        &self.by_rpc[RPCS.iter().position(|&known| known == rpc).unwrap_or_default()]
    }
}

/// One session's traffic.
pub(crate) struct Meter {
    shared: Arc<Shared>,
    /// Absent for a client in this process.
    peer: Option<Peer>,
    rpc: Rpc,
    start: Instant,
    received: AtomicU64,
    sent: AtomicU64,
}

impl Meter {
    pub(crate) fn start(shared: Arc<Shared>, peer: Option<Peer>, rpc: Rpc) -> Arc<Self> {
        shared.traffic.of(rpc).open.fetch_add(1, Relaxed);
        let (received, sent) = Default::default();
        Arc::new(Self { shared, peer, rpc, start: Instant::now(), received, sent })
    }

    pub(crate) fn party(&self) -> Party {
        self.peer.map_or(Party::Host, |peer| peer.party)
    }

    pub(crate) fn received(&self, bytes: usize) {
        self.moved([&self.received, &self.shared.traffic.of(self.rpc).received], bytes);
    }

    pub(crate) fn sent(&self, bytes: usize) {
        self.moved([&self.sent, &self.shared.traffic.of(self.rpc).sent], bytes);
    }

    fn moved(&self, counts: [&AtomicU64; 2], bytes: usize) {
        counts.into_iter().for_each(|count| _ = count.fetch_add(bytes as u64, Relaxed));
        self.shared.charge(self.party(), self.rpc, bytes);
    }

    pub(crate) fn end(&self, outcome: &Result<(), Status>) {
        // With a source it is the connection that has ended, which is how many a client leaves.
        let failure = outcome.as_ref().err().filter(|it| std::error::Error::source(it).is_none());
        let code = failure.and_then(|status| ErrorCode::from_str_name(status.message()));
        let ending = failure.map_or(Ending::Ok, |_| code.map_or(Ending::Interrupted, Ending::of));
        let counts = self.shared.traffic.of(self.rpc);
        counts.ended[ending as usize].fetch_add(1, Relaxed);
        counts.open.fetch_sub(1, Relaxed);

        // A client in this process tells of its own failures.
        let Some(peer) = self.peer else { return };
        let error = code.map(|code| word(code.as_str_name(), "ERROR_CODE_"));
        macro_rules! log {
            ($level:expr) => {
                tracing::event!(
                    $level,
                    rpc = word(self.rpc.as_str_name(), "RPC_"),
                    result = Ending::NAMES[ending as usize],
                    error = error.as_deref().or(failure.map(Status::message)),
                    actor = %peer.key,
                    address = %peer.address,
                    received = self.received.load(Relaxed),
                    sent = self.sent.load(Relaxed),
                    milliseconds = self.start.elapsed().as_millis() as u64,
                    "session ended"
                )
            };
        }
        match ending {
            Ending::Ok if !matches!(self.rpc, Rpc::Upload | Rpc::Download) => log!(Level::DEBUG),
            Ending::Ok | Ending::Interrupted | Ending::Refused => log!(Level::INFO),
            _ => log!(Level::WARN),
        }
    }
}
