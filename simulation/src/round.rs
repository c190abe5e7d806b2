//! One round: all clients work at once, while a few kinds of fault strike.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use crate::{
    client::identity::Identity,
    damage::{self, Damage},
    site::outcome::judge,
    workload::{
        backups, edits,
        model::Kind,
        reading,
        replica::Offsite,
        upkeep, volumes,
        worker::{Scene, Worker},
    },
    world::{
        clock, dice, faults,
        tally::{Fault, Work},
        tasks,
    },
};

/// A worker that has more forgets one first, which keeps audits short and gives `gc` work.
const SNAPSHOTS_KEPT: usize = 2;
const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;

/// All that lasts from one round to the next.
pub(crate) struct Cast {
    pub(crate) scene: Rc<Scene>,
    pub(crate) workers: Vec<Worker>,
    pub(crate) owner: Identity,
    pub(crate) offsite: Offsite,
    pub(crate) damage: RefCell<Damage>,
}

/// Returns once every client has ended its work, with or without success. A full disk or a writer
/// that refuses to write can last all that time, so whatever waits for its end makes no progress.
pub(crate) fn play(cast: &Rc<Cast>) {
    let plan = &cast.scene.site.plan;
    faults::allow(plan.draw_faults(), dice::one_of([4, 16, 40, 60]));
    let repeat = |name: String, times: usize, act: fn(&Cast, usize), number| {
        let cast = cast.clone();
        tasks::spawn(name, move || {
            for _ in 0..times {
                tasks::sleep(Duration::from_millis(dice::range(0..100)));
                act(&cast, number);
            }
        })
    };
    let mut clients: Vec<_> = (0..cast.workers.len())
        .map(|it| {
            repeat(format!("worker{it}"), dice::range(2..=6), |c, it| work(&c.workers[it]), it)
        })
        .collect();
    let tend: fn(&Cast, usize) = |cast, _| upkeep::run_any(&cast.scene, &Identity::owner());
    clients.push(repeat("upkeep".into(), dice::range(1..=4), tend, 0));
    clients.push(repeat("rival upkeep".into(), dice::one_of([0, 0, 1]), tend, 0));
    let administer: fn(&Cast, usize) = |cast, _| upkeep::administer(&cast.scene, &cast.owner);
    clients.push(repeat("owner".into(), dice::one_of([0, 1, 2]), administer, 0));
    let runs = if plan.has_replica { dice::range(0..=2) } else { 0 };
    clients.push(repeat("replication".into(), runs, |cast, _| cast.offsite.update(&cast.scene), 0));

    let is_over = Rc::new(Cell::new(false));
    let (own, has_ended) = (cast.clone(), is_over.clone());
    // A disk that is sure to get room again would let a job that waits for that pass.
    let may_empty = dice::chance(0.3);
    let mischief = tasks::spawn("faults", move || {
        while !has_ended.get() {
            make_mischief(&own, may_empty);
            tasks::sleep(Duration::from_millis(dice::range(1..40)));
        }
    });
    clients.into_iter().for_each(tasks::Handle::join);
    is_over.set(true);
    mischief.join();
    faults::stop();
}

fn work(worker: &Worker) {
    let (snapshots, volume) =
        (worker.promised(Kind::Snapshot), worker.promised(Kind::Volume).pop());
    let (snapshot, forgotten) = (dice::pick(&snapshots).copied(), backups::forgotten(worker).pop());
    let read = |kind, place| {
        let read = reading::read(&worker.scene, &worker.client(), place, false);
        judge(reading::work_of_reading(kind), read)
    };
    let has_enough = snapshots.len() > SNAPSHOTS_KEPT;
    match (dice::range(0..20), snapshot, volume, forgotten) {
        (0..=2, Some(place), ..) => _ = read(Kind::Snapshot, place),
        (3, ..) => {
            let kind = dice::one_of([Kind::Snapshot, Kind::Snapshot, Kind::Volume]);
            judge(Work::List, reading::list(worker, kind, false));
        }
        (4, .., Some(place)) => _ = judge(Work::Unforget, backups::unforget(worker, place)),
        (5..=6, _, None, _) => _ = judge(Work::VolumeCommit, volumes::create(worker)),
        (5..=6, _, Some(place), _) => _ = volumes::write(worker, place),
        (7, _, Some(place), _) if dice::chance(0.5) => _ = volumes::delete(worker, place),
        (7, _, Some(place), _) => _ = read(Kind::Volume, place),
        (11..=12, Some(place), ..) => edits::run_any(worker, place),
        (choice, Some(place), ..) if has_enough || (8..=10).contains(&choice) => {
            judge(Work::Forget, backups::forget(worker, place));
        }
        _ => _ = judge(Work::Backup, backups::back_up(worker)),
    }
}

/// Brings about the faults that strike at a moment in time, and not at an operation.
fn make_mischief(cast: &Cast, may_empty: bool) {
    let site = &cast.scene.site;
    site.serving().inspect(|daemon| _ = daemon.process.survives("between operations"));
    for (fault, sign) in [(Fault::ClockAhead, 1), (Fault::ClockBack, -1)] {
        let seconds = dice::one_of([5, HOUR, 2 * DAY, 20 * DAY, 200 * DAY]);
        if faults::strikes(fault, format_args!("{seconds} s")) {
            clock::jump(sign * seconds);
        }
    }
    let mut damage = cast.damage.borrow_mut();
    if faults::is_allowed(Fault::FullDisk) {
        damage.note_full_disk();
        fill_disk(cast, may_empty);
    }
    damage.strike(site);
    damage::strike_caches(site);
}

/// Has another program take the room that is left, or now and then give it back if it `may_empty`.
fn fill_disk(cast: &Cast, may_empty: bool) {
    let site = &cast.scene.site;
    let (bytes, inodes) = match site.plan.reports_inodes && dice::chance(0.5) {
        true => (u64::MAX, dice::one_of([0, 2, 20, 1000])),
        false => (dice::one_of([0, 0, 8 << 10, 1 << 20, 50 << 20]), u64::MAX),
    };
    let disk = site.local_disk();
    let mut image = disk.image();
    let takes_any = image.space().free > bytes || image.inodes().free > inodes;
    if takes_any && faults::strikes(Fault::FullDisk, format_args!("{bytes} bytes, {inodes} inodes"))
    {
        image.leave_free(bytes, inodes);
    } else if may_empty && dice::chance(0.02) {
        image.leave_free(u64::MAX, u64::MAX);
    }
}
