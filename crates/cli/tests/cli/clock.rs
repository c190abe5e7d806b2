//! Runs commands under a clock that is wrong, or that has moved on.

use std::{fs, path::PathBuf, process::Command, sync::LazyLock};

use crate::harness::{Machine, Ran, Server, run};

pub(crate) const HOUR: i64 = 3600;
pub(crate) const DAY: i64 = 24 * HOUR;

static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR"));
    // Another run of the tests may be using the last one, so it is replaced and not overwritten.
    let (new, library) = (folder.join(std::process::id().to_string()), folder.join("clock.so"));
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/clock.c");
    let built = Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&new).status();
    assert!(built.unwrap().success());
    fs::rename(new, &library).unwrap();
    library
});

fn variables(offset: i64) -> [(&'static str, PathBuf); 2] {
    [("LD_PRELOAD", LIBRARY.clone()), ("CLOCK_OFFSET", offset.to_string().into())]
}

/// Runs `line` with a clock that is `offset` seconds ahead, and with `input`.
pub(crate) fn run_at(machine: &Machine, offset: i64, line: &str, input: &str) -> Ran {
    run(machine.command(line).envs(variables(offset)), input.as_bytes())
}

/// Backs `content` up to the store `s`.
pub(crate) fn back_up_at(machine: &Machine, offset: i64, name: &str, content: &str) {
    run_at(machine, offset, &format!("backup --store s --name {name} -"), content).exited(0);
}

pub(crate) fn serve_at(machine: &Machine, offset: i64) -> Server {
    machine.serve_with("--store s --upkeep off", &variables(offset))
}
