//! A large store in a bucket, where only an inventory's round shows that a container is lost.

use std::time::{Duration, Instant, SystemTime};

use sealstore_containers::{
    BucketAccess,
    environment::{FileSystem, KeyValue, KeyValueError, Step, Task},
};
use sealstore_proto::internal::FindSuspects;

use super::*;

/// The real environment, so many days from now.
#[derive(Debug)]
struct Later(u64);

impl Environment for Later {
    fn wall_clock(&self) -> SystemTime {
        RealEnvironment.wall_clock() + Duration::from_secs(self.0 * 86_400)
    }

    fn now(&self) -> Instant {
        RealEnvironment.now()
    }

    fn sleep(&self, duration: Duration) {
        RealEnvironment.sleep(duration);
    }

    fn random(&self) -> u128 {
        RealEnvironment.random()
    }

    fn run_each(&self, width: usize, count: usize, call: &(dyn Fn(usize) + Sync)) {
        RealEnvironment.run_each(width, count, call);
    }

    fn spawn(&self, name: &'static str, delay: Duration, step: Step) -> io::Result<Box<dyn Task>> {
        RealEnvironment.spawn(name, delay, step)
    }

    fn files(&self) -> Arc<dyn FileSystem> {
        RealEnvironment.files()
    }

    fn open_key_value(
        &self,
        folder: &Path,
        cache_bytes: usize,
        is_temporary: bool,
    ) -> Result<Box<dyn KeyValue>, KeyValueError> {
        RealEnvironment.open_key_value(folder, cache_bytes, is_temporary)
    }

    fn process_name(&self) -> String {
        RealEnvironment.process_name()
    }
}

#[test]
fn the_inventories_before_deletions_go_round_a_bucket_in_a_week() {
    let (site, cache) = (Site::with(16_000), TempDir::new().unwrap());
    let Ok(Location::Bucket(bucket)) = "s3://simulated".parse() else { unreachable!() };
    let bucket = bucket.on(Arc::new(LocalStorage::new(site.dir.path())));
    let lost = Vec::from_iter(site.ids.iter().copied().step_by(1000));
    let found_on = |day| {
        let mut options = StoreOptions::default();
        options.environment = Arc::new(Later(day));
        let store =
            Store::open_bucket(&bucket, BucketAccess::WriteOrCreate, cache.path(), &options);
        let find = FindSuspects { takes_inventory: true, is_for_deleting: true, head: 0 };
        store.unwrap().serve(HostRequest { call: Some(Call::FindSuspects(find)) }.encode_to_vec());
        let note = |id: &ObjectId| site.dir.path().join(format!("suspects/{:032x}", id.0));
        lost.iter().filter(|id| note(id).exists()).count()
    };
    assert_eq!(found_on(0), 0);
    lost.iter().for_each(|&id| fs::remove_file(site.path(id, 1)).unwrap());
    assert!((8..=10).contains(&found_on(4)));
    assert_eq!(found_on(8), lost.len());
}
