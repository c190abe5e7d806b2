//! The share of the deterministic simulation that `cargo test` runs.

use std::process::Command;

use sealstore_simulation::{Tally, run};

const FAULT_POINTS: u64 = 8000;

#[test]
fn every_promise_holds_under_every_kind_of_fault() {
    let (mut tally, mut seeds) = (Tally::default(), 0..);
    while tally.fault_points() < FAULT_POINTS {
        let report = run(seeds.next().unwrap(), false);
        tally.add(&report.unwrap_or_else(|failure| panic!("{failure}")).tally);
    }
    assert_eq!(tally.unreached(), [""; 0], "{tally}");
    assert!(tally.delta_chunks > 0, "{tally}");
}

#[test]
fn a_seed_gives_the_same_trace_twice_and_another_seed_does_not() {
    let mut last = None;
    for seed in 1000..1020 {
        let [first, second] = [(); 2].map(|()| run(seed, false));
        assert_eq!(first, second, "seed {seed}");
        let trace = first.unwrap_or_else(|failure| panic!("{failure}")).trace;
        assert_ne!(last.replace(trace), Some(trace));
    }
}

/// Another process has other keys, addresses and hash seeds.
#[test]
fn another_process_prints_the_same_trace() {
    for seed in 2000..2005 {
        let [first, second] = [(); 2].map(|()| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_simulate"));
            let output = command.args(["--seed", &seed.to_string(), "--trace"]).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8(output.stdout).unwrap()
        });
        let difference = first.lines().zip(second.lines()).find(|(one, other)| one != other);
        assert_eq!(difference, None, "seed {seed}");
        assert!(first.contains("SyncFolder /store/log"), "seed {seed} shows no storage operations");
        let own = run(seed, false).unwrap().trace;
        assert_eq!(first.lines().last().unwrap(), format!("seed {seed} passed, {own}"));
    }
}
