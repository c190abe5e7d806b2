//! Pads the messages, and keeps the kernels' lanes supplied with blocks.

use alloc::{vec, vec::Vec};
use core::array::from_fn;

use crate::standard::{BLOCK_BYTES, Block, INITIAL_STATE, State};
use crate::{narrow, wide};

/// The padding is at least the byte 0x80 and the message's length in 64 bits.
const MIN_PADDING_BYTES: usize = 9;
/// The wide kernel takes as long with idle lanes, so for fewer messages the narrow one is quicker.
/// This is where the two meet on AMD's Zen 5.
const FEWEST_FOR_WIDE: usize = 10;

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
        from_fn(|at| self.state[at / 4].to_be_bytes()[at % 4])
    }
}

pub(crate) fn hash_all(
    narrow: narrow::Kernel,
    wide: Option<wide::Kernel>,
    messages: &[&[u8]],
) -> Vec<[u8; 32]> {
    let mut waiting: Vec<_> =
        messages.iter().enumerate().map(|(place, it)| Lane::new(place, it)).collect();
    // The longest are taken first, so that all lanes run out of work at about the same time.
    waiting.sort_unstable_by_key(|lane| lane.body.len());
    let mut batch = Batch { waiting, digests: vec![[0; 32]; messages.len()] };
    if let Some(wide) = wide {
        batch.hash(FEWEST_FOR_WIDE, |states, blocks| wide.compress(states, blocks));
    }
    batch.hash::<2>(2, |states, blocks| narrow.compress(states, blocks));
    batch.hash::<1>(1, |states, blocks| narrow.compress(states, blocks));
    batch.digests
}

struct Batch<'a> {
    /// The messages that are not done, the next one last.
    waiting: Vec<Lane<'a>>,
    digests: Vec<[u8; 32]>,
}

impl Batch<'_> {
    /// Hashes up to `N` messages in step, until fewer than `fewest` are left.
    fn hash<const N: usize>(
        &mut self,
        fewest: usize,
        compress: impl Fn([State; N], [&[Block]; N]) -> [State; N],
    ) {
        while self.waiting.len() >= fewest {
            let first = self.waiting.len().saturating_sub(N);
            let busy = &mut self.waiting[first..];
            // A step ends where any lane reaches the end of its body or of its tail.
            let count = busy.iter().map(|lane| lane.blocks().len()).min().unwrap_or(0);
            // An idle lane repeats the work of a busy one.
            let lanes: [_; N] = from_fn(|number| busy.get(number).unwrap_or(&busy[0]));
            let states = compress(lanes.map(|it| it.state), lanes.map(|it| &it.blocks()[..count]));
            busy.iter_mut().zip(states).for_each(|(lane, state)| lane.advance(count, state));
            for finished in self.waiting.extract_if(first.., |lane| lane.blocks().is_empty()) {
                self.digests[finished.place] = finished.digest();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The crate's other tests take only the kernels that this processor would.
    #[test]
    fn each_choice_of_kernels_agrees_with_ring() {
        let Some(narrow) = narrow::Kernel::new() else { return };
        let bytes: Vec<u8> = (0..3000_u32).map(|at| (at * at % 251) as u8).collect();
        let messages: Vec<_> = (0..50).map(|at| &bytes[at..][..at * at * 7 % 2900]).collect();
        for wide in [None, wide::Kernel::new()] {
            assert_eq!(hash_all(narrow, wide, &messages), crate::one_by_one(&messages));
        }
    }
}
