//! Checks every promise once faults have stopped. From here on nothing excuses an error.

use std::time::Duration;

use sealstore_containers::{Store, Wanted};
use sealstore_proto::v1::{self, ErrorCode, Findings, reply, request, upkeep::Task};

use crate::{
    client::owner,
    round::Cast,
    site::outcome::{self, Outcome, Stop, require},
    workload::{
        backups,
        model::{Item, Kind},
        reading, upkeep,
        worker::Worker,
    },
    world::{
        dice, faults,
        tally::{self, Fault, Work},
        tasks::{self, ensure, fail},
    },
};

/// The last audit of a run first cuts the power, so that nothing is read from a cache in memory.
pub(crate) fn audit(cast: &Cast, is_last: bool) {
    let (scene, site) = (&cast.scene, &cast.scene.site);
    site.recover();
    if is_last || dice::chance(0.2) {
        site.daemon().process.cut_power();
    }
    let has_new_loss = faults::has_struck(&[Fault::DataLoss]);
    if has_new_loss {
        scene.model.borrow_mut().items.iter_mut().for_each(|item| item.may_be_damaged = true);
        repair(cast);
    }
    wait_for_self_repair(cast);

    // Once this is acknowledged, no request that went unanswered can still take effect.
    let worker = &cast.workers[dice::range(0..cast.workers.len())];
    require(Work::Backup, patiently(|| backups::back_up(worker)));
    cast.workers.iter().for_each(|worker| read_all(worker, has_new_loss));
    let owner = scene.client(&cast.owner);
    let shown = owner::key_header(&owner)
        .and_then(|it| Ok((it.body().serial, owner::policy_version(&owner)?)));
    let (serial, version) = shown.unwrap_or_else(|stop| fail!("cannot read the policy: {stop:?}"));
    scene.model.borrow_mut().policy.observe("policy", version);
    scene.model.borrow_mut().key_header.observe("key header", serial);

    if cast.damage.borrow().is_unrepaired() || (site.plan.stripe_parity() > 0 && dice::chance(0.5))
    {
        repair(cast);
    } else {
        inspect(cast, Work::Check, Task::Check(v1::Check::default()));
    }
    if is_last || dice::chance(0.2) {
        let gives_up_lost = outcome::has_lost_data() && dice::chance(0.5);
        require(Work::Collect, patiently(|| upkeep::collect(scene, &owner, gives_up_lost)));
    }
    if is_last {
        let task = Some(Task::Collect(v1::Collect::default()));
        let full_pass = v1::Upkeep { task, dry_run: false, full: true };
        require(Work::CheckLedger, patiently(|| owner.run_upkeep(full_pass)));
        inspect(cast, Work::Check, Task::Check(v1::Check::default()));
        count_deltas(cast);
    }
    if site.plan.has_replica && (is_last || dice::chance(0.2)) {
        ensure!(cast.offsite.try_update(scene), "replication fails although faults have stopped");
        cast.offsite.verify(scene);
    }
    outcome::count_completed(Work::Audit);
    faults::count_as_checked();
    tasks::end_round();
}

/// The daemon must deal with all the damage that it knows of, and come to an end.
fn wait_for_self_repair(cast: &Cast) {
    let wanted = || cast.scene.site.daemon().on_store(Store::wanted);
    while !wanted().is_ok_and(|wanted| wanted < Wanted::Repair) {
        tasks::sleep(Duration::from_millis(100));
    }
}

/// Right after a repair, only what the store marks as damaged may be unreadable.
fn read_all(worker: &Worker, is_after_repair: bool) {
    let scene = &worker.scene;
    for kind in [Kind::Snapshot, Kind::Volume] {
        let is_own = |it: &Item| it.worker == worker.number && it.kind == kind;
        if scene.model.borrow().places(is_own).is_empty() {
            continue;
        }
        let listing = require(Work::List, reading::list(worker, kind, true));
        for place in worker.promised(kind) {
            let may_be_damaged = scene.item(place, |item| {
                let is_marked =
                    listing.iter().any(|it| it.damaged && item.id.as_ref() == Some(&it.id));
                item.may_be_damaged &= is_marked || !is_after_repair;
                item.may_be_damaged
            });
            match reading::read(scene, &worker.client(), place, true) {
                Err(Stop::Refused(ErrorCode::Damaged)) => {
                    ensure!(may_be_damaged, "{kind:?} {place} is lost: it is damaged");
                }
                read => require(reading::work_of_reading(kind), read),
            }
        }
    }
}

fn repair(cast: &Cast) {
    inspect(cast, Work::Repair, Task::Repair(v1::Repair {}));
    cast.damage.borrow_mut().note_repair(&cast.scene.site);
}

fn inspect(cast: &Cast, work: Work, task: Task) {
    let report = require(work, patiently(|| cast.scene.client(&cast.owner).upkeep(task)));
    let findings: Findings = report.findings.unwrap_or_default();
    let is_clean = upkeep::is_clean(&findings) && findings.damaged_objects == 0;
    ensure!(is_clean || outcome::has_lost_data(), "{work:?} finds a loss: {findings:?}");
}

fn count_deltas(cast: &Cast) {
    let stats = cast.scene.client(&cast.owner).manage(request::Kind::GetStats(v1::GetStats {}));
    if let Ok(reply::Kind::Stats(v1::Stats { store: Some(totals), .. })) = stats {
        tally::update(|tally| tally.delta_chunks += totals.delta_chunks);
    }
}

/// Repeats what the protocol tells a client to try again. The round's limit on steps bounds that.
fn patiently<T>(mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    loop {
        match attempt() {
            Err(Stop::Refused(ErrorCode::UpkeepRunning | ErrorCode::TooManySessions)) => {
                tasks::sleep(Duration::from_millis(200));
            }
            ended => return ended,
        }
    }
}
