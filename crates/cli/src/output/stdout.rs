//! Standard output, with no buffer, lock or copy.

use std::{
    io::{self, Write},
    pin::Pin,
    sync::atomic::{AtomicBool, Ordering},
    task::{Context, Poll},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use tokio::io::AsyncWrite;

use crate::interrupt::{self, Interrupted};

const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

static READER_HAS_LEFT: AtomicBool = AtomicBool::new(false);

/// Its writes block, even as an `AsyncWrite`. That holds up nothing else, since a command runs on
/// the main thread, which is not one of the runtime's workers.
pub(crate) struct Stdout;

impl Stdout {
    /// Enlarges the pipe, if it is one, so that large output takes fewer context switches.
    pub(crate) fn widened() -> Self {
        rustix::pipe::fcntl_setpipe_size(io::stdout(), 1 << 20).ok();
        Self
    }
}

pub(crate) fn reader_has_left() -> bool {
    READER_HAS_LEFT.load(Ordering::Relaxed)
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let out = io::stdout();
        loop {
            // Waiting in `poll` instead of `write` lets a signal end the wait for a stalled reader.
            let written = match poll(&mut [PollFd::new(&out, PollFlags::OUT)], Some(&POLL_TIMEOUT))
            {
                _ if interrupt::was_received() => return Err(io::Error::other(Interrupted)),
                Ok(0) | Err(Errno::INTR) => continue,
                _ => rustix::io::write(&out, bytes),
            };
            if written == Err(Errno::PIPE) {
                READER_HAS_LEFT.store(true, Ordering::Relaxed);
            }
            if !matches!(written, Err(Errno::AGAIN | Errno::INTR)) {
                return Ok(written?);
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncWrite for Stdout {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(self.get_mut().write(bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
