//! Seeded test data.

use rand::{Rng, RngCore, SeedableRng, rngs::StdRng};

pub const MIB: usize = 1 << 20;

/// Bytes that nothing reduces.
pub fn random(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    StdRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

/// Lines of words, which compress about threefold and do not repeat.
pub fn text(seed: u64, length: usize) -> Vec<u8> {
    let mut rng = StdRng::seed_from_u64(seed);
    let word = |_| (0..rng.random_range(3..10)).map(|_| rng.random_range(b'a'..=b'z')).collect();
    let words: Vec<Vec<u8>> = (0..500).map(word).collect();
    let mut text = Vec::with_capacity(length + 16);
    while text.len() < length {
        text.extend(&words[rng.random_range(0..words.len())]);
        text.push(if rng.random_ratio(1, 10) { b'\n' } else { b' ' });
    }
    text.truncate(length);
    text
}

/// `data` with a few bytes replaced, added or removed about every `spacing` bytes.
pub fn edited(seed: u64, data: &[u8], spacing: usize) -> Vec<u8> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut edited = Vec::with_capacity(data.len());
    for piece in data.chunks(spacing) {
        let at = rng.random_range(0..piece.len());
        edited.extend(&piece[..at]);
        edited.extend((0..rng.random_range(1..12)).map(|_| rng.random::<u8>()));
        edited.extend(piece.iter().skip(at + rng.random_range(0..12)));
    }
    edited
}
