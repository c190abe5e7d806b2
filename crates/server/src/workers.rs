//! The threads that run the core, so that the async runtime's never do.

use std::{
    io,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
};

use tokio::sync::oneshot;

type Task = Box<dyn FnOnce() + Send>;

/// One queue for all sessions, each of which has few tasks in it, so they share the cores fairly.
/// The threads end when this is dropped.
pub(crate) struct Workers {
    queue: mpsc::Sender<Task>,
}

impl Workers {
    pub(crate) fn start(count: usize) -> io::Result<Self> {
        let (queue, tasks) = mpsc::channel::<Task>();
        let tasks = Arc::new(Mutex::new(tasks));
        for _ in 0..count {
            let tasks = tasks.clone();
            let next = move || tasks.lock().unwrap_or_else(PoisonError::into_inner).recv();
            thread::Builder::new().name("sealstore-core".into()).spawn(move || {
                while let Ok(task) = next() {
                    // A bug should cost one session, not one of the threads.
                    panic::catch_unwind(AssertUnwindSafe(task)).ok();
                }
            })?;
        }
        Ok(Self { queue })
    }

    /// Queues `task` at once. The result is an error if it panicked.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, result) = oneshot::channel();
        self.queue.send(Box::new(move || drop(sender.send(task())))).ok();
        result
    }
}
