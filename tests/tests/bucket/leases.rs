//! What a lease costs, and when it changes hands, under the default settings and a made-up clock.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use sealstore_containers::{
    BucketAccess, Error, Location, NewObject, ObjectKind, ObjectName, OpenError, Storage, Store,
    StoreOptions, Takeover, environment::Environment,
};
use sealstore_tests::{Site, disk::Image};

use super::{Flaw, Line, Request, Requests, World, clock::Clock};

const MINUTE: Duration = Duration::from_secs(60);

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
    open_on(world.line(hook, None), world, clock, machine, is_stopping)
}

fn open_on(
    line: Arc<Line>,
    world: &World,
    clock: &Arc<Clock>,
    machine: &str,
    is_stopping: &dyn Fn() -> bool,
) -> Result<Store, OpenError> {
    let Ok(Location::Bucket(bucket)) = "s3://simulated".parse() else { unreachable!() };
    let (bucket, mut options) = (bucket.on(line), StoreOptions::default());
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

#[test]
fn a_retried_renewal_that_lands_late_is_not_taken_for_a_rollback() {
    let (site, clock) = (Site::in_memory(), Clock::new());
    let world = World::new(&site, Image::default());
    let line = world.line(|_, _| {}, Some(Flaw::Retries));
    let writer = open_on(line, &world, &clock, "writer", &|| false).unwrap();
    clock.sleep(MINUTE / 6);
    let first_attempt = world.storage.read(record(1), 0, 4096).unwrap();
    for _ in 0..6 {
        clock.sleep(MINUTE / 6);
        world.storage.replace(record(1), &[&first_attempt]).unwrap();
    }
    assert!(!writer.is_fenced() && !writer.is_cut_off());
}

#[test]
fn a_writer_whose_records_are_lost_changes_nothing_beside_the_next() {
    let site = Site::in_memory();
    let container = ObjectName::numbered(ObjectKind::Container, 7);
    let header = ObjectName::numbered(ObjectKind::KeyHeader, 1);
    let object =
        |name| NewObject { name, key_generation: 1, salt: [0; 32], payload: &[b"x"], tail: 0 };
    // The next writer gets the number 1, and the old one has either that or 3.
    for (earlier_writers, action) in
        [0, 2].into_iter().flat_map(|it| ["delete", "rotate", "close"].map(|action| (it, action)))
    {
        let (world, clock) = (World::new(&site, Image::default()), Clock::new());
        let open = |machine| open_standby(&world, &clock, machine, |_, _| {}, &|| false).unwrap();
        (0..earlier_writers).for_each(|_| open("earlier").close().unwrap());
        let old = open("old");
        old.objects().create(&object(container)).unwrap();
        (1..=3).for_each(|number| world.storage.remove(record(number)).unwrap());
        let next = open("next");
        let lease = world.storage.read(record(1), 0, 4096).unwrap();
        match action {
            "delete" => assert!(matches!(old.objects().remove(container), Err(Error::Fenced))),
            "rotate" => {
                assert!(matches!(old.objects().create(&object(header)), Err(Error::Fenced)))
            }
            _ => old.close().unwrap(),
        }
        let counts = [ObjectKind::Lease, container.kind, header.kind].map(|it| world.count(it));
        assert_eq!(counts, [1, 1, 0], "{action}");
        assert_eq!(world.storage.read(record(1), 0, 4096).unwrap(), lease);
        next.objects().remove(container).unwrap();
    }
}

#[tokio::test]
async fn a_writer_whose_record_is_rolled_back_acknowledges_nothing() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let old = world.writer("old").await;
    let newest = world.storage.list(ObjectKind::Lease, None, 1).unwrap()[0];
    world.storage.remove(record(newest.0 as u64)).unwrap();
    let error = old.client.backup("data", &b"data"[..]).await.unwrap_err();
    assert!(matches!(error, sealstore_client::Error::BucketTakenOver(_)), "{error}");
    old.close().await;
}

#[test]
fn a_record_that_listings_omit_is_found_and_one_that_cannot_be_read_is_an_error() {
    let site = Site::in_memory();
    let (world, clock) = (World::new(&site, Image::default()), Clock::new());
    let open = |flaw, machine| {
        let is_stopping = || clock.elapsed() > MINUTE * 2;
        let requests = Requests::default();
        let hook = move |request, kind| {
            requests.hook()(request, kind);
            assert!(requests.0.lock().unwrap().len() < 200, "it spins");
        };
        open_on(world.line(hook, flaw), &world, &clock, machine, &is_stopping)
    };
    (0..3).for_each(|_| open(None, "earlier").unwrap().close().unwrap());
    for first in [1, 3] {
        open(Some(Flaw::OmitsRecords(first)), "next").unwrap().close().unwrap();
    }
    assert_eq!((world.count(ObjectKind::Lease), clock.elapsed()), (5, Duration::ZERO));

    let error = open(Some(Flaw::HidesRecords(5)), "next").err().unwrap();
    assert!(error.to_string().contains("does not show a lease record"), "{error}");
    assert_eq!(clock.elapsed(), Duration::from_secs(5));

    // A running writer is not displaced because its record is left out.
    let writer = open(None, "writer").unwrap();
    assert!(matches!(open(Some(Flaw::OmitsRecords(6)), "next"), Err(OpenError::Stopping(_))));
    assert!(!writer.is_fenced());
}
