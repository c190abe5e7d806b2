//! What a client has sent and the core has yet to take, and the credit that bounds it.
//!
//! HTTP/2's window is the same for every stream, so it is either too small for a distant client
//! or too large for a thousand that wait. So the daemon reads every stream at once, and gives
//! much credit only to those that run.

use std::{collections::VecDeque, mem};

use bytes::Bytes;
use sealstore_common::tunnel::{FIRST_CREDIT, MAX_REQUESTS_IN_TUNNEL, MAX_TUNNEL_BYTES};
use sealstore_proto::{limits::MAX_WAITING_MESSAGES, v1::Tunnel};
use tokio::time::Instant;
use tonic::Status;

use super::link_estimate::LinkEstimate;
use crate::fairness::Share;

/// What a busy client is lent beyond its first credit, to keep the core fed.
const LOAN_BYTES: usize = 3 << 20;
const MIN_GRANT_BYTES: usize = FIRST_CREDIT / 4;
/// The core is given about this much at once, so that it is called less often.
const BLOCK_BYTES: usize = 1 << 20;
/// A remote client's message keeps the buffer that it was read into, of up to twice the longest
/// message. So only one that nearly is the longest is kept as it is, and the others are copied.
const MIN_KEPT_BYTES: usize = MAX_TUNNEL_BYTES / 8 * 7;
const BLOCK_MESSAGES: usize = MAX_WAITING_MESSAGES / MAX_REQUESTS_IN_TUNNEL;

#[derive(Default)]
pub(super) struct Inflow {
    /// The bytes that wait, in blocks, each with the number of messages that it was joined from.
    blocks: VecDeque<(Bytes, usize)>,
    /// The block that is being joined, which follows the others.
    joining: (Vec<u8>, usize),
    waiting: usize,
    /// A client in this process needs no credit, since it is only read when there is room.
    account: Option<CreditAccount>,
}

struct CreditAccount {
    credit: usize,
    loan: Share,
    /// Extra credit for a link with a long round trip. It comes from a separate pool, so that it
    /// never costs another client its loan.
    long_loan: Share,
    link: LinkEstimate,
    /// What the client has sent since it last gave credit back.
    sent: usize,
}

impl Inflow {
    pub(super) fn metered(loan: Share, long_loan: Share) -> Self {
        let link = LinkEstimate::new(Instant::now());
        let account = CreditAccount { credit: FIRST_CREDIT, loan, long_loan, link, sent: 0 };
        Self { account: Some(account), ..Self::default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    pub(super) fn has_room(&self) -> bool {
        self.account.is_some() || self.waiting < BLOCK_BYTES
    }

    /// Whether more waits than the first credit covers.
    pub(super) fn is_backed_up(&self) -> bool {
        self.account.is_some() && self.waiting > FIRST_CREDIT
    }

    pub(super) fn push(&mut self, Tunnel { tls, credit: returned }: Tunnel) -> Result<(), Status> {
        if let Some(account) = &mut self.account {
            let left = account.credit.checked_sub(tls.len().saturating_add(returned as usize));
            account.credit =
                left.ok_or_else(|| Status::invalid_argument("the client sent beyond its credit"))?;
            account.sent = if returned > 0 { 0 } else { account.sent.saturating_add(tls.len()) };
            account.link.received(Instant::now(), tls.len());
        }
        self.waiting += tls.len();
        let is_kept = self
            .account
            .as_ref()
            .is_none_or(|it| tls.len() >= MIN_KEPT_BYTES && it.loan.amount() > 0);
        if is_kept && !tls.is_empty() {
            self.end_block();
            self.blocks.push_back((tls, 1));
        } else if !tls.is_empty() {
            self.join(&tls);
        }
        Ok(())
    }

    fn join(&mut self, message: &[u8]) {
        if self.joining.1 == BLOCK_MESSAGES || self.joining.0.len() + message.len() > BLOCK_BYTES {
            self.end_block();
        }
        let (block, messages) = &mut self.joining;
        block.extend_from_slice(message);
        *messages += 1;
    }

    fn end_block(&mut self) {
        let (mut block, messages) = mem::take(&mut self.joining);
        // The block may wait long, and the core may keep it as it is.
        block.shrink_to_fit();
        self.blocks.extend((messages > 0).then(|| (block.into(), messages)));
    }

    /// Takes what waits longest: up to `most` bytes, and some unless nothing waits.
    pub(super) fn take(&mut self, most: usize) -> Vec<Bytes> {
        if self.blocks.is_empty() {
            self.end_block();
        }
        let (mut taken, mut bytes, mut messages) = (Vec::new(), 0, 0);
        while bytes < most.min(BLOCK_BYTES)
            && let Some((mut block, count)) =
                self.blocks.pop_front_if(|(_, count)| messages + *count <= BLOCK_MESSAGES)
        {
            if block.len() > most - bytes {
                // Both parts are copied, so that neither keeps the memory of the other.
                let (first, rest) = block.split_at(most - bytes);
                self.blocks.push_front((Bytes::copy_from_slice(rest), count));
                block = Bytes::copy_from_slice(first);
            }
            (bytes, messages) = (bytes + block.len(), messages + count);
            taken.push(block);
        }
        self.waiting -= bytes;
        taken
    }

    /// The credit to give the client now. A loan is paid back as the client uses it up.
    pub(super) fn grant(&mut self, may_borrow: bool) -> usize {
        let Some(account) = &mut self.account else { return 0 };
        let CreditAccount { credit, loan, long_loan, link, sent } = account;
        let used = self.waiting + *credit;
        let has_borrowed = may_borrow && *sent >= FIRST_CREDIT / 2 && loan.resize(LOAN_BYTES);
        if !has_borrowed {
            loan.resize(used.saturating_sub(FIRST_CREDIT).min(loan.amount()));
        }
        // Asking for twice what is in flight lets the rate double with each round trip.
        let wanted = if has_borrowed { link.in_flight().saturating_mul(2) } else { 0 };
        let owed = used.saturating_sub(FIRST_CREDIT + loan.amount());
        if !long_loan.resize(wanted.max(owed)) {
            long_loan.resize(long_loan.most());
        }
        let due = (FIRST_CREDIT + loan.amount() + long_loan.amount()).saturating_sub(used);
        if due < MIN_GRANT_BYTES {
            return 0;
        }
        link.granted(Instant::now(), *credit);
        *credit += due;
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fairness::{Party, Pool};

    fn sent(bytes: usize) -> Tunnel {
        Tunnel { tls: vec![7; bytes].into(), credit: 0 }
    }

    /// That of a remote client that has been lent credit.
    fn busy() -> Inflow {
        let [loan, long_loan] =
            [2 * LOAN_BYTES, 0].map(|it| Pool::new(it).empty_share(Party::Host));
        let mut inflow = Inflow::metered(loan, long_loan);
        inflow.push(sent(FIRST_CREDIT)).unwrap();
        assert_eq!(inflow.grant(true), LOAN_BYTES);
        inflow.take(BLOCK_BYTES);
        inflow
    }

    #[test]
    fn tiny_messages_take_little_more_memory_than_their_bytes() {
        let mut inflow = busy();
        for length in [MAX_TUNNEL_BYTES].into_iter().chain([1; 1000]) {
            inflow.push(sent(length)).unwrap();
        }
        let blocks = inflow.blocks.into_iter().map(|(block, _)| Vec::from(block));
        let reserved: usize = blocks.chain([inflow.joining.0]).map(|it| it.capacity()).sum();
        assert!(reserved <= inflow.waiting + 100, "{reserved}");
    }

    #[test]
    fn only_a_long_message_keeps_the_buffer_that_it_came_in() {
        let buffer = Bytes::from_iter((0..2 * MAX_TUNNEL_BYTES).map(|at| (at % 251) as u8));
        let (mut inflow, ends) = (busy(), [0, 9, 20, 20 + MIN_KEPT_BYTES, 19 + 2 * MIN_KEPT_BYTES]);
        for &[start, end] in ends.array_windows() {
            inflow.push(Tunnel { tls: buffer.slice(start..end), credit: 0 }).unwrap();
        }
        let taken = [inflow.take(BLOCK_BYTES), inflow.take(BLOCK_BYTES)].concat();
        assert!(taken.concat() == buffer[..ends[4]]);
        let is_kept = taken.iter().map(|piece| buffer.as_ptr_range().contains(&piece.as_ptr()));
        assert!(is_kept.eq([false, true, false]));
    }

    #[test]
    fn the_core_is_given_all_bytes_in_order_and_never_too_many_requests() {
        for (mut inflow, pieces) in [(Inflow::default(), [3, 64, 64, 64, 6]), (busy(), [1; 5])] {
            for byte in 0..200 {
                inflow.push(Tunnel { tls: vec![byte; 10].into(), credit: 0 }).unwrap();
            }
            let taken = [25, 1000, 1000, 1000, 1000].map(|most| inflow.take(most));
            assert_eq!(taken.each_ref().map(Vec::len), pieces);
            assert_eq!(taken[0].concat().len(), 25);
            let expected: Vec<u8> = (0..200).flat_map(|byte| [byte; 10]).collect();
            assert_eq!(taken.concat().concat(), expected);
            assert!(inflow.is_empty());
        }
    }

    #[test]
    fn credit_is_lent_while_a_session_runs_and_comes_back_after() {
        let pool = Pool::new(2 * LOAN_BYTES);
        let shares = || [&pool, &Pool::new(0)].map(|pool| pool.empty_share(Party::Host));
        let [mut first, mut second] =
            [shares(), shares()].map(|[loan, long_loan]| Inflow::metered(loan, long_loan));
        for inflow in [&mut first, &mut second] {
            assert_eq!(inflow.grant(true), 0);
            inflow.push(sent(FIRST_CREDIT)).unwrap();
            assert_eq!(inflow.grant(false), 0);
            assert!(inflow.push(sent(1)).is_err());
        }
        assert_eq!([first.grant(true), second.grant(true)], [LOAN_BYTES, 0]);
        first.push(Tunnel { tls: Bytes::new(), credit: LOAN_BYTES as u32 }).unwrap();
        assert_eq!([first.grant(true), second.grant(true)], [0, LOAN_BYTES]);

        second.push(sent(LOAN_BYTES)).unwrap();
        while !second.take(BLOCK_BYTES).is_empty() {}
        assert_eq!(second.grant(false), FIRST_CREDIT);
        first.take(BLOCK_BYTES);
        first.grant(true);
        first.push(sent(FIRST_CREDIT)).unwrap();
        assert_eq!(first.grant(true), LOAN_BYTES);
    }
}
