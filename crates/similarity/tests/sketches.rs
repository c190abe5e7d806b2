//! Sketches: fixed for good, shared by similar chunks and by no others.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sealstore_similarity::{Method, Sketch};

const METHODS: [Method; 2] = [Method::Odess, Method::Finesse];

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

/// How many of 200 chunks still share a super-feature with what `edit` makes of them.
fn found_after(method: Method, edit: impl Fn(&mut Vec<u8>)) -> usize {
    let features =
        |chunk: &[u8]| method.sketch(chunk).into_iter().flat_map(|sketch| sketch.features());
    let is_found = |&seed: &u64| {
        let mut chunk = noise(seed, 16_000);
        let before: HashSet<_> = features(&chunk).collect();
        edit(&mut chunk);
        features(&chunk).any(|feature| before.contains(&feature))
    };
    (0..200).filter(is_found).count()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_stored_form_is_the_features_in_order(bytes: [u8; Sketch::BYTES]) {
        let sketch = Sketch::from_bytes(bytes);
        prop_assert_eq!(sketch.to_bytes(), bytes);
        prop_assert_eq!(sketch.features().map(|feature| feature.to_bytes()).concat(), bytes);
    }

    #[test]
    fn only_short_noise_lacks_a_sketch(seed: u64, short in 0..256_usize, long in 4000..9000_usize) {
        for method in METHODS {
            prop_assert_eq!(method.sketch(&noise(seed, short)), None);
            prop_assert!(method.sketch(&noise(seed, long)).is_some());
        }
    }
}

/// If these change, new chunks stop finding old ones.
#[test]
fn sketches_are_stable() {
    let sketches = METHODS.map(|method| method.sketch(&noise(1, 10_001)).unwrap().to_bytes());
    let odess = [194, 190, 86, 73, 50, 234, 32, 246, 4, 15, 252, 211, 180, 6, 188];
    let finesse = [218, 58, 93, 133, 150, 147, 150, 252, 171, 164, 181, 26, 37, 249, 8];
    assert_eq!(sketches, [odess, finesse]);
}

#[test]
fn scattered_edits_are_found() {
    // One changed feature can reorder a whole region, so Finesse misses a few more.
    for (method, least) in [(Method::Odess, 195), (Method::Finesse, 180)] {
        let found =
            found_after(method, |chunk| chunk.iter_mut().step_by(1000).for_each(|byte| *byte ^= 1));
        assert!(found >= least, "{method:?} found {found}");
    }
}

#[test]
fn odess_finds_moved_content() {
    let found = found_after(Method::Odess, |chunk| chunk.rotate_left(7000));
    assert!(found >= 195, "found {found}");
}

#[test]
fn unrelated_chunks_groups_and_methods_share_nothing() {
    let mut seen = HashSet::new();
    for seed in 0..500 {
        for method in METHODS {
            for feature in method.sketch(&noise(seed, 8000)).unwrap().features() {
                assert!(seen.insert(feature), "{method:?}, seed {seed}");
            }
        }
    }
}

#[test]
fn zeros_have_no_sketch() {
    for method in METHODS {
        for len in [256, 257, 1000, 65_536] {
            assert_eq!(method.sketch(&vec![0; len]), None);
        }
    }
}
