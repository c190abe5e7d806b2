//! Everything that a store takes from the machine: clocks, random numbers, threads and files.
//!
//! The rest of this crate reaches those only through an [`Environment`], apart from the client for
//! S3. [`RealEnvironment`] is the default. A simulator supplies another, and can then run a store
//! on one thread and get the same sequence of storage operations from the same seed.

pub mod disk;
mod file_system;
mod key_value;
mod parallel;
mod real;

use std::{
    fmt::Debug,
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

pub(crate) use self::file_system::{Sequential, TemporaryFolder};
pub use self::{
    file_system::{FileSystem, LockKind, Metadata, OpenFile, OpenMode},
    key_value::{Changes, KeyValue, KeyValueError},
    real::RealEnvironment,
};

/// One step of a background task. It returns the pause before its next step, or `None` if the task
/// is finished.
pub type Step = Box<dyn FnMut() -> Option<Duration> + Send>;

/// The machine that a store runs on.
pub trait Environment: Debug + Send + Sync {
    /// The time by a clock that never goes back.
    fn now(&self) -> Instant;

    /// The time by the calendar, which may jump in either direction.
    fn wall_clock(&self) -> SystemTime;

    /// Lets time pass. The caller holds no lock that a background step needs.
    fn sleep(&self, duration: Duration);

    /// A random number for ids and samples. It is never used for a secret.
    fn random(&self) -> u128;

    /// Makes `call` once with each number below `count`, in any order and up to `width` at a time.
    /// No call waits for another, so they may all be made on the caller's thread.
    fn run_each(&self, width: usize, count: usize, call: &(dyn Fn(usize) + Sync));

    /// Starts a background task, whose first step is due after `delay`. No step may run inside this
    /// call, because the caller may hold a lock that the step needs.
    fn spawn(&self, name: &'static str, delay: Duration, step: Step) -> io::Result<Box<dyn Task>>;

    /// The files of this machine.
    fn files(&self) -> Arc<dyn FileSystem>;

    /// Opens the key-value store whose files are in `folder`, and creates it if it is missing.
    /// `cache_bytes` is a hint for its memory. A temporary store need not survive being closed.
    fn open_key_value(
        &self,
        folder: &Path,
        cache_bytes: usize,
        is_temporary: bool,
    ) -> Result<Box<dyn KeyValue>, KeyValueError>;

    /// Whether a call to a key-value store has timed out and is still running. It may block calls
    /// to any other key-value store, so no new one is opened meanwhile.
    fn has_stuck_key_value(&self) -> bool {
        false
    }

    /// Describes this process to people who find that it holds the lease of a bucket.
    fn process_name(&self) -> String;
}

/// A background task. It goes on running if this handle is dropped.
pub trait Task: Send {
    /// Whether its last step has returned.
    fn is_finished(&self) -> bool;

    /// Starts no more steps, without waiting for one that is running.
    fn cancel(&self);

    /// Returns once the task is finished. An environment without threads runs the remaining steps
    /// inside this call.
    fn join(self: Box<Self>);
}

impl dyn Environment + '_ {
    /// The time that has passed since `earlier`.
    pub(crate) fn since(&self, earlier: Instant) -> Duration {
        self.now().saturating_duration_since(earlier)
    }

    /// A generator for a caller that needs many random numbers.
    pub(crate) fn generator(&self) -> fastrand::Rng {
        fastrand::Rng::with_seed(self.random() as u64)
    }
}
