use std::fs;

use bytes::Bytes;
use fastrand::Rng;
use sealstore_containers::{
    Catalog, CatalogRecord, CatalogUpdate, SegmentRecord, SnapshotListId, Store, StoreOptions,
};

use crate::support::{damage, read_files, segment, write_files};

const LIST: SnapshotListId = SnapshotListId([1; 16]);

fn open(dir: &std::path::Path) -> Catalog {
    Catalog::open(dir, &StoreOptions::default()).unwrap()
}

fn record(position: u64) -> Bytes {
    position.to_le_bytes().repeat(32).into()
}

/// What one backup brings.
fn update(position: u64) -> CatalogUpdate {
    CatalogUpdate {
        clear: false,
        cursor: position.to_string().into(),
        records: vec![CatalogRecord {
            list: LIST,
            position,
            record: record(position),
            is_first: false,
        }],
        segments: vec![SegmentRecord {
            segment: segment(position),
            record: record(position).slice(..96),
        }],
    }
}

/// Checks that the catalog holds exactly what its cursor says, and gives that.
fn assert_consistent(catalog: &Catalog) -> u64 {
    let last = str::from_utf8(&catalog.cursor()).unwrap().parse().unwrap_or(0);
    let records: Vec<_> = (1..=last).map(record).collect();
    assert_eq!(catalog.records(LIST, 0, usize::MAX).unwrap(), records);
    for position in 1..=last + 1 {
        let (cursor, records) = catalog.directory(&[segment(position)]).unwrap();
        assert_eq!((cursor, records[0].is_empty()), (catalog.cursor(), position > last));
    }
    last
}

#[test]
fn shelves_are_ordered_and_apart_and_can_be_cleared() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = open(dir.path());
    for position in [256, 1, u64::MAX, 2] {
        catalog.update(&update(position)).unwrap();
    }
    assert_eq!(catalog.records(LIST, 2, 2).unwrap(), [record(2), record(256)]);
    assert_eq!(catalog.records(LIST, 257, 9).unwrap(), [record(u64::MAX)]);
    assert!(catalog.records(SnapshotListId([0; 16]), 0, 9).unwrap().is_empty());

    let position = |(number, record): (u64, &'static str)| SegmentRecord {
        segment: segment(number),
        record: record.into(),
    };
    let segments = [(2, "moved"), (1, "")].map(position).into();
    catalog.update(&CatalogUpdate { segments, ..update(3) }).unwrap();
    assert_eq!(catalog.directory(&[segment(1), segment(2)]).unwrap().1, ["", "moved"]);

    catalog.update(&CatalogUpdate { clear: true, ..update(1) }).unwrap();
    assert_eq!(assert_consistent(&catalog), 1);
}

#[test]
fn a_hundred_openings_keep_everything_in_little_space() {
    let dir = tempfile::tempdir().unwrap();
    for position in 1..=100 {
        let catalog = open(dir.path());
        assert_eq!(assert_consistent(&catalog), position - 1);
        catalog.update(&update(position)).unwrap();
        catalog.close().unwrap();
    }
    let bytes: usize = read_files(dir.path()).values().map(Vec::len).sum();
    assert!(bytes < 200_000, "{bytes} bytes");
}

#[test]
fn a_list_that_starts_afresh_gives_its_space_back() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = open(dir.path());
    let without_segments = |position| CatalogUpdate { segments: Vec::new(), ..update(position) };
    (1..=5000).for_each(|position| catalog.update(&without_segments(position)).unwrap());
    let mut restart = update(5001);
    restart.records[0].is_first = true;
    catalog.update(&restart).unwrap();
    catalog.shrink().unwrap();
    drop(catalog);
    assert!(read_files(dir.path()).values().map(Vec::len).sum::<usize>() < 100_000);
    let catalog = open(dir.path());
    assert_eq!(
        (catalog.records(LIST, 0, 9).unwrap(), catalog.cursor()),
        (vec![record(5001)], restart.cursor)
    );
}

#[test]
fn a_very_long_update_is_kept_and_a_list_that_starts_afresh_loses_it() {
    const LAST: u64 = 10_000;
    let dir = tempfile::tempdir().unwrap();
    let catalog = open(dir.path());
    catalog.update(&update(1)).unwrap();
    let mut long = update(LAST);
    for earlier in (2..LAST).map(update) {
        long.records.extend(earlier.records);
        long.segments.extend(earlier.segments);
    }
    catalog.update(&long).unwrap();
    assert_eq!(assert_consistent(&catalog), LAST);
    drop(catalog);

    let catalog = open(dir.path());
    assert_eq!(assert_consistent(&catalog), LAST);
    let mut afresh = update(LAST + 1);
    afresh.records[0].is_first = true;
    catalog.update(&afresh).unwrap();
    drop(catalog);
    let catalog = open(dir.path());
    assert_eq!(catalog.cursor(), afresh.cursor);
    assert_eq!(catalog.records(LIST, 0, usize::MAX).unwrap(), [record(LAST + 1)]);
}

#[test]
fn damage_to_any_file_empties_the_catalog() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = open(dir.path());
    (1..=60).for_each(|position| catalog.update(&update(position)).unwrap());
    drop(catalog);
    let sound = read_files(dir.path());
    let mut rng = Rng::with_seed(3);
    for path in sound.keys().cycle().take(30) {
        let mut files = sound.clone();
        match rng.u8(..4) {
            0 => drop(files.remove(path)),
            _ => damage(&mut rng, files.get_mut(path).unwrap()),
        }
        write_files(dir.path(), &files);
        let catalog = open(dir.path());
        assert_eq!(assert_consistent(&catalog), 0, "{path:?}");
        catalog.update(&update(1)).unwrap();
    }
    write_files(dir.path(), &sound);
    assert_eq!(assert_consistent(&open(dir.path())), 60);
}

#[test]
fn a_crash_leaves_what_the_cursor_says() {
    let (dir, crashed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    open(dir.path()).update(&update(1)).unwrap();
    let catalog = open(dir.path());
    (2..=300).for_each(|position| catalog.update(&update(position)).unwrap());
    write_files(crashed.path(), &read_files(dir.path()));
    assert_consistent(&open(crashed.path()));
}

#[test]
fn memory_stands_in_for_a_folder_that_cannot_be_written() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("file"), "").unwrap();
    let catalog = open(&dir.path().join("file/catalog"));
    catalog.update(&update(1)).unwrap();
    assert_eq!(assert_consistent(&catalog), 1);
    catalog.close().unwrap();
}

#[test]
fn a_stand_in_that_outgrows_its_memory_loses_nothing_and_goes_back_when_it_can() {
    let dir = tempfile::tempdir().unwrap();
    let (obstacle, home) = (dir.path().join("file"), dir.path().join("file/catalog"));
    fs::write(&obstacle, "").unwrap();
    let mut options = StoreOptions::default();
    options.catalog_memory = 400_000;
    let catalog = Catalog::open(&home, &options).unwrap();
    (1..=1500).for_each(|position| catalog.update(&update(position)).unwrap());
    assert_eq!(assert_consistent(&catalog), 1500);
    fs::remove_file(obstacle).unwrap();
    catalog.shrink().unwrap();
    catalog.close().unwrap();
    assert_eq!(assert_consistent(&open(&home)), 1500);
}

/// sled puts large pages in files of their own. Once it could not make one, as on a disk that is
/// out of inodes, flushing it hangs for ever and takes every database in the process with it.
#[test]
fn a_file_that_sled_cannot_make_hangs_neither_this_catalog_nor_another() {
    let [dir, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let (catalog, bystander) = (open(dir.path()), open(other.path()));
    fs::remove_dir(dir.path().join("blobs")).unwrap();
    let mut large = update(1);
    large.records[0].record = vec![7; 100_000].into();
    catalog.update(&large).unwrap_err();
    assert!(catalog.cursor().is_empty());

    catalog.update(&CatalogUpdate { clear: true, ..large }).unwrap();
    assert_eq!(catalog.records(LIST, 0, 9).unwrap(), [vec![7; 100_000]]);
    catalog.shrink().unwrap();
    catalog.close().unwrap();
    assert_eq!(open(dir.path()).cursor(), "1");
    bystander.update(&update(1)).unwrap();
    assert_eq!(assert_consistent(&bystander), 1);
}

/// Its latest changes move to the lower layer after some 80 updates.
fn open_layered(dir: &std::path::Path) -> Catalog {
    let mut options = StoreOptions::default();
    options.catalog_memory = 1 << 20;
    Catalog::open(dir, &options).unwrap()
}

fn bytes_in(dir: &std::path::Path) -> usize {
    read_files(dir).values().map(Vec::len).sum()
}

#[test]
fn a_large_catalog_keeps_sled_small_and_gives_its_space_back() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = open_layered(dir.path());
    (1..=3000).for_each(|position| catalog.update(&update(position)).unwrap());
    drop(catalog);
    let (all, older) = (bytes_in(dir.path()), bytes_in(&dir.path().join("runs")));
    assert!(older > 1_000_000 && all - older < 400_000, "{older} of {all}");

    let catalog = open_layered(dir.path());
    assert_eq!(assert_consistent(&catalog), 3000);
    let mut restart = update(3001);
    restart.records[0].is_first = true;
    let forgotten = |number| SegmentRecord { segment: segment(number), record: Bytes::new() };
    restart.segments.extend((2..=3000).map(forgotten));
    catalog.update(&restart).unwrap();
    for _ in 0..2 {
        assert_eq!(catalog.records(LIST, 0, 9).unwrap(), [record(3001)]);
        let found = catalog.directory(&[1, 2, 3000, 3001].map(segment)).unwrap().1;
        assert_eq!(Vec::from_iter(found.iter().map(Bytes::len)), [96, 0, 0, 96]);
        catalog.shrink().unwrap();
    }
    drop(catalog);
    assert!(bytes_in(dir.path()) < 100_000);
    assert_eq!(open_layered(dir.path()).cursor(), restart.cursor);
}

#[test]
fn a_large_catalog_that_is_all_in_sled_moves_down_at_its_first_update() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = open(dir.path());
    (1..=500).for_each(|position| catalog.update(&update(position)).unwrap());
    drop(catalog);
    open_layered(dir.path()).update(&update(501)).unwrap();
    assert!(bytes_in(&dir.path().join("runs")) > 200_000);
    assert_eq!(assert_consistent(&open(dir.path())), 501);
}

#[test]
fn a_crash_or_layers_of_different_times_lose_only_the_latest_changes() {
    let [dir, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let mut states = Vec::new();
    for positions in [1..=20, 21..=300, 301..=600] {
        let catalog = open_layered(dir.path());
        positions.for_each(|position| catalog.update(&update(position)).unwrap());
        states.push(read_files(dir.path()));
        drop(catalog);
        states.push(read_files(dir.path()));
    }
    write_files(other.path(), &states[4]);
    assert!(assert_consistent(&open_layered(other.path())) > 500);
    for (upper, lower) in states.iter().flat_map(|it| states.iter().map(move |other| (it, other))) {
        let upper = upper.iter().filter(|(path, _)| !path.starts_with("runs"));
        let files = upper.chain(lower.iter().filter(|(path, _)| path.starts_with("runs")));
        write_files(other.path(), &files.map(|(path, it)| (path.clone(), it.clone())).collect());
        let catalog = open_layered(other.path());
        let last = assert_consistent(&catalog);
        catalog.update(&update(last + 1)).unwrap();
        drop(catalog);
        assert_eq!(assert_consistent(&open_layered(other.path())), last + 1);
    }
}

#[test]
fn damage_to_the_lower_layer_fails_a_read_and_empties_the_catalog() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = open_layered(dir.path());
    (1..=100).for_each(|position| catalog.update(&update(position)).unwrap());
    drop(catalog);
    let mut files = read_files(dir.path());
    let is_run = |path: &std::path::Path| path.extension().is_some_and(|it| it == "run");
    files.iter_mut().filter(|(path, _)| is_run(path)).for_each(|(_, bytes)| bytes[40] ^= 1);
    write_files(dir.path(), &files);
    let catalog = open_layered(dir.path());
    catalog.records(LIST, 0, 9).unwrap_err();
    assert!(catalog.cursor().is_empty());
    drop(catalog);
    assert_eq!(assert_consistent(&open_layered(dir.path())), 0);
}

#[test]
fn a_reader_beside_the_writer_uses_the_lower_layer_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut options = StoreOptions::default();
    options.catalog_memory = 1 << 20;
    let writer = Store::create(dir.path(), &options).unwrap();
    let write = |position| writer.catalog().unwrap().update(&update(position)).unwrap();
    (1..=300).for_each(write);
    let reader = Store::open_read_only(dir.path(), &options).unwrap();
    (301..=900).for_each(write);
    let read = reader.catalog().unwrap();
    let last = assert_consistent(read);
    assert!(last > 200);
    (last + 1..=500).for_each(|position| read.update(&update(position)).unwrap());
    assert_eq!(assert_consistent(read), 500);
    read.update(&CatalogUpdate { clear: true, ..update(1) }).unwrap();
    assert_eq!(assert_consistent(read), 1);
    drop((reader, writer));
    let reader = Store::open_read_only(dir.path(), &options).unwrap();
    assert_eq!(assert_consistent(reader.catalog().unwrap()), 900);
}
