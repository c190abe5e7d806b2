//! Round trips, limits and malformed input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sealstore_delta::{DecodeError, Encoder, decode, decode_from_parts};

/// Small alphabets give the runs and false matches that random bytes lack.
fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        vec(any::<u8>(), 0..most),
        vec(0..2_u8, 0..most),
        vec(prop_oneof![30 => Just(0), 1 => any::<u8>()], 0..most)
    ]
}

/// A base, and a target made of it by overwriting, inserting, deleting and repeating.
fn related() -> impl Strategy<Value = (Vec<u8>, Vec<u8>)> {
    (bytes(3000), vec((0..4, any::<usize>(), bytes(40)), 0..20)).prop_map(|(base, edits)| {
        let mut target = base.clone();
        for (kind, at, new) in edits {
            let at = at % (target.len() + 1);
            let end = target.len().min(at + new.len());
            match kind {
                0 => drop(target.splice(at..end, new)),
                1 => drop(target.splice(at..at, new)),
                2 => drop(target.drain(at..end)),
                _ => target.extend_from_within(at / 2..end),
            }
        }
        (base, target)
    })
}

fn encode(encoder: &mut Encoder, base: &[u8], target: &[u8], limit: usize) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    encoder.encode(base, target, limit)?.write(0, &mut out);
    Some(out)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn decodes_against_the_trimmed_base(
        (base, target) in prop_oneof![3 => related(), 1 => (bytes(300), bytes(300))],
        slack in 0..9_usize,
    ) {
        let mut encoder = Encoder::new();
        let delta = encoder.encode(&base, &target, usize::MAX).unwrap();
        let start = delta.base_range().start.saturating_sub(slack);
        let mut stored = vec![9];
        delta.write(start, &mut stored);
        prop_assert_eq!(stored.len(), 1 + delta.len());

        let mut out = vec![7];
        decode(&base[start..delta.base_range().end], &stored[1..], target.len(), &mut out)?;
        prop_assert_eq!(out, [&[7], &target[..]].concat());
    }

    #[test]
    fn a_base_in_parts_is_as_good((base, target) in related(), cuts in any::<[usize; 2]>()) {
        let delta = encode(&mut Encoder::new(), &base, &target, usize::MAX).unwrap();
        let (first, rest) = base.split_at(cuts[0] % (base.len() + 1));
        let (second, third) = rest.split_at(cuts[1] % (rest.len() + 1));
        let mut out = Vec::new();
        decode_from_parts(&[first, &[], second, third], &delta, target.len(), &mut out)?;
        prop_assert_eq!(out, target);
    }

    #[test]
    fn keeps_to_the_limit((base, target) in related(), limit in 0..400_usize) {
        if let Some(delta) = encode(&mut Encoder::new(), &base, &target, limit) {
            prop_assert!(delta.len() <= limit);
            let mut out = Vec::new();
            decode(&base, &delta, target.len(), &mut out)?;
            prop_assert_eq!(out, target);
        }
    }

    #[test]
    fn earlier_calls_leave_no_trace((base, target) in related()) {
        let mut used = Encoder::new();
        encode(&mut used, &target, &base, 50);
        prop_assert_eq!(
            encode(&mut used, &base, &target, usize::MAX),
            encode(&mut Encoder::new(), &base, &target, usize::MAX)
        );
    }

    #[test]
    fn any_bytes_give_a_value_or_an_error(
        (base, target) in related(),
        damage in vec((any::<usize>(), any::<u8>()), 0..4),
        noise in prop::option::weighted(0.3, bytes(40)),
        claimed in prop::option::weighted(0.2, any::<usize>()),
    ) {
        let mut delta = encode(&mut Encoder::new(), &base, &target, usize::MAX).unwrap();
        for (at, byte) in damage {
            let at = at % delta.len();
            delta[at] = byte;
        }
        let len = claimed.unwrap_or(target.len());
        let mut out = vec![7];
        match decode(&base, &noise.unwrap_or(delta), len, &mut out) {
            Ok(()) => prop_assert_eq!(out.len() - 1, len),
            Err(_) => prop_assert_eq!(out, [7]),
        }
    }
}

#[test]
fn the_format_is_stable() {
    let base = b"..ab\xff\x01cdXef";
    let delta = [
        &[2, 0, 0][..],
        &[0, 2],                    // Copy "ab".
        &[2 << 2, 1, 0, 2],         // Add 1 to 0x01ff, copy "cd".
        &[1 << 2 | 1, b'Y', 2],     // Replace "X", copy "ef".
        &[1 << 2 | 2, b'!', 21, 3], // Jump back by 11, copy "..a".
    ]
    .concat();
    let mut out = Vec::new();
    decode(base, &delta, 13, &mut out).unwrap();
    assert_eq!(out, b"ab\x00\x02cdYef!..a");
}

#[test]
fn each_fault_is_named() {
    let fault = |delta: &[u8], len| decode(b"base", delta, len, &mut Vec::new()).unwrap_err();
    assert_eq!(fault(&[0, 0], 0), DecodeError::Malformed);
    assert_eq!(fault(&[0, 0, 0, 3, 0], 0), DecodeError::Malformed);
    assert_eq!(fault(&[0xff; 20], 0), DecodeError::Malformed);
    assert_eq!(fault(&[0, 0, 0, 0, 5], 5), DecodeError::OutsideBase);
    assert_eq!(fault(&[0, 0, 0, 2, 1, 1], 1), DecodeError::OutsideBase);
    assert_eq!(fault(&[0, 0, 0, 0, 4], 3), DecodeError::WrongLength);
    assert_eq!(fault(&[0, 0, 0, 0, 4], usize::MAX), DecodeError::WrongLength);
}
