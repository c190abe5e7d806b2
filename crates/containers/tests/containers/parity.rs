use std::collections::BTreeSet;

use fastrand::Rng;
use sealstore_containers::{Error, Health, ObjectKind, ObjectName, Span};

use crate::{
    memory::Memory,
    support::{CONTAINER, name, noise, put, zero_sector},
};

/// What a sector holds of header and payload.
const CONTENT: usize = 4088;
const EIO: i32 = 5;
const EACCES: i32 = 13;

fn stored(payload: &[u8], percent: u8) -> Memory {
    let memory = Memory::default();
    put(&memory.with_parity(percent), CONTAINER, payload);
    memory
}

/// Checks that reads heal without writing, and that mending gives back the very same files.
fn assert_mendable(memory: &Memory, name: ObjectName, payload: &[u8], harm: impl FnOnce()) {
    let sound = memory.state().files.clone();
    harm();
    let damaged = memory.state().files.clone();
    // Mending must follow the object's own header, and not the setting.
    let objects = memory.with_parity(7);
    assert!(objects.read(name, Span::Whole).unwrap().payload == payload);
    let found = objects.inspect(name, false).unwrap();
    assert_eq!(found.health, Health::Mendable);
    assert!(found.part.unwrap().payload == payload && memory.state().files == damaged);
    assert_eq!(objects.inspect(name, true).unwrap().health, Health::Mended);
    assert!(memory.state().files == sound);
    assert_eq!(objects.inspect(name, true).unwrap().health, Health::Sound);
}

#[test]
fn any_one_flipped_byte_or_zeroed_sector_of_any_file_is_mended() {
    let mut rng = Rng::with_seed(1);
    for kind in [ObjectKind::Container, ObjectKind::LogEntry] {
        for length in [0, 1, CONTENT - 168, CONTENT - 167, CONTENT - 84, CONTENT - 83, 20_000] {
            let (memory, name, payload) =
                (Memory::default(), name(kind, 1), noise(&mut rng, length));
            put(&memory.objects(), name, &payload);
            let files = memory.state().files.clone();
            for (file, bytes) in files {
                let is_tried =
                    |at: &usize| length == 1 || (at + 100) % 4096 < 200 || at.is_multiple_of(97);
                for at in (0..bytes.len()).filter(is_tried) {
                    let flip = || memory.edit(file, |bytes| bytes[at] ^= rng.u8(1..));
                    assert_mendable(&memory, name, &payload, flip);
                }
                for sector in 0..bytes.len().div_ceil(4096) {
                    let zero = || memory.edit(file, |bytes| zero_sector(bytes, sector));
                    assert_mendable(&memory, name, &payload, zero);
                }
                let cut = || memory.edit(file, |bytes| bytes.truncate(bytes.len() - 9));
                assert_mendable(&memory, name, &payload, cut);
                assert_mendable(&memory, name, &payload, || memory.edit(file, |it| it.push(0)));
            }
        }
    }
}

#[test]
fn a_container_grows_by_little_and_survives_as_many_bad_sectors_as_it_has_parity() {
    let mut rng = Rng::with_seed(2);
    let payload = noise(&mut rng, 4 << 20);
    let memory = stored(&payload, 2);
    let sectors = memory.file(CONTAINER).len() / 4096;
    assert_eq!(sectors, 1027 + 20);
    let mut patterns: Vec<Vec<usize>> =
        [0, 500, 1015, 1027].iter().map(|&first| (first..first + 20).collect()).collect();
    patterns.push([0, 1026].into_iter().chain(1029..sectors).collect());
    patterns.extend((0..4).map(|_| rng.choose_multiple(0..sectors, 20)));
    for bad in patterns {
        let zero = |bytes: &mut Vec<u8>| bad.iter().for_each(|&at| zero_sector(bytes, at));
        assert_mendable(&memory, CONTAINER, &payload, || memory.edit(CONTAINER, zero));
    }
    let cut = || memory.edit(CONTAINER, |bytes| bytes.truncate(1027 * 4096));
    assert_mendable(&memory, CONTAINER, &payload, cut);
    let misplace = || memory.edit(CONTAINER, |bytes| bytes.copy_within(..40_960, 409_600));
    assert_mendable(&memory, CONTAINER, &payload, misplace);
}

#[test]
fn the_groups_of_a_large_object_share_a_burst() {
    let payload = noise(&mut Rng::with_seed(3), 8200 * CONTENT);
    let memory = stored(&payload, 1);
    assert_eq!(memory.file(CONTAINER).len() / 4096, 8201 + 2 * 41);
    let burst = |bytes: &mut Vec<u8>| bytes[8160 * 4096..(8160 + 82) * 4096].fill(1);
    assert_mendable(&memory, CONTAINER, &payload, || memory.edit(CONTAINER, burst));
}

#[test]
fn beyond_parity_exactly_the_bad_sectors_are_lost_and_the_file_is_left() {
    let payload = noise(&mut Rng::with_seed(4), 100 * CONTENT);
    for (percent, bad) in [(2, [0, 40, 41]), (0, [3, 40, 99])] {
        let memory = stored(&payload, percent);
        memory.edit(CONTAINER, |bytes| bad.iter().for_each(|&at| zero_sector(bytes, at)));
        let (damaged, objects) = (memory.file(CONTAINER), memory.objects());
        let found = objects.inspect(CONTAINER, true).unwrap();
        assert_eq!((found.health, found.bytes_read), (Health::Damaged, damaged.len() as u64));
        assert!(memory.file(CONTAINER) == damaged);
        let mut left = payload.clone();
        for sector in 0..=100 {
            let range =
                (sector * CONTENT).saturating_sub(84)..left.len().min((sector + 1) * CONTENT - 84);
            let span = Span::Range { offset: range.start as u64, length: range.len() as u64 };
            match objects.read(CONTAINER, span) {
                Ok(part) => assert!(!bad.contains(&sector) && part.payload == payload[range]),
                Err(error) => {
                    assert!(bad.contains(&sector) && matches!(error, Error::Damaged(_)));
                    left[range].fill(0);
                }
            }
        }
        assert!(found.part.unwrap().payload == left);

        memory.edit(CONTAINER, |bytes| [0, 100].iter().for_each(|&at| zero_sector(bytes, at)));
        let found = objects.inspect(CONTAINER, true).unwrap();
        assert_eq!((found.health, found.part), (Health::Damaged, None));
    }
}

#[test]
fn a_sector_that_the_disk_cannot_read_is_erased_but_other_errors_fail() {
    let payload = noise(&mut Rng::with_seed(5), 100 * CONTENT);
    let memory = stored(&payload, 2);
    let fail = |errno| {
        let mut state = memory.state();
        (state.unreadable, state.read_errno) = ([(CONTAINER, 0), (CONTAINER, 9)].into(), errno);
    };
    assert_mendable(&memory, CONTAINER, &payload, || fail(EIO));
    assert_eq!(memory.state().unreadable, BTreeSet::new());
    fail(EACCES);
    assert!(matches!(memory.objects().inspect(CONTAINER, true), Err(Error::Io(_))));
    assert!(matches!(memory.objects().read(CONTAINER, Span::Whole), Err(Error::Io(_))));
}

#[test]
fn on_a_full_disk_an_object_stays_mendable_and_is_decoded_once_for_many_reads() {
    let memory = stored(&[7; 50_000], 2);
    memory.edit(CONTAINER, |bytes| bytes[5000] = 0);
    memory.state().full_for = Some(ObjectKind::Container);
    let objects = memory.objects();
    assert_eq!(objects.inspect(CONTAINER, true).unwrap().health, Health::Mendable);
    memory.take_reads();
    for offset in 4500..4510 {
        let part = objects.read(CONTAINER, Span::Range { offset, length: 999 }).unwrap();
        assert!(part.payload == [7; 999][..]);
    }
    assert_eq!(memory.take_reads().iter().filter(|&&length| length > 50_000).count(), 1);
}

/// Parity that was written once must decode for ever, whatever the version of its library.
#[test]
fn the_bytes_of_an_envelope_never_change() {
    let payload: Vec<u8> = (0..300_000u32).map(|at| (at.wrapping_mul(at) >> 9) as u8).collect();
    let sums = [0, 2, 10].map(|percent| {
        // The checksum of checksummed sectors would not depend on their content.
        let file = stored(&payload, percent).file(CONTAINER);
        file.iter().fold(0u32, |sum, &byte| sum.wrapping_mul(31).wrapping_add(byte.into()))
    });
    assert_eq!(sums, [4_243_337_390, 4_080_365_403, 2_847_516_594]);
}
