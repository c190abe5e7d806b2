//! The edits that backups are made of give small deltas.

use std::collections::HashSet;

use sealstore_delta::{Encoder, decode};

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

/// The delta, checked to decode; empty if there is none.
fn delta(base: &[u8], target: &[u8]) -> Vec<u8> {
    let (mut stored, mut restored) = (Vec::new(), Vec::new());
    if let Some(delta) = Encoder::new().encode(base, target, target.len() / 2) {
        delta.write(0, &mut stored);
    }
    assert_eq!(decode(base, &stored, target.len(), &mut restored), Ok(()));
    assert!(restored == target);
    stored
}

#[test]
fn a_slice_of_the_base_is_one_copy() {
    let base = noise(1, 192 << 10);
    let target = &base[70_001..130_000];
    assert_eq!(delta(&base, target).len(), 7);
    assert_eq!(Encoder::new().encode(&base, target, 7).unwrap().base_range(), 70_001..130_000);
    assert!(Encoder::new().encode(&base, target, 6).is_none());
}

#[test]
fn zeros_are_one_copy() {
    assert_eq!(delta(&[0; 65_536], &[0; 65_536]).len(), 7);
}

#[test]
fn a_changed_timestamp_costs_little_more_than_its_digits() {
    let archive = |time: &str| -> Vec<u8> {
        let member =
            |n| [format!("dir/file{n:03} 0644 {time}").into_bytes(), vec![0; 300], noise(n, 200)];
        (0..100).flat_map(member).flatten().collect()
    };
    assert!(delta(&archive("14712345670"), &archive("14755500123")).len() <= 100 * 12);
}

#[test]
fn addresses_that_moved_alike_give_repeating_steps() {
    let base = noise(2, 32_000);
    let mut target = base.clone();
    for record in target.as_chunks_mut::<32>().0 {
        let address = record.last_chunk_mut().unwrap();
        *address = u32::from_le_bytes(*address).wrapping_add(0x0102_8384).to_le_bytes();
    }
    let delta = delta(&base, &target);
    assert!(delta.len() <= 1001 * 6);
    assert!(delta.windows(6).collect::<HashSet<_>>().len() < 20);
}

#[test]
fn lookalike_records_are_lined_up_again_after_a_deletion() {
    let row = |n: u32| format!("customer {:05} status=paid currency=EUR;", n * 7919 % 100_000);
    let base: String = (0..1000).map(row).collect();
    let target: String = (0..1000).filter(|n| n % 200 != 100).map(row).collect();
    assert!(delta(base.as_bytes(), target.as_bytes()).len() < 100);
}

#[test]
fn a_match_is_found_after_much_new_data() {
    let base = noise(3, 40_000);
    let target = [&noise(4, 10_000), &base[5003..25_000]].concat();
    assert!(delta(&base, &target).len() < 10_020);
}

#[test]
fn unrelated_data_has_no_delta() {
    assert!(Encoder::new().encode(&noise(5, 50_000), &noise(6, 16_000), 15_000).is_none());
}
