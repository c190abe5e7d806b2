//! Stops a workload at each of its disk operations, in three ways.
//!
//! Keys, ids and the order of threads are not seeded, so a seed does not repeat a run exactly.

use std::{
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::mpsc,
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use sealstore_client::Privacy;
use sealstore_server::Readiness;
use sealstore_tests::disk::{Fault, Image, Operation};

use super::{
    Outcome,
    machine::{Booted, Caches, Machine},
    promises::{Ledger, Promises},
    require,
    verify::{verify, verify_halted},
    workload::{Step, plan},
};

/// The store just before a disk operation, or between two steps.
struct Moment {
    label: String,
    image: Image,
    promises: Promises,
}

/// A workload that has run to its end.
pub(super) struct Campaign {
    rng: StdRng,
    machine: Machine,
    moments: Vec<Moment>,
    /// Each step, the moment before it, and how many operations it took to look and to change.
    steps: Vec<(Step, usize, [usize; 2])>,
    /// From all through the run, so that for any moment some are stale and some ahead.
    caches: Vec<Caches>,
}

impl Campaign {
    pub(super) async fn record(
        seed: u64,
        privacy: Option<Privacy>,
        ignored: Option<Operation>,
    ) -> Outcome<Self> {
        let (mut rng, machine) = (StdRng::seed_from_u64(seed), Machine::new(seed));
        let (mut moments, mut steps, mut caches) = (Vec::new(), Vec::new(), Vec::new());
        let (ledger, mut booted) = (Ledger::default(), machine.boot(Image::default())?);
        let between = |label, booted: &Booted| Moment {
            label: format!("seed {seed}, after {label}"),
            image: booted.disk.image(),
            promises: ledger.promises(),
        };
        moments.push(between("nothing".into(), &booted));
        for step in plan(&mut rng, privacy) {
            let (label, start) = (format!("seed {seed}, in {step:?}"), moments.len() - 1);
            booted.disk.ignore(ignored);
            let seen = observe(&booted, &ledger, label.clone());
            step.run(&booted, &ledger).await.map_err(|error| format!("{label}: {error}"))?;
            let in_step = Vec::from_iter(seen.try_iter());
            let looks = in_step.iter().filter(|moment| moment.is_none()).count();
            let counts = [looks, in_step.len() - looks];
            moments.extend(in_step.into_iter().flatten());
            moments.push(between(format!("{step:?}"), &booted));
            // Only a daemon that stops makes its stripes, and leaves a catalog that is believed.
            if rng.random() {
                let image = booted.stop().await;
                moments.extend(seen.try_iter().flatten());
                caches.push(machine.caches(image.clone()));
                booted = machine.boot(image)?;
                moments.push(between(format!("{step:?} and a restart"), &booted));
            } else if rng.random() {
                caches.push(machine.caches(booted.disk.image()));
            }
            steps.push((step, start, counts));
        }
        caches.extend([machine.caches(booted.stop().await), Caches::default(), Caches::default()]);
        Ok(Self { rng, machine, moments, steps, caches })
    }

    pub(super) fn moments(&self) -> usize {
        self.moments.len()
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

    pub(super) async fn power_cuts(&mut self, stride: usize) -> Outcome<usize> {
        let places = self.share(self.moments.len(), stride);
        for &place in &places {
            let Moment { label, image, promises } = &self.moments[place];
            let (label, image, promises) = (label.clone(), image.clone(), promises.clone());
            self.cut_power(&image, &promises).await.map_err(|it| format!("{label}: {it}"))?;
        }
        Ok(places.len())
    }

    /// The process dies, and the next builds on what it finds, synced or not. Then the power goes.
    pub(super) async fn kills(&mut self, stride: usize) -> Outcome<usize> {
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
    pub(super) async fn failures(&mut self, stride: usize) -> Outcome<usize> {
        let mut count = 0;
        for (step, start, [looks, changes]) in self.steps.clone() {
            let looks = self.share(looks, 16 * stride).into_iter().map(|place| (true, place));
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
                    let read = verify_halted(&booted, &ledger.promises()).await;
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

/// Sends the moment before each change to the disk, and `None` for each look at it.
fn observe(booted: &Booted, ledger: &Ledger, label: String) -> mpsc::Receiver<Option<Moment>> {
    let ((sender, seen), ledger) = (mpsc::channel(), ledger.clone());
    booted.disk.watch(Some(Box::new(move |operation, path, image| {
        let moment = (operation != Operation::Look).then(|| Moment {
            label: format!("{label}, before {operation:?} {path:?}"),
            image: image.clone(),
            promises: ledger.promises(),
        });
        sender.send(moment).ok().and(None)
    })));
    seen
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
