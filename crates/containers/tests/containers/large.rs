//! A store that is large: it is fanned out, and its daily work does not grow with it.

mod inventories;
mod rounds;
mod stripes;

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
