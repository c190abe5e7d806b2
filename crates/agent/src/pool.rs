//! Works on many small files at once, and hands them back in the order in which they came.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Items go to a thread in batches of this weight, since a thread for each would cost more than it saves.
const BATCH_BYTES: u64 = 1 << 20;
/// What an item weighs besides its content.
const ITEM_BYTES: u64 = 4 << 10;
/// About the most directories that waiting items keep open, since descriptors are limited.
const MAX_DIRECTORIES: u64 = 48;
const MAX_THREADS: usize = 8;

/// A queue whose items are worked on, by several threads, while they wait.
pub(crate) struct OrderedPool<T> {
    work: Arc<dyn Fn(&mut T) + Send + Sync>,
    /// The batch that is being gathered, and its weight.
    gathered: (Vec<T>, u64),
    last_dir: Weak<OwnedFd>,
    running: VecDeque<JoinHandle<Vec<T>>>,
    threads: usize,
}

impl<T: Send + 'static> OrderedPool<T> {
    pub(crate) fn new(work: impl Fn(&mut T) + Send + Sync + 'static) -> Self {
        let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let (gathered, last_dir, running) = Default::default();
        Self { work: Arc::new(work), gathered, last_dir, running, threads: cores.min(MAX_THREADS) }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.gathered.0.is_empty() && self.running.is_empty()
    }

    /// Adds an item with so many `bytes` of content, which may keep a `dir` open. If the queue is full,
    /// this waits for the oldest items and returns them.
    pub(crate) fn push(
        &mut self,
        item: T,
        dir: Option<&Arc<OwnedFd>>,
        bytes: u64,
    ) -> Result<Vec<T>> {
        let ((items, weight), batches) = (&mut self.gathered, self.threads as u64 + 1);
        items.push(item);
        *weight += ITEM_BYTES + bytes.min(BATCH_BYTES);
        if let Some(dir) = dir.filter(|dir| Arc::as_ptr(dir) != self.last_dir.as_ptr()) {
            (self.last_dir, *weight) =
                (Arc::downgrade(dir), *weight + BATCH_BYTES * batches / MAX_DIRECTORIES);
        }
        if *weight < BATCH_BYTES {
            return Ok(Vec::new());
        }
        let ((sender, batch), work) = (mpsc::channel(), self.work.clone());
        let started = thread::Builder::new().name("sealstore-files".into()).spawn(move || {
            let mut items: Vec<T> = batch.recv().unwrap_or_default();
            items.iter_mut().for_each(&*work);
            items
        });
        // Where the system allows no further thread, the work goes on with fewer.
        let Ok(thread) = started else { return self.pop() };
        sender.send(std::mem::take(&mut self.gathered).0).map_err(|_| Error::WorkerLost)?;
        self.running.push_back(thread);
        if self.running.len() > self.threads { self.pop() } else { Ok(Vec::new()) }
    }

    /// Takes the oldest items, once they are done. There are some unless the queue is empty.
    pub(crate) fn pop(&mut self) -> Result<Vec<T>> {
        if let Some(oldest) = self.running.pop_front() {
            return oldest.join().map_err(|_| Error::WorkerLost);
        }
        let mut items = std::mem::take(&mut self.gathered).0;
        items.iter_mut().for_each(&*self.work);
        Ok(items)
    }
}

/// Waits for the threads, so that none outlives its owner's work.
impl<T> Drop for OrderedPool<T> {
    fn drop(&mut self) {
        self.running.drain(..).for_each(|thread| drop(thread.join()));
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn open_directory() -> Arc<OwnedFd> {
        Arc::new(File::open("/").unwrap().into())
    }

    #[test]
    fn each_item_is_worked_on_once_and_comes_back_in_order() {
        let (mut pool, dir) = (OrderedPool::new(|item: &mut u64| *item *= 2), open_directory());
        let mut done = Vec::new();
        for item in 0..5000 {
            done.extend(pool.push(item, Some(&dir), item * item % 70_000).unwrap());
            assert!(item < done.len() as u64 + 500, "the queue is bounded");
        }
        while !pool.is_empty() {
            done.extend(pool.pop().unwrap());
        }
        assert!(done.into_iter().eq((0..5000).map(|item| item * 2)));
    }

    #[test]
    fn waiting_items_keep_few_directories_open() {
        let (mut pool, mut waiting) = (OrderedPool::new(|_: &mut Arc<OwnedFd>| {}), 0);
        for dir in std::iter::repeat_with(open_directory).take(2000) {
            waiting = waiting + 1 - pool.push(dir.clone(), Some(&dir), 0).unwrap().len();
            assert!(waiting <= 60, "{waiting}");
        }
    }
}
