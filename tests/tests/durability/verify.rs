//! Judges a store by what its clients were promised.

use sealstore_client::{CheckReport, Snapshot, StoreSetup};
use sealstore_server::Readiness;
use sealstore_tests::{data::random, restored};

use super::{
    Outcome,
    machine::Booted,
    promises::{Promises, Standing, Terms},
    require,
    workload::TENANTS,
};

/// The store keeps every promise, holds nothing by halves, is sound, and takes a new backup.
pub(super) async fn verify(booted: &Booted, promises: &Promises) -> Outcome {
    if booted.daemon.readiness() == Readiness::Blank {
        require(promises.generations.allows(&0), || "the store is blank again".into())?;
        booted.owner().await?.init(StoreSetup::default()).await?;
    } else {
        let report = verify_reading(booted, promises).await?;
        require(report.is_clean(), || format!("{report:?}"))?;
    }
    // Whatever a crash has left of these is found again, and must then be readable.
    let unsure = promises.backups.iter().rev().filter(|it| !it.standing.is(Standing::Listed));
    let mut data = random(0, 5000);
    unsure.take(2).for_each(|backup| data.extend(backup.data.iter()));
    let client = booted.client(TENANTS[0]).await?;
    let again = client.backup("again", &data[..]).await?;
    require(restored(&client, again.id).await? == data, || "a new backup differs".into())
}

/// For a daemon that has stopped writing. A spare that it failed to write waits for its restart.
pub(super) async fn verify_halted(booted: &Booted, promises: &Promises) -> Outcome {
    let mut report = verify_reading(booted, promises).await?;
    report.mendable_objects = 0;
    require(report.is_clean(), || format!("{report:?}"))
}

async fn verify_reading(booted: &Booted, promises: &Promises) -> Outcome<CheckReport> {
    let owner = booted.owner().await?;
    let generations = owner.verify_key().await?.generations.len();
    require(promises.generations.allows(&generations), || {
        format!("{generations} key generations, not {:?}", promises.generations)
    })?;
    let policy = owner.policy().await?;
    let terms = (policy.version() > 0).then(|| Terms::of(&policy));
    require(promises.terms.allows(&terms), || format!("{terms:?}, not {:?}", promises.terms))?;

    let mut standings = vec![Standing::Absent; promises.backups.len()];
    for tenant in policy.tenants() {
        let client = booted.client(&tenant.name).await?;
        let mut identify = |snapshot: &Snapshot, standing| -> Outcome<_> {
            let place: usize = snapshot.tags[0].parse()?;
            let backup = promises.backups.get(place).ok_or("nobody made this snapshot")?;
            let is_right = backup.tenant == tenant.name
                && backup.id.is_none_or(|id| id == snapshot.id)
                && backup.data.len() as u64 == snapshot.size
                && std::mem::replace(&mut standings[place], standing) == Standing::Absent;
            require(is_right, || format!("{snapshot:?} is not backup {place}, or is there twice"))?;
            Ok(&backup.data)
        };
        if promises.backups.iter().any(|backup| backup.standing.allows(&Standing::Forgotten)) {
            for snapshot in client.forgotten_snapshots().await? {
                identify(&snapshot, Standing::Forgotten)?;
            }
        }
        for snapshot in client.snapshots().await? {
            let data = identify(&snapshot, Standing::Listed)?;
            let is_same = restored(&client, snapshot.id).await? == **data;
            require(is_same, || format!("{snapshot:?} restores to other bytes"))?;
        }
    }
    for (place, (backup, standing)) in promises.backups.iter().zip(standings).enumerate() {
        require(backup.standing.allows(&standing), || {
            format!("backup {place} is {standing:?}, not {:?}", backup.standing)
        })?;
    }
    Ok(owner.client().await?.check().await?)
}
