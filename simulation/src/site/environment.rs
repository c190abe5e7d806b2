//! The host's surroundings: the simulated clock, the seed's randomness, and threads as tasks.

use std::{
    fmt, io,
    path::Path,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use parking_lot::Mutex;
use rand::seq::SliceRandom;
use sealstore_containers::environment::{
    Environment, FileSystem, KeyValue, KeyValueError, Step, Task,
};

use super::{key_value::SimulatedKeyValue, process::Process};
use crate::{
    disk::Mount,
    world::{clock, dice, tasks},
};

/// An `Instant` can only be made from another. Nothing depends on which this is.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(crate) struct SimulatedEnvironment {
    pub(crate) process: Arc<Process>,
    pub(crate) files: Arc<Mount>,
}

impl Environment for SimulatedEnvironment {
    fn now(&self) -> Instant {
        *ORIGIN + clock::elapsed()
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + clock::wall()
    }

    fn sleep(&self, duration: Duration) {
        self.process.hold(duration);
    }

    fn random(&self) -> u128 {
        dice::range(0..=u128::MAX)
    }

    fn run_each(&self, width: usize, count: usize, call: &(dyn Fn(usize) + Sync)) {
        let (mut order, mut rng) = (Vec::from_iter(0..count), dice::fork());
        order.chunks_mut(width.max(1)).for_each(|at_once| at_once.shuffle(&mut rng));
        order.into_iter().for_each(call);
    }

    fn spawn(&self, name: &'static str, delay: Duration, step: Step) -> io::Result<Box<dyn Task>> {
        let (step, is_finished) = (Mutex::new(Some(step)), AtomicBool::new(false));
        let background = Arc::new(Background { step, is_finished, process: self.process.clone() });
        let own = background.clone();
        tasks::spawn(name, move || {
            let mut rest = Some(delay);
            while let Some(span) = rest {
                // A real thread does not start at once, and work that waits for it must cope.
                tasks::sleep(span + Duration::from_millis(dice::one_of([0, 0, 5, 500])));
                own.process.wait_for_turn();
                rest = own.take_step();
            }
        });
        Ok(Box::new(BackgroundHandle(background)))
    }

    fn files(&self) -> Arc<dyn FileSystem> {
        self.files.clone()
    }

    fn open_key_value(
        &self,
        folder: &Path,
        _: usize,
        _: bool,
    ) -> Result<Box<dyn KeyValue>, KeyValueError> {
        Ok(Box::new(SimulatedKeyValue::open(&*self.files, self.process.clone(), folder)?))
    }

    fn process_name(&self) -> String {
        "a simulated process".into()
    }
}

impl fmt::Debug for SimulatedEnvironment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimulatedEnvironment").finish_non_exhaustive()
    }
}

struct Background {
    /// Absent while it runs, and once it is finished.
    step: Mutex<Option<Step>>,
    is_finished: AtomicBool,
    process: Arc<Process>,
}

impl Background {
    /// Returns the pause before the next step, unless this was the last.
    fn take_step(&self) -> Option<Duration> {
        let may_run = self.process.is_alive() && !self.is_finished.load(Relaxed);
        let step = self.step.lock().take();
        let next = step.filter(|_| may_run).and_then(|mut step| Some((step()?, step)));
        self.is_finished.fetch_or(next.is_none(), Relaxed);
        let (rest, step) = next?;
        *self.step.lock() = Some(step);
        Some(rest)
    }
}

struct BackgroundHandle(Arc<Background>);

impl Task for BackgroundHandle {
    fn is_finished(&self) -> bool {
        self.0.is_finished.load(Relaxed)
    }

    fn cancel(&self) {
        self.0.is_finished.store(true, Relaxed);
    }

    fn join(self: Box<Self>) {
        while self.0.take_step().is_some() {
            tasks::count_step();
        }
    }
}
