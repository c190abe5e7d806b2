//! The write order by itself, and the simulated disk.

use std::{collections::BTreeSet, io::ErrorKind, path::Path, sync::Arc};

use rand::{SeedableRng, rngs::StdRng};
use sealstore_containers::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    environment::disk::Disk,
    storage::{LocalStorage, conformance},
};
use sealstore_tests::disk::{Fault, Image, Operation, SimulatedDisk};

const ROOT: &str = "/simulated";
const LOST: Fault = Fault { error: ErrorKind::Other, takes_effect: false };

fn mount(image: Image) -> (SimulatedDisk, LocalStorage) {
    let disk = SimulatedDisk::new(Path::new(ROOT), image);
    (disk.clone(), LocalStorage::new(Path::new(ROOT)).on(Arc::new(disk)))
}

fn name(kind: ObjectKind, id: u128) -> ObjectName {
    ObjectName { kind, id: ObjectId(id) }
}

/// All that a hundred power cuts leave of a file.
fn fates(image: &Image, path: &str) -> BTreeSet<Option<Vec<u8>>> {
    let fate = |seed| {
        let (disk, _) = mount(image.after_power_cut(&mut StdRng::seed_from_u64(seed), 0.5));
        disk.read(&Path::new(ROOT).join(path), 0, usize::MAX).ok()
    };
    (0..100).map(fate).collect()
}

fn fail_each(disk: &SimulatedDisk, failing: Operation) {
    disk.watch(Some(Box::new(move |operation, _, _| (operation == failing).then_some(LOST))));
}

/// The disk as it is before each operation of `work`.
fn images_during(disk: &SimulatedDisk, work: impl FnOnce()) -> Vec<Image> {
    let (sender, images) = std::sync::mpsc::channel();
    disk.watch(Some(Box::new(move |_, _, image| sender.send(image.clone()).ok().and(None))));
    work();
    disk.watch(None);
    images.into_iter().collect()
}

#[test]
fn local_storage_conforms_on_the_simulated_disk() {
    conformance::check(&mount(Image::default()).1).unwrap();
}

#[test]
fn the_disk_tears_what_is_not_synced_and_drops_what_failed_to_be() {
    let ((disk, _), root) = (mount(Image::default()), Path::new(ROOT));
    let [mut torn, mut dropped] = [(); 2].map(|()| disk.create_temporary(root).unwrap());
    torn.write_all(&[1; 1024]).unwrap();
    torn.rename_new(&root.join("torn")).unwrap();
    let halves = [[1, 1], [1, 0], [0, 1], [0, 0]].map(|it| it.map(|byte| [byte; 512]).concat());
    let mut expected = BTreeSet::from_iter(halves.map(Some));
    expected.extend([None, Some(vec![]), Some(vec![0; 512]), Some(vec![1; 512])]);
    assert!(fates(&disk.image(), "torn") == expected);

    dropped.write_all(b"ab").unwrap();
    fail_each(&disk, Operation::SyncFile);
    dropped.sync().unwrap_err();
    disk.watch(None);
    dropped.write_all(b"cd").and_then(|()| dropped.sync()).unwrap();
    dropped.rename_new(&root.join("dropped")).unwrap();
    disk.open_folder(root).unwrap().sync().unwrap();
    assert_eq!(disk.read(&root.join("dropped"), 0, 9).unwrap(), b"abcd");
    assert_eq!(fates(&disk.image(), "dropped"), [Some(b"\0\0cd".to_vec())].into());
}

#[test]
fn a_replacement_is_old_or_new_until_it_returns() {
    let ((disk, storage), container) = (mount(Image::default()), name(ObjectKind::Container, 1));
    let (path, old, new) = (format!("containers/0/{:032x}", 1), vec![1; 2000], vec![2; 3000]);
    storage.create(container, &[&old]).unwrap();
    let images = images_during(&disk, || storage.replace(container, &[&new]).unwrap());
    let seen = BTreeSet::from_iter(images.iter().flat_map(|image| fates(image, &path)));
    assert!(seen == [Some(old), Some(new.clone())].into());
    assert!(fates(&disk.image(), &path) == [Some(new)].into());
}

#[test]
fn removed_keys_stay_gone() {
    for (kind, folder) in [(ObjectKind::KeyHeader, "keys"), (ObjectKind::SpareKeyHeader, "spares")]
    {
        let (disk, storage) = mount(Image::default());
        storage.create(name(kind, 1), &[b"old"]).unwrap();
        storage.remove(name(kind, 1)).unwrap();
        assert_eq!(fates(&disk.image(), &format!("{folder}/header-00000001")), [None].into());
    }
}

#[test]
fn what_a_killed_writer_left_is_durable_before_the_next_builds_on_it() {
    for (object, path) in [
        (name(ObjectKind::KeyHeader, 2), "keys/header-00000002"),
        (name(ObjectKind::LogEntry, 0xfff), "log/0/00000fff"),
        (name(ObjectKind::SpareLogEntry, 0x1000), "spares/1/00001000"),
    ] {
        let (disk, storage) = mount(Image::default());
        let killed =
            images_during(&disk, || storage.create(object, &[b"x"]).unwrap()).pop().unwrap();
        assert_eq!(fates(&killed, path), [None, Some(b"x".to_vec())].into());
        let (disk, storage) = mount(killed);
        storage.take_over().unwrap();
        assert_eq!(fates(&disk.image(), path), [Some(b"x".to_vec())].into());
    }
}

#[test]
fn after_a_failed_sync_of_a_folder_nothing_is_acknowledged_or_left_to_build_on() {
    let ((disk, storage), entry) = (mount(Image::default()), |id| name(ObjectKind::LogEntry, id));
    storage.create(entry(1), &[b"kept"]).unwrap();
    fail_each(&disk, Operation::SyncFolder);
    storage.create(entry(2), &[b"lost"]).unwrap_err();
    disk.watch(None);
    assert!(matches!(storage.create(entry(2), &[b"refused"]), Err(Error::Io(_))));
    assert!(matches!(storage.remove(entry(1)), Err(Error::Io(_))));
    assert_eq!(storage.list(ObjectKind::LogEntry, None, 9).unwrap(), [ObjectId(1)]);
    assert_eq!(storage.read(entry(1), 0, 9).unwrap(), b"kept");
}
