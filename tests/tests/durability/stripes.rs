//! Power cuts while stripes are made, and made anew after a removal.

use std::{
    fs,
    sync::{Arc, mpsc},
};

use rand::{SeedableRng, rngs::StdRng};
use sealstore_containers::{
    Health, NewObject, ObjectId, ObjectKind, ObjectName, Storage, Store, StoreOptions, Striping,
    storage::LocalStorage,
};
use sealstore_tests::{
    Site,
    data::random,
    disk::{Image, Operation, SimulatedDisk},
};

const REMOVED: [u128; 2] = [0, 4];
const KEPT: [u128; 5] = [1, 2, 3, 5, 6];

fn container(id: u128) -> ObjectName {
    ObjectName { kind: ObjectKind::Container, id: ObjectId(id) }
}

fn payload(id: u128) -> Vec<u8> {
    random(id as u64, 9000 - 1000 * id as usize)
}

fn boot(site: &Site, striping: Striping, image: Image) -> (Store, SimulatedDisk) {
    let (dir, mut options) = (site.path("store"), StoreOptions::default());
    let disk = SimulatedDisk::new(&dir, image);
    options.object_disk = Some(Arc::new(disk.clone()));
    options.striping = Some(striping);
    fs::remove_dir_all(dir.join("index")).ok();
    let open = if Store::exists(&dir) { Store::open } else { Store::create };
    (open(&dir, &options).unwrap(), disk)
}

#[test]
fn no_power_cut_makes_a_stripe_bring_back_what_was_removed_or_leaves_a_container_bare() {
    cut_the_power_at_each_step(Striping::On { containers: 3, parity: 2 }, 30);
}

#[test]
fn nor_does_one_while_a_stripe_follows_from_its_removed_members() {
    cut_the_power_at_each_step(Striping::On { containers: 8, parity: 1 }, 15);
}

fn cut_the_power_at_each_step(striping: Striping, least_steps: usize) {
    let (site, mut rng) = (Site::in_memory(), StdRng::seed_from_u64(1));
    let (store, disk) = boot(&site, striping, Image::default());
    for id in REMOVED.into_iter().chain(KEPT) {
        let (name, payload) = (container(id), &[&payload(id)[..]]);
        let object = NewObject { name, key_generation: 1, salt: [0; 32], payload, tail: 0 };
        store.objects().create(&object).unwrap();
    }
    store.inspect_caches(true).unwrap();
    let (sender, images) = mpsc::channel();
    disk.watch(Some(Box::new(move |operation, _, image| {
        if operation != Operation::Look {
            sender.send(image.clone()).unwrap();
        }
        None
    })));
    store.objects().remove_all(&REMOVED.map(container)).unwrap();
    drop(store);
    disk.watch(None);

    let images: Vec<_> = images.into_iter().chain([disk.image()]).collect();
    assert!(images.len() > least_steps);
    for image in images {
        let (store, disk) = boot(&site, striping, image.after_power_cut(&mut rng, 0.5));
        let files = LocalStorage::new(&site.path("store")).on(Arc::new(disk));
        let are_there = || REMOVED.map(|id| files.size(container(id)).is_ok());
        let before = are_there();
        // First with the stripes as the power cut left them, and then as a survey does.
        for _ in 0..2 {
            for id in KEPT {
                files.remove(container(id)).unwrap();
                let found = store.objects().inspect(container(id), true).unwrap();
                assert_eq!(found.health, Health::Mended);
                assert!(found.part.unwrap().payload == payload(id));
            }
            store.inspect_caches(true).unwrap();
            assert!(are_there().into_iter().zip(before).all(|(is, was)| was || !is));
        }
    }
}
