//! The end of some runs: a copy of the store loses files at random, its log and keys among them.
//!
//! No promise about what survives is left then. The product must still come to an end, never hand
//! out a wrong byte, and after a repair restore whatever it lists as sound.

use std::{path::Path, rc::Rc};

use sealstore_proto::v1::{self, upkeep::Task};

use crate::{
    client::{
        identity::{Identity, TENANTS},
        requests::Client,
    },
    damage,
    disk::Harm,
    site::{daemon::Daemon, outcome, supervisor::STORE},
    workload::{model::Kind, reading, worker::Scene},
    world::{
        dice, faults,
        tally::{Fault, Work},
        tasks::{self, ensure},
    },
};

pub(crate) fn strike(scene: &Scene) {
    let disk = scene.site.object_disk().duplicate();
    let top = dice::one_of([None, Some("log"), Some("log")])
        .map_or(STORE.into(), |it| Path::new(STORE).join(it));
    for _ in 0..dice::one_of([1, 1, 2, 6]) {
        let mut image = disk.image();
        let Some(path) = dice::pick(&image.files_under(&top)).cloned() else { break };
        faults::inject(Fault::Disaster, path.display());
        for file in damage::twin_of(&path).into_iter().chain([path]) {
            let harm = if dice::chance(0.5) { Harm::Loss } else { Harm::Rot(0..usize::MAX) };
            image.harm(&file, harm).ok();
        }
    }
    disk.cut_power();
    if let Ok(Ok(daemon)) = scene.site.open_copy(disk, false) {
        read_everything(scene, &daemon);
        let owner = Client { daemon: daemon.clone(), identity: &Identity::owner() };
        match owner.upkeep(Task::Repair(v1::Repair {})) {
            Ok(_) => {
                outcome::count_completed(Work::Salvage);
                read_everything(scene, &daemon);
                (0..TENANTS).for_each(|tenant| read_what_is_sound(&daemon, tenant));
            }
            Err(stop) => outcome::count_failed(Work::Salvage, format_args!("{stop:?}")),
        }
        daemon.process.end();
    }
    faults::count_as_checked();
    tasks::end_round();
}

/// A lost entry may undo a volume's commit, so any content that an item has had will do.
fn read_everything(scene: &Scene, daemon: &Rc<Daemon>) {
    let places = scene.model.borrow().places(|item| item.is_promised());
    for place in places {
        let (tenant, id) = scene.item(place, |item| (item.tenant, item.id.clone()));
        let client = Client { daemon: daemon.clone(), identity: &Identity::tenant(tenant) };
        let mut bytes = Vec::new();
        let is_whole = client.download(&id.unwrap_or_default(), &mut bytes).is_ok();
        let is_right = scene.item(place, |item| item.has_had(0, &bytes, is_whole));
        ensure!(is_right, "item {place} has the wrong content after a disaster");
    }
}

fn read_what_is_sound(daemon: &Rc<Daemon>, tenant: usize) {
    let client = Client { daemon: daemon.clone(), identity: &Identity::tenant(tenant) };
    for kind in [Kind::Snapshot, Kind::Volume] {
        // A tenant is refused if the policy may have been lost.
        let listing = reading::fetch_listing(&client, kind).unwrap_or_default();
        for listed in listing.iter().filter(|listed| !listed.damaged) {
            let read = client.download(&listed.id, &mut Vec::new());
            ensure!(read.is_ok(), "{kind:?} {:?} is listed as sound, but: {read:?}", listed.tags);
        }
    }
}
