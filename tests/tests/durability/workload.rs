//! Seeded work for a store, which notes what it has asked for and what was acknowledged.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use rand::{Rng, rngs::StdRng, seq::SliceRandom};
use sealstore_client::{Description, Error, Policy, Privacy, StoreSetup};
use sealstore_tests::data::{edited, random, text};

use super::{
    machine::Booted,
    promises::{Backup, Ledger, Possible, Standing, Terms},
};

/// The first exists from the start.
pub(super) const TENANTS: [&str; 2] = ["local", "web"];

#[derive(Clone, Debug)]
pub(super) enum Step {
    SetUp,
    SetPrivacy(Privacy),
    AddTenant,
    SetUndoPeriod {
        days: u64,
    },
    Rotate,
    /// A tenant, and the seed of its next version.
    BackUp(usize, u64),
    /// Beside each other.
    All(Vec<Step>),
    /// That tenant's oldest snapshot.
    Forget(usize),
    Unforget(usize),
    /// With no waste allowed it also shortens the log.
    Collect {
        max_waste_percent: u8,
    },
    Optimize,
}

/// Every kind of step, in an order and with data that depend on `rng`.
pub(super) fn plan(rng: &mut StdRng, privacy: Option<Privacy>) -> Vec<Step> {
    use Step::*;
    let (a, b) = if rng.random() { (0, 1) } else { (1, 0) };
    let mut back_up = |tenant| BackUp(tenant, rng.random());
    let mut steps =
        vec![SetUp, back_up(0), AddTenant, All(vec![back_up(0), back_up(1)]), back_up(1)];
    steps.splice(1..1, privacy.map(SetPrivacy));
    let mut stretches = [
        vec![back_up(a), Forget(a), Collect { max_waste_percent: 0 }],
        vec![Forget(b), All(vec![Collect { max_waste_percent: 10 }, back_up(b)])],
        vec![back_up(a), Optimize],
        vec![All(vec![Rotate, back_up(b)])],
        vec![Forget(a), Unforget(a), SetUndoPeriod { days: 3 }],
    ];
    let last = All(vec![Optimize, back_up(b), Forget(a)]);
    stretches.shuffle(rng);
    steps.extend(stretches.into_iter().flatten().chain([Rotate, last]));
    steps
}

impl Step {
    pub(super) async fn run(&self, booted: &Booted, ledger: &Ledger) -> Result<(), Error> {
        match *self {
            Self::SetUp => {
                ledger.with(|it| it.generations.allow(1));
                booted.owner().await?.init(StoreSetup::default()).await?;
                ledger.with(|it| it.generations = Possible::only(1));
            }
            Self::SetPrivacy(privacy) => {
                set_policy(booted, ledger, |it| it.set_privacy(privacy)).await?
            }
            Self::AddTenant => set_policy(booted, ledger, |it| it.add_tenant(TENANTS[1])).await?,
            Self::SetUndoPeriod { days } => {
                let period = Duration::from_secs(days * 24 * 3600);
                let edit = |policy: &mut Policy| {
                    policy.set_undo_period(period);
                    Ok(())
                };
                set_policy(booted, ledger, edit).await?
            }
            Self::Rotate => {
                let owner = booted.owner().await?;
                let next = owner.verify_key().await?.generations.len() + 1;
                ledger.with(|it| it.generations.allow(next));
                owner.rotate_key().await?;
                ledger.with(|it| it.generations = Possible::only(next));
            }
            Self::BackUp(tenant, seed) => back_up(booted, ledger, TENANTS[tenant], seed).await?,
            Self::All(ref steps) => {
                let runs = steps.iter().map(|step| Box::pin(step.run(booted, ledger)));
                join_all(runs).await.into_iter().collect::<Result<(), _>>()?
            }
            Self::Forget(tenant) => {
                shift(booted, ledger, TENANTS[tenant], Standing::Listed, Standing::Forgotten)
                    .await?
            }
            Self::Unforget(tenant) => {
                shift(booted, ledger, TENANTS[tenant], Standing::Forgotten, Standing::Listed)
                    .await?
            }
            Self::Collect { max_waste_percent } => {
                collect(booted, ledger, max_waste_percent).await?
            }
            Self::Optimize => drop(booted.client(TENANTS[0]).await?.optimize().await?),
        }
        Ok(())
    }
}

async fn set_policy(
    booted: &Booted,
    ledger: &Ledger,
    edit: impl FnOnce(&mut Policy) -> Result<(), Error>,
) -> Result<(), Error> {
    let owner = booted.owner().await?;
    let mut policy = owner.policy().await?;
    edit(&mut policy)?;
    let terms = Some(Terms::of(&policy));
    ledger.with(|it| it.terms.allow(terms.clone()));
    owner.set_policy(&policy).await?;
    ledger.with(|it| it.terms = Possible::only(terms));
    Ok(())
}

/// Duplicates within and across tenants, deltas, and new data.
fn next_version(earlier: &[Backup], tenant: &str, seed: u64) -> Vec<u8> {
    let last = earlier.iter().rfind(|backup| backup.tenant == tenant).or(earlier.first());
    let Some(last) = last else { return [text(seed, 40_000), random(seed, 30_000)].concat() };
    let (same, rest) = last.data.split_at(last.data.len() / 3);
    [same, &edited(seed, &rest[..rest.len() - 10_000], 3000), &random(seed, 10_000)].concat()
}

async fn back_up(
    booted: &Booted,
    ledger: &Ledger,
    tenant: &'static str,
    seed: u64,
) -> Result<(), Error> {
    let client = booted.client(tenant).await?;
    let (place, data) = ledger.with(|it| {
        let data = Arc::new(next_version(&it.backups, tenant, seed));
        let mut standing = Possible::only(Standing::Absent);
        standing.allow(Standing::Listed);
        it.backups.push(Backup { tenant, data: data.clone(), id: None, standing });
        (it.backups.len() - 1, data)
    });
    let description = Description::new("data").tags(vec![place.to_string()]);
    let id = client.backup(description, &data[..]).await?.id;
    ledger.with(|it| {
        let backup = &mut it.backups[place];
        (backup.id, backup.standing) = (Some(id), Possible::only(Standing::Listed));
    });
    Ok(())
}

async fn shift(
    booted: &Booted,
    ledger: &Ledger,
    tenant: &str,
    from: Standing,
    to: Standing,
) -> Result<(), Error> {
    let client = booted.client(tenant).await?;
    let (place, id) = ledger.with(|it| {
        let is_due = |backup: &Backup| backup.tenant == tenant && backup.standing.is(from);
        let place = it.backups.iter().position(is_due).unwrap();
        it.backups[place].standing.allow(to);
        (place, it.backups[place].id.unwrap())
    });
    match to {
        Standing::Listed => client.unforget(&[id]).await?,
        _ => client.forget(&[id]).await?,
    }
    ledger.with(|it| it.backups[place].standing = Possible::only(to));
    Ok(())
}

async fn collect(booted: &Booted, ledger: &Ledger, max_waste_percent: u8) -> Result<(), Error> {
    let client = booted.client(TENANTS[0]).await?;
    ledger.with(|it| {
        let doomed = it.backups.iter_mut().filter(|it| it.standing.allows(&Standing::Forgotten));
        doomed.for_each(|backup| backup.standing.allow(Standing::Absent));
    });
    client.gc().now(true).max_waste_percent(max_waste_percent).await?;
    ledger.with(|it| {
        let purged = it.backups.iter_mut().filter(|it| !it.standing.allows(&Standing::Listed));
        purged.for_each(|backup| backup.standing = Possible::only(Standing::Absent));
    });
    Ok(())
}
