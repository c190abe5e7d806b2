//! Work that a step of upkeep sets aside for other threads.
//!
//! The core has no threads of its own, so the host lends it some while it is idle. Whoever needs a
//! result that nobody has begun on works it out itself. So a run does the same with or without help.

use alloc::{
    boxed::Box,
    collections::VecDeque,
    sync::{Arc, Weak},
};

use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, Result};
use spin::Mutex;

trait Runnable: Send + Sync {
    /// Does the work, unless another thread is at it or has done it.
    fn run(&self);
}

type Work<T> = Box<dyn FnOnce() -> Result<T> + Send>;

struct Slot<T> {
    work: Mutex<Option<Work<T>>>,
    result: Mutex<Option<Result<T>>>,
}

impl<T: Send> Runnable for Slot<T> {
    fn run(&self) {
        let work = self.work.lock().take();
        if let Some(result) = work.map(|work| work()) {
            *self.result.lock() = Some(result);
        }
    }
}

/// A piece of work that was set aside. Dropping it calls it off, unless it has begun.
#[must_use]
pub(crate) struct SideTask<T>(Arc<Slot<T>>);

/// The work that waits for a thread.
#[derive(Default)]
pub struct SideWork(Mutex<VecDeque<Weak<dyn Runnable>>>);

impl SideWork {
    pub(crate) fn add<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> SideTask<T> {
        let slot = Arc::new(Slot { work: Mutex::new(Some(Box::new(work))), result: None.into() });
        let mut waiting = self.0.lock();
        waiting.retain(|task| task.strong_count() > 0);
        waiting.push_back(Arc::downgrade(&slot) as Weak<dyn Runnable>);
        SideTask(slot)
    }

    /// Does the next piece of work, and returns whether there was any.
    pub(crate) fn help(&self) -> bool {
        let next = self.0.lock().pop_front();
        next.inspect(|task| task.upgrade().iter().for_each(|task| task.run())).is_some()
    }

    /// The result of `task`. While another thread is at it, this one helps with the rest.
    pub(crate) fn finish<T: Send>(&self, host: &Host, task: SideTask<T>) -> Result<T> {
        task.0.run();
        loop {
            // This is read first, since a thread lets go of a task only after it has left the result.
            let is_abandoned = Arc::strong_count(&task.0) == 1;
            let result = task.0.result.lock().take();
            match result {
                Some(result) => return result,
                None if is_abandoned => return Err(ErrorCode::Internal),
                None if self.help() => {}
                None => host.pause(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

    use super::*;

    #[test]
    fn a_helper_does_each_task_once_and_none_that_was_called_off() {
        static DONE: AtomicU32 = AtomicU32::new(0);
        let side = SideWork::default();
        let [first, second, third] =
            [1, 10, 100].map(|n| side.add(move || Ok(DONE.fetch_add(n, SeqCst))));
        drop(second);
        third.0.run();
        while side.help() {}
        assert_eq!(DONE.load(SeqCst), 101);
        assert_eq!(
            [first, third].map(|task| task.0.result.lock().take()),
            [Some(Ok(100)), Some(Ok(0))]
        );
    }
}
