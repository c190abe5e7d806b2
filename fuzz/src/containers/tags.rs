//! The files of the tag index.

use std::fs;

use sealstore_containers::{
    ContainerTags, ObjectId, StoreOptions, Tag, TagIndex, fuzzing::ignoring_checksums,
};
use tempfile::TempDir;

use crate::{input::Seed, site::read_all};

fn tags(numbers: std::ops::Range<u64>) -> Vec<Tag> {
    numbers.map(|number| Tag::new(number.wrapping_mul(0x9e37_79b9_7f4a_7c15))).collect()
}

/// The manifest, and then the runs by their numbers. Whatever they hold, what is added is found.
pub(super) fn files(pieces: &[&[u8]]) -> bool {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("tags.manifest"), pieces[0]).unwrap();
    for (number, run) in pieces[1..].iter().take(8).enumerate() {
        fs::write(folder.path().join(format!("tags.{number}.run")), run).unwrap();
    }
    ignoring_checksums(|| {
        let index = TagIndex::open(folder.path(), &StoreOptions::default());
        // One look-up reads pages, and many read the whole run.
        index.find(&tags(1..2));
        let is_valid = index.find(&tags(0..200)).iter().any(Option::is_some);
        let new = ContainerTags { container: ObjectId(77), tags: tags(90..150) };
        if index.add(std::slice::from_ref(&new), b"cursor").is_ok() {
            assert!(index.find(&new.tags).iter().all(|hit| *hit == Some(new.container)));
        }
        index.prune(|| Ok(vec![ObjectId(1), new.container])).ok();
        index.close().ok();
        is_valid
    })
}

pub(super) fn sample_files() -> Vec<Seed> {
    let folder = TempDir::new().unwrap();
    for (container, numbers) in [(1, 0..140), (2, 135..145)] {
        let index = TagIndex::open(folder.path(), &StoreOptions::default());
        let container = ContainerTags { container: ObjectId(container), tags: tags(numbers) };
        index.add(&[container], b"cursor").and_then(|()| index.close()).unwrap();
    }
    let mut seed = vec![Vec::new(); 9];
    for (name, bytes) in read_all(folder.path()) {
        let number = name.to_str().unwrap().split('.').nth(1).unwrap().parse::<usize>();
        seed[number.map_or(0, |number| number + 1)] = bytes;
    }
    vec![seed]
}
