//! What a lease costs, and when it changes hands, under the default settings and a made-up clock.

use std::{
    fmt, io,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant, SystemTime},
};

use sealstore_containers::{
    BucketAccess, Location, ObjectKind, ObjectName, OpenError, Storage, Store, StoreOptions,
    Takeover,
    environment::{Environment, FileSystem, KeyValue, KeyValueError, RealEnvironment, Step, Task},
};
use sealstore_tests::{Site, disk::Image};

use super::{Request, Requests, World};

const MINUTE: Duration = Duration::from_secs(60);

/// Time passes only when somebody sleeps, and the lease is renewed inside that sleep.
struct Clock {
    start: Instant,
    elapsed: Mutex<Duration>,
    /// The next renewal of the latest writer, and when it is due.
    renewal: Mutex<Option<(Duration, Step)>>,
}

impl Clock {
    fn new() -> Arc<Self> {
        let (elapsed, renewal) = Default::default();
        Arc::new(Self { start: Instant::now(), elapsed, renewal })
    }

    fn elapsed(&self) -> Duration {
        *self.elapsed.lock().unwrap()
    }

    fn hang_writer(&self) -> Step {
        self.renewal.lock().unwrap().take().unwrap().1
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.elapsed().fmt(f)
    }
}

impl Environment for Clock {
    fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        let (end, mut renewal) = (self.elapsed() + duration, self.renewal.lock().unwrap());
        while let Some((due, mut step)) = renewal.take_if(|(due, _)| *due <= end) {
            *self.elapsed.lock().unwrap() = due;
            *renewal = step().map(|pause| (due + pause, step));
        }
        *self.elapsed.lock().unwrap() = end;
    }

    fn spawn(&self, name: &'static str, delay: Duration, step: Step) -> io::Result<Box<dyn Task>> {
        if name != "sealstore-lease" {
            return RealEnvironment.spawn(name, delay, step);
        }
        *self.renewal.lock().unwrap() = Some((self.elapsed() + delay, step));
        RealEnvironment.spawn(name, Duration::ZERO, Box::new(|| None))
    }

    fn wall_clock(&self) -> SystemTime {
        RealEnvironment.wall_clock()
    }

    fn random(&self) -> u128 {
        RealEnvironment.random()
    }

    fn run_each(&self, width: usize, count: usize, call: &(dyn Fn(usize) + Sync)) {
        RealEnvironment.run_each(width, count, call);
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
        "a test".into()
    }
}

/// A bucket that has a writer.
struct Pair<'a> {
    world: World<'a>,
    clock: Arc<Clock>,
    writer: Store,
    writer_requests: Requests,
}

fn open_standby(
    world: &World,
    clock: &Arc<Clock>,
    machine: &str,
    hook: impl Fn(Request, ObjectKind) + Send + Sync + 'static,
    is_stopping: &dyn Fn() -> bool,
) -> Result<Store, OpenError> {
    let Ok(Location::Bucket(bucket)) = "s3://simulated".parse() else { unreachable!() };
    let (bucket, mut options) = (bucket.on(world.line(hook, None)), StoreOptions::default());
    (options.environment, options.bucket.takeover) = (clock.clone(), Takeover::Standby);
    let cache = world.caches.path().join(machine);
    Store::open_bucket_unless(&bucket, BucketAccess::WriteOrCreate, &cache, &options, is_stopping)
}

impl<'a> Pair<'a> {
    fn new(site: &'a Site) -> Self {
        let (world, clock) = (World::new(site, Image::default()), Clock::new());
        let writer_requests = Requests::default();
        let writer = open_standby(&world, &clock, "writer", writer_requests.hook(), &|| false);
        writer_requests.take();
        Self { world, clock, writer: writer.unwrap(), writer_requests }
    }

    /// Runs a standby until it takes over, or until `is_stopping`, which is given the time.
    fn stand_by(
        &self,
        requests: &Requests,
        is_stopping: impl Fn(Duration) -> bool,
    ) -> Result<Store, OpenError> {
        let is_stopping = || is_stopping(self.clock.elapsed());
        open_standby(&self.world, &self.clock, "standby", requests.hook(), &is_stopping)
    }
}

fn record(number: u64) -> ObjectName {
    ObjectName::numbered(ObjectKind::Lease, number)
}

#[test]
fn an_idle_pair_makes_few_requests_and_neither_lists_nor_deletes() {
    let (site, requests, minutes) = (Site::in_memory(), Requests::default(), 24 * 60);
    let pair = Pair::new(&site);
    let stopped = pair.stand_by(&requests, |time| {
        if time.is_zero() {
            requests.take();
        }
        time >= MINUTE * minutes
    });
    assert!(matches!(stopped, Err(OpenError::Stopping(_))));
    let (standby, writer) = (requests.take(), pair.writer_requests.take());
    println!("a day's requests: {} of the standby, {} of the writer", standby.len(), writer.len());
    assert!(standby.iter().all(|&it| it == (Request::Read, ObjectKind::Lease)));
    assert!(standby.len() <= 11 * minutes as usize);
    assert!(writer.iter().all(|(request, _)| !matches!(request, Request::List | Request::Remove)));
    assert!(writer.len() <= 18 * minutes as usize);
    assert_eq!(pair.world.count(ObjectKind::Lease), 17);
    assert!(!pair.writer.is_fenced() && !pair.writer.is_cut_off());
}

#[test]
fn a_standby_takes_over_soon_after_the_writer_stops_or_hangs() {
    let site = Site::in_memory();
    for (end, hangs) in [60, 61, 65, 69, 70].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (pair, end) = (Pair::new(&site), Duration::from_secs(end));
        let (has_ended, hung) = (AtomicBool::new(false), Mutex::new(None));
        let standby = pair.stand_by(&Requests::default(), |time| {
            match time >= end && !has_ended.swap(true, SeqCst) {
                true if hangs => *hung.lock().unwrap() = Some(pair.clock.hang_writer()),
                true => pair.writer.close().unwrap(),
                false => {}
            }
            false
        });
        let waited = (pair.clock.elapsed() - end).as_secs();
        assert!(if hangs { 20..=36 } else { 0..=6 }.contains(&waited), "{end:?}: {waited}");
        assert!(!standby.unwrap().is_fenced());
        if let Some(mut renew) = hung.into_inner().unwrap() {
            assert!(renew().is_none() && pair.writer.is_fenced());
        }
    }
}

#[test]
fn a_standby_that_is_told_to_stop_claims_nothing() {
    let site = Site::in_memory();
    // The order comes during a pause, or while the look that finds the store free is under way.
    for comes_during_look in [false, true] {
        let (pair, is_told) = (Pair::new(&site), Arc::new(AtomicBool::new(false)));
        let (clock, tell) = (pair.clock.clone(), is_told.clone());
        let hook = move |request, _| {
            assert!(matches!(request, Request::Read | Request::List));
            tell.fetch_or(clock.elapsed() > MINUTE, SeqCst);
        };
        let is_stopping = || {
            if pair.clock.elapsed() > MINUTE {
                pair.writer.close().unwrap();
                is_told.fetch_or(!comes_during_look, SeqCst);
            }
            is_told.load(SeqCst)
        };
        let stopped = open_standby(&pair.world, &pair.clock, "standby", hook, &is_stopping);
        assert!(matches!(stopped, Err(OpenError::Stopping(_))));
    }
}

#[test]
fn a_claim_that_crosses_the_order_to_stop_is_given_back() {
    let (site, is_told) = (Site::in_memory(), Arc::new(AtomicBool::new(false)));
    let (pair, tell) = (Pair::new(&site), is_told.clone());
    pair.writer.close().unwrap();
    let hook = move |request, _| _ = tell.fetch_or(request == Request::Create, SeqCst);
    let stopped = open_standby(&pair.world, &pair.clock, "late", hook, &|| is_told.load(SeqCst));
    assert!(matches!(stopped, Err(OpenError::Stopping(_))));
    pair.stand_by(&Requests::default(), |time| !time.is_zero()).unwrap();
}

#[test]
fn a_writer_stops_when_its_bucket_is_emptied_or_rolled_back() {
    let site = Site::in_memory();
    for is_emptied in [false, true] {
        let pair = Pair::new(&site);
        let earlier = pair.world.storage.read(record(1), 0, 4096).unwrap();
        pair.clock.sleep(MINUTE);
        match is_emptied {
            true => pair.world.storage.remove(record(1)).unwrap(),
            false => pair.world.storage.replace(record(1), &[&earlier]).unwrap(),
        }
        pair.clock.sleep(MINUTE / 6);
        assert!(pair.writer.is_fenced());
    }
}

#[test]
fn a_writer_keeps_its_lease_through_failed_renewals_and_a_damaged_record() {
    let site = Site::in_memory();
    let pair = Pair::new(&site);
    pair.world.storage.replace(record(1), &[b"rot"]).unwrap();
    pair.clock.sleep(MINUTE);
    pair.world.fail(|request, _| (request != Request::Read).then_some(io::ErrorKind::NotConnected));
    pair.clock.sleep(MINUTE);
    assert!(pair.writer.is_cut_off());
    pair.world.fail(|_, _| None);
    let stopped = pair.stand_by(&Requests::default(), |time| time > MINUTE * 5);
    assert!(matches!(stopped, Err(OpenError::Stopping(_))));
    assert!(!pair.writer.is_fenced() && !pair.writer.is_cut_off());
}

/// Writers of the first version renew by creating the next record, and delete the earlier ones.
#[test]
fn a_name_that_an_older_writer_has_freed_makes_no_second_writer() {
    let site = Site::in_memory();
    let pair = Pair::new(&site);
    pair.writer.close().unwrap();
    let storage = pair.world.storage.clone();
    let overtake = move |request, _| {
        if request == Request::Create {
            storage.create(record(9), &[b"another writer's"]).ok();
        }
    };
    let is_stopping = || pair.clock.elapsed() > MINUTE / 6;
    let stopped = open_standby(&pair.world, &pair.clock, "slow", overtake, &is_stopping);
    assert!(matches!(stopped, Err(OpenError::Stopping(_))));
}
