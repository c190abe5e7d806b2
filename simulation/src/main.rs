//! Runs the deterministic simulation for one seed, or until enough faults have been checked.

use std::process::ExitCode;

use sealstore_simulation::{Tally, run};

const USAGE: &str = "\
usage: simulate [--seed N] [--faults N] [--keep-going] [--trace]

  --seed N      the first seed; 0 by default
  --faults N    goes on to the next seeds until N faults have been injected and checked
  --keep-going  does not stop at a seed that fails
  --trace       prints each storage operation, fault and result, and the product's log";

#[derive(Default)]
struct Options {
    seed: u64,
    faults: u64,
    keeps_going: bool,
    shows_trace: bool,
}

fn parse(mut arguments: impl Iterator<Item = String>) -> Option<Options> {
    let mut options = Options::default();
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--seed" => options.seed = arguments.next()?.parse().ok()?,
            "--faults" => options.faults = arguments.next()?.parse().ok()?,
            "--keep-going" => options.keeps_going = true,
            "--trace" => options.shows_trace = true,
            _ => return None,
        }
    }
    Some(options)
}

fn main() -> ExitCode {
    let Some(options) = parse(std::env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    };
    let (mut tally, mut seed, mut failures) = (Tally::default(), options.seed, 0);
    loop {
        match run(seed, options.shows_trace) {
            Ok(report) if options.faults == 0 => {
                println!("seed {seed} passed, {}", report.trace);
                return ExitCode::SUCCESS;
            }
            Ok(report) => tally.add(&report.tally),
            Err(failure) => {
                eprintln!("{failure}");
                if !options.keeps_going || options.faults == 0 {
                    return ExitCode::FAILURE;
                }
                failures += 1;
            }
        }
        if tally.fault_points() >= options.faults {
            break;
        }
        seed = seed.wrapping_add(1);
    }
    println!("{tally}\nseeds {} to {seed}, of which {failures} failed", options.seed);
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
