//! Fanning a folder out, while the power fails, the disk fails or the disk is full.

use std::{
    fs,
    io::ErrorKind,
    path::Path,
    sync::{Arc, mpsc},
};

use rand::{SeedableRng, rngs::StdRng};
use sealstore_containers::{
    NewObject, ObjectId, ObjectKind, ObjectName, Span, Store, StoreOptions,
};
use sealstore_tests::{
    Site,
    disk::{Fault, Image, Operation, SimulatedDisk},
};

/// Greatest first. They lie in two folders before, and in five after.
fn ids() -> Vec<ObjectId> {
    [0xf01, 0xf01, 0xf00, 0x0ff, 0x012, 0x000]
        .into_iter()
        .zip((0..6).rev())
        .map(|(top, low): (u128, u128)| ObjectId(top << 116 | low))
        .collect()
}

fn boot(site: &Site, image: Image) -> (Store, SimulatedDisk) {
    let (root, mut options) = (site.path("store"), StoreOptions::default());
    let disk = SimulatedDisk::new(&root, image);
    options.object_disk = Some(Arc::new(disk.clone()));
    options.large_above = 3;
    let open = if Store::exists(&root) { Store::open } else { Store::create };
    (open(&root, &options).unwrap(), disk)
}

fn filled(site: &Site) -> Image {
    let (store, disk) = boot(site, Image::default());
    for id in ids() {
        let (name, payload) = (ObjectName::container(id), &[&id.0.to_be_bytes()[..]]);
        let object = NewObject { name, key_generation: 1, salt: [0; 32], payload, tail: 0 };
        store.objects().create(&object).unwrap();
    }
    disk.image()
}

fn assert_whole(store: &Store) {
    assert_eq!(store.objects().list(ObjectKind::Container, None, 99).unwrap(), ids());
    for id in ids() {
        let read = store.objects().read(ObjectName::container(id), Span::Whole).unwrap();
        assert_eq!(read.payload[..], id.0.to_be_bytes());
    }
}

fn folders(image: &Image) -> Vec<String> {
    image.list(Path::new("containers")).into_iter().map(|entry| entry.name).collect()
}

/// Checks that a disk holds the whole store, and that the next writer finishes the work for good.
fn assert_finishes(site: &Site, image: Image, rng: &mut StdRng) {
    let (store, disk) = boot(site, image);
    assert_whole(&store);
    store.tend_stripes().unwrap();
    assert_eq!(folders(&disk.image()), ["000", "012", "0ff", "f00", "f01"]);
    drop(store);
    assert_whole(&boot(site, disk.image().after_power_cut(rng, 0.0)).0);
}

#[test]
fn a_kill_or_a_power_cut_at_any_point_loses_nothing() {
    let (site, mut rng) = (Site::in_memory(), StdRng::seed_from_u64(1));
    let (store, disk) = boot(&site, filled(&site));
    let ((sender, images), marker) = (mpsc::channel(), site.path("store/sealstore.format"));
    disk.watch(Some(Box::new(move |operation, _, image| {
        if operation != Operation::Look {
            assert!(fs::read_to_string(&marker).unwrap().starts_with("sealstore format 2"));
            sender.send(image.clone()).unwrap();
        }
        None
    })));
    store.tend_stripes().unwrap();
    disk.watch(None);
    drop(store);
    let images: Vec<_> = images.into_iter().chain([disk.image()]).collect();
    assert!(images.len() > 25);
    for image in images {
        for chance in [0.0, 0.3, 0.5, 0.7] {
            assert_finishes(&site, image.after_power_cut(&mut rng, chance), &mut rng);
        }
        assert_finishes(&site, image, &mut rng);
    }
}

#[test]
fn a_call_that_fails_at_any_point_loses_nothing() {
    let (site, mut rng) = (Site::in_memory(), StdRng::seed_from_u64(2));
    let sound = filled(&site);
    let errors =
        [(ErrorKind::Other, false), (ErrorKind::Other, true), (ErrorKind::StorageFull, false)];
    for ((error, takes_effect), failing) in
        errors.into_iter().flat_map(|it| (0..30).map(move |n| (it, n)))
    {
        let ((store, disk), mut calls) = (boot(&site, sound.clone()), 0..);
        disk.watch(Some(Box::new(move |operation, _, _| {
            let fails = operation != Operation::Look && calls.next() == Some(failing);
            fails.then_some(Fault { error, takes_effect })
        })));
        store.tend_stripes().ok();
        assert_whole(&store);
        drop(store);
        let (store, disk) = boot(&site, disk.image());
        store.tend_stripes().unwrap();
        drop(store);
        assert_finishes(&site, disk.image().after_power_cut(&mut rng, 0.0), &mut rng);
    }
}

#[test]
fn a_full_disk_is_left_as_it_is() {
    let site = Site::in_memory();
    let (store, disk) = boot(&site, filled(&site));
    disk.leave_free(0);
    store.tend_stripes().unwrap();
    assert_whole(&store);
    assert_eq!(folders(&disk.image()), ["0", "f"]);
    let marker = fs::read_to_string(site.path("store/sealstore.format")).unwrap();
    assert!(marker.starts_with("sealstore format 1"));
}

#[test]
fn without_hard_links_the_old_files_stay_and_new_ones_are_fanned_out() {
    let site = Site::in_memory();
    let (store, disk) = boot(&site, filled(&site));
    let fault = Fault { error: ErrorKind::Unsupported, takes_effect: false };
    disk.watch(Some(Box::new(move |it, _, _| (it == Operation::Rename).then_some(fault))));
    store.tend_stripes().unwrap();
    assert_whole(&store);
    disk.watch(None);
    let name = ObjectName::container(ObjectId(0xabc << 116));
    let object = NewObject { name, key_generation: 1, salt: [0; 32], payload: &[], tail: 0 };
    store.objects().create(&object).unwrap();
    assert_eq!(disk.image().list(Path::new("containers/abc")).len(), 1);
}
