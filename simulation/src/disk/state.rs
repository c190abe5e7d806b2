//! A disk that processes share, and the one place through which each of their operations passes.

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, MutexGuard};

use super::image::Image;
use crate::world::{dice, tasks, trace::note};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    /// Listing, measuring or opening.
    Look,
    Read {
        offset: u64,
        length: usize,
    },
    Create,
    Write {
        offset: u64,
        length: usize,
    },
    SyncFile,
    Rename,
    SyncFolder,
    Remove,
}

impl Operation {
    pub(crate) fn changes_nothing(self) -> bool {
        matches!(self, Self::Look | Self::Read { .. })
    }
}

/// What becomes of an operation.
pub(crate) enum Verdict {
    Succeed,
    /// It has no effect, except that a sync drops what it was to save.
    Fail(io::Error),
    FailAfterEffect(io::Error),
    /// Its process is gone, so the disk never hears of it.
    Vanish,
}

type Judge = dyn Fn(Operation, &Path) -> Verdict + Send + Sync;

/// Clones share the disk.
#[derive(Clone, Default)]
pub(crate) struct SimulatedDisk(Arc<Shared>);

#[derive(Default)]
struct Shared {
    image: Mutex<Image>,
    power_cuts: AtomicU64,
}

impl SimulatedDisk {
    pub(crate) fn image(&self) -> MutexGuard<'_, Image> {
        self.0.image.lock()
    }

    /// Another disk that has the same on it, synced or not.
    pub(crate) fn duplicate(&self) -> Self {
        Self(Arc::new(Shared { image: self.image().clone().into(), ..Default::default() }))
    }

    /// Loses some of what is not synced, and ends every [`Access`] so far.
    pub(crate) fn cut_power(&self) {
        let chance = dice::one_of([0.0, 0.0, 0.5, 0.5, 0.9]);
        let mut image = self.image();
        *image = image.after_power_cut(&mut dice::fork(), chance);
        self.0.power_cuts.fetch_add(1, Relaxed);
    }

    /// Lets one process in. `judge` sees each of its operations first, and may let other tasks run.
    pub(crate) fn access(
        &self,
        name: &'static str,
        judge: impl Fn(Operation, &Path) -> Verdict + Send + Sync + 'static,
    ) -> Access {
        let power_cuts = self.0.power_cuts.load(Relaxed);
        Access {
            disk: self.clone(),
            name,
            power_cuts,
            judge: Arc::new(judge),
            has_dropped_names: Arc::default(),
        }
    }
}

/// One process's way to a disk.
#[derive(Clone)]
pub(crate) struct Access {
    pub(super) disk: SimulatedDisk,
    /// What the trace calls it.
    pub(super) name: &'static str,
    power_cuts: u64,
    judge: Arc<Judge>,
    /// Its last operation was a sync of a folder, and failed.
    has_dropped_names: Arc<AtomicBool>,
}

impl Access {
    pub(super) fn perform<T>(
        &self,
        operation: Operation,
        path: &Path,
        effect: impl FnOnce(&mut Image) -> io::Result<T>,
    ) -> io::Result<T> {
        self.perform_or(operation, path, effect, |_| {})
    }

    /// `instead` is what happens if the operation fails.
    pub(super) fn perform_or<T>(
        &self,
        operation: Operation,
        path: &Path,
        effect: impl FnOnce(&mut Image) -> io::Result<T>,
        instead: impl FnOnce(&mut Image),
    ) -> io::Result<T> {
        tasks::count_step();
        let has_power = || self.power_cuts == self.disk.0.power_cuts.load(Relaxed);
        let verdict = has_power().then(|| (self.judge)(operation, path)).filter(|_| has_power());
        let has_no_effect = matches!(verdict, Some(Verdict::Fail(_) | Verdict::Vanish));
        let drops_names =
            matches!((operation, &verdict), (Operation::SyncFolder, Some(Verdict::Fail(_))));
        // A name that was neither saved nor taken back would pass for durable, and no program could
        // tell. The product needs the file system to be mounted anew then, which ends that.
        if self.has_dropped_names.swap(drops_names, Relaxed)
            && operation == Operation::Remove
            && has_no_effect
        {
            self.disk.cut_power();
        }
        let result = match verdict {
            None | Some(Verdict::Vanish) => return Err(io::Error::other("the process is gone")),
            Some(Verdict::Succeed) => effect(&mut self.disk.image()),
            Some(Verdict::FailAfterEffect(error)) => effect(&mut self.disk.image()).and(Err(error)),
            Some(Verdict::Fail(error)) => {
                instead(&mut self.disk.image());
                Err(error)
            }
        };
        let (name, path) = (self.name, path.to_str().unwrap_or_default());
        match &result {
            Ok(_) => note!("{name} {operation:?} {path}"),
            Err(error) => note!("{name} {operation:?} {path}: {:?}", error.kind()),
        }
        result
    }
}
