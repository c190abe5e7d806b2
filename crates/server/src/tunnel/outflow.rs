//! What a session has yet to send.

use std::{collections::VecDeque, mem};

use bytes::Bytes;
use sealstore_common::tunnel::MAX_TUNNEL_BYTES;
use sealstore_proto::v1::Tunnel;

#[derive(Default)]
pub(super) struct Outflow {
    unsent: VecDeque<Bytes>,
    /// All bytes queued since the queue was last empty. Those that have been sent still count,
    /// because they share their allocation with those that wait.
    bytes: usize,
    credit: usize,
    /// A remote client gets small messages, so that network buffers hold little if it stalls.
    is_remote: bool,
}

impl Outflow {
    pub(super) fn new(is_remote: bool) -> Self {
        Self { is_remote, ..Self::default() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn has_replies(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn has_message(&self) -> bool {
        self.has_replies() || self.credit > 0
    }

    pub(super) fn push(&mut self, records: Bytes) {
        self.bytes += records.len();
        self.unsent.push_back(records);
    }

    pub(super) fn grant(&mut self, credit: usize) {
        self.credit = self.credit.saturating_add(credit);
    }

    pub(super) fn next_message(&mut self) -> Tunnel {
        let mut tls = match self.unsent.front_mut() {
            Some(records) if self.is_remote => {
                records.split_to(records.len().min(MAX_TUNNEL_BYTES))
            }
            records => records.map(mem::take).unwrap_or_default(),
        };
        self.unsent.pop_front_if(|records| records.is_empty());
        if self.unsent.is_empty() {
            self.bytes = 0;
        }
        if self.unsent.is_empty() && self.is_remote {
            // The last message may wait long for a slow client. Copying it frees the allocation
            // that it shares with the earlier ones.
            tls = Bytes::copy_from_slice(&tls);
        }
        Tunnel { tls, credit: mem::take(&mut self.credit).try_into().unwrap_or(u32::MAX) }
    }
}
