//! What the owner and the operator do beside the backups.

use sealstore_proto::v1::{self, ErrorCode, Findings, upkeep::Task};

use super::worker::Scene;
use crate::{
    client::{identity::Identity, owner, requests::Client},
    site::{
        chores,
        outcome::{self, Outcome, Stop, judge},
    },
    world::{
        dice, faults,
        tally::{Fault, Work},
        tasks::ensure,
    },
};

/// Runs one kind of upkeep. Two callers at once make each other give way.
pub(crate) fn run_any(scene: &Scene, identity: &Identity) {
    let owner = scene.client(identity);
    let optimize = Task::Optimize(v1::Optimize::default());
    match dice::range(0..12) {
        0..=4 => _ = judge(Work::Collect, collect(scene, &owner, false)),
        5..=6 => _ = judge(Work::Optimize, owner.upkeep(optimize)),
        7..=9 => {
            let task = dice::one_of([Task::Collect(v1::Collect::default()), optimize]);
            judge(Work::ScheduledUpkeep, chores::run_scheduled(&owner.daemon, task));
        }
        10 => {
            let check = Task::Check(v1::Check { share: dice::one_of([None, Some(0.3)]) });
            match owner.upkeep(check) {
                // Upkeep that outgrows its memory pages to the disk, and so needs room there.
                Err(Stop::Refused(ErrorCode::DiskFull))
                    if scene.site.plan.pages() && faults::has_struck(&[Fault::FullDisk]) =>
                {
                    outcome::count_failed(Work::Check, format_args!("no room to page"));
                }
                ended => _ = judge(Work::Check, ended).inspect(|it| judge_findings(it.findings)),
            }
        }
        _ => {
            let repair = owner.upkeep(Task::Repair(v1::Repair {}));
            judge(Work::Repair, repair).inspect(|it| judge_findings(it.findings));
        }
    }
}

/// Changes the policy or the keys, or restarts the daemon. Only one task may call it.
pub(crate) fn administer(scene: &Scene, identity: &Identity) {
    let (owner, model) = (scene.client(identity), &scene.model);
    match dice::range(0..3) {
        0 => scene.site.restart(),
        1 => {
            model.borrow_mut().policy.unanswered += 1;
            let set = judge(Work::SetPolicy, owner::set_policy(&owner, scene.site.plan.terms));
            set.inspect(|&version| model.borrow_mut().policy.observe("policy", version));
        }
        _ => {
            model.borrow_mut().key_header.unanswered += 1;
            let rotated = judge(Work::RotateKeys, owner::rotate_keys(&owner));
            rotated.inspect(|&serial| model.borrow_mut().key_header.observe("key header", serial));
        }
    }
}

pub(crate) fn collect(scene: &Scene, owner: &Client<'_>, gives_up_lost: bool) -> Outcome<()> {
    let (now, max_waste_percent) = (dice::chance(0.7), dice::one_of([None, Some(0), Some(60)]));
    scene.model.borrow_mut().purges_begun += u64::from(now);
    let report = owner.upkeep(Task::Collect(v1::Collect { now, max_waste_percent, gives_up_lost }));
    scene.model.borrow_mut().purges_ended += u64::from(now);
    report.map(drop)
}

/// Whether a check or a repair has found nothing beyond what redundancy puts right.
pub(crate) fn is_clean(findings: &Findings) -> bool {
    findings.damaged_snapshots + findings.lost_chunks + findings.unproven_entries == 0
        && findings.incomplete_lists + findings.recovered_snapshots == 0
}

/// A read that fails can look like damage. Nothing else may.
fn judge_findings(findings: Option<Findings>) {
    let findings = findings.unwrap_or_default();
    let is_explained = outcome::has_storage_failed() || outcome::has_lost_data();
    ensure!(is_clean(&findings) || is_explained, "upkeep finds a loss: {findings:?}");
}
