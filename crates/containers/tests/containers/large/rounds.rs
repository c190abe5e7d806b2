//! Losses that only an inventory's round shows: all in a bucket, and those that change no folder.

use std::time::{Duration, Instant, SystemTime};

use sealstore_containers::environment::{FileSystem, KeyValue, KeyValueError, Step, Task};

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

/// Loses some containers whose folders have this many `digits`, and looks on later days.
fn assert_goes_round_in_a_week(site: &Site, digits: usize, open: impl Fn(&StoreOptions) -> Store) {
    let lost = Vec::from_iter(site.ids.iter().copied().step_by(1000));
    let found_on = |day| {
        let mut options = StoreOptions::default();
        options.environment = Arc::new(Later(day));
        before_deleting(&open(&options));
        lost.iter().filter(|&&id| site.is_noted(id)).count()
    };
    assert_eq!(found_on(0), 0);
    lost.iter().for_each(|&id| fs::remove_file(site.path(id, digits)).unwrap());
    site.age();
    assert!((8..=10).contains(&found_on(4)));
    assert_eq!(found_on(8), lost.len());
}

#[test]
fn the_inventories_before_deletions_go_round_a_folder_in_a_week() {
    let site = Site::with(16_000);
    tidy(&site.open());
    assert_goes_round_in_a_week(&site, 3, |options| Store::open(site.dir.path(), options).unwrap());
}

#[test]
#[cfg(feature = "s3")]
fn the_inventories_before_deletions_go_round_a_bucket_in_a_week() {
    let (site, cache) = (Site::with(16_000), TempDir::new().unwrap());
    let Ok(Location::Bucket(bucket)) = "s3://simulated".parse() else { unreachable!() };
    let bucket = bucket.on(Arc::new(LocalStorage::new(site.dir.path())));
    let access = sealstore_containers::BucketAccess::WriteOrCreate;
    let open = |options: &_| Store::open_bucket(&bucket, access, cache.path(), options).unwrap();
    assert_goes_round_in_a_week(&site, 1, open);
}
