//! What a session has yet to send.

use std::{collections::VecDeque, mem, time::Duration};

use bytes::Bytes;
use sealstore_common::tunnel::{MAX_LONG_TUNNEL_BYTES, MAX_TUNNEL_BYTES};
use sealstore_proto::v1::Tunnel;
use tokio::time::Instant;

use crate::fairness::Share;

/// A client counts as quick once it has taken this much, which is more than a socket buffers, with no
/// pause as long as [`PAUSE`]. A slow one could lose its slot or time out during one long message.
const QUICK_BYTES: usize = 8 << 20;
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Outflow {
    unsent: VecDeque<Bytes>,
    /// All bytes queued since the queue was last empty. Those that have been sent still count,
    /// because they share their allocation with those that wait.
    bytes: usize,
    credit: usize,
    /// A remote client gets short messages, so that network buffers hold little if it stalls.
    is_remote: bool,
    /// Present if that client takes long messages too.
    long_messages: Option<LongMessages>,
}

/// Decides whether a message may be long.
struct LongMessages {
    /// An empty share of the memory that long messages may keep.
    memory: Share,
    last_sent: Instant,
    bytes_since_pause: usize,
}

/// A long message, which keeps its memory counted for as long as HTTP/2 holds it.
struct Counted {
    bytes: Bytes,
    _memory: Share,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Outflow {
    /// For a remote client, with an empty share of the memory for long messages if it takes them.
    pub(super) fn remote(memory: Option<Share>) -> Self {
        let long_messages = memory.map(|memory| LongMessages {
            memory,
            last_sent: Instant::now(),
            bytes_since_pause: 0,
        });
        Self { is_remote: true, long_messages, ..Self::default() }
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
        let mut tls = self.unsent.pop_front().unwrap_or_default();
        let long = self.long_messages.as_mut().and_then(|it| it.allow(tls.len(), self.bytes));
        if let Some(_memory) = long {
            tls = Bytes::from_owner(Counted { bytes: tls, _memory });
        } else if self.is_remote && tls.len() > MAX_TUNNEL_BYTES {
            self.unsent.push_front(tls.split_off(MAX_TUNNEL_BYTES));
        } else if self.is_remote && self.unsent.is_empty() {
            // The last message may wait long for a slow client. Copying it frees the allocation
            // that it shares with the earlier ones.
            tls = Bytes::copy_from_slice(&tls);
        }
        if self.unsent.is_empty() {
            self.bytes = 0;
        }
        self.long_messages.iter_mut().for_each(|it| it.bytes_since_pause += tls.len());
        Tunnel { tls, credit: mem::take(&mut self.credit).try_into().unwrap_or(u32::MAX) }
    }
}

impl LongMessages {
    /// The memory for a long message of `length` bytes, which may keep `kept_bytes` allocated.
    fn allow(&mut self, length: usize, kept_bytes: usize) -> Option<Share> {
        let before = mem::replace(&mut self.last_sent, Instant::now());
        if self.last_sent - before >= PAUSE {
            self.bytes_since_pause = 0;
        }
        let is_long = (MAX_TUNNEL_BYTES + 1..=MAX_LONG_TUNNEL_BYTES).contains(&length);
        let is_wanted = is_long && self.bytes_since_pause >= QUICK_BYTES;
        is_wanted.then(|| self.memory.another(kept_bytes))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fairness::{Party, Pool};

    const MIB: usize = 1 << 20;

    /// Sends a reply of `length` bytes, and returns its messages.
    fn send(outflow: &mut Outflow, length: usize) -> Vec<Bytes> {
        let reply: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
        outflow.push(reply.clone().into());
        let messages =
            std::iter::from_fn(|| outflow.has_message().then(|| outflow.next_message().tls));
        let messages: Vec<_> = messages.collect();
        assert!(messages.concat() == reply);
        messages
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_is_long_only_for_a_quick_client_that_asked_and_while_there_is_memory() {
        let mut unasked = Outflow::remote(None);
        assert_eq!([(); 12].map(|()| send(&mut unasked, MIB).len()), [8; 12]);

        let pool = Pool::new(4 * MIB);
        let mut outflow = Outflow::remote(Some(pool.empty_share(Party::Host)));
        assert_eq!(
            [(); 10].map(|()| send(&mut outflow, MIB).len()),
            [8, 8, 8, 8, 8, 8, 8, 8, 1, 1]
        );
        let unread = [(); 3].map(|()| send(&mut outflow, MIB));
        assert_eq!(unread.each_ref().map(Vec::len), [1, 1, 8]);
        drop(unread);
        let lengths: Vec<_> = send(&mut outflow, 1400 << 10).iter().map(Bytes::len).collect();
        assert_eq!(lengths, [128 << 10, 1272 << 10]);

        tokio::time::advance(PAUSE).await;
        assert_eq!(send(&mut outflow, MIB).len(), 8);
    }
}
