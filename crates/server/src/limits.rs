//! All that clients compete for.

use std::time::Duration;

use sealstore_proto::internal::Rpc;

use crate::{Settings, budget::Budget, pool::Pool};

/// Sessions that list or manage, which need far less memory than transfers.
const ERRANDS: usize = 32;
const ATTESTATIONS: usize = 4;
/// The least size of each pool of buffers.
const MIN_BUFFER_BYTES: usize = 16 << 20;

pub(crate) struct Limits {
    pub(crate) idle_timeout: Duration,
    /// The most that may be unfinished.
    pub(crate) handshakes: usize,
    pub(crate) connections: Pool,
    pub(crate) sessions: Pool,
    /// Streams that are no sessions: attestation, health and reflection.
    pub(crate) calls: Pool,
    /// What clients may send ahead, beyond the credit that each session has.
    pub(crate) credit: Pool,
    /// More of the same, for what is on its way over long links.
    pub(crate) long_credit: Pool,
    /// What sessions keep of requests and replies while they have no slot.
    pub(crate) leftovers: Pool,
    pub(crate) attestations: Budget,
    pub(crate) transfers: Budget,
    /// Apart from the transfers', so that neither can keep the other waiting.
    upkeep: Budget,
    errands: Budget,
    keys: Budget,
}

impl Limits {
    pub(crate) fn new(settings: &Settings) -> Self {
        let sessions = settings.max_sessions as usize;
        let buffer_bytes = MIN_BUFFER_BYTES.max((settings.transfer_memory.as_u64() / 6) as usize);
        Self {
            idle_timeout: settings.idle_timeout,
            handshakes: sessions,
            connections: Pool::new(2 * sessions),
            sessions: Pool::new(sessions),
            calls: Pool::new(sessions),
            credit: Pool::new(buffer_bytes),
            long_credit: Pool::new(buffer_bytes),
            leftovers: Pool::new(buffer_bytes),
            attestations: Budget::new(ATTESTATIONS),
            transfers: Budget::new(settings.transfers()),
            upkeep: Budget::new((settings.transfers() / 4).max(2)),
            errands: Budget::new(ERRANDS),
            // Each upload to a client-encrypted store has one.
            keys: Budget::new(ERRANDS.max(4 * settings.transfers())),
        }
    }

    pub(crate) fn budget(&self, rpc: Rpc) -> &Budget {
        match rpc {
            Rpc::Upload | Rpc::Download => &self.transfers,
            Rpc::Maintain => &self.upkeep,
            Rpc::Keys => &self.keys,
            Rpc::List | Rpc::Manage | Rpc::Unspecified => &self.errands,
        }
    }
}
