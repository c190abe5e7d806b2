//! Stops a workload at each of its disk operations, in three ways.
//!
//! Keys, ids and the order of threads are not seeded, so a seed does not repeat a run exactly.

use std::{
    env,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::mpsc,
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sealstore_server::Readiness;
use sealstore_tests::disk::{Fault, Image, Operation};

use super::{
    Outcome,
    machine::{Booted, Caches, Machine},
    promises::{Ledger, Promises},
    require,
    verify::{verify, verify_reading},
    workload::{Step, plan},
};

/// The store just before a disk operation, or between two steps.
struct Moment {
    label: String,
    image: Image,
    promises: Promises,
}

/// A workload that has run to its end.
struct Campaign {
    rng: StdRng,
    machine: Machine,
    moments: Vec<Moment>,
    /// Each step, the moment before it, and how many operations it took to look and to change.
    steps: Vec<(Step, usize, [usize; 2])>,
    /// From all through the run, so that for any moment some are stale and some ahead.
    caches: Vec<Caches>,
}

impl Campaign {
    async fn record(seed: u64, ignored: Option<Operation>) -> Outcome<Self> {
        let (mut rng, machine) = (StdRng::seed_from_u64(seed), Machine::new(seed));
        let (mut moments, mut steps, mut caches) = (Vec::new(), Vec::new(), Vec::new());
        let (ledger, mut booted) = (Ledger::default(), machine.boot(Image::default())?);
        let between = |label, booted: &Booted| Moment {
            label: format!("seed {seed}, after {label}"),
            image: booted.disk.image(),
            promises: ledger.promises(),
        };
        moments.push(between("nothing".into(), &booted));
        for step in plan(&mut rng) {
            let ((sender, seen), watched) = (mpsc::channel(), ledger.clone());
            let label = format!("seed {seed}, in {step:?}");
            booted.disk.ignore(ignored);
            booted.disk.watch(Some(Box::new(move |operation, path, image| {
                let moment = (operation != Operation::Look).then(|| Moment {
                    label: format!("{label}, before {operation:?} {path:?}"),
                    image: image.clone(),
                    promises: watched.promises(),
                });
                sender.send(moment).unwrap();
                None
            })));
            step.run(&booted, &ledger)
                .await
                .map_err(|it| format!("seed {seed}, {step:?}: {it}"))?;
            booted.disk.watch(None);
            let (start, seen) = (moments.len() - 1, Vec::from_iter(seen));
            let looks = seen.iter().filter(|moment| moment.is_none()).count();
            let counts = [looks, seen.len() - looks];
            moments.extend(seen.into_iter().flatten());
            moments.push(between(format!("{step:?}"), &booted));
            steps.push((step, start, counts));
            // Only a daemon that has stopped leaves a catalog that the next one believes.
            if rng.random() {
                let image = booted.stop().await;
                caches.push(machine.caches());
                booted = machine.boot(image)?;
            } else if rng.random() {
                caches.push(machine.caches());
            }
        }
        booted.stop().await;
        caches.extend([machine.caches(), Caches::default(), Caches::default()]);
        Ok(Self { rng, machine, moments, steps, caches })
    }

    fn boot(&mut self, image: Image) -> Outcome<Booted> {
        self.machine.boot_with(image, self.caches.choose(&mut self.rng).unwrap())
    }

    async fn cut_power(&mut self, image: &Image, promises: &Promises) -> Outcome {
        let chance = *[0.0, 0.0, 0.5, 0.5, 0.9].choose(&mut self.rng).unwrap();
        let image = image.after_power_cut(&mut self.rng, chance);
        let booted = self.boot(image)?;
        let verified = verify(&booted, promises).await;
        booted.stop().await;
        verified
    }

    /// One in `stride` of the numbers below `count`.
    fn share(&mut self, count: usize, stride: usize) -> Vec<usize> {
        (self.rng.random_range(0..stride)..count).step_by(stride).collect()
    }

    async fn power_cuts(&mut self, stride: usize) -> Outcome<usize> {
        let places = self.share(self.moments.len(), stride);
        for &place in &places {
            let Moment { label, image, promises } = &self.moments[place];
            let (label, image, promises) = (label.clone(), image.clone(), promises.clone());
            self.cut_power(&image, &promises).await.map_err(|it| format!("{label}: {it}"))?;
        }
        Ok(places.len())
    }

    /// The process dies, and the next builds on what it finds, synced or not. Then the power goes.
    async fn kills(&mut self, stride: usize) -> Outcome<usize> {
        let places = self.share(self.moments.len(), stride);
        for &place in &places {
            let Moment { label, image, promises } = &self.moments[place];
            let (label, image, ledger) =
                (label.clone(), image.clone(), Ledger::new(promises.clone()));
            let outcome = async {
                let booted = self.boot(image)?;
                self.go_on(&booted, &ledger).await?;
                self.cut_power(&booted.stop().await, &ledger.promises()).await
            };
            outcome.await.map_err(|it| format!("{label}, killed: {it}"))?;
        }
        Ok(places.len())
    }

    async fn go_on(&mut self, booted: &Booted, ledger: &Ledger) -> Outcome {
        let step = match self.rng.random_range(0..3) {
            _ if booted.daemon.readiness() == Readiness::Blank => Step::SetUp,
            0 => Step::Collect { max_waste_percent: 10 },
            _ => Step::BackUp(0, self.rng.random()),
        };
        step.run(booted, ledger).await.map_err(|error| format!("then {step:?}: {error}").into())
    }

    /// One operation fails, the daemon goes on or is restarted, and then the power goes.
    async fn failures(&mut self, stride: usize) -> Outcome<usize> {
        let mut count = 0;
        for (step, start, [looks, changes]) in self.steps.clone() {
            let looks = self.share(looks, 4 * stride).into_iter().map(|place| (true, place));
            let changes = self.share(changes, stride).into_iter().map(|place| (false, place));
            for (is_look, place) in looks.chain(changes) {
                let error =
                    *[ErrorKind::Other, ErrorKind::StorageFull].choose(&mut self.rng).unwrap();
                let fault = Fault { error, takes_effect: self.rng.random_ratio(1, 3) };
                let Moment { label, image, promises } = &self.moments[start];
                let (label, ledger) = (label.clone(), Ledger::new(promises.clone()));
                let booted = self.boot(image.clone())?;
                let struck = strike(&booted, is_look, place, fault);
                let is_acknowledged = step.run(&booted, &ledger).await.is_ok();
                booted.disk.watch(None);
                // This run may have taken fewer operations than the first.
                let Ok((operation, path)) = struck.recv() else {
                    booted.stop().await;
                    continue;
                };
                let outcome = async {
                    // For want of room, a log entry or a key is written anew, to another file.
                    let is_redone =
                        (operation, error) == (Operation::SyncFile, ErrorKind::StorageFull);
                    let is_vital = is_vital(&step, operation, &path) && !is_redone;
                    require(!(is_vital && is_acknowledged), || "it was acknowledged".into())?;
                    self.after_failure(booted, &ledger, operation).await
                };
                outcome.await.map_err(|it| {
                    format!("{label}, in {step:?}, {operation:?} {path:?} had {fault:?}: {it}")
                })?;
                count += 1;
            }
        }
        Ok(count)
    }

    async fn after_failure(
        &mut self,
        booted: Booted,
        ledger: &Ledger,
        failed: Operation,
    ) -> Outcome {
        let went_on = self.go_on(&booted, ledger).await;
        let image = match went_on {
            Ok(()) => booted.stop().await,
            // It may stop writing until it is restarted, but must go on reading.
            Err(_) => {
                if booted.daemon.readiness() != Readiness::Blank {
                    let read = verify_reading(&booted, &ledger.promises()).await;
                    read.map_err(|error| format!("before a restart: {error}"))?;
                }
                let booted = self.machine.boot(booted.stop().await)?;
                if failed != Operation::SyncFolder || self.rng.random() {
                    self.go_on(&booted, ledger).await?;
                }
                booted.stop().await
            }
        };
        self.cut_power(&image, &ledger.promises()).await
    }
}

/// Makes the look or the change at `place` fail, and tells which that was.
fn strike(
    booted: &Booted,
    is_look: bool,
    place: usize,
    fault: Fault,
) -> mpsc::Receiver<(Operation, PathBuf)> {
    let ((sender, struck), mut places) = (mpsc::channel(), 0..);
    booted.disk.watch(Some(Box::new(move |operation, path, _| {
        let is_due = (operation == Operation::Look) == is_look && places.next() == Some(place);
        is_due.then(|| sender.send((operation, path.into())).map(|()| fault).unwrap())
    })));
    struck
}

/// Whether this is a sync that the step's answer stands for.
fn is_vital(step: &Step, operation: Operation, path: &Path) -> bool {
    let folders: &[&str] = match step {
        Step::SetUp => &["keys"],
        Step::All(_) | Step::Rotate => &[],
        _ => &["log", "containers"],
    };
    matches!(operation, Operation::SyncFile | Operation::SyncFolder)
        && folders.iter().any(|folder| path.starts_with(folder))
}

/// Runs `seeds` until `goal` power cuts have been tried, and prints the counts.
async fn run(goal: usize, [cuts, kills, failures]: [usize; 3]) -> Outcome {
    let first = env::var("SEALSTORE_FIRST_SEED").map_or(Ok(0), |seed| seed.parse())?;
    let (mut seed, mut counts) = (first, [0; 3]);
    while counts[0] < goal {
        let mut campaign = Campaign::record(seed, None).await?;
        counts[0] += campaign.power_cuts(cuts).await?;
        counts[1] += campaign.kills(kills).await?;
        counts[2] += campaign.failures(failures).await?;
        seed += 1;
    }
    let ([cuts, kills, failures], workloads) = (counts, seed - first);
    println!(
        "{workloads} workloads: {cuts} power cuts, {kills} kills and {failures} failed operations \
         each followed by a power cut; nothing lost"
    );
    require(kills > 0 && failures > 0, || "too little was tried".into())
}

#[tokio::test]
async fn a_share_of_all_crash_points_loses_nothing() {
    run(300, [4, 16, 12]).await.unwrap();
}

#[tokio::test]
#[ignore = "takes minutes; tests/crash-campaign runs it"]
async fn the_whole_campaign_loses_nothing() {
    run(5000, [1, 8, 6]).await.unwrap();
}

#[tokio::test]
async fn the_campaign_finds_a_disk_that_ignores_syncs() {
    for sync in [Operation::SyncFile, Operation::SyncFolder] {
        let mut campaign = Campaign::record(0, Some(sync)).await.unwrap();
        let loss = campaign.power_cuts(1).await.unwrap_err();
        println!("without {sync:?}: {loss}");
    }
}
