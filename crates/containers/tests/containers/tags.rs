use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use fastrand::Rng;
use sealstore_containers::{ContainerTags, StoreOptions, Tag, TagIndex};

use crate::support::{container, damage, read_files, write_files};

fn open(dir: &Path, memory: usize) -> TagIndex {
    let mut options = StoreOptions::default();
    options.index_memory = memory;
    TagIndex::open(dir, &options)
}

/// `count` uniform tags, the same each time for a container.
fn uniform(number: u64, count: usize) -> ContainerTags {
    let mut rng = Rng::with_seed(number);
    let tags = (0..count).map(|_| Tag::new(rng.u64(..))).collect();
    ContainerTags { container: container(number), tags }
}

fn add(index: &TagIndex, update: &ContainerTags, number: u64) {
    index.add(std::slice::from_ref(update), number.to_string().as_bytes()).unwrap();
}

fn cursor(index: &TagIndex) -> u64 {
    str::from_utf8(&index.cursor()).unwrap().parse().unwrap_or(0)
}

fn holds(index: &TagIndex, update: &ContainerTags) -> bool {
    index.find(&update.tags).iter().all(|hit| *hit == Some(update.container))
}

#[test]
fn runs_that_the_page_cache_has_dropped_give_the_same_answers() {
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let updates = [1, 2, 3].map(|number| uniform(number, 20_000));
    let index = open(dir.path(), 100_000);
    (1..).zip(&updates[..2]).for_each(|(number, update)| add(&index, update, number));
    drop(index);
    let index = open(dir.path(), 0);
    for (update, is_held) in updates.iter().zip([true, true, false]) {
        for entry in fs::read_dir(dir.path()).unwrap() {
            let file = fs::File::open(entry.unwrap().path()).unwrap();
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
        }
        let wanted = is_held.then_some(update.container);
        assert!(index.find(&update.tags).iter().all(|hit| *hit == wanted));
    }
}

#[test]
fn it_agrees_with_a_hash_map_through_reopenings_and_crashes() {
    for (seed, memory) in [(1, 0), (2, 100_000), (3, 400_000), (4, 64 << 20)] {
        let mut rng = Rng::with_seed(seed);
        // Uniform tags, and dense ones at both ends, where interpolation guesses worst.
        let mut pool = uniform(seed, 12_000).tags;
        pool.extend((0..2000).flat_map(|low| [Tag::new(low), Tag::new(!low)]));
        let dir = tempfile::tempdir().unwrap();
        let mut index = open(dir.path(), memory);
        let mut log: Vec<ContainerTags> = Vec::new();
        let mut closed_at = 0;
        for _ in 0..120 {
            match rng.u8(..40) {
                0 => {
                    index.clear().unwrap();
                    (log, closed_at) = (Vec::new(), 0);
                }
                1..=4 => {
                    drop(index);
                    (index, closed_at) = (open(dir.path(), memory), log.len() as u64);
                }
                5..=8 => {
                    // The merger may be at work, so the copy may even lack a run that it names.
                    let files = read_files(dir.path());
                    drop(index);
                    write_files(dir.path(), &files);
                    index = open(dir.path(), memory);
                    let reached = cursor(&index);
                    assert!(reached >= closed_at || memory < 1 << 20);
                    for number in reached + 1..=log.len() as u64 {
                        add(&index, &log[number as usize - 1], number);
                    }
                }
                _ => {
                    let tags = (0..rng.usize(..700)).map(|_| pool[rng.usize(..pool.len())]);
                    let tags = tags.collect();
                    log.push(ContainerTags { container: container(rng.u64(..50)), tags });
                    add(&index, &log[log.len() - 1], log.len() as u64);
                    if rng.u8(..4) > 0 {
                        continue;
                    }
                }
            }
            let pairs =
                log.iter().flat_map(|each| each.tags.iter().map(|tag| (*tag, each.container)));
            let model: HashMap<_, _> = pairs.collect();
            let expected: Vec<_> = pool.iter().map(|tag| model.get(tag).copied()).collect();
            assert!(index.find(&pool) == expected, "seed {seed}, after {} updates", log.len());
            assert_eq!(cursor(&index), log.len() as u64);
        }
    }
}

#[test]
fn look_ups_miss_nothing_while_runs_are_written_and_merged() {
    let dir = tempfile::tempdir().unwrap();
    let index = open(dir.path(), 400_000);
    add(&index, &uniform(1, 1000), 1);
    let added = AtomicU64::new(1);
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for number in 2..=100 {
                add(&index, &uniform(number, 1000), number);
                added.store(number, Ordering::SeqCst);
            }
        });
        let mut rng = Rng::with_seed(5);
        while !writer.is_finished() {
            let newest = added.load(Ordering::SeqCst);
            assert!(holds(&index, &uniform(newest, 1000)));
            assert!(holds(&index, &uniform(rng.u64(1..=newest), 100)));
        }
    });
    drop(index);
    let files = read_files(dir.path());
    let bytes: usize = files.values().map(Vec::len).sum();
    assert!(files.len() <= 6 && bytes < 1_020_000, "{} files, {bytes} bytes", files.len());
}

#[test]
fn merges_drop_superseded_entries() {
    let dir = tempfile::tempdir().unwrap();
    for number in 1..=10 {
        let update = ContainerTags { container: container(number), ..uniform(0, 1000) };
        add(&open(dir.path(), 1 << 20), &update, number);
    }
    let bytes: usize = read_files(dir.path()).values().map(Vec::len).sum();
    assert!(bytes < 11_000, "{bytes} bytes");
}

#[test]
fn damage_gives_misses_and_an_empty_cursor_until_a_rebuild() {
    let dir = tempfile::tempdir().unwrap();
    let old = uniform(1, 4000);
    let new = ContainerTags { container: container(2), tags: old.tags[..500].to_vec() };
    add(&open(dir.path(), 1 << 20), &old, 1);
    add(&open(dir.path(), 1 << 20), &new, 2);
    let sound = read_files(dir.path());
    assert_eq!(sound.len(), 3);
    let mut rng = Rng::with_seed(6);
    for (round, path) in sound.keys().cycle().take(60).enumerate() {
        let mut files = sound.clone();
        damage(&mut rng, files.get_mut(path).unwrap());
        write_files(dir.path(), &files);
        let memory = [0, 1 << 20][round % 2];
        let mut index = open(dir.path(), memory);
        let opened_at = cursor(&index);
        for (at, hit) in index.find(&old.tags).into_iter().enumerate() {
            assert!(hit.is_none_or(|hit| hit == container(if at < 500 { 2 } else { 1 })));
        }
        // Only a page that no look-up needed can hide its damage.
        if cursor(&index) == 2 {
            assert!(index.find(&old.tags).iter().all(Option::is_some));
            continue;
        }
        if opened_at == 2 {
            add(&index, &uniform(3, 10), 3);
            assert_eq!(cursor(&index), 0);
            if rng.bool() {
                drop(index);
                index = open(dir.path(), memory);
                assert_eq!(cursor(&index), 0);
            }
        }
        index.clear().unwrap();
        add(&index, &old, 1);
        assert!(cursor(&index) == 1 && holds(&index, &old));
    }
}

#[test]
fn the_cursor_never_passes_an_update_that_failed() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("index");
    let index = open(&path, 0);
    add(&index, &uniform(1, 10), 1);
    fs::write(&path, "in the way").unwrap();
    index.add(&[uniform(2, 10)], b"2").unwrap_err();
    fs::remove_file(&path).unwrap();
    add(&index, &uniform(3, 10), 3);
    assert_eq!(cursor(&index), 1);
    (2..=3).for_each(|number| add(&index, &uniform(number, 10), number));
    assert_eq!(cursor(&index), 3);
    assert!((1..=3).all(|number| holds(&index, &uniform(number, 10))));
}

#[test]
fn a_crash_loses_only_the_memtable_and_unfinished_files_are_removed() {
    let (dir, crashed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let index = open(dir.path(), 0);
    (1..=2).for_each(|number| add(&index, &uniform(number, 100), number));
    let saved = read_files(dir.path());
    let mut files = saved.clone();
    files.extend(["tags.2.run", "tags.manifest.next"].map(|name| (name.into(), vec![1; 9])));
    write_files(crashed.path(), &files);

    let index = open(crashed.path(), 0);
    assert!(cursor(&index) == 1 && holds(&index, &uniform(1, 100)));
    assert_eq!(read_files(crashed.path()), saved);
}
