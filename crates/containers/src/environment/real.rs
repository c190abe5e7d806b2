//! The machine that this process runs on.

pub(super) mod disk;
mod file_system;
mod sled_store;
mod watchdog;

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    io, panic,
    path::Path,
    process,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use parking_lot::{Condvar, Mutex};

use self::{disk::RealDisk, sled_store::SledStore};
use super::{Environment, FileSystem, KeyValue, KeyValueError, Step, Task};

/// The operating system's clocks, threads and files, with sled as the key-value store.
#[derive(Clone, Copy, Debug)]
pub struct RealEnvironment;

impl Environment for RealEnvironment {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::now()
    }

    fn sleep(&self, duration: Duration) {
        thread::sleep(duration);
    }

    fn random(&self) -> u128 {
        // The standard library takes its hash keys from the system's randomness.
        let keys = RandomState::new();
        u128::from(keys.hash_one(0)) << 64 | u128::from(keys.hash_one(1))
    }

    fn run_each(&self, width: usize, count: usize, call: &(dyn Fn(usize) + Sync)) {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(position) = Some(next.fetch_add(1, Relaxed)).filter(|&it| it < count) {
                call(position);
            }
        };
        thread::scope(|scope| {
            // If the system refuses a thread, the others do its share.
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let helpers: Vec<_> = (1..width.min(count)).filter_map(spawn).collect();
            work();
            for helper in helpers {
                helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
            }
        });
    }

    fn spawn(
        &self,
        name: &'static str,
        mut delay: Duration,
        mut step: Step,
    ) -> io::Result<Box<dyn Task>> {
        let cancellation = Arc::new(Cancellation::default());
        let seen_by_thread = cancellation.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            while !seen_by_thread.comes_within(delay)
                && let Some(pause) = step()
            {
                delay = pause;
            }
        })?;
        Ok(Box::new(ThreadTask { name, thread, cancellation }))
    }

    fn files(&self) -> Arc<dyn FileSystem> {
        Arc::new(RealDisk)
    }

    fn open_key_value(
        &self,
        folder: &Path,
        cache_bytes: usize,
        is_temporary: bool,
    ) -> Result<Box<dyn KeyValue>, KeyValueError> {
        Ok(Box::new(SledStore::open(folder, cache_bytes, is_temporary)?))
    }

    fn has_stuck_key_value(&self) -> bool {
        watchdog::has_overdue_call()
    }

    fn process_name(&self) -> String {
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        format!("process {} on {}", process::id(), host.trim())
    }
}

/// A background task that has a thread to itself.
struct ThreadTask {
    name: &'static str,
    thread: JoinHandle<()>,
    cancellation: Arc<Cancellation>,
}

#[derive(Default)]
struct Cancellation {
    is_cancelled: Mutex<bool>,
    changed: Condvar,
}

impl Cancellation {
    /// Waits for up to `pause`, and says whether the task has been cancelled.
    fn comes_within(&self, pause: Duration) -> bool {
        let mut is_cancelled = self.is_cancelled.lock();
        self.changed.wait_while_for(&mut is_cancelled, |is_cancelled| !*is_cancelled, pause);
        *is_cancelled
    }
}

impl Task for ThreadTask {
    fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }

    fn cancel(&self) {
        *self.cancellation.is_cancelled.lock() = true;
        self.cancellation.changed.notify_one();
    }

    fn join(self: Box<Self>) {
        if self.thread.join().is_err() {
            tracing::error!(task = self.name, "a background task panicked");
        }
    }
}
