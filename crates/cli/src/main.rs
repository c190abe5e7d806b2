//! The `sealstore` command. It turns a command line into calls to `sealstore-client`,
//! `sealstore-agent` and `sealstore-server`, and prints their results.
//!
//! It never prompts without a terminal, never prints a user's text unescaped, and never writes
//! anything but results to standard output.
//!
//! `run` below shows the order of things: `args` parses the command line, `options` adds the
//! environment and the config file, `context` reaches the store, a file under `commands` does the
//! work, and `exit` reports how it went. Read `commands/mod.rs` next, which lists every command.
#![forbid(unsafe_code)]

mod advice;
mod args;
mod commands;
mod context;
mod exit;
mod help;
mod interrupt;
mod key_files;
mod locked_copy;
mod missing_store;
mod options;
mod output;
mod passphrase;
mod systemd;
mod toml_file;

use std::thread;

use anyhow::{Result, anyhow};
use tokio::runtime;

use crate::{
    args::Cli,
    context::{CommandContext, StoreNeed},
    exit::CommandOutcome,
    options::Options,
};

/// With glibc's allocator a busy daemon grows to twice what it holds, and goes on growing.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let result = args::parse().and_then(|cli| {
        // The heavy work runs on other threads, and each idle worker of the runtime costs wake-ups.
        let workers = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(workers)
            .enable_all()
            .build()
            .map_err(|error| anyhow!("cannot start threads ({error}); check this user's limits"))?;
        let result = runtime.block_on(run(cli));
        // A thread that is stuck in a read must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    std::process::exit(exit::report(result));
}

async fn run(cli: Cli) -> Result<CommandOutcome> {
    interrupt::listen()?;
    let need = if cli.flags.line.has("dry-run") { StoreNeed::Reading } else { cli.command.need() };
    let (is_quiet, options) = (cli.flags.quiet, Options::resolve(cli.flags)?);
    output::logging::install(is_quiet, cli.command.is_daemon().then_some(options.log));
    exit::exit_if_stuck(cli.command.ends_on_signal());
    let context = CommandContext::new(options, need);
    let outcome = cli.command.run(&context, args::definition).await;
    let outcome = outcome.map_err(|error| missing_store::explain(&context.options, error));
    let outcome = locked_copy::explain(&context.options, outcome).await;
    let closed = context.close().await;
    outcome.and_then(|outcome| closed.map(|()| outcome))
}
