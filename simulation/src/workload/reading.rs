//! Lists and reads snapshots and volumes, and holds what comes back against the model.

use sealstore_proto::v1::{ErrorCode, Snapshot};

use super::{
    model::{Item, Kind},
    worker::{Scene, Worker},
};
use crate::{
    client::requests::Client,
    site::outcome::{self, Outcome, Stop},
    world::{
        faults,
        tally::{Fault, Work},
        tasks::ensure,
    },
};

pub(crate) fn fetch_listing(client: &Client<'_>, kind: Kind) -> Outcome<Vec<Snapshot>> {
    match kind {
        Kind::Snapshot => client.snapshots(),
        Kind::Volume => client.volumes(),
    }
}

/// Lists a worker's tenant, and judges what is the worker's own.
pub(crate) fn list(worker: &Worker, kind: Kind, is_final: bool) -> Outcome<Vec<Snapshot>> {
    let listing = fetch_listing(&worker.client(), kind)?;
    let is_own = |item: &Item| item.worker == worker.number && item.kind == kind;
    worker.scene.model.borrow_mut().compare(worker.tenant, &listing, is_own, is_final);
    Ok(listing)
}

pub(crate) fn work_of_reading(kind: Kind) -> Work {
    match kind {
        Kind::Snapshot => Work::Restore,
        Kind::Volume => Work::VolumeRead,
    }
}

/// Reads an item that is promised. Whatever bytes come must be right, even if the read then fails.
pub(crate) fn read(
    scene: &Scene,
    client: &Client<'_>,
    place: usize,
    is_after_claim: bool,
) -> Outcome<()> {
    let (id, mut bytes) = (scene.item(place, |item| item.id.clone()), Vec::new());
    let read = client.download(&id.unwrap_or_default(), &mut bytes).map(drop);
    scene.item(place, |item| {
        let is_right = item.has_had(item.history.len() - 1, &bytes, read.is_ok());
        ensure!(is_right, "{:?} {place} has the wrong content", item.kind);
        let may_be_damaged = item.may_be_damaged
            || faults::has_struck(&[Fault::DataLoss])
            || outcome::has_storage_failed();
        match read {
            Ok(()) => item.learn(&bytes, is_after_claim),
            Err(Stop::Refused(ErrorCode::Damaged)) => {
                ensure!(may_be_damaged, "{:?} {place} is lost: it is damaged", item.kind);
            }
            Err(_) => {}
        }
    });
    read
}
