//! Lines on standard error, the libraries' among them.

use std::{
    fmt::{Debug, Display},
    io::{self, Write},
    sync::atomic::{AtomicBool, Ordering},
};

use tracing::{Event, Level, Metadata, Subscriber, field::Field, level_filters::LevelFilter, span};

use super::progress;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

pub(crate) fn install(is_quiet: bool, is_daemon: bool) {
    IS_QUIET.store(is_quiet, Ordering::Relaxed);
    tracing::subscriber::set_global_default(Libraries { is_daemon }).ok();
}

pub(super) fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

pub(crate) fn note(text: impl Display) {
    if !is_quiet() {
        line("", text);
    }
}

/// A note that `--quiet` does not silence.
pub(crate) fn notice(text: impl Display) {
    line("", text);
}

pub(crate) fn warning(text: impl Display) {
    line("warning: ", text);
}

pub(crate) fn error(text: impl Display) {
    line("error: ", text);
}

/// Names arrive escaped. This also tames whatever a library quotes as it found it.
fn line(lead: &str, text: impl Display) {
    let text = text.to_string();
    let pieces = text.split('\\').map(|piece| sealstore_agent::escape(piece).to_string());
    let line = format!("{lead}{}\n", pieces.collect::<Vec<_>>().join("\\"));
    progress::aside(|| io::stderr().write_all(line.as_bytes()).unwrap_or_default());
}

struct Libraries {
    is_daemon: bool,
}

impl Subscriber for Libraries {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // An embedded daemon's failed session is the command's own error, which is told once.
        let is_news = self.is_daemon
            || (*metadata.level() <= Level::WARN
                && metadata.target() != "sealstore_server::tunnel");
        metadata.is_event() && metadata.target().starts_with("sealstore") && is_news
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::INFO)
    }

    fn event(&self, event: &Event) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => parts.insert(0, format!("{value:?}")),
            name => parts.push(format!("({name}: {value:?})")),
        });
        let tell = if *event.metadata().level() <= Level::WARN { warning } else { note };
        tell(parts.join(" "));
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
