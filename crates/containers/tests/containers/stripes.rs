use std::{
    fs,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use fastrand::Rng;
use prost::Message;
use sealstore_containers::{
    BucketAccess, Error, Health, Location, ObjectKind, ObjectName, Span, Store, StoreOptions,
    Striping,
};
use sealstore_proto::internal::{HostRequest, Tidy, host_request::Call};
use tempfile::TempDir;

use crate::{
    memory::Memory,
    support::{Files, name, noise, put, read_files, write_files},
};

const STRIPING: Striping = Striping::On { containers: 4, parity: 2 };

fn open(dir: &Path, striping: Option<Striping>) -> Store {
    let mut options = StoreOptions::default();
    options.striping = striping;
    if Store::exists(dir) { Store::open(dir, &options) } else { Store::create(dir, &options) }
        .unwrap()
}

fn container(number: u8) -> ObjectName {
    name(ObjectKind::Container, number.into())
}

/// The greater the number the smaller, so stripes take them in order.
fn payload(number: u8) -> Vec<u8> {
    noise(&mut Rng::with_seed(number.into()), 100_000 - 4501 * usize::from(number))
}

fn path(dir: &Path, number: u8) -> PathBuf {
    dir.join(format!("containers/0/{number:032x}"))
}

fn add(store: &Store, numbers: Range<u8>) {
    numbers.for_each(|number| put(store.objects(), container(number), &payload(number)));
}

fn striped(numbers: Range<u8>) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    add(&open(dir.path(), Some(STRIPING)), numbers);
    dir
}

fn stripe_files(dir: &Path) -> Files {
    read_files(&dir.join("stripes"))
}

/// Besides the setting.
fn stripe_objects(dir: &Path) -> usize {
    stripe_files(dir).len() - 1
}

/// Checks that each of `numbers` can be lost together with the next.
fn assert_covered(store: &Store, dir: &Path, numbers: &[u8]) {
    let sound = read_files(&dir.join("containers"));
    for lost in numbers.chunks(2) {
        lost.iter().for_each(|&number| fs::remove_file(path(dir, number)).unwrap());
        for &number in lost {
            let found = store.objects().inspect(container(number), true).unwrap();
            assert_eq!(found.health, Health::Mended, "container {number}");
        }
    }
    assert!(read_files(&dir.join("containers")) == sound);
}

#[test]
fn lost_and_ruined_containers_are_read_through_their_stripe_up_to_its_parity() {
    let dir = striped(0..9);
    assert_eq!(stripe_objects(dir.path()), 3 * 2);
    assert_covered(&open(dir.path(), None), dir.path(), &[0, 1, 2, 3, 4, 5, 6, 7, 8]);

    fs::remove_file(path(dir.path(), 1)).unwrap();
    fs::write(path(dir.path(), 2), &fs::read(path(dir.path(), 2)).unwrap()[..9000]).unwrap();
    let store = Store::open_read_only(dir.path(), &StoreOptions::default()).unwrap();
    for number in [1, 2] {
        let span = Span::Range { offset: 20_000, length: 100 };
        let part = store.objects().read(container(number), span).unwrap();
        assert_eq!(part.payload, payload(number)[20_000..20_100]);
        assert_eq!(
            store.objects().inspect(container(number), true).unwrap().health,
            Health::Mendable
        );
    }
    fs::rename(path(dir.path(), 3), dir.path().join("elsewhere")).unwrap();
    let health = |number| store.objects().inspect(container(number), false).unwrap().health;
    assert_eq!([0, 1, 2].map(health), [Health::Sound, Health::Missing, Health::Damaged]);

    // A repair covers the survivors anew, and gives up nothing that a file put back could use.
    let store = open(dir.path(), None);
    store.inspect_caches(true).unwrap();
    assert_covered(&store, dir.path(), &[0]);
    fs::rename(dir.path().join("elsewhere"), path(dir.path(), 3)).unwrap();
    for number in [1, 2] {
        assert_eq!(
            store.objects().inspect(container(number), true).unwrap().health,
            Health::Mended
        );
    }
}

#[test]
fn a_stripe_rebuilds_nothing_from_a_member_that_is_not_the_one_it_was_made_of() {
    let (dir, other) = (striped(0..4), tempfile::tempdir().unwrap());
    let mut changed = payload(0);
    changed[5000] ^= 1;
    put(open(other.path(), None).objects(), container(0), &changed);
    fs::copy(path(other.path(), 0), path(dir.path(), 0)).unwrap();
    fs::remove_file(path(dir.path(), 1)).unwrap();
    let read = open(dir.path(), None).objects().read(container(1), Span::Whole);
    assert!(matches!(read, Err(Error::NotFound)));
}

#[test]
fn the_setting_lasts_and_short_stripes_are_merged_until_it_is_turned_off() {
    let dir = tempfile::tempdir().unwrap();
    add(&open(dir.path(), None), 0..1);
    assert!(!dir.path().join("stripes").exists());
    drop(open(dir.path(), Some(STRIPING)));
    for number in 1..9 {
        match number {
            3 => fs::remove_dir_all(dir.path().join("index")).unwrap(),
            6 => fs::remove_file(dir.path().join(format!("stripes/0/{:032x}", 0))).unwrap(),
            _ => {}
        }
        add(&open(dir.path(), None), number..number + 1);
        let parity = stripe_files(dir.path()).into_values().filter(|file| file.len() > 8192);
        assert_eq!(parity.count(), usize::from(number / 4 + 1) * 2);
    }
    assert_covered(&open(dir.path(), None), dir.path(), &[0, 1, 2, 3, 4, 5, 6, 7, 8]);
    drop(open(dir.path(), Some(Striping::On { containers: 9, parity: 3 })));
    assert_eq!(stripe_objects(dir.path()), 3);
    drop(open(dir.path(), Some(Striping::Off)));
    add(&open(dir.path(), None), 9..10);
    assert_eq!(stripe_objects(dir.path()), 0);
}

#[test]
fn a_served_store_makes_full_stripes_at_once_and_a_short_one_when_it_is_quiet() {
    let dir = striped(0..0);
    let store = open(dir.path(), None);
    add(&store, 0..6);
    for expected in [2, 4, 4] {
        store.tend_stripes().unwrap();
        assert_eq!(stripe_objects(dir.path()), expected);
    }
    assert_covered(&store, dir.path(), &[0, 1, 2, 3, 4, 5]);
}

#[test]
fn what_was_removed_stays_gone_and_what_was_lost_comes_back_wherever_a_crash_falls() {
    let dir = striped(0..10);
    let store = open(dir.path(), None);
    store.objects().remove_all(&[container(0), container(5)]).unwrap();
    // As many as a stripe can lose, so the removed member must not count.
    fs::remove_file(path(dir.path(), 1)).unwrap();
    fs::remove_file(path(dir.path(), 2)).unwrap();
    let mut files = read_files(dir.path());
    files.retain(|path, _| !path.starts_with("index"));
    drop(store);
    let mut after = read_files(dir.path());
    after.retain(|path, _| !path.starts_with("index"));
    assert_eq!(stripe_objects(dir.path()), 2 * 2);

    // The steps in their order: files are written, then stripes deleted, then the removed
    // containers, then the note.
    let is_note = |path: &PathBuf| path.to_str().unwrap().starts_with("stripes/0/01");
    let written = after.iter().filter(|(path, _)| !files.contains_key(*path));
    let mut deleted: Vec<_> = files.keys().filter(|it| !after.contains_key(*it)).cloned().collect();
    deleted.sort_by_key(|path| (is_note(path), path.starts_with("containers")));
    let written = written.map(|(path, bytes)| (path.clone(), Some(bytes.clone())));
    let steps: Vec<_> = written.chain(deleted.into_iter().map(|path| (path, None))).collect();
    for (changed, bytes) in steps {
        write_files(dir.path(), &files);
        let store = open(dir.path(), None);
        let health = |number| store.objects().inspect(container(number), true).unwrap().health;
        assert!(![0, 5].map(health).contains(&Health::Mended));
        store.inspect_caches(true).unwrap();
        assert_eq!([0, 1, 5].map(health), [Health::Missing, Health::Sound, Health::Missing]);
        assert!(matches!(store.objects().read(container(0), Span::Whole), Err(Error::NotFound)));
        assert!(!read_files(dir.path()).keys().any(is_note));
        assert_covered(&store, dir.path(), &[1, 2, 3, 4, 6, 7, 8, 9]);
        match bytes {
            Some(bytes) => files.insert(changed, bytes),
            None => files.remove(&changed),
        };
    }

    let store = open(dir.path(), None);
    store.objects().remove_all(&(0..10).map(container).collect::<Vec<_>>()).unwrap();
    drop(store);
    assert_eq!(stripe_objects(dir.path()), 0);
}

const ONE_PARITY: Option<Striping> = Some(Striping::On { containers: 8, parity: 1 });

fn assert_each_covered(dir: &Path, numbers: impl IntoIterator<Item = u8>) {
    let store = open(dir, None);
    numbers.into_iter().for_each(|number| assert_covered(&store, dir, &[number]));
}

#[test]
fn one_parity_object_follows_its_stripe_without_reading_the_other_members() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    let store = open(dir, ONE_PARITY);
    put(store.objects(), container(0), &payload(0).repeat(2));
    add(&store, 1..14);
    drop(store);
    // Whoever read these would leave them out of the new stripes.
    let others = [2, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13];
    let sound = others.map(|number| fs::read(path(dir, number)).unwrap());
    for (number, file) in others.iter().zip(&sound) {
        fs::write(path(dir, *number), vec![0; file.len()]).unwrap();
    }
    let longest = |dir| stripe_files(dir).values().map(Vec::len).max().unwrap();
    let before = longest(dir);
    let store = open(dir, None);
    store.objects().remove_all(&[0, 1, 9].map(container)).unwrap();
    add(&store, 14..19);
    drop(store);
    assert_eq!(stripe_objects(dir), 3);
    assert!(longest(dir) < before && !path(dir, 0).exists());

    others
        .iter()
        .zip(sound)
        .for_each(|(number, file)| fs::write(path(dir, *number), file).unwrap());
    assert_each_covered(dir, others.into_iter().chain(14..19));
    // A stripe that has lost over a quarter gives up the rest, here to the short stripe.
    open(dir, None).objects().remove(container(2)).unwrap();
    assert_eq!(stripe_objects(dir), 2);
    assert_each_covered(dir, others[1..].iter().copied().chain(14..19));
}

#[test]
fn a_crash_leaves_no_second_successor_of_a_stripe() {
    for later in [None, Some(2)] {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path();
        add(&open(dir, ONE_PARITY), 0..8);
        let store = open(dir, None);
        store.objects().remove(container(1)).unwrap();
        let mut files = read_files(dir);
        drop(store);
        files.extend(read_files(dir));
        files.retain(|path, _| !path.starts_with("index"));
        write_files(dir, &files);

        let store = open(dir, None);
        later.iter().for_each(|&number| store.objects().remove(container(number)).unwrap());
        store.inspect_caches(true).unwrap();
        drop(store);
        assert!(stripe_objects(dir) == 1 && !path(dir, 1).exists());
        assert_each_covered(dir, [0, 3, 4, 5, 6, 7]);
    }
}

#[test]
fn a_removed_member_that_is_ruined_has_its_stripe_made_anew() {
    let dir = tempfile::tempdir().unwrap();
    add(&open(dir.path(), ONE_PARITY), 0..8);
    fs::write(path(dir.path(), 3), "ruined").unwrap();
    open(dir.path(), None).objects().remove(container(3)).unwrap();
    assert_each_covered(dir.path(), [0, 1, 2, 4, 5, 6, 7]);
}

#[test]
fn a_folder_that_is_lost_while_the_store_is_open_is_made_again() {
    let dir = tempfile::tempdir().unwrap();
    let store = open(dir.path(), Some(STRIPING));
    add(&store, 0..2);
    store.inspect_caches(true).unwrap();
    fs::remove_dir_all(dir.path().join("containers")).unwrap();
    store.inspect_caches(true).unwrap();
    assert_covered(&store, dir.path(), &[0, 1]);
}

#[test]
fn lost_and_ruined_parity_is_made_anew() {
    let dir = striped(0..8);
    let store = open(dir.path(), None);
    let ids = store.objects().list(ObjectKind::Stripe, None, 4).unwrap();
    let path = |id: u128| dir.path().join(format!("stripes/{:x}/{id:032x}", id >> 124));
    fs::remove_file(path(ids[0].0)).unwrap();
    fs::write(path(ids[2].0), "ruined").unwrap();
    let ruined = name(ObjectKind::Stripe, ids[2].0);
    let health = |mends| store.objects().inspect(ruined, mends).unwrap().health;
    assert_eq!([false, true].map(health), [Health::Mendable, Health::Mended]);
    drop(store);
    assert_eq!(stripe_objects(dir.path()), 4);
    assert_covered(&open(dir.path(), None), dir.path(), &[0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn upkeep_stripes_a_large_folder_unless_that_was_turned_off() {
    let upkeep = |dir: &Path, striping, numbers| {
        let mut options = StoreOptions::default();
        (options.striping, options.striped_above) = (striping, 500_000);
        let open = if Store::exists(dir) { Store::open } else { Store::create };
        let store = open(dir, &options).unwrap();
        add(&store, numbers);
        store.serve(HostRequest { call: Some(Call::Tidy(Tidy::default())) }.encode_to_vec());
        store
    };
    let survives_a_loss = |store: Store, dir: &Path| {
        fs::rename(path(dir, 1), dir.join("elsewhere")).unwrap();
        let health = store.objects().inspect(container(1), false).unwrap().health;
        fs::rename(dir.join("elsewhere"), path(dir, 1)).unwrap();
        health == Health::Mendable
    };
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    assert!(!survives_a_loss(upkeep(dir, None, 0..3), dir));
    assert!(survives_a_loss(upkeep(dir, None, 3..9), dir));
    assert_eq!(stripe_files(dir).len(), 1);
    assert!(survives_a_loss(open(dir, None), dir));
    assert!(!survives_a_loss(upkeep(dir, Some(Striping::Off), 9..10), dir));
    assert!(!survives_a_loss(upkeep(dir, None, 10..11), dir));
}

#[test]
fn a_container_that_is_still_being_written_is_not_left_out_of_the_stripes() {
    let (memory, cache) = (Memory::default(), tempfile::tempdir().unwrap());
    let Ok(Location::Bucket(bucket)) = "s3://bucket".parse() else { unreachable!() };
    let bucket = bucket.with_variables([]).on(Arc::new(memory.clone()));
    let mut options = StoreOptions::default();
    options.striping = Some(Striping::On { containers: 1, parity: 1 });
    let store =
        Store::open_bucket(&bucket, BucketAccess::WriteOrCreate, cache.path(), &options).unwrap();

    let ((started, has_started), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
    memory.state().before_container = Some(Box::new(move || {
        started.send(()).unwrap();
        // Tending must wait for this write, so only the timeout ends the pause if all is well.
        resumed.recv_timeout(Duration::from_millis(200)).ok();
    }));
    thread::scope(|scope| {
        scope.spawn(|| add(&store, 0..1));
        has_started.recv().unwrap();
        store.tend_stripes().unwrap();
        drop(resume);
    });

    memory.state().files.remove(&container(0));
    assert_eq!(store.objects().inspect(container(0), true).unwrap().health, Health::Mended);
}
