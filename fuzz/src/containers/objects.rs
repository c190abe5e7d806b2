//! Envelopes, with their parity, spares and stripes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use sealstore_containers::{
    Error, Health, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span, Storage, Store,
    StoreOptions, Striping, fuzzing::ignoring_checksums, storage::LocalStorage,
};
use tempfile::TempDir;

use crate::input::{Seed, number, text};

const TAIL: usize = 9;
const SPANS: [Span; 3] = [Span::Tail, Span::Range { offset: 3, length: 20 }, Span::Whole];

fn name(kind: ObjectKind, id: u128) -> ObjectName {
    ObjectName { kind, id: ObjectId(id) }
}

fn object<'a>(name: ObjectName, payload: &'a [&'a [u8]]) -> NewObject<'a> {
    NewObject { name, key_generation: 1, salt: [7; 32], payload, tail: TAIL as u32 }
}

/// Each piece is a file: its kind, its id and its bytes. Container 1 is read even if it is missing.
pub(super) fn files(pieces: &[&[u8]]) -> bool {
    let (memory, mut names) = (Memory::default(), vec![name(ObjectKind::Container, 1)]);
    for piece in pieces.iter().take(6) {
        let Some((&[kind, ref id @ ..], file)) = piece.split_first_chunk::<17>() else { continue };
        let kind = ObjectKind::ALL[usize::from(kind) % ObjectKind::ALL.len()];
        memory.replace(name(kind, u128::from_be_bytes(*id)), &[file]).unwrap();
        names.push(name(kind.original(), u128::from_be_bytes(*id)));
    }
    let objects = Objects::new(memory, &StoreOptions::default());
    ignoring_checksums(|| {
        let read = |&name: &ObjectName| {
            let [_, range, whole] = SPANS.map(|span| objects.read(name, span));
            assert!(range.iter().all(|part| part.payload.len() == 20));
            objects.inspect(name, true).ok();
            whole.is_ok()
        };
        let valid: Vec<bool> = names.iter().map(read).collect();
        valid[0] || valid.last() == Some(&true)
    })
}

/// A container; a log entry's spare; and a stripe that has lost container 1.
pub(super) fn sample_files() -> Vec<Seed> {
    let (folder, mut options) = (TempDir::new().unwrap(), StoreOptions::default());
    let containers = [1, 2].map(|id| name(ObjectKind::Container, id));
    let entry = name(ObjectKind::LogEntry, 1);
    let memory = Memory::default();
    let with_parity = Objects::new(memory.clone(), &options);
    with_parity.create(&object(containers[0], &[&text(9, 0)])).unwrap();

    options.striping = Some(Striping::On { containers: 2, parity: 1 });
    options.parity_percent = 0;
    let store = Store::create(folder.path(), &options).unwrap();
    for name in [containers[0], containers[1], entry] {
        store.objects().create(&object(name, &[&text(5, 0)])).unwrap();
    }
    store.tend_stripes().unwrap();
    store.close().unwrap();
    let local = LocalStorage::new(folder.path());
    let piece = |storage: &dyn Storage, name: ObjectName| {
        let kind = ObjectKind::ALL.iter().position(|kind| *kind == name.kind).unwrap() as u8;
        [&[kind][..], &name.id.0.to_be_bytes(), &storage.read(name, 0, 1 << 20).unwrap()].concat()
    };
    let stripes = local.list(ObjectKind::Stripe, None, 9).unwrap().into_iter();
    let stripes = stripes.map(|id| name(ObjectKind::Stripe, id.0)).chain([containers[1]]);
    vec![
        vec![piece(&memory, containers[0])],
        vec![piece(&local, name(entry.kind.spare().unwrap(), 1))],
        stripes.map(|name| piece(&local, name)).collect(),
    ]
}

/// The first piece gives the percent of parity, and the payload's length. Each other is an offset
/// and bytes to put there, or with none, a length to cut the file to. No wrong byte may be read.
pub(super) fn damage(pieces: &[&[u8]]) -> bool {
    let Some((&percent, length)) = pieces[0].split_first() else { return false };
    let payload: Vec<u8> = (0..number(length) % 40_000 + 30).map(|at| (at % 251) as u8).collect();
    let (memory, mut options) = (Memory::default(), StoreOptions::default());
    options.parity_percent = percent % (StoreOptions::MAX_PARITY_PERCENT + 1);
    let (objects, name) = (Objects::new(memory.clone(), &options), name(ObjectKind::Container, 1));
    objects.create(&object(name, &[&payload])).unwrap();
    let sound = memory.read(name, 0, usize::MAX).unwrap();
    let mut file = sound.clone();
    for (offset, bytes) in pieces[1..].iter().filter_map(|piece| piece.split_first_chunk()) {
        let offset = usize::from(u16::from_le_bytes(*offset));
        // A checksum finds accidents, not a fuzzer that has learnt it. It finds any 32 bits.
        let bytes = &bytes[..bytes.len().min(3)];
        let touches = |at: usize| file.get(at) != sound.get(at);
        if bytes.is_empty() {
            file.truncate(offset);
        } else if !(offset.saturating_sub(4096)..offset + 4099).any(touches) {
            file.iter_mut().skip(offset).zip(bytes).for_each(|(old, new)| *old = *new);
        }
    }
    memory.replace(name, &[&file]).unwrap();

    let right = [&payload[payload.len() - TAIL..], &payload[3..23], &payload];
    let read = SPANS.map(|span| objects.read(name, span));
    assert!(read.iter().zip(right).all(|(read, right)| read.iter().all(|it| it.payload == right)));
    let health = objects.inspect(name, true).unwrap().health;
    assert_eq!(health == Health::Sound, file == sound);
    let is_whole = matches!(health, Health::Sound | Health::Mended);
    assert!(memory.read(name, 0, usize::MAX).unwrap() == if is_whole { sound } else { file });
    assert!(!is_whole || read.iter().all(Result::is_ok));
    is_whole
}

pub(super) fn sample_damage() -> Vec<Seed> {
    vec![
        vec![vec![2, 0, 1], vec![9, 0, 1, 2]],
        vec![vec![50, 0, 100], vec![0, 17, 0xff], vec![0, 60, 0xff], vec![0, 150]],
    ]
}

type Key = (u16, u128);

#[derive(Clone, Default)]
struct Memory(Arc<Mutex<BTreeMap<Key, Vec<u8>>>>);

fn key(name: ObjectName) -> Key {
    (name.kind as u16, name.id.0)
}

impl Storage for Memory {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        if self.size(name).is_ok() { Err(Error::AlreadyExists) } else { self.replace(name, pieces) }
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.0.lock().unwrap().insert(key(name), pieces.concat());
        Ok(())
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let files = self.0.lock().unwrap();
        let rest = files.get(&key(name)).ok_or(Error::NotFound)?.get(offset as usize..);
        Ok(rest.map_or(Vec::new(), |rest| rest[..length.min(rest.len())].to_vec()))
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.0.lock().unwrap().get(&key(name)).map(|it| it.len() as u64).ok_or(Error::NotFound)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let files = self.0.lock().unwrap();
        let ids = files.keys().rev().filter(|key| key.0 == kind as u16).map(|key| ObjectId(key.1));
        Ok(ids.filter(|id| below.is_none_or(|below| *id < below)).take(limit).collect())
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.0.lock().unwrap().remove(&key(name));
        Ok(())
    }
}
