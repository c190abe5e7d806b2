//! Decides which notes, warnings, errors and `tracing` events go to standard error.

use std::{fmt::Display, io::Write, sync::OnceLock};

use clap::ValueEnum;
use serde::Deserialize;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

pub(crate) use super::log_format::LogFormat;
use super::{
    log_format::{EventFormat, LogLine},
    stderr::Stderr,
};

static SETUP: OnceLock<LogSetup> = OnceLock::new();

#[derive(Clone, Copy, Debug, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

/// How a daemon logs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DaemonLog {
    pub format: LogFormat,
    pub level: Option<LogLevel>,
}

#[derive(Clone, Copy, Default)]
struct LogSetup {
    is_quiet: bool,
    daemon: Option<DaemonLog>,
}

impl LogSetup {
    fn get() -> Self {
        SETUP.get().copied().unwrap_or_default()
    }

    fn format(self) -> LogFormat {
        self.daemon.unwrap_or_default().format
    }

    /// The least severe level that is written.
    fn threshold(self) -> Level {
        match self.daemon.and_then(|daemon| daemon.level) {
            Some(LogLevel::Error) => Level::ERROR,
            Some(LogLevel::Warn) => Level::WARN,
            Some(LogLevel::Debug) => Level::DEBUG,
            None if self.is_quiet => Level::WARN,
            Some(LogLevel::Info) | None => Level::INFO,
        }
    }
}

/// `daemon` is given for `serve` and `key-server`. Other commands show only the libraries' warnings
/// and errors, and show both as warnings, since a command's one error is the one that it ends with.
pub(crate) fn install(is_quiet: bool, daemon: Option<DaemonLog>) {
    let setup = *SETUP.get_or_init(|| LogSetup { is_quiet, daemon });
    let shown_level = daemon.is_none().then_some(Level::WARN);
    let lines = fmt::layer()
        .event_format(EventFormat { format: setup.format(), shown_level })
        .with_writer(|| Stderr)
        // The report of a failed write would go to standard error too, and panic if that is closed.
        .log_internal_errors(false);
    // Other crates are left out, because nothing keeps them from logging names or secrets.
    let own_crates =
        Targets::new().with_target("sealstore", shown_level.unwrap_or(setup.threshold()));
    tracing_subscriber::registry().with(lines).with(own_crates).try_init().ok();
}

pub(crate) fn is_quiet() -> bool {
    LogSetup::get().is_quiet
}

pub(crate) fn note(text: impl Display) {
    write_if_shown(Level::INFO, text);
}

/// A note that neither `--quiet` nor a level silences.
pub(crate) fn notice(text: impl Display) {
    write(Level::INFO, text);
}

pub(crate) fn warning(text: impl Display) {
    write_if_shown(Level::WARN, text);
}

pub(crate) fn error(text: impl Display) {
    write_if_shown(Level::ERROR, text);
}

fn write_if_shown(level: Level, text: impl Display) {
    if level <= LogSetup::get().threshold() {
        write(level, text);
    }
}

/// This bypasses `tracing`, because errors in the options are reported before [`install`] is called.
fn write(level: Level, text: impl Display) {
    let line = LogLine::new(text).render(LogSetup::get().format(), level, "sealstore");
    Stderr.write_all(line.as_bytes()).ok();
}
