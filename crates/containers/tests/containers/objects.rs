use std::{
    fs,
    sync::{Arc, Mutex},
};

use fastrand::Rng;
use sealstore_containers::{
    Error, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span, Storage, StoreOptions,
    storage::{LocalStorage, conformance},
};

use crate::support::{damage, name, noise, put};

const NAME: ObjectName = ObjectName { kind: ObjectKind::Container, id: ObjectId(0xab) };

/// One object in memory, whatever its name, with the length of each read.
#[derive(Clone, Default)]
struct Slot {
    bytes: Arc<Mutex<Vec<u8>>>,
    reads: Arc<Mutex<Vec<usize>>>,
}

impl Slot {
    fn objects(&self) -> Objects {
        Objects::new(self.clone(), &StoreOptions::default())
    }

    fn edit(&self, edit: impl FnOnce(&mut Vec<u8>)) {
        edit(&mut self.bytes.lock().unwrap());
    }

    /// Changes the header, and gives it the right checksum.
    fn forge(&self, at: usize, field: &[u8]) {
        self.edit(|bytes| {
            bytes[at..at + field.len()].copy_from_slice(field);
            let checksum = crc32fast::hash(&bytes[..80]);
            bytes[80..84].copy_from_slice(&checksum.to_le_bytes());
        });
    }

    fn take_reads(&self) -> Vec<usize> {
        std::mem::take(&mut self.reads.lock().unwrap())
    }
}

impl Storage for Slot {
    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.create(name, pieces)
    }

    fn create(&self, _: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.edit(|bytes| *bytes = pieces.concat());
        Ok(())
    }

    fn read(&self, _: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.reads.lock().unwrap().push(length);
        let bytes = self.bytes.lock().unwrap();
        let rest = bytes.get(offset as usize..).unwrap_or_default();
        Ok(rest[..length.min(rest.len())].to_vec())
    }

    fn size(&self, _: ObjectName) -> Result<u64, Error> {
        Ok(self.bytes.lock().unwrap().len() as u64)
    }

    fn list(&self, _: ObjectKind, _: Option<ObjectId>, _: usize) -> Result<Vec<ObjectId>, Error> {
        Ok(Vec::new())
    }

    fn remove(&self, _: ObjectName) -> Result<(), Error> {
        Ok(())
    }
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
    for _ in 0..3000 {
        let edge = (rng.usize(1..4) * 4096 - 84 - 8) + rng.usize(..12);
        let length = [0, rng.usize(..200), edge, rng.usize(..30_000)][rng.usize(..4)];
        let payload = noise(&mut rng, length);
        let pieces: Vec<&[u8]> = payload.chunks(rng.usize(1..9000)).collect();
        let tail = rng.usize(..=length);
        let slot = Slot::default();
        let (key_generation, salt) = (rng.u32(..), [rng.u8(..); 32]);
        let new = NewObject { name: NAME, key_generation, salt, payload: &pieces, tail: tail as _ };
        let warm = slot.objects();
        warm.create(&new).unwrap();

        let start = rng.usize(..=length);
        let end = rng.usize(start..=length);
        let range = Span::Range { offset: start as u64, length: (end - start) as u64 };
        let spans = [(range, start..end), (Span::Tail, length - tail..length)];
        let spans = [&spans[..], &[(Span::Whole, 0..length)]].concat();
        for (span, bytes) in spans.clone() {
            assert_eq!(warm.read(NAME, span).unwrap().payload, payload[bytes]);
        }

        slot.edit(|bytes| damage(&mut rng, bytes));
        for objects in [warm, slot.objects()] {
            for (span, bytes) in spans.clone() {
                match objects.read(NAME, span) {
                    Ok(part) => {
                        assert_ne!(span, Span::Whole, "a whole read finds all damage");
                        assert_eq!((part.key_generation, part.salt), (key_generation, salt));
                        assert_eq!(part.payload, payload[bytes]);
                    }
                    Err(error) => assert!(matches!(error, Error::Damaged(_)), "{error}"),
                }
            }
        }
    }
}

#[test]
fn arbitrary_bytes_and_lying_headers_give_errors() {
    let mut rng = Rng::with_seed(2);
    let slot = Slot::default();
    for round in 0..3000 {
        if round % 2 == 0 {
            let length = rng.usize(..5000);
            slot.edit(|bytes| *bytes = noise(&mut rng, length));
        } else {
            put(&slot.objects(), NAME, &[0; 5000]);
            let lengths = [rng.u64(..) >> rng.u8(..64), rng.u64(..) >> rng.u8(32..64)];
            slot.forge(64, &lengths.map(u64::to_le_bytes).concat());
        }
        assert!(slot.objects().read(NAME, Span::Whole).is_err());
        assert!(slot.objects().read(NAME, Span::Range { offset: 0, length: 1 }).is_err());
        assert!(slot.objects().read(NAME, Span::Tail).ok().is_none_or(|p| p.payload.is_empty()));
    }
}

#[test]
fn an_object_is_bound_to_its_name_and_version() {
    let slot = Slot::default();
    put(&slot.objects(), NAME, b"payload");
    for other in [name(ObjectKind::LogEntry, 0xab), name(ObjectKind::Container, 0xac)] {
        assert!(matches!(slot.objects().read(other, Span::Whole), Err(Error::Damaged(_))));
    }
    slot.forge(8, &[2, 0]);
    assert!(matches!(slot.objects().read(NAME, Span::Whole), Err(Error::NewerFormat)));
}

#[test]
fn a_range_reads_and_checks_only_its_sectors() {
    let slot = Slot::default();
    let objects = slot.objects();
    put(&objects, NAME, &vec![7; 100 * 4096 - 84]);
    slot.edit(|bytes| bytes[50 * 4096] = 0);
    let sector = |number: u64| Span::Range { offset: number * 4096 - 84, length: 4096 };
    objects.read(NAME, sector(49)).unwrap();
    assert_eq!(slot.take_reads(), [84, 4096, 400]);
    objects.read(NAME, sector(51)).unwrap();
    assert_eq!(slot.take_reads(), [4096]);
    assert!(matches!(objects.read(NAME, sector(50)), Err(Error::Damaged(_))));

    let mut options = StoreOptions::default();
    options.envelope_memory = 0;
    let forgetful = Objects::new(slot.clone(), &options);
    forgetful.read(NAME, sector(99)).unwrap();
    slot.take_reads();
    forgetful.read(NAME, sector(99)).unwrap();
    assert_eq!(slot.take_reads(), [84, 4096 + 400]);
}
