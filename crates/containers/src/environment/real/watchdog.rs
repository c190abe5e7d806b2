//! Runs calls on other threads, so that a caller can give up on one that never returns.

use std::{
    io::{self, ErrorKind},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Weak,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

/// Time is counted in these steps, so that suspending the process does not use up a timeout.
const TICK: Duration = Duration::from_millis(250);

/// The threads that have nothing to do. There are no more than were ever busy at once.
static IDLE: Mutex<Vec<Sender<Job>>> = Mutex::new(Vec::new());
/// Each call that has timed out has a token here, which stays alive until the call returns.
static OVERDUE: Mutex<Vec<Weak<()>>> = Mutex::new(Vec::new());

/// Returns what `call` does, or nothing if it panics. After `timeout` it is left to run by itself.
pub(super) fn run<T: Send + 'static>(
    timeout: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> io::Result<Option<T>> {
    let idle = IDLE.lock().pop();
    let thread = idle.map_or_else(start_thread, Ok)?;
    let ((sender, outcome), running) = (mpsc::sync_channel(1), Arc::new(()));
    let is_running = Arc::downgrade(&running);
    let job = move || {
        let _running = running;
        sender.send(catch_unwind(AssertUnwindSafe(call)).ok()).ok();
    };
    thread.send(Box::new(job)).ok();
    for _ in 0..timeout.as_millis().div_ceil(TICK.as_millis()) {
        match outcome.recv_timeout(TICK) {
            Ok(outcome) => {
                IDLE.lock().push(thread);
                return Ok(outcome);
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(None),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
    OVERDUE.lock().push(is_running);
    Err(io::Error::new(ErrorKind::TimedOut, "sled does not answer"))
}

/// Whether a call that was given up is still running.
pub(super) fn has_overdue_call() -> bool {
    let mut overdue = OVERDUE.lock();
    overdue.retain(|call| call.strong_count() > 0);
    !overdue.is_empty()
}

fn start_thread() -> io::Result<Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let work = move || jobs.into_iter().for_each(|job| job());
    thread::Builder::new().name("sealstore-sled".into()).spawn(work)?;
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: Duration = Duration::from_secs(120);

    #[test]
    fn a_call_that_hangs_or_panics_holds_up_neither_its_caller_nor_the_next() {
        let (release, released) = mpsc::channel::<()>();
        let hung = run(TICK, move || released.recv());
        assert_eq!(hung.unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(has_overdue_call());
        assert_eq!(run(AMPLE, || -> u8 { std::panic::resume_unwind(Box::new(())) }).unwrap(), None);
        assert_eq!(run(AMPLE, || 7).unwrap(), Some(7));
        drop(release);
    }
}
