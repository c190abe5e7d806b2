use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use fastrand::Rng;
use sealstore_containers::{NewObject, ObjectId, ObjectKind, ObjectName, Objects, SegmentId};

pub(crate) const CONTAINER: ObjectName =
    ObjectName { kind: ObjectKind::Container, id: ObjectId(0xab) };

pub(crate) fn name(kind: ObjectKind, id: u128) -> ObjectName {
    ObjectName { kind, id: ObjectId(id) }
}

pub(crate) fn segment(number: u64) -> SegmentId {
    SegmentId(u128::from(number).to_be_bytes())
}

pub(crate) fn container(number: u64) -> ObjectId {
    ObjectId(number.into())
}

pub(crate) fn noise(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

pub(crate) fn put(objects: &Objects, name: ObjectName, payload: &[u8]) {
    let object = NewObject { name, key_generation: 1, salt: [2; 32], payload: &[payload], tail: 0 };
    objects.create(&object).unwrap();
}

pub(crate) type Files = BTreeMap<PathBuf, Vec<u8>>;

/// Every file under `dir`, by relative path.
pub(crate) fn read_files(dir: &Path) -> Files {
    let mut files = Files::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            let inner = read_files(&entry.path());
            files.extend(inner.into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        } else if let Ok(bytes) = fs::read(entry.path()) {
            files.insert(name, bytes);
        }
    }
    files
}

/// Makes `files` all that is under `dir`.
pub(crate) fn write_files(dir: &Path, files: &Files) {
    fs::remove_dir_all(dir).unwrap();
    fs::create_dir(dir).unwrap();
    for (path, bytes) in files {
        fs::create_dir_all(dir.join(path).parent().unwrap()).unwrap();
        fs::write(dir.join(path), bytes).unwrap();
    }
}

pub(crate) fn zero_sector(bytes: &mut [u8], sector: usize) {
    bytes.chunks_mut(4096).nth(sector).unwrap().fill(0);
}

/// Flips a bit, scrambles a sector, truncates or extends. The bytes always change.
pub(crate) fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    if bytes.is_empty() {
        return bytes.push(1);
    }
    let at = rng.usize(..bytes.len());
    match rng.u8(..6) {
        0 => bytes.truncate(at),
        1 => bytes.extend(noise(rng, 1 + at % 9)),
        2 => bytes.iter_mut().skip(at / 4096 * 4096).take(4096).for_each(|b| *b ^= rng.u8(1..)),
        3 => bytes[at % 84] ^= 1 << rng.u8(..8),
        _ => bytes[at] ^= 1 << rng.u8(..8),
    }
}
