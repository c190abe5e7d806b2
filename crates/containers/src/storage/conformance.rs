//! The behaviour that every [`Storage`] must show.

use std::{panic, thread};

use super::Storage;
use crate::{Error, ObjectId, ObjectKind, ObjectName};

/// Exercises an empty back end, and leaves it empty.
///
/// Durability cannot be seen from here: that takes a disk that can lose power.
///
/// # Panics
///
/// If the back end breaks the contract. Call it from a test.
pub fn check(storage: &impl Storage) -> Result<(), Error> {
    reads_give_what_was_written(storage)?;
    one_of_many_creators_wins(storage)?;
    replacements_are_whole(storage)?;
    many_are_removed_at_once(storage)?;
    listings_are_ordered_and_paged(storage)
}

fn many_are_removed_at_once(storage: &impl Storage) -> Result<(), Error> {
    let names =
        [1, 2, 3, 4].map(|id| ObjectName { kind: ObjectKind::Checkpoint, id: ObjectId(id) });
    names[1..].iter().try_for_each(|&name| storage.create(name, &[b"x"]))?;
    assert_eq!(storage.total_size(ObjectKind::Checkpoint)?, 3);
    storage.remove_all(&[])?;
    storage.remove_all(&names[..3])?;
    assert_eq!(storage.list(ObjectKind::Checkpoint, None, 9)?, [ObjectId(4)]);
    storage.remove_all(&names)
}

fn reads_give_what_was_written(storage: &impl Storage) -> Result<(), Error> {
    let name = ObjectName { kind: ObjectKind::Container, id: ObjectId(1) };
    assert!(matches!(storage.read(name, 0, 1), Err(Error::NotFound)));
    assert!(matches!(storage.size(name), Err(Error::NotFound)));
    storage.remove(name)?;

    let large: Vec<u8> = (0..300_000u32).map(|at| (at % 251) as u8).collect();
    let pieces: [&[u8]; 4] = [b"head", b"", &large, b"tail"];
    storage.create(name, &pieces)?;
    assert!(matches!(storage.create(name, &[b"other"]), Err(Error::AlreadyExists)));
    assert_eq!(storage.size(name)?, 300_008);
    assert!(storage.read(name, 0, usize::MAX)? == pieces.concat());
    assert_eq!(storage.read(name, 2, 4)?, b"ad\x00\x01");
    assert_eq!(storage.read(name, 300_004, 100)?, b"tail");
    for (offset, length) in [(5, 0), (300_008, 1), (u64::MAX, usize::MAX)] {
        assert_eq!(storage.read(name, offset, length)?, b"");
    }
    storage.remove(name)?;
    assert!(matches!(storage.read(name, 0, 1), Err(Error::NotFound)));

    let empty = ObjectName { id: ObjectId(2), ..name };
    storage.create(empty, &[])?;
    assert_eq!((storage.size(empty)?, storage.read(empty, 0, 1)?), (0, Vec::new()));
    storage.remove(empty)
}

fn one_of_many_creators_wins(storage: &impl Storage) -> Result<(), Error> {
    let name = ObjectName { kind: ObjectKind::LogEntry, id: ObjectId(77) };
    let mut results = [const { Ok(()) }; 8];
    thread::scope(|scope| {
        for (racer, result) in (0u8..).zip(&mut results) {
            scope.spawn(move || *result = storage.create(name, &[&[racer]]));
        }
    });
    let mut winners = Vec::new();
    for (racer, result) in (0u8..).zip(results) {
        match result {
            Ok(()) => winners.push(racer),
            Err(Error::AlreadyExists) => {}
            Err(error) => return Err(error),
        }
    }
    assert_eq!(storage.read(name, 0, 8)?, winners);
    storage.remove(name)
}

fn replacements_are_whole(storage: &impl Storage) -> Result<(), Error> {
    let name = ObjectName { kind: ObjectKind::Container, id: ObjectId(3 << 124) };
    let (long, short) = (vec![1; 100_000], vec![2; 5_000]);
    storage.replace(name, &[&long[..9], &long[9..]])?;
    assert!(matches!(storage.create(name, &[b"other"]), Err(Error::AlreadyExists)));
    thread::scope(|scope| {
        let mender = scope.spawn(|| {
            [&short, &long, &short].iter().try_for_each(|bytes| storage.replace(name, &[bytes]))
        });
        while !mender.is_finished() {
            let seen = storage.read(name, 0, usize::MAX)?;
            assert!(seen == long || seen == short, "a reader saw half a replacement");
            thread::yield_now();
        }
        mender.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })?;
    assert!(storage.read(name, 0, usize::MAX)? == short);
    assert_eq!(storage.list(name.kind, None, 5)?, [name.id]);
    storage.remove(name)
}

fn listings_are_ordered_and_paged(storage: &impl Storage) -> Result<(), Error> {
    let ids = [u128::MAX, 1 << 127, 1 << 64, 0x10000, 0x1000, 0xfff, 10, 9, 0].map(ObjectId);
    for &kind in ObjectKind::ALL {
        assert_eq!(storage.list(kind, None, 5)?, [], "other kinds must not show");
        ids.iter().try_for_each(|&id| storage.create(ObjectName { kind, id }, &[b"x"]))?;
    }
    for &kind in ObjectKind::ALL {
        assert_eq!(storage.list(kind, None, usize::MAX)?, ids);
        assert_eq!(storage.list(kind, None, 0)?, []);
        let mut below = None;
        for page in ids.chunks(2) {
            assert_eq!(storage.list(kind, below, 2)?, page);
            below = page.last().copied();
        }
        assert_eq!(storage.list(kind, below, 2)?, []);
        for id in ids {
            assert_eq!(storage.list(kind, None, 1)?, [id], "removed objects must not show");
            storage.remove(ObjectName { kind, id })?;
        }
    }
    Ok(())
}
