use std::{fs, path::Path};

use sealstore_containers::{
    CatalogUpdate, ContainerTags, Error, ObjectKind, OpenError, Span, Store, StoreOptions, Tag,
};
use tempfile::TempDir;

use crate::support::{container, name, put, read_files};

const MARKER: &str = "sealstore.format";

fn create(dir: &Path) -> Result<Store, OpenError> {
    Store::create(dir, &StoreOptions::default())
}

fn open(dir: &Path) -> Result<Store, OpenError> {
    Store::open(dir, &StoreOptions::default())
}

/// A closed store with an object, and something in each cache.
fn used_store() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let store = create(dir.path()).unwrap();
    put(store.objects(), name(ObjectKind::LogEntry, 1), b"first");
    let update = CatalogUpdate { cursor: "1".into(), ..CatalogUpdate::default() };
    store.catalog().unwrap().update(&update).unwrap();
    let tags = ContainerTags { container: container(1), tags: vec![Tag::new(1)] };
    store.tags().unwrap().add(&[tags], b"1").unwrap();
    dir
}

fn cursors(store: &Store) -> [bytes::Bytes; 2] {
    [store.catalog().unwrap().cursor(), store.tags().unwrap().cursor()]
}

#[test]
fn a_folder_that_is_no_store_is_refused_untouched() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("log")).unwrap();
    let notes = dir.path().join("log/two\nlines");
    fs::write(&notes, "mine").unwrap();
    let before = read_files(dir.path());
    for path in [dir.path(), &notes, &dir.path().join("missing")] {
        let error = open(path).unwrap_err();
        assert!(matches!(error, OpenError::NotAStore(_)) && !Store::exists(path));
        assert_eq!(error.to_string().lines().count(), 1);
    }
    assert!(matches!(create(dir.path()), Err(OpenError::NotEmpty(_))));
    assert!(matches!(create(&notes), Err(OpenError::Io(_))));
    assert_eq!(read_files(dir.path()), before);
}

#[test]
fn creation_can_be_redone_until_there_is_an_object() {
    let dir = tempfile::tempdir().unwrap();
    fs::create_dir(dir.path().join("lost+found")).unwrap();
    fs::write(dir.path().join(MARKER), "").unwrap();
    drop(create(dir.path()).unwrap());
    put(create(dir.path()).unwrap().objects(), name(ObjectKind::KeyHeader, 1), b"keys");
    assert!(matches!(create(dir.path()), Err(OpenError::AlreadyAStore(_))));

    drop(create(&dir.path().join("new/parents")).unwrap());
    assert!(Store::exists(&dir.path().join("new/parents")));
}

#[test]
fn one_writer_at_a_time_but_objects_can_be_reached_beside_it() {
    let dir = used_store();
    let daemon = open(dir.path()).unwrap();
    assert!(matches!(open(dir.path()), Err(OpenError::InUse(_))));

    let unfinished = dir.path().join("log/.unfinished-abc");
    fs::write(&unfinished, "").unwrap();
    let beside = Store::open_objects(dir.path()).unwrap();
    let header = name(ObjectKind::KeyHeader, 2);
    put(beside.objects(), header, b"keys");
    assert!(unfinished.exists() && beside.catalog().is_err() && beside.tags().is_err());
    assert_eq!(daemon.objects().read(header, Span::Whole).unwrap().payload, "keys");

    daemon.close().unwrap();
    assert_eq!(cursors(&open(dir.path()).unwrap()), ["1", "1"]);
    assert!(!unfinished.exists());
}

#[test]
fn a_brief_writer_keeps_others_out_too_and_they_can_tell() {
    let (dir, mut brief) = (used_store(), StoreOptions::default());
    brief.is_brief = true;
    let _command = Store::open(dir.path(), &brief).unwrap();
    fs::remove_file(dir.path().join(MARKER)).unwrap();
    assert!(matches!(Store::open(dir.path(), &brief), Err(OpenError::Busy(_))));
}

#[test]
fn the_writer_deletes_what_a_reader_has_pinned_only_after_that_has_closed() {
    use prost::Message;
    use sealstore_proto::internal::{self as wire, host_request::Call};

    let dir = used_store();
    let (writer, object) = (open(dir.path()).unwrap(), name(ObjectKind::Container, 5));
    put(writer.objects(), object, b"frames");
    let reader = Store::open_read_only(dir.path(), &StoreOptions::default()).unwrap();
    reader.pin_objects();
    let id = 5u128.to_be_bytes().to_vec().into();
    let names = vec![wire::ObjectName { kind: wire::ObjectKind::Container.into(), id }];
    let call = Some(Call::Remove(wire::RemoveObjects { names }));
    writer.serve(wire::HostRequest { call }.encode_to_vec());
    writer.tend_stripes().unwrap();
    assert_eq!(reader.objects().read(object, Span::Whole).unwrap().payload, "frames");
    reader.close().unwrap();
    writer.tend_stripes().unwrap();
    assert!(matches!(writer.objects().read(object, Span::Whole), Err(Error::NotFound)));
}

#[test]
fn a_read_only_opening_changes_nothing() {
    let dir = used_store();
    fs::write(dir.path().join(MARKER), "damaged").unwrap();
    let before = read_files(dir.path());
    let store = Store::open_read_only(dir.path(), &StoreOptions::default()).unwrap();
    let entry = name(ObjectKind::LogEntry, 1);
    assert!(matches!(store.objects().remove(entry), Err(Error::Io(_))));
    assert_eq!(store.objects().read(entry, Span::Whole).unwrap().payload, "first");
    assert_eq!(cursors(&store), ["1", ""], "it uses a copy of the store's own catalog");
    let update = CatalogUpdate { cursor: "2".into(), ..CatalogUpdate::default() };
    store.catalog().unwrap().update(&update).unwrap();
    store.tags().unwrap().add(&[], b"1").unwrap();
    store.close().unwrap();
    assert_eq!(read_files(dir.path()), before);
}

#[test]
fn a_damaged_or_missing_marker_is_written_again() {
    let dir = used_store();
    let path = dir.path().join(MARKER);
    let sound = fs::read_to_string(&path).unwrap();
    for damaged in [Some(sound.replace(" 1 ", " 3 ")), Some("\0".repeat(4096)), None] {
        damaged.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        assert!(matches!(create(dir.path()), Err(OpenError::AlreadyAStore(_))));
        assert_eq!(cursors(&open(dir.path()).unwrap()), ["1", "1"]);
        assert_eq!(fs::read_to_string(&path).unwrap(), sound);
    }
}

#[test]
fn a_newer_store_is_refused_untouched() {
    let dir = used_store();
    let marker = format!("sealstore format 3 {:08x}\n", crc32fast::hash(b"sealstore format 3"));
    fs::write(dir.path().join(MARKER), marker).unwrap();
    let before = read_files(dir.path());
    for result in [open(dir.path()), create(dir.path()), Store::open_objects(dir.path())] {
        assert!(matches!(result, Err(OpenError::NewerFormat(_))));
    }
    assert!(Store::exists(dir.path()));
    assert_eq!(read_files(dir.path()), before);
}

#[test]
fn the_index_folder_can_be_deleted() {
    let dir = used_store();
    let usage = Store::open_objects(dir.path()).unwrap().usage().unwrap();
    let index: usize = read_files(&dir.path().join("index")).values().map(Vec::len).sum();
    assert_eq!((usage.object_bytes, usage.index_bytes), (2 * (84 + 5 + 8), index as u64));
    fs::remove_dir_all(dir.path().join("index")).unwrap();
    assert_eq!(cursors(&open(dir.path()).unwrap()), ["", ""]);
}

#[test]
fn a_log_that_cannot_be_listed_is_named_and_its_twin_suffices() {
    for folder in ["log", "spares"] {
        let dir = used_store();
        let path = dir.path().join(folder);
        fs::remove_dir_all(&path).unwrap();
        // Even root cannot list this.
        std::os::unix::fs::symlink(folder, &path).unwrap();
        let error = open(dir.path()).unwrap_err();
        assert!(matches!(error, OpenError::Unlisted(_)), "{error}");
        let cause = std::error::Error::source(&error).unwrap().to_string();
        assert!(cause.contains(path.to_str().unwrap()), "{cause}");
        fs::remove_file(path).unwrap();
        let (store, entry) = (open(dir.path()).unwrap(), name(ObjectKind::LogEntry, 1));
        assert_eq!(store.objects().read(entry, Span::Whole).unwrap().payload, "first");
    }
}
