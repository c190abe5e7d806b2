//! Seeded data.

use std::io::Write;

use rand::{Rng, RngCore, SeedableRng, rngs::StdRng};

pub(crate) const MIB: usize = 1 << 20;

/// Bytes that nothing reduces.
pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// Lines like a table's dump. They compress, but no chunk of them resembles another.
pub(crate) fn records(length: usize) -> Vec<u8> {
    let mut rng = StdRng::seed_from_u64(1);
    let words: Vec<Vec<u8>> = (0..2000)
        .map(|_| (0..rng.random_range(3..10)).map(|_| rng.random_range(b'a'..=b'z')).collect())
        .collect();
    let mut text = Vec::with_capacity(length);
    while text.len() < length {
        write!(text, "\n{:08x}", rng.next_u32()).unwrap();
        for _ in 0..rng.random_range(5..15) {
            // As in a language, a few words are much commoner than the rest.
            let among = rng.random_range(1..=words.len());
            text.push(b' ');
            text.extend(&words[rng.random_range(0..among)]);
        }
    }
    text.truncate(length);
    text
}

/// `original` with up to 32 bytes replaced by up to 32 others in every 4 KiB.
pub(crate) fn edited(seed: u64, original: &[u8]) -> Vec<u8> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut edited = Vec::with_capacity(original.len());
    for page in original.chunks(4096) {
        let start = rng.random_range(0..page.len());
        let end = page.len().min(start + rng.random_range(1..=32));
        edited.extend(&page[..start]);
        edited.extend((0..rng.random_range(1..=32)).map(|_| rng.random_range(b'A'..=b'Z')));
        edited.extend(&page[end..]);
    }
    edited
}
