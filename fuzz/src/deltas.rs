//! The delta codec.

use sealstore_delta::{Encoder, decode};

use crate::{
    Parser,
    input::{Seed, number, piece, text},
};

/// Any delta against any base; and the delta between any two strings.
pub const PARSERS: &[Parser] =
    &[Parser { run: any_delta, seeds: deltas }, Parser { run: round_trip, seeds: pairs }];

fn any_delta(pieces: &[&[u8]]) -> bool {
    let [base, delta] = [0, 1].map(|place| piece(pieces, place));
    let (length, mut out) = (number(piece(pieces, 2)) as usize, b"before".to_vec());
    let is_valid = decode(base, delta, length, &mut out).is_ok();
    assert_eq!(out.strip_prefix(b"before").unwrap().len(), if is_valid { length } else { 0 });
    is_valid
}

fn round_trip(pieces: &[&[u8]]) -> bool {
    let [base, target] = [0, 1].map(|place| piece(pieces, place));
    let (limit, mut encoder) = (number(piece(pieces, 2)) as usize, Encoder::new());
    let Some(delta) = encoder.encode(base, target, limit) else { return false };
    let (used, mut written, mut out) = (delta.base_range(), Vec::new(), Vec::new());
    delta.write(used.start, &mut written);
    assert!(written.len() == delta.len() && written.len() <= limit);
    decode(&base[used], &written, target.len(), &mut out).unwrap();
    assert!(out == target);
    true
}

fn pairs() -> Vec<Seed> {
    let base = text(30, 0);
    let moved = [&base[300..], b"something new in between", &base[..200]].concat();
    [text(30, 1), moved, Vec::new()].map(|target| vec![base.clone(), target, vec![0, 4]]).into()
}

fn deltas() -> Vec<Seed> {
    let encode = |pair: Seed| {
        let mut delta = Vec::new();
        Encoder::new().encode(&pair[0], &pair[1], usize::MAX).unwrap().write(0, &mut delta);
        vec![pair[0].clone(), delta, pair[1].len().to_le_bytes().into()]
    };
    pairs().into_iter().map(encode).collect()
}
