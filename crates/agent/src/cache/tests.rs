use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use sealstore_client::SnapshotId;

use super::record::CacheHeader;
use super::*;

fn chunk(number: u64) -> Record {
    let key = key_of(blake3::hash(&number.to_le_bytes()));
    Record { key, kind: RecordKind::Chunk, offset: number * 100, len: 100 }
}

fn write(folder: &CacheFolder, id: u8, records: u64, complete: bool) -> PathBuf {
    let mut writer = folder.start_writer().unwrap();
    (0..records).for_each(|number| writer.push(&chunk(number)));
    writer.pending_header().unwrap().write(SnapshotId::from_bytes([id; 16]), complete).unwrap();
    writer.path().to_owned()
}

fn usable(folder: &CacheFolder) -> Vec<u8> {
    let loaded = folder.candidates().into_iter().filter_map(|candidate| candidate.load());
    loaded.map(|reader| reader.snapshot.to_bytes()[0]).collect()
}

#[test]
fn any_altered_byte_or_lost_tail_disqualifies_a_file() {
    let root = tempfile::tempdir().unwrap();
    let folder = CacheFolder::new(root.path(), "tenant", "name");
    let path = write(&folder, 1, 3, true);
    let good = fs::read(&path).unwrap();
    assert_eq!(usable(&folder), [1]);
    // The seven high bytes of the flag mean the same whatever they hold.
    for at in (0..good.len()).filter(|at| !(33..40).contains(at)) {
        let mut bad = good.clone();
        bad[at] ^= 1;
        for bytes in [&bad, &good[..at]] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(usable(&folder), [0u8; 0], "{at}");
        }
    }
}

#[test]
fn a_file_that_others_could_write_is_not_used() {
    let root = tempfile::tempdir().unwrap();
    let folder = CacheFolder::new(root.path(), "tenant", "name");
    fs::set_permissions(write(&folder, 1, 3, true), fs::Permissions::from_mode(0o666)).unwrap();
    assert!(usable(&folder).is_empty());
}

#[test]
fn a_sampled_table_finds_nearly_all_of_a_run() {
    let root = tempfile::tempdir().unwrap();
    let path = write(&CacheFolder::new(root.path(), "tenant", "name"), 1, 100_000, true);
    let header = CacheHeader::decode(fs::read(&path).unwrap().first_chunk().unwrap()).unwrap();
    let mut reader = CacheReader::load(File::open(path).unwrap(), header, 4096).unwrap();
    // Two runs out of order, each with one chunk in ten gone.
    let wanted = (60_000..100_000).chain(10_000..50_000).filter(|number| number % 10 != 0);
    let missed = wanted.filter(|&number| {
        let found = reader.find(&chunk(number).key, RecordKind::Chunk);
        assert!(found.is_none_or(|found| found == (number, chunk(number))));
        found.is_none()
    });
    assert!(missed.count() < 300);
    assert_eq!(reader.find(&chunk(200_000).key, RecordKind::Chunk), None);
}

#[test]
fn a_name_uses_its_own_files_and_a_new_name_borrows() {
    let root = tempfile::tempdir().unwrap();
    let folder = |tenant, name| CacheFolder::new(root.path(), tenant, name);
    write(&folder("t", "a"), 1, 1, true);
    assert_eq!(usable(&folder("t", "b")), [1]);
    assert!(usable(&folder("other", "a")).is_empty());
    write(&folder("t", "b"), 2, 1, true);
    write(&folder("t", "b"), 3, 1, false);
    assert_eq!(usable(&folder("t", "b")), [2, 3]);
    folder("t", "b").prune(&write(&folder("t", "b"), 4, 1, true));
    assert_eq!((usable(&folder("t", "a")), usable(&folder("t", "b"))), (vec![1], vec![4]));
}
