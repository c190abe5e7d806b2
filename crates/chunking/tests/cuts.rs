//! Cut points: fixed for good, within bounds, and independent of read sizes.

use std::io::{self, ErrorKind, Read};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sealstore_chunking::{Chunker, SizeError};

/// Seeded bytes from xorshift64, written out so that no dependency can change them.
fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let next = || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 32) as u8
    };
    std::iter::repeat_with(next).take(len).collect()
}

#[test]
fn keyed_cuts_depend_on_the_key_and_survive_an_insertion() {
    let data = noise(1, 4 << 20);
    let ends = |key: u64, data: &[u8]| {
        let numbers = noise(key, 2048);
        let table = std::array::from_fn(|byte| u64::from_le_bytes(numbers.as_chunks().0[byte]));
        let (chunker, mut left) = (Chunker::default().keyed(table), data.len());
        // Counted from the end, so that an insertion at the start moves none.
        let distance = |length| {
            left -= length;
            left
        };
        chunker.cuts(data, true).map(distance).collect::<std::collections::BTreeSet<_>>()
    };
    let own = ends(2, &data);
    assert!((170..240).contains(&own.len()), "{}", own.len());
    assert!(own.intersection(&ends(3, &data)).count() <= 2);
    assert!(own.difference(&ends(2, &[&noise(4, 1000), &data[..]].concat())).count() <= 2);
}

/// A chunker, and its least chunk length.
fn chunkers() -> impl Strategy<Value = (Chunker, usize)> {
    let by_content = (32..600_usize, 128..1000_usize, 512..2000_usize).prop_filter_map(
        "sizes out of order",
        |(min, average, max)| {
            Some((Chunker::content_defined(2 * min, 2 * average, 2 * max).ok()?, 2 * min))
        },
    );
    let fixed =
        (64..3000_usize).prop_filter_map("size", |size| Some((Chunker::fixed(size).ok()?, size)));
    prop_oneof![3 => by_content, 1 => fixed]
}

/// Noise around a run of zeros, which forces cuts at the greatest length.
fn streams() -> impl Strategy<Value = Vec<u8>> {
    (any::<u64>(), 0..20_000_usize, 0..9000_usize, 0..3000_usize).prop_map(
        |(seed, head, zeros, tail)| {
            [noise(seed, head), vec![0; zeros], noise(!seed, tail)].concat()
        },
    )
}

/// Yields its data in reads of the given sizes, failing before each one.
struct Fitful<'a, I> {
    data: &'a [u8],
    sizes: I,
    failed: bool,
}

impl<I: Iterator<Item = usize>> Read for Fitful<'_, I> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.failed = !self.failed;
        if self.failed {
            let odd = self.data.len() % 2 == 1;
            return Err(if odd { ErrorKind::Interrupted } else { ErrorKind::TimedOut }.into());
        }
        let len = buffer.len().min(self.sizes.next().unwrap_or(1));
        self.data.read(&mut buffer[..len])
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn chunks_cover_the_stream_within_bounds((chunker, min) in chunkers(), data in streams()) {
        let cuts: Vec<_> = chunker.cuts(&data, true).collect();
        prop_assert_eq!(cuts.iter().sum::<usize>(), data.len());
        prop_assert!(cuts.iter().all(|len| (1..=chunker.max_len()).contains(len)));
        prop_assert!(cuts.iter().rev().skip(1).all(|&len| len >= min));
    }

    #[test]
    fn cuts_do_not_depend_on_the_chunk_before((chunker, _) in chunkers(), data in streams()) {
        let mut rest = &data[..];
        for len in chunker.cuts(&data, true) {
            prop_assert_eq!(chunker.cuts(rest, true).next(), Some(len));
            rest = &rest[len..];
        }
    }

    #[test]
    fn cuts_do_not_depend_on_read_sizes(
        (chunker, _) in chunkers(),
        data in streams(),
        sizes in prop_oneof![vec(1..9_usize, 1..5), vec(1..6000_usize, 1..9)],
    ) {
        let (mut cuts, mut start, mut end) = (Vec::new(), 0, 0);
        for size in sizes.iter().cycle() {
            end = data.len().min(end + size);
            for len in chunker.cuts(&data[start..end], end == data.len()) {
                cuts.push(len);
                start += len;
            }
            prop_assert!(end - start < chunker.max_len());
            if end == data.len() {
                break;
            }
        }
        prop_assert_eq!(cuts, chunker.cuts(&data, true).collect::<Vec<_>>());
    }

    #[test]
    fn the_reader_loses_nothing_to_short_or_failed_reads(
        (chunker, _) in chunkers(),
        data in streams(),
        sizes in vec(1..6000_usize, 1..9),
    ) {
        let sizes = sizes.into_iter().cycle();
        let mut reader = chunker.reader(Fitful { data: &data, sizes, failed: false });
        let mut chunks = Vec::new();
        loop {
            match reader.next_chunk() {
                Ok(Some(chunk)) => chunks.push(chunk.to_vec()),
                Ok(None) => break,
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::TimedOut),
            }
        }
        prop_assert!(chunks.iter().map(Vec::len).eq(chunker.cuts(&data, true)));
        prop_assert_eq!(chunks.concat(), data);
    }
}

/// If these move, new backups stop deduplicating against old ones.
#[test]
fn the_default_cut_points_are_stable() {
    let data = [noise(1, 150_000), vec![0; 100_000], noise(2, 50_000)].concat();
    let cuts: Vec<_> = Chunker::default().cuts(&data, true).collect();
    assert_eq!(cuts, [17075, 53216, 16604, 31863, 18810, 65536, 65536, 8907, 22453]);
}

#[test]
fn an_insertion_leaves_later_cuts_alone() {
    let data = noise(3, 1 << 20);
    let shifted = [b"inserted", &data[..]].concat();
    let chunker = Chunker::default();
    assert!(chunker.cuts(&data, true).skip(3).eq(chunker.cuts(&shifted, true).skip(3)));
}

#[test]
fn an_empty_stream_has_no_chunks() {
    assert_eq!(Chunker::default().cuts(&[], true).count(), 0);
    assert_eq!(Chunker::default().reader(io::empty()).next_chunk().unwrap(), None);
}

#[test]
fn the_extreme_sizes_work() {
    let data = noise(4, 3 << 20);
    for (min, average, max) in [(64, 256, 1024), (1 << 20, 4 << 20, 16 << 20)] {
        let chunker = Chunker::content_defined(min, average, max).unwrap();
        assert_eq!(chunker.cuts(&data, true).sum::<usize>(), data.len());
    }
}

#[test]
fn bad_sizes_are_refused() {
    let refusal = |min, average, max| Chunker::content_defined(min, average, max).unwrap_err();
    assert_eq!(refusal(4097, 8192, 65536), SizeError::Odd(4097));
    assert_eq!(refusal(8192, 4096, 65536), SizeError::OutOfOrder);
    assert_eq!(refusal(64, 4096, 2048), SizeError::OutOfOrder);
    assert!(matches!(refusal(64, 256, usize::MAX), SizeError::OutOfRange { which: "maximum", .. }));
    assert_eq!(
        Chunker::fixed(0).unwrap_err().to_string(),
        "the fixed chunk size is 0 bytes: choose one from 64 to 16777216"
    );
}
