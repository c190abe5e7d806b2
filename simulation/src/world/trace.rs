//! The record of a run: each storage operation, fault and result, with its simulated time.

use std::{
    cell::{Cell, RefCell},
    fmt::{self, Write},
    hash::{DefaultHasher, Hasher},
    io::Write as _,
};

use super::clock;

thread_local! {
    static DIGEST: RefCell<DefaultHasher> = RefCell::default();
    static LINE: RefCell<String> = RefCell::default();
    static LINES: Cell<u64> = const { Cell::new(0) };
    static IS_SHOWN: Cell<bool> = const { Cell::new(false) };
}

/// Stands for all the lines of a trace. Two runs that have the same one did the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TraceDigest {
    /// How many lines the trace has.
    pub lines: u64,
    /// A hash of them.
    pub hash: u64,
}

impl fmt::Display for TraceDigest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trace {:016x} of {} lines", self.hash, self.lines)
    }
}

/// Adds a line to the trace.
macro_rules! note {
    ($($line:tt)*) => { $crate::world::trace::record(format_args!($($line)*)) };
}
pub(crate) use note;

pub(crate) fn record(event: fmt::Arguments<'_>) {
    LINE.with_borrow_mut(|line| {
        line.clear();
        line.write_fmt(event).ok();
        DIGEST.with_borrow_mut(|digest| {
            digest.write_u128(clock::elapsed().as_nanos());
            digest.write(line.as_bytes());
        });
    });
    LINES.set(LINES.get() + 1);
    if IS_SHOWN.get() {
        // A reader such as `head` may have closed the pipe.
        writeln!(std::io::stdout(), "{:11.6} {event}", clock::elapsed().as_secs_f64()).ok();
    }
}

/// Has each line printed from now on.
pub(crate) fn show() {
    IS_SHOWN.set(true);
}

pub(crate) fn digest() -> TraceDigest {
    TraceDigest { lines: LINES.get(), hash: DIGEST.with_borrow(Hasher::finish) }
}
