//! A writer is paused before each of its requests in turn, and goes on after it has been replaced.

use std::sync::{Arc, Condvar, Mutex};

use sealstore_client::{Client, Error, Owner};
use sealstore_containers::{NewObject, ObjectId, ObjectKind, ObjectName, Objects};
use sealstore_server::{Daemon, Striping, Takeover};
use sealstore_tests::{Site, data::random, disk::Image};

use super::{Flaw, Request, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    Gc,
    Backup,
    Rotation,
}

/// When the old writer goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Moment {
    /// The new one has its claim, and is about to append its first entry.
    Claimed,
    /// The new one has stored a backup's containers, which the log does not name yet.
    Unpublished,
    /// The new one has shortened the log, so the old one's next name is free again.
    Shortened,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Free,
    /// So many requests still pass.
    Counting(usize),
    Paused,
    Ended,
}

struct Pause(Mutex<Stage>, Condvar);

impl Pause {
    fn set(&self, stage: Stage) {
        *self.0.lock().unwrap() = stage;
        self.1.notify_all();
    }

    fn wait_for(&self, is_due: impl Fn(Stage) -> bool) -> Stage {
        *self.1.wait_while(self.0.lock().unwrap(), |stage| !is_due(*stage)).unwrap()
    }

    fn pass(&self) {
        let mut stage = self.0.lock().unwrap();
        if let Stage::Counting(left) = *stage {
            *stage = left.checked_sub(1).map_or(Stage::Paused, Stage::Counting);
            self.1.notify_all();
        }
        drop(self.1.wait_while(stage, |stage| *stage == Stage::Paused));
    }

    fn run_to_end(&self) {
        if *self.0.lock().unwrap() == Stage::Paused {
            self.set(Stage::Free);
            self.wait_for(|stage| stage == Stage::Ended);
        }
    }
}

/// What `gc` has to drop, and the new writer then stores again.
fn forgotten() -> Vec<u8> {
    [random(1, 60_000), kept()].concat()
}

fn kept() -> Vec<u8> {
    random(2, 60_000)
}

/// It has a container to rewrite, an orphan to delete and a log to shorten.
async fn untidy_store(site: &Site) -> Image {
    let world = World::new(site, Image::default());
    let writer = world.writer("first").await;
    let first = writer.client.backup("forgotten", &forgotten()[..]).await.unwrap();
    writer.client.backup("kept", &kept()[..]).await.unwrap();
    writer.client.forget(&[first.id]).await.unwrap();
    writer.close().await;
    let name = ObjectName { kind: ObjectKind::Container, id: ObjectId(7) };
    let orphan = NewObject { name, key_generation: 1, salt: [0; 32], payload: &[b"x"], tail: 0 };
    Objects::new(world.storage.clone(), &Default::default()).create(&orphan).unwrap();
    world.disk.image()
}

async fn perform(work: Work, owner: &Owner, client: &Client) -> Result<(), Error> {
    match work {
        Work::Gc => client.gc().now(true).max_waste_percent(0).await.map(drop),
        Work::Backup => client.backup("late", &random(3, 9_000)[..]).await.map(drop),
        Work::Rotation => owner.rotate_key().await.map(drop),
    }
}

/// Returns false if the work made no more than `passed` requests.
async fn replace_at(world: World<'_>, work: Work, moment: Moment, passed: usize) -> bool {
    let pause = Arc::new(Pause(Mutex::new(Stage::Free), Condvar::new()));
    let (held, ended) = (pause.clone(), pause.clone());
    let old = world.start(world.options("old", move |_, _| held.pass())).await;
    pause.set(Stage::Counting(passed));
    let working = tokio::spawn(async move {
        let outcome = perform(work, &old.owner, &old.client).await;
        ended.set(Stage::Ended);
        (old, outcome)
    });
    if pause.wait_for(|stage| matches!(stage, Stage::Paused | Stage::Ended)) == Stage::Ended {
        let (old, outcome) = working.await.unwrap();
        old.close().await;
        return outcome.map(|()| false).unwrap();
    }

    let (appends, resumed) = (Mutex::new(0), pause.clone());
    let options = world.options("new", move |request, kind| {
        if (request, kind) == (Request::Create, ObjectKind::LogEntry) {
            let mut appends = appends.lock().unwrap();
            *appends += 1;
            if matches!((moment, *appends), (Moment::Claimed, 1) | (Moment::Unpublished, 2)) {
                resumed.run_to_end();
            }
        }
    });
    let (new, again) = (world.start(options).await, [forgotten(), random(4, 9_000)].concat());
    new.client.backup("again", &again[..]).await.unwrap();
    if moment == Moment::Shortened {
        let passing = new.client.backup("passing", &b"x"[..]).await.unwrap();
        new.client.forget(&[passing.id]).await.unwrap();
        new.collect().await;
        pause.run_to_end();
    }
    assert!(*pause.0.lock().unwrap() == Stage::Ended);
    let (old, outcome) = working.await.unwrap();
    old.client.backup("refused", &b"x"[..]).await.unwrap_err();
    old.close().await;
    new.client.backup("last", &b"y"[..]).await.unwrap();
    new.close().await;

    let next = world.writer("next").await;
    next.assert_restores("kept", &kept()).await;
    next.assert_restores("again", &again).await;
    next.assert_restores("last", b"y").await;
    if work == Work::Backup && outcome.is_ok() {
        next.assert_restores("late", &random(3, 9_000)).await;
    }
    let report = next.client.check().await.unwrap();
    // An entry that landed as its writer was fenced may lack its spare, which is mendable.
    assert_eq!((report.damaged_objects, report.damaged_snapshots), (0, 0), "{report:?}");
    next.close().await;
    true
}

async fn replace_at_each_request(site: Site, work: Work, moments: &[Moment], at_least: usize) {
    let image = untidy_store(&site).await;
    for &moment in moments {
        for passed in 0.. {
            println!("{work:?} is paused after {passed} requests, until {moment:?}");
            if !replace_at(World::new(&site, image.clone()), work, moment, passed).await {
                assert!(passed >= at_least);
                break;
            }
        }
    }
}

const ALL: &[Moment] = &[Moment::Claimed, Moment::Unpublished, Moment::Shortened];

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replaced_gc_does_no_harm() {
    replace_at_each_request(Site::in_memory(), Work::Gc, &ALL[1..], 50).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "takes a minute"]
async fn a_replaced_gc_with_stripes_does_no_harm() {
    let mut site = Site::in_memory();
    site.settings.striping = Some(Striping::On { containers: 2, parity: 1 });
    replace_at_each_request(site, Work::Gc, ALL, 50).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replaced_backup_is_kept_if_it_was_acknowledged() {
    replace_at_each_request(Site::in_memory(), Work::Backup, ALL, 5).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replaced_rotation_leaves_a_store_that_opens() {
    replace_at_each_request(Site::in_memory(), Work::Rotation, &[Moment::Shortened], 10).await;
}

#[tokio::test]
async fn a_server_that_ignores_conditions_is_refused() {
    let site = Site::in_memory();
    let world = World::new(&site, Image::default());
    let error = Daemon::open(world.flawed_options("first", Flaw::IgnoresConditions)).unwrap_err();
    assert!(error.to_string().contains("ignores `If-None-Match`"), "{error}");
    Daemon::open(world.options("second", |_, _| {}).takeover(Takeover::Never)).unwrap();
}

#[tokio::test]
async fn after_an_outage_a_standby_looks_again_before_it_takes_over() {
    let (site, lease) = (Site::default(), std::time::Duration::from_secs(1));
    let world = World::new(&site, Image::default());
    let mut settings = site.settings.clone();
    settings.lease = lease;
    // Its renewals hang until the test ends.
    let (hanging, is_silent) = (Arc::new(Mutex::new(())), Arc::new(std::sync::Once::new()));
    let (gate, silent) = (hanging.clone(), is_silent.clone());
    let hang = move |_, _| drop(silent.is_completed().then(|| gate.lock()));
    let writer = world.start(world.options("writer", hang).settings(settings.clone())).await;
    let looks = {
        let _hanging = hanging.lock().unwrap();
        is_silent.call_once(|| {});
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let outage = move |request, kind| {
            let mut seen = seen.lock().unwrap();
            seen.extend((kind == ObjectKind::Lease).then_some(request));
            // The first look lists and reads twice, and each later one begins with a read.
            if seen.len() == 4 && kind == ObjectKind::Lease {
                std::thread::sleep(lease + lease / 4);
            }
        };
        let options = world.options("standby", outage).settings(settings);
        drop(Daemon::open(options.takeover(Takeover::Standby)).unwrap());
        requests.lock().unwrap().iter().take_while(|&&it| it != Request::Create).count()
    };
    assert!(looks > 6, "{looks}");
    assert!(writer.client.backup("late", &b"late"[..]).await.is_err());
}
