//! Lets the fuzz targets reach what lies behind a checksum. It is in no other build.

use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) static IGNORES_CHECKSUMS: AtomicBool = AtomicBool::new(false);

/// Runs `work`, during which every trailing checksum in this process counts as right.
pub fn ignoring_checksums<T>(work: impl FnOnce() -> T) -> T {
    IGNORES_CHECKSUMS.store(true, Ordering::SeqCst);
    let result = work();
    IGNORES_CHECKSUMS.store(false, Ordering::SeqCst);
    result
}
