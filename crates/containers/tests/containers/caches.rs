//! Damage to the files under `index/`, whether the store is closed, open or has crashed.

use std::{fs, os::unix::fs::FileExt, path::Path};

use fastrand::Rng;
use sealstore_containers::{
    CatalogUpdate, ContainerTags, Health, SegmentRecord, Store, StoreOptions, Tag,
};
use tempfile::TempDir;

use crate::support::{Files, container, noise, read_files, segment, write_files, zero_sector};

const UPDATES: u64 = 150;

fn open(dir: &Path) -> Store {
    Store::open(dir, &StoreOptions::default()).unwrap()
}

/// Some are long enough for sled to give them a file of their own.
fn record(number: u64) -> Vec<u8> {
    noise(&mut Rng::with_seed(number), if number.is_multiple_of(70) { 20_000 } else { 200 })
}

fn tag(number: u64) -> Tag {
    Tag::new(Rng::with_seed(number).u64(..))
}

fn filled() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut store = Store::create(dir.path(), &StoreOptions::default()).unwrap();
    for number in 1..=UPDATES {
        let cursor = bytes::Bytes::from(number.to_string());
        let tags = ContainerTags { container: container(number), tags: vec![tag(number)] };
        store.tags().unwrap().add(&[tags], &cursor).unwrap();
        let segments =
            vec![SegmentRecord { segment: segment(number), record: record(number).into() }];
        store
            .catalog()
            .unwrap()
            .update(&CatalogUpdate { cursor, segments, ..Default::default() })
            .unwrap();
        if number == UPDATES / 2 {
            drop(store);
            store = open(dir.path());
        }
    }
    dir
}

/// Checks that each cache holds all that its cursor says, and gives the cursors.
fn assert_truthful(store: &Store) -> [u64; 2] {
    let (catalog, tags) = (store.catalog().unwrap(), store.tags().unwrap());
    let cursors = [catalog.cursor(), tags.cursor()]
        .map(|cursor| str::from_utf8(&cursor).unwrap().parse().unwrap_or(0));
    for number in 1..=cursors[0] {
        assert_eq!(catalog.directory(&[segment(number)]).unwrap().1, [record(number)]);
    }
    for number in 1..=cursors[1] {
        assert_eq!(tags.find(&[tag(number)]), [Some(container(number))]);
    }
    cursors
}

/// `files` with one file under `index/` harmed, in each way and at a seeded place.
fn harmed(files: &Files, seed: u64) -> impl Iterator<Item = Files> {
    let mut rng = Rng::with_seed(seed);
    let paths = files.keys().filter(|path| path.starts_with("index") && !files[*path].is_empty());
    paths.flat_map(|path| (0..4).map(move |way| (path, way))).map(move |(path, way)| {
        let mut files = files.clone();
        let bytes = files.get_mut(path).unwrap();
        let at = rng.usize(..bytes.len());
        match way {
            0 => bytes[at] ^= rng.u8(1..),
            1 => zero_sector(bytes, at / 4096),
            2 => bytes.truncate(at),
            _ => drop(files.remove(path)),
        }
        files
    })
}

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SEALSTORE_SEEDS").map_or(1, |seeds| seeds.parse().unwrap())
}

/// Makes the catalog count as one that is too large to give up after every crash.
fn enlarge(dir: &Path) {
    fs::File::create(dir.join("index/catalog/ballast")).unwrap().set_len(33 << 20).unwrap();
}

#[test]
fn damage_to_a_closed_store_is_harmless_or_found() {
    let dir = filled();
    let sound = read_files(dir.path());
    let store = open(dir.path());
    assert_eq!(store.inspect_caches(false).unwrap(), Health::Sound);
    assert_eq!(assert_truthful(&store), [UPDATES; 2]);
    drop(store);
    for files in seeds().flat_map(|seed| harmed(&sound, seed)) {
        write_files(dir.path(), &files);
        let store = open(dir.path());
        let found = store.inspect_caches(false).unwrap();
        let mended = store.inspect_caches(true).unwrap();
        assert!(matches!(
            (found, mended),
            (Health::Sound, Health::Sound) | (Health::Mendable, Health::Mended)
        ));
        assert_truthful(&store);
    }
}

#[test]
fn a_large_catalog_survives_a_crash_but_never_with_a_gap() {
    let dir = filled();
    let mut crashed = read_files(dir.path());
    crashed.retain(|path, _| {
        path.starts_with("index/catalog") != path.ends_with("seal")
            || path.ends_with("sealstore.format")
    });
    let reopened = |files: &Files| {
        write_files(dir.path(), files);
        enlarge(dir.path());
        assert_truthful(&open(dir.path()))[0]
    };
    assert_eq!(reopened(&crashed), UPDATES);

    // It is closed now, and has a checksum whatever its size.
    fs::File::options()
        .write(true)
        .open(dir.path().join("index/catalog/ballast"))
        .unwrap()
        .write_all_at(&[1], 9)
        .unwrap();
    assert_eq!(assert_truthful(&open(dir.path()))[0], 0);

    for files in seeds().flat_map(|seed| harmed(&crashed, seed)) {
        reopened(&files);
    }
}

#[test]
fn damage_under_an_open_store_is_harmless_or_found_and_never_outlasts_it() {
    let dir = filled();
    let sound = read_files(dir.path());
    for seed in seeds() {
        for number in 0.. {
            write_files(dir.path(), &sound);
            let store = open(dir.path());
            let opened = read_files(dir.path());
            let Some(files) = harmed(&opened, seed).nth(number) else { break };
            for path in opened.keys().filter(|path| opened.get(*path) != files.get(*path)) {
                match files.get(path) {
                    Some(bytes) => fs::write(dir.path().join(path), bytes).unwrap(),
                    None => fs::remove_file(dir.path().join(path)).unwrap(),
                }
            }
            store.inspect_caches(true).unwrap();
            assert_truthful(&store);
            drop(store);
            assert_truthful(&open(dir.path()));
        }
    }
}

#[test]
fn a_marker_that_is_lost_under_an_open_store_is_found_and_written_again() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::create(dir.path(), &StoreOptions::default()).unwrap();
    let path = dir.path().join("sealstore.format");
    let sound = fs::read(&path).unwrap();
    for harm in [|path| fs::write(path, "damaged"), fs::remove_file] {
        harm(path.clone()).unwrap();
        let healths = [false, true, false].map(|mends| store.inspect_caches(mends).unwrap());
        assert_eq!(healths, [Health::Mendable, Health::Mended, Health::Sound]);
        assert_eq!(fs::read(&path).unwrap(), sound);
    }
}
