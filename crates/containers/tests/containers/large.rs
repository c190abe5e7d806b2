//! A store that is large: it is fanned out, and its daily work does not grow with it.

mod rounds;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use fastrand::Rng;
use prost::Message;
use sealstore_containers::{
    ContainerTags, Health, Location, LockedStorage, ObjectId, ObjectKind, ObjectName, Span,
    Storage, Store, StoreOptions, Striping, Tag, Wanted,
    environment::{
        Environment, RealEnvironment,
        disk::{Disk, Listing, OpenFolder, RealDisk, Space, Temporary},
    },
    storage::LocalStorage,
};
use sealstore_proto::internal::{
    FindSuspects, HostRequest, Outline, StoredEntry, Tidy, host_request::Call,
};
use tempfile::TempDir;

use crate::support::{name, put, read_files};

/// The real disk, which counts the files that it lists, reads or measures.
#[derive(Debug, Default)]
struct Counting(Arc<AtomicUsize>);

impl Counting {
    fn during(&self, work: impl FnOnce()) -> usize {
        self.0.store(0, SeqCst);
        work();
        self.0.load(SeqCst)
    }
}

impl Disk for Counting {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        RealDisk.create_folder(path)
    }

    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn OpenFolder>> {
        RealDisk.open_folder(path)
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        RealDisk.remove_folder(path)
    }

    fn list<'a>(&self, folder: &'a Path) -> io::Result<Listing<'a>> {
        let count = self.0.clone();
        Ok(Box::new(RealDisk.list(folder)?.inspect(move |entry| {
            count.fetch_add(entry.as_ref().is_ok_and(|it| it.is_file).into(), SeqCst);
        })))
    }

    fn create_temporary(&self, folder: &Path) -> io::Result<Box<dyn Temporary>> {
        RealDisk.create_temporary(folder)
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.0.fetch_add(1, SeqCst);
        RealDisk.read(path, offset, length)
    }

    fn length(&self, path: &Path) -> io::Result<u64> {
        self.0.fetch_add(1, SeqCst);
        RealDisk.length(path)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        RealDisk.link(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        RealDisk.remove_file(path)
    }

    fn space(&self, path: &Path) -> Option<Space> {
        RealDisk.space(path)
    }
}

struct Site {
    dir: TempDir,
    disk: Arc<Counting>,
    options: StoreOptions,
    /// Greatest first.
    ids: Vec<ObjectId>,
}

impl Site {
    /// A closed store of `count` containers that its log names, in 16 folders.
    fn with(count: usize) -> Self {
        let dir = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let (disk, mut options) = (Arc::new(Counting::default()), StoreOptions::default());
        (options.large_above, options.parity_percent) = (100, 0);
        options.object_disk = Some(disk.clone());
        let mut site = Self { dir, disk, options, ids: Vec::new() };
        let store = Store::create(site.dir.path(), &site.options).unwrap();
        put(store.objects(), name(ObjectKind::KeyHeader, 1), b"keys");
        site.add(&store, count);
        site
    }

    fn open(&self) -> Store {
        Store::open(self.dir.path(), &self.options).unwrap()
    }

    fn add(&mut self, store: &Store, count: usize) -> Vec<ObjectId> {
        let mut rng = Rng::with_seed(self.ids.len() as u64);
        let new: Vec<_> = (0..count).map(|_| ObjectId(rng.u128(..))).collect();
        for &id in &new {
            put(store.objects(), ObjectName::container(id), &id.0.to_be_bytes());
        }
        log(store, Outline { added: encoded(&new), ..Default::default() });
        self.ids.extend(&new);
        self.ids.sort_unstable_by(|one, other| other.cmp(one));
        new
    }

    fn retire(&mut self, store: &Store, id: ObjectId) {
        log(store, Outline { retired: encoded(&[id]), ..Default::default() });
        store.objects().remove(ObjectName::container(id)).unwrap();
        self.ids.retain(|other| *other != id);
    }

    fn path(&self, id: ObjectId, digits: usize) -> PathBuf {
        let id = format!("{:032x}", id.0);
        self.dir.path().join("containers").join(&id[..digits]).join(&id)
    }

    fn cut_short(&self, id: ObjectId) {
        let file = fs::read(self.path(id, 1)).unwrap();
        fs::write(self.path(id, 1), &file[..file.len() - 1]).unwrap();
    }

    fn is_noted(&self, id: ObjectId) -> bool {
        self.dir.path().join(format!("suspects/{:032x}", id.0)).exists()
    }

    fn format(&self) -> String {
        let marker = fs::read_to_string(self.dir.path().join("sealstore.format")).unwrap();
        marker.split(' ').nth(2).unwrap().into()
    }

    /// Dates the folders back, as if nothing had changed for long.
    fn age(&self) {
        for folder in fs::read_dir(self.dir.path().join("containers")).unwrap() {
            let folder = fs::File::open(folder.unwrap().path()).unwrap();
            folder.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    }

    fn assert_whole(&self, store: &Store) {
        assert!(store.objects().list(ObjectKind::Container, None, usize::MAX).unwrap() == self.ids);
        for &id in &self.ids {
            let read = store.objects().read(ObjectName::container(id), Span::Whole).unwrap();
            assert_eq!(read.payload[..], id.0.to_be_bytes());
        }
    }
}

fn encoded(ids: &[ObjectId]) -> Vec<bytes::Bytes> {
    ids.iter().map(|id| id.0.to_be_bytes().to_vec().into()).collect()
}

fn log(store: &Store, outline: Outline) {
    let last = store.objects().list(ObjectKind::LogEntry, None, 1).unwrap().pop();
    let entry = StoredEntry { outline: outline.encode_to_vec().into(), ..Default::default() };
    let name = name(ObjectKind::LogEntry, last.map_or(1, |id| id.0 + 1));
    put(store.objects(), name, &entry.encode_to_vec());
}

fn tidy(store: &Store) {
    store.serve(HostRequest { call: Some(Call::Tidy(Tidy::default())) }.encode_to_vec());
}

fn before_deleting(store: &Store) {
    let find = FindSuspects { takes_inventory: true, is_for_deleting: true, head: 0 };
    store.serve(HostRequest { call: Some(Call::FindSuspects(find)) }.encode_to_vec());
}

fn in_pages(storage: &dyn Storage, limit: usize) -> Vec<ObjectId> {
    let mut ids = Vec::new();
    while let page @ [_, ..] =
        &storage.list(ObjectKind::Container, ids.last().copied(), limit).unwrap()[..]
    {
        ids.extend(page);
    }
    ids
}

#[test]
fn only_the_writer_of_a_large_store_fans_it_out_and_raises_its_format() {
    let mut site = Site::with(100);
    tidy(&site.open());
    assert!(site.format() == "1" && site.path(site.ids[0], 1).exists());

    let marker = site.dir.path().join("sealstore.format");
    let first_marker = fs::read(&marker).unwrap();

    site.add(&site.open(), 1);
    let before = read_files(site.dir.path());
    let reader = Store::open_read_only(site.dir.path(), &site.options).unwrap();
    tidy(&reader);
    site.assert_whole(&reader);
    assert!(read_files(site.dir.path()) == before);

    tidy(&site.open());
    site.add(&site.open(), 5);
    assert_eq!(site.format(), "2");
    assert!(site.ids.iter().all(|&id| site.path(id, 3).exists() && !site.path(id, 1).exists()));
    site.assert_whole(&reader);

    fs::remove_file(&marker).unwrap();
    site.assert_whole(&site.open());
    assert_eq!(site.format(), "2");

    fs::write(&marker, first_marker).unwrap();
    site.assert_whole(&site.open());
    assert_eq!(site.format(), "2");
}

#[test]
fn a_store_keeps_its_ballast_when_it_is_fanned_out() {
    for count in [200, 2000] {
        let site = Site::with(count);
        for &id in &site.ids {
            let file = fs::File::options().write(true).open(site.path(id, 1)).unwrap();
            file.set_len(256 << 10).unwrap();
        }
        let pieces = || {
            tidy(&site.open());
            let all = read_files(&site.dir.path().join("index/ballast"));
            all.values().filter(|piece| piece.len() == 32 << 10).count()
        };
        let (before, after) = (pieces(), pieces());
        assert!(site.format() == "2" && before == 4 + count / 128, "{before}");
        assert!(after.abs_diff(before) <= before / 6, "{before} and {after}");
    }
}

#[test]
fn files_that_cannot_be_moved_hold_up_no_others() {
    let site = Site::with(600);
    let (stuck, others): (Vec<_>, Vec<_>) = site.ids.iter().partition(|id| id.0 >> 124 == 15);
    for &id in &stuck {
        fs::create_dir_all(site.path(id, 3).parent().unwrap()).unwrap();
        fs::write(site.path(id, 3), "another").unwrap();
    }
    tidy(&site.open());
    assert!(stuck.len() > 16 && stuck.iter().all(|&id| site.path(id, 1).exists()));
    assert!(others.iter().all(|&id| site.path(id, 3).exists() && !site.path(id, 1).exists()));
}

#[test]
fn what_a_copy_adds_to_a_store_joins_its_stripes() {
    let mut site = Site::with(300);
    site.options.striped_above = 0;
    (0..2).for_each(|_| tidy(&site.open()));
    let (source, environment) =
        (Site::with(301), Arc::new(RealEnvironment) as Arc<dyn Environment>);
    let id = *source.ids.iter().find(|id| !site.ids.contains(id)).unwrap();
    let copy =
        LockedStorage::open(&Location::Folder(site.dir.path().into()), &environment).unwrap();
    let bytes = fs::read(source.path(id, 1)).unwrap();
    copy.storage().create(ObjectName::container(id), &[&bytes]).unwrap();
    drop(copy);

    let store = site.open();
    tidy(&store);
    fs::remove_file(site.path(id, 3)).unwrap();
    let found = store.objects().inspect(ObjectName::container(id), true).unwrap();
    assert_eq!(found.health, Health::Mended);
}

#[test]
fn a_file_that_is_put_back_under_its_old_name_counts_and_replaces_nothing() {
    let site = Site::with(200);
    tidy(&site.open());
    let (lost, rotten) = (site.ids[0], site.ids[1]);
    fs::create_dir(site.path(lost, 1).parent().unwrap()).unwrap();
    fs::rename(site.path(lost, 3), site.path(lost, 1)).unwrap();
    fs::write(site.path(rotten, 1), "rot").unwrap();
    let storage = LocalStorage::new(site.dir.path());
    storage.create(ObjectName::container(lost), &[b"other"]).unwrap_err();
    let store = site.open();
    site.assert_whole(&store);
    tidy(&store);
    site.assert_whole(&store);
    assert!(site.path(lost, 3).exists() && site.path(rotten, 1).exists());
}

#[test]
fn readers_miss_nothing_while_the_files_move() {
    let (site, is_done) = (Site::with(3000), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let storage = LocalStorage::read_only(site.dir.path());
                assert!(in_pages(&storage, 700) == site.ids);
                let storage = LocalStorage::read_only(site.dir.path());
                site.ids
                    .iter()
                    .for_each(|&id| _ = storage.size(ObjectName::container(id)).unwrap());
            }
        });
        site.open().tend_stripes().unwrap();
        is_done.store(true, SeqCst);
    });
    assert_eq!(site.format(), "2");
}

#[test]
fn a_large_copy_is_fanned_out_and_its_listing_reads_each_name_about_once() {
    let site = Site::with(9000);
    let environment: Arc<dyn Environment> = Arc::new(RealEnvironment);
    drop(LockedStorage::open(&Location::Folder(site.dir.path().into()), &environment).unwrap());
    assert_eq!(site.format(), "2");
    let storage = LocalStorage::read_only(site.dir.path()).on(site.disk.clone());
    let names = site.disk.during(|| assert!(in_pages(&storage, 20) == site.ids));
    assert!(names < 2 * site.ids.len(), "{names}");
}

#[test]
fn an_inventory_covers_a_share_and_still_finds_what_is_missing() {
    let mut site = Site::with(24_000);
    tidy(&site.open());
    let look = |site: &Site| site.open().look_for_damage().unwrap();
    assert_eq!(look(&site), Wanted::Nothing);
    site.age();
    assert_eq!(look(&site), Wanted::Nothing);
    let new = site.add(&site.open(), 2);
    site.retire(&site.open(), new[0]);
    let names = site.disk.during(|| assert_eq!(look(&site), Wanted::Nothing));
    assert!(names < site.ids.len() / 3, "{names}");

    let is_noted = |id| site.is_noted(id);
    for deleted in [site.ids[100], new[1]] {
        fs::remove_file(site.path(deleted, 3)).unwrap();
        assert!(look(&site) == Wanted::Repair && is_noted(deleted));
    }
    // No folder's time shows these, so they have to wait for their turn.
    let lost = [site.ids[0], site.ids[12_000], *site.ids.last().unwrap()];
    lost.iter().for_each(|&id| fs::remove_file(site.path(id, 3)).unwrap());
    site.age();
    (0..7).for_each(|_| _ = look(&site));
    assert!(lost.into_iter().all(is_noted) && !is_noted(new[0]));

    // More folders have changed than one inventory lists. It takes those that are missing, and the
    // next two take the rest, well before a round would.
    let [gone, deleted] =
        [200, 300].map(|first| Vec::from_iter(site.ids[first..].iter().copied().step_by(4000)));
    deleted.iter().for_each(|&id| fs::remove_file(site.path(id, 3)).unwrap());
    gone.iter().for_each(|&id| fs::remove_dir_all(site.path(id, 3).parent().unwrap()).unwrap());
    for folder in fs::read_dir(site.dir.path().join("containers")).unwrap() {
        let folder = fs::File::open(folder.unwrap().path()).unwrap();
        folder.set_modified(std::time::SystemTime::now()).unwrap();
    }
    look(&site);
    assert!(gone.into_iter().all(is_noted));
    site.age();
    (0..2).for_each(|_| _ = look(&site));
    assert!(deleted.into_iter().all(is_noted));

    // A list that is damaged is made anew, and is not taken for damage to the log.
    for (path, mut bytes) in read_files(&site.dir.path().join("index/roster")) {
        if path.extension().is_some() {
            bytes.iter_mut().step_by(1000).for_each(|byte| *byte ^= 1);
            fs::write(site.dir.path().join("index/roster").join(path), bytes).unwrap();
        }
    }
    fs::remove_file(site.path(site.ids[7], 3)).unwrap();
    assert!(look(&site) == Wanted::Repair && is_noted(site.ids[7]));
}

#[test]
fn an_inventory_before_a_deletion_reads_the_headers_that_are_new_and_few_others() {
    let mut site = Site::with(3000);
    site.options.large_above = 8000;
    let [first, second] = [(); 2].map(|()| site.disk.during(|| before_deleting(&site.open())));
    assert!(second + site.ids.len() <= first, "{first}, {second}");
    let new = site.add(&site.open(), 10);
    new.iter().for_each(|&id| site.cut_short(id));
    before_deleting(&site.open());
    assert!(new.into_iter().all(|id| site.is_noted(id)));
}

#[test]
fn a_length_that_is_known_hides_no_file_that_is_cut_short_or_overwritten() {
    let site = Site::with(90);
    before_deleting(&site.open());
    let (short, zeroed) = site.ids.split_at(45);
    short.iter().for_each(|&id| site.cut_short(id));
    before_deleting(&site.open());
    assert!(short.iter().all(|&id| site.is_noted(id)));
    for path in zeroed.iter().map(|&id| site.path(id, 1)) {
        fs::write(&path, vec![0; fs::read(&path).unwrap().len()]).unwrap();
    }
    site.open().look_for_damage().unwrap();
    assert!(zeroed.iter().all(|&id| site.is_noted(id)));
}

#[test]
fn an_inventory_of_a_long_log_finds_a_lost_entry() {
    let site = Site::with(1);
    let store = site.open();
    let entry = StoredEntry::default().encode_to_vec();
    (2..13_000).for_each(|id| put(store.objects(), name(ObjectKind::LogEntry, id), &entry));
    assert_eq!(store.look_for_damage().unwrap(), Wanted::Nothing);
    store.objects().remove_files(name(ObjectKind::LogEntry, 5000)).unwrap();
    drop(store);
    assert_eq!(site.open().look_for_damage().unwrap(), Wanted::LogRepair);
}

#[test]
fn stripes_follow_a_days_changes_at_the_same_cost_in_a_larger_store() {
    for striping in [None, Some(Striping::On { containers: 8, parity: 2 })] {
        let costs = [1200, 4800].map(|count| {
            let mut site = Site::with(count);
            (site.options.striped_above, site.options.striping) = (0, striping);
            // Stripes are made after containers are fanned out, and have their turn the next time.
            (0..2).for_each(|_| tidy(&site.open()));
            let (new, old) = (site.add(&site.open(), 3), site.ids[500]);
            let members = site.ids.clone();
            let cost = site.disk.clone().during(|| {
                let store = site.open();
                site.retire(&store, old);
                tidy(&store);
            });
            assert!(!site.path(old, 3).exists());

            let store = site.open();
            let stripes = read_files(&site.dir.path().join("stripes"));
            let count = |id: ObjectId| {
                let tails = stripes.values().map(|file| &file[file.len().saturating_sub(600)..]);
                tails.filter(|tail| tail.windows(16).any(|it| it == id.0.to_be_bytes())).count()
            };
            assert_eq!(count(old), 0);
            // A scan finds nothing that was left out.
            store.inspect_caches(true).unwrap();
            assert!(read_files(&site.dir.path().join("stripes")) == stripes);
            for id in new.into_iter().chain([members[0]]) {
                fs::remove_file(site.path(id, 3)).unwrap();
                let found = store.objects().inspect(ObjectName::container(id), true).unwrap();
                assert_eq!(found.health, Health::Mended);
            }
            cost
        });
        assert!(costs[1] < costs[0] + 300, "{costs:?}");
    }
}

#[test]
fn upkeep_of_a_store_that_is_not_large_scans_the_stripes_only_if_one_is_lost() {
    let mut site = Site::with(640);
    (site.options.large_above, site.options.striped_above) = (1000, 0);
    tidy(&site.open());
    let quiet = site.disk.during(|| tidy(&site.open()));

    let stripes = site.dir.path().join("stripes");
    let sound = read_files(&stripes);
    fs::remove_file(stripes.join(sound.keys().next().unwrap())).unwrap();
    let scanning = site.disk.during(|| tidy(&site.open()));
    assert_eq!(read_files(&stripes).len(), sound.len());
    assert!(quiet + 2 * site.ids.len() < scanning, "{quiet}, {scanning}");
}

#[test]
fn the_tag_index_is_pruned_without_a_listing_every_day() {
    let site = Site::with(10_000);
    let (store, ids) = (site.open(), site.ids.clone());
    let tag = |id: &ObjectId| Tag::new(id.0 as u64);
    for batch in ids.chunks(3000) {
        let tags = |id: &ObjectId| ContainerTags { container: *id, tags: vec![tag(id)] };
        store.tags().unwrap().add(&Vec::from_iter(batch.iter().map(tags)), b"cursor").unwrap();
        tidy(&store);
    }
    assert!(site.disk.during(|| tidy(&store)) < ids.len() / 3);

    ids.iter().step_by(4).for_each(|&id| fs::remove_file(site.path(id, 3)).unwrap());
    tidy(&store);
    let found = store.tags().unwrap().find(&Vec::from_iter(ids.iter().map(tag)));
    let expected = ids.iter().enumerate().map(|(place, &id)| (place % 4 != 0).then_some(id));
    assert!(found == Vec::from_iter(expected));
}

#[test]
fn the_size_of_a_store_is_estimated_closely() {
    for (count, error) in [(0, 0), (300, 0), (8000, 800)] {
        let site = Site::with(count);
        let size = site.open().estimate_size().unwrap();
        assert!(size.containers.abs_diff(count as u64) <= error, "{size:?}");
        let length = site.ids.first().map_or(0, |&id| site.path(id, 1).metadata().unwrap().len());
        assert_eq!(size.bytes, size.containers * length);
    }
}
