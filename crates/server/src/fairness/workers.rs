//! The threads that run the core, so that the async runtime's never do.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
};

use tokio::sync::oneshot;

use super::{fair_queue::FairQueue, party::Party};

type WorkerTask = Box<dyn FnOnce() + Send>;

/// Tenants share the threads equally, however many sessions each has. The threads end when this
/// is dropped and no task is left.
pub(crate) struct Workers(Arc<WorkerQueue>);

#[derive(Default)]
struct WorkerQueue {
    state: Mutex<QueuedTasks>,
    changed: Condvar,
}

#[derive(Default)]
struct QueuedTasks {
    tasks: FairQueue<WorkerTask>,
    is_closed: bool,
}

impl Workers {
    pub(crate) fn start(count: usize) -> io::Result<Self> {
        let workers = Self(Arc::default());
        for _ in 0..count {
            let queue = workers.0.clone();
            thread::Builder::new().name("sealstore-core".into()).spawn(move || {
                while let Some((party, task)) = queue.next() {
                    // A bug should cost one session, not one of the threads.
                    panic::catch_unwind(AssertUnwindSafe(task)).ok();
                    queue.state().tasks.finish(party);
                }
            })?;
        }
        Ok(workers)
    }

    /// Queues `task` at once. The result is an error if it panicked.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        party: Party,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, result) = oneshot::channel();
        self.0.state().tasks.push(party, Box::new(move || drop(sender.send(task()))));
        self.0.changed.notify_one();
        result
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.state().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl WorkerQueue {
    fn state(&self) -> MutexGuard<'_, QueuedTasks> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next(&self) -> Option<(Party, WorkerTask)> {
        let mut state = self.state();
        loop {
            match state.tasks.pop() {
                None if !state.is_closed => {}
                next => return next,
            }
            state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
    }
}
