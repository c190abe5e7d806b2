//! Mistakes that the simulation has found in the product. Any change moves the seeds that found
//! them, so each is provoked here on purpose.

use std::rc::Rc;

use sealstore_proto::v1::{self, upkeep::Task};

use crate::{
    audit::audit,
    disaster,
    round::Cast,
    run::run_script,
    site::outcome::require,
    workload::backups,
    world::{
        faults,
        tally::{Fault, Work},
    },
};

/// The seeds vary the settings, the kind of error, and what a power cut keeps.
fn holds(fault: Fault, script: fn(&Rc<Cast>)) {
    let mut hits = 0;
    for seed in 0..20 {
        let report = run_script(seed, false, script);
        let report = report.unwrap_or_else(|failure| panic!("seed {seed}: {}", failure.reason));
        hits += usize::from(report.tally.faults.contains_key(&fault));
    }
    assert!(hits >= 10, "the fault has struck in only {hits} runs");
}

fn back_up(cast: &Cast) {
    require(Work::Backup, backups::back_up(&cast.workers[0]));
}

#[test]
fn a_catalog_that_fails_during_an_opening_is_no_gap_in_the_log() {
    holds(Fault::CatalogFailure, |cast| {
        back_up(cast);
        cast.scene.site.daemon().process.cut_power();
        faults::aim(Fault::CatalogFailure, &["open", "apply"]);
        audit(cast, false);
    });
}

#[test]
fn a_failed_read_of_the_sealed_keys_does_not_lock_the_store() {
    holds(Fault::ReadError, |cast| {
        cast.scene.site.daemon().process.cut_power();
        faults::aim(Fault::ReadError, &["Read { offset: 0, length: 4096 } /store/keys/sealed"]);
        audit(cast, false);
    });
}

#[test]
fn a_copy_is_durable_although_its_folder_is_from_a_run_that_failed() {
    holds(Fault::ReplicaError, |cast| {
        faults::aim(Fault::ReplicaError, &["Create /store"]);
        replicate_twice(cast);
    });
    holds(Fault::ReplicaError, |cast| {
        faults::aim(Fault::ReplicaError, &["SyncFolder /"]);
        replicate_twice(cast);
    });
}

#[test]
fn a_commit_marker_whose_sync_failed_is_written_again() {
    holds(Fault::ReplicaError, |cast| {
        cast.offsite.update(&cast.scene);
        back_up(cast);
        faults::aim(Fault::ReplicaError, &["Rename /store/replica/00000000", "SyncFolder"]);
        replicate_twice(cast);
    });
}

fn replicate_twice(cast: &Cast) {
    cast.offsite.update(&cast.scene);
    cast.offsite.update(&cast.scene);
    cast.offsite.verify(&cast.scene);
    audit(cast, false);
}

/// With stripes, the host deletes a retired container only at its next scan of them.
#[test]
fn a_rebuilt_log_names_no_container_that_the_host_is_about_to_delete() {
    holds(Fault::Disaster, |cast| {
        let (worker, owner) = (&cast.workers[0], cast.scene.client(&cast.owner));
        for _ in 0..3 {
            let place = require(Work::Backup, backups::back_up(worker));
            require(Work::Repair, owner.upkeep(Task::Repair(v1::Repair {})));
            require(Work::Forget, backups::forget(worker, place));
        }
        let collect = v1::Collect { now: true, ..Default::default() };
        require(Work::Collect, owner.upkeep(Task::Collect(collect)));
        (0..12).for_each(|_| disaster::strike(&cast.scene));
    });
}
