//! A made-up clock for a store that is opened without a daemon.

use std::{
    fmt, io,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use sealstore_containers::environment::{
    Environment, FileSystem, KeyValue, KeyValueError, RealEnvironment, Step, Task,
};

/// Time passes only when somebody sleeps, and the lease is renewed inside that sleep.
pub(super) struct Clock {
    start: Instant,
    elapsed: Mutex<Duration>,
    /// The next renewal of the latest writer, and when it is due.
    renewal: Mutex<Option<(Duration, Step)>>,
}

impl Clock {
    pub(super) fn new() -> Arc<Self> {
        let (elapsed, renewal) = Default::default();
        Arc::new(Self { start: Instant::now(), elapsed, renewal })
    }

    pub(super) fn elapsed(&self) -> Duration {
        *self.elapsed.lock().unwrap()
    }

    pub(super) fn hang_writer(&self) -> Step {
        self.renewal.lock().unwrap().take().unwrap().1
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.elapsed().fmt(f)
    }
}

impl Environment for Clock {
    fn now(&self) -> Instant {
        self.start + self.elapsed()
    }

    fn sleep(&self, duration: Duration) {
        let (end, mut renewal) = (self.elapsed() + duration, self.renewal.lock().unwrap());
        while let Some((due, mut step)) = renewal.take_if(|(due, _)| *due <= end) {
            *self.elapsed.lock().unwrap() = due;
            *renewal = step().map(|pause| (due + pause, step));
        }
        *self.elapsed.lock().unwrap() = end;
    }

    fn spawn(&self, name: &'static str, delay: Duration, step: Step) -> io::Result<Box<dyn Task>> {
        if name != "sealstore-lease" {
            return RealEnvironment.spawn(name, delay, step);
        }
        *self.renewal.lock().unwrap() = Some((self.elapsed() + delay, step));
        RealEnvironment.spawn(name, Duration::ZERO, Box::new(|| None))
    }

    fn wall_clock(&self) -> SystemTime {
        RealEnvironment.wall_clock()
    }

    fn random(&self) -> u128 {
        RealEnvironment.random()
    }

    fn run_each(&self, width: usize, count: usize, call: &(dyn Fn(usize) + Sync)) {
        RealEnvironment.run_each(width, count, call);
    }

    fn files(&self) -> Arc<dyn FileSystem> {
        RealEnvironment.files()
    }

    fn open_key_value(
        &self,
        folder: &Path,
        cache_bytes: usize,
        is_temporary: bool,
    ) -> Result<Box<dyn KeyValue>, KeyValueError> {
        RealEnvironment.open_key_value(folder, cache_bytes, is_temporary)
    }

    fn process_name(&self) -> String {
        "a test".into()
    }
}
