//! The slots and buffers that sessions compete for.

use std::time::Duration;

use sealstore_proto::internal::Rpc;

use crate::{
    fairness::{Pool, SlotPool},
    settings::Settings,
};

/// The slots for sessions that list or manage, which need far less memory than transfers.
const LIGHT_SLOTS: usize = 32;
/// The least size of each pool of buffers.
const MIN_BUFFER_BYTES: usize = 16 << 20;

pub(super) struct SessionLimits {
    pub(super) idle_timeout: Duration,
    /// How many jobs of one session may run at once.
    pub(super) parallel_jobs: usize,
    /// The bytes that clients may send ahead, beyond the first credit that every session has.
    pub(super) credit: Pool,
    /// Further credit, for the bytes that are in flight on links with a long round trip.
    pub(super) long_credit: Pool,
    /// The bytes of half-done requests and replies that sessions keep while they have no slot.
    pub(super) leftovers: Pool,
    /// The bytes of long messages that clients have yet to take.
    pub(super) long_messages: Pool,
    pub(super) transfers: SlotPool,
    /// Upkeep has its own slots, so that it and the transfers never wait for each other.
    upkeep: SlotPool,
    light: SlotPool,
    keys: SlotPool,
}

impl SessionLimits {
    pub(super) fn new(settings: &Settings) -> Self {
        let buffer_bytes = MIN_BUFFER_BYTES.max((settings.transfer_memory.as_u64() / 6) as usize);
        Self {
            idle_timeout: settings.idle_timeout,
            parallel_jobs: settings.threads,
            credit: Pool::new(buffer_bytes),
            long_credit: Pool::new(buffer_bytes),
            leftovers: Pool::new(buffer_bytes),
            long_messages: Pool::new(buffer_bytes),
            transfers: SlotPool::new(settings.transfers()),
            upkeep: SlotPool::new((settings.transfers() / 4).max(2)),
            light: SlotPool::new(LIGHT_SLOTS),
            // Each upload to a client-encrypted store also opens a session for its keys.
            keys: SlotPool::new(LIGHT_SLOTS.max(4 * settings.transfers())),
        }
    }

    pub(super) fn slots(&self, rpc: Rpc) -> &SlotPool {
        match rpc {
            Rpc::Upload | Rpc::Download => &self.transfers,
            Rpc::Maintain => &self.upkeep,
            Rpc::Keys => &self.keys,
            Rpc::List | Rpc::Manage | Rpc::Unspecified => &self.light,
        }
    }
}
