//! What a run asks of the copy follows what has changed.

use std::{
    sync::{Arc, Mutex},
    time::SystemTime,
};

use sealstore_containers::{
    Error, ObjectId, ObjectKind, ObjectName, Storage, storage::LocalStorage,
};
use sealstore_replication::Replica;
use sealstore_tests::data::random;

use super::Source;

/// A copy that remembers the kind of each call.
struct Counted(LocalStorage, Mutex<Vec<ObjectKind>>);

impl Counted {
    fn call(&self, kind: ObjectKind) -> &dyn Storage {
        self.1.lock().unwrap().push(kind);
        &self.0
    }

    /// How many calls there were since the last time: for containers, and in all.
    fn take(&self) -> (usize, usize) {
        let calls = std::mem::take(&mut *self.1.lock().unwrap());
        (calls.iter().filter(|&&kind| kind == ObjectKind::Container).count(), calls.len())
    }
}

impl Storage for Counted {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.call(name.kind).create(name, pieces)
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.call(name.kind).replace(name, pieces)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.call(name.kind).remove(name)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.call(name.kind).read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.call(name.kind).size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.call(kind).list(kind, below, limit)
    }
}

/// The calls of a usual run with deletion, and those for containers after the log was shortened.
async fn calls_with(snapshots: u64) -> (usize, usize) {
    let mut source = Source::new().await;
    source.back_up(1).await;
    for seed in 0..snapshots {
        let data = random(100 + seed, 3000);
        source.history.push((source.client.backup("small", &data[..]).await.unwrap(), data));
    }
    drop(source.replica());
    let copy = Arc::new(Counted(LocalStorage::new(&source.site.path("copy")), Mutex::default()));
    let replica = Replica::new(copy.clone());
    replica.update(source.storage(), &|_| {}).unwrap();
    replica.delete_replaced(SystemTime::now()).unwrap();
    copy.take();

    let data = random(2, 3000);
    source.history.push((source.client.backup("small", &data[..]).await.unwrap(), data));
    replica.update(source.storage(), &|_| {}).unwrap();
    replica.delete_replaced(SystemTime::now()).unwrap();
    let usual = copy.take().1;

    let last = source.site.files("store/log").pop().unwrap();
    source.client.forget(&[source.history.remove(0).0.id]).await.unwrap();
    source.client.gc().now(true).max_waste_percent(0).await.unwrap();
    assert!(!last.exists(), "the log was shortened");
    let copied = replica.update(source.storage(), &|_| {}).unwrap();
    // Each container that gc has written is asked about, and then created.
    let shortened = copy.take().0.saturating_sub(2 * copied.objects as usize);
    assert!(source.read_copy().await == source.history);
    (usual, shortened)
}

#[tokio::test]
async fn a_copy_ten_times_the_size_takes_no_more_calls() {
    let (small, large) = (calls_with(6).await, calls_with(60).await);
    println!("calls of a usual run, and for old containers after shortening: {small:?}, {large:?}");
    assert_eq!(small.0, large.0);
    assert!(large.1 <= 1, "{large:?}");
}
