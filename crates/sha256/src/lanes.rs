//! Pads the messages, and keeps both of the kernel's lanes supplied with blocks.

use alloc::{vec, vec::Vec};

use crate::kernel::{BLOCK_BYTES, Block, INITIAL_STATE, Kernel, State};

/// The padding is at least the byte 0x80 and the message's length in 64 bits.
const MIN_PADDING_BYTES: usize = 9;

/// One message that is being hashed.
struct Lane<'a> {
    /// Which message it is.
    place: usize,
    state: State,
    /// The whole blocks of the message that are left.
    body: &'a [Block],
    /// The message's last bytes with their padding, which follow the body.
    tail: [Block; 2],
    /// Where the blocks of `tail` that are left start.
    tail_start: usize,
}

impl<'a> Lane<'a> {
    fn new(place: usize, message: &'a [u8]) -> Self {
        let (body, rest) = message.as_chunks();
        let tail_start = usize::from(rest.len() + MIN_PADDING_BYTES <= BLOCK_BYTES);
        let mut tail = [[0; BLOCK_BYTES]; 2];
        tail[tail_start][..rest.len()].copy_from_slice(rest);
        tail[tail_start][rest.len()] = 0x80;
        tail[1][BLOCK_BYTES - 8..].copy_from_slice(&(message.len() as u64 * 8).to_be_bytes());
        Self { place, state: INITIAL_STATE, body, tail, tail_start }
    }

    /// The next blocks that lie together. There are none once the message is hashed.
    fn blocks(&self) -> &[Block] {
        if self.body.is_empty() { &self.tail[self.tail_start..] } else { self.body }
    }

    fn advance(&mut self, blocks: usize, state: State) {
        self.state = state;
        if self.body.is_empty() {
            self.tail_start += blocks;
        } else {
            self.body = &self.body[blocks..];
        }
    }

    fn digest(&self) -> [u8; 32] {
        core::array::from_fn(|at| self.state[at / 4].to_be_bytes()[at % 4])
    }
}

pub(crate) fn hash_all(kernel: Kernel, messages: &[&[u8]]) -> Vec<[u8; 32]> {
    let mut digests = vec![[0; 32]; messages.len()];
    let mut waiting = messages.iter().enumerate().map(|(place, it)| Lane::new(place, it));
    let mut lanes = [waiting.next(), waiting.next()];
    loop {
        match &mut lanes {
            [Some(first), Some(second)] => advance(kernel, [first, second]),
            [Some(last), None] | [None, Some(last)] => advance(kernel, [last]),
            [None, None] => return digests,
        }
        for lane in &mut lanes {
            if let Some(finished) = lane.take_if(|lane| lane.blocks().is_empty()) {
                digests[finished.place] = finished.digest();
                *lane = waiting.next();
            }
        }
    }
}

/// Hashes in all `lanes` until one of them reaches the end of its body or of its tail.
fn advance<const N: usize>(kernel: Kernel, lanes: [&mut Lane<'_>; N]) {
    let count = lanes.iter().map(|lane| lane.blocks().len()).min().unwrap_or(0);
    let states = kernel.compress(
        lanes.each_ref().map(|lane| lane.state),
        lanes.each_ref().map(|lane| &lane.blocks()[..count]),
    );
    lanes.into_iter().zip(states).for_each(|(lane, state)| lane.advance(count, state));
}
