//! Benchmarks of each stage and of whole transfers, on seeded data.

#![expect(clippy::unwrap_used, reason = "a benchmark that fails should stop the run")]

mod bases;
mod boundary;
mod data;
mod keys;
mod ranges;
mod site;
mod stages;
mod storage;
mod transfers;
mod trees;

use std::time::Duration;

use criterion::Criterion;

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_secs(1))
        .measurement_time(Duration::from_secs(4))
        .sample_size(20)
        .configure_from_args();
    stages::run(&mut criterion);
    boundary::run(&mut criterion);
    storage::run(&mut criterion);
    transfers::run(&mut criterion);
    bases::run(&mut criterion);
    ranges::run(&mut criterion);
    trees::run(&mut criterion);
    keys::run(&mut criterion);
    criterion.final_summary();
}

/// A folder on the disk that holds the build. The system's may be in memory, where syncs are free.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}
