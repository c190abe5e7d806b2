use std::fs;

use fastrand::Rng;
use sealstore_containers::{
    Error, Health, NewObject, ObjectId, ObjectKind, Span, Storage,
    storage::{LocalStorage, conformance},
};

use crate::{
    memory::Memory,
    support::{CONTAINER, damage, name, noise, put},
};

/// Changes the header, and gives it the right checksum.
fn forge(memory: &Memory, at: usize, field: &[u8]) {
    memory.edit(CONTAINER, |bytes| {
        bytes[at..at + field.len()].copy_from_slice(field);
        let checksum = crc32fast::hash(&bytes[..80]);
        bytes[80..84].copy_from_slice(&checksum.to_le_bytes());
    });
}

#[test]
fn local_storage_conforms() {
    let dir = tempfile::tempdir().unwrap();
    conformance::check(&LocalStorage::new(dir.path())).unwrap();
}

#[test]
fn stray_files_are_not_listed() {
    let dir = tempfile::tempdir().unwrap();
    let storage = LocalStorage::new(dir.path());
    storage.create(name(ObjectKind::LogEntry, 1), &[]).unwrap();
    for stray in [".DS_Store", "ff", "0/.DS_Store", "0/2", "0/0000000A", "0/00001000"] {
        fs::write(dir.path().join("log").join(stray), "").unwrap();
    }
    assert_eq!(storage.list(ObjectKind::LogEntry, None, 9).unwrap(), [ObjectId(1)]);
}

#[test]
fn a_damaged_object_gives_an_error_or_the_right_bytes() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..1500 {
        let edge = (rng.usize(1..4) * 4088 - 84 * rng.usize(1..3) - 8) + rng.usize(..12);
        let length = [0, rng.usize(..200), edge, rng.usize(..30_000)][rng.usize(..4)];
        let payload = noise(&mut rng, length);
        let pieces: Vec<&[u8]> = payload.chunks(rng.usize(1..9000)).collect();
        let tail = rng.usize(..=length);
        let memory = Memory::default();
        let (key_generation, salt) = (rng.u32(..), [rng.u8(..); 32]);
        let new =
            NewObject { name: CONTAINER, key_generation, salt, payload: &pieces, tail: tail as _ };
        let warm = memory.with_parity([0, 2, 50][rng.usize(..3)]);
        warm.create(&new).unwrap();

        let start = rng.usize(..=length);
        let end = rng.usize(start..=length);
        let range = Span::Range { offset: start as u64, length: (end - start) as u64 };
        let spans = [(range, start..end), (Span::Tail, length - tail..length)];
        let spans = [&spans[..], &[(Span::Whole, 0..length)]].concat();
        for (span, bytes) in spans.clone() {
            assert_eq!(warm.read(CONTAINER, span).unwrap().payload, payload[bytes]);
        }

        memory.edit(CONTAINER, |bytes| damage(&mut rng, bytes));
        for objects in [warm, memory.objects()] {
            for (span, bytes) in spans.clone() {
                match objects.read(CONTAINER, span) {
                    Ok(part) => {
                        assert_eq!((part.key_generation, part.salt), (key_generation, salt));
                        assert_eq!(part.payload, payload[bytes]);
                    }
                    Err(error) => assert!(matches!(error, Error::Damaged(_)), "{error}"),
                }
            }
        }
        assert_ne!(memory.objects().inspect(CONTAINER, false).unwrap().health, Health::Sound);
    }
}

#[test]
fn arbitrary_bytes_and_lying_headers_give_errors_or_only_payload_and_padding() {
    let mut rng = Rng::with_seed(2);
    for round in 0..1000 {
        let memory = Memory::default();
        if round % 2 == 0 {
            let length = rng.usize(..9000);
            memory.edit(CONTAINER, |bytes| *bytes = noise(&mut rng, length));
        } else {
            put(&memory.objects(), CONTAINER, &[7; 5000]);
            let lie = rng.u32(..) >> rng.u8(..32);
            forge(&memory, [64, 72, 76][rng.usize(..3)], &lie.to_le_bytes());
        }
        for span in [Span::Whole, Span::Tail, Span::Range { offset: 0, length: 1 }] {
            if let Ok(part) = memory.objects().read(CONTAINER, span) {
                assert!(round % 2 == 1 && part.payload.iter().all(|byte| [7, 0].contains(byte)));
            }
        }
    }
}

#[test]
fn an_object_is_bound_to_its_name_and_a_newer_one_is_left_alone() {
    let memory = Memory::default();
    put(&memory.objects(), CONTAINER, b"payload");
    let file = memory.file(CONTAINER);
    for other in [name(ObjectKind::LogEntry, 0xab), name(ObjectKind::Container, 0xac)] {
        memory.edit(other, |bytes| bytes.clone_from(&file));
        assert!(matches!(memory.objects().read(other, Span::Whole), Err(Error::Damaged(_))));
    }
    forge(&memory, 8, &[2, 0]);
    let newer = memory.file(CONTAINER);
    assert!(matches!(memory.objects().read(CONTAINER, Span::Whole), Err(Error::NewerFormat)));
    assert!(matches!(memory.objects().inspect(CONTAINER, true), Err(Error::NewerFormat)));
    assert_eq!(memory.file(CONTAINER), newer);
}

#[test]
fn a_range_reads_and_checks_only_its_sectors() {
    let memory = Memory::default();
    let objects = memory.objects();
    put(&objects, CONTAINER, &vec![7; 100 * 4088 - 84]);
    objects.read(CONTAINER, Span::Whole).unwrap();
    assert_eq!(memory.take_reads(), [4096, 100 * 4096]);
    memory.edit(CONTAINER, |bytes| bytes[50 * 4096] = 0);
    let sector = |number: u64| Span::Range { offset: number * 4088 - 84, length: 4088 };
    objects.read(CONTAINER, sector(49)).unwrap();
    assert_eq!(memory.take_reads(), [84, 4096]);
    objects.read(CONTAINER, sector(51)).unwrap();
    assert_eq!(memory.take_reads(), [4096]);
}
