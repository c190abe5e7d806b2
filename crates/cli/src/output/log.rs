//! Lines on standard error, the libraries' among them.

use std::{
    fmt::{Debug, Display},
    io::{self, Write},
    sync::OnceLock,
    time::SystemTime,
};

use clap::ValueEnum;
use sealstore_agent::escape;
use serde::Deserialize;
use serde_json::Value;
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
    span,
};

use super::{json, progress};

static SETUP: OnceLock<Setup> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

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
struct Setup {
    is_quiet: bool,
    daemon: Option<DaemonLog>,
}

impl Setup {
    fn get() -> Self {
        SETUP.get().copied().unwrap_or_default()
    }

    fn shows(self, level: Level) -> bool {
        let least = match self.daemon.and_then(|daemon| daemon.level) {
            Some(LogLevel::Error) => Level::ERROR,
            Some(LogLevel::Warn) => Level::WARN,
            Some(LogLevel::Debug) => Level::DEBUG,
            None if self.is_quiet => Level::WARN,
            Some(LogLevel::Info) | None => Level::INFO,
        };
        level <= least
    }
}

pub(crate) fn install(is_quiet: bool, daemon: Option<DaemonLog>) {
    SETUP.get_or_init(|| Setup { is_quiet, daemon });
    tracing::subscriber::set_global_default(Libraries).ok();
}

pub(super) fn is_quiet() -> bool {
    Setup::get().is_quiet
}

pub(crate) fn note(text: impl Display) {
    own(Level::INFO, text);
}

/// A note that neither `--quiet` nor a level silences.
pub(crate) fn notice(text: impl Display) {
    Line { message: text.to_string(), fields: Vec::new() }.write(Level::INFO, "sealstore");
}

pub(crate) fn warning(text: impl Display) {
    own(Level::WARN, text);
}

pub(crate) fn error(text: impl Display) {
    own(Level::ERROR, text);
}

fn own(level: Level, text: impl Display) {
    if Setup::get().shows(level) {
        Line { message: text.to_string(), fields: Vec::new() }.write(level, "sealstore");
    }
}

#[derive(Default)]
struct Line {
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Line {
    fn write(self, level: Level, target: &str) {
        let mut line = match Setup::get().daemon.unwrap_or_default().format {
            LogFormat::Text => self.text(level),
            LogFormat::Json => self.json(level, target),
        };
        line.push('\n');
        progress::aside(|| io::stderr().write_all(line.as_bytes()).unwrap_or_default());
    }

    fn text(self, level: Level) -> String {
        let lead = match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        // Names arrive escaped. This also tames whatever a library quotes as it found it.
        let pieces = self.message.split('\\').map(|piece| escape(piece).to_string());
        let mut line = format!("{lead}{}", pieces.collect::<Vec<_>>().join("\\"));
        for (name, value) in &self.fields {
            let is_word = |text: &&str| {
                let is_plain = |c: char| c.is_alphanumeric() || "._-@#:,/[]".contains(c);
                !text.is_empty() && text.chars().all(is_plain)
            };
            let value = value.as_str().filter(is_word).map_or(json::encode(value), Into::into);
            line += &format!(" {name}={value}");
        }
        line
    }

    fn json(self, level: Level, target: &str) -> String {
        let mut object: Value = self.fields.into_iter().collect();
        object["time"] = json::time(SystemTime::now());
        object["level"] = level.as_str().to_ascii_lowercase().into();
        object["target"] = target.into();
        object["message"] = self.message.into();
        json::encode(&object)
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        match (field.name(), value.into()) {
            ("message", Value::String(message)) => self.message = message,
            other => self.fields.push(other),
        }
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}

struct Libraries;

impl Subscriber for Libraries {
    /// Only sealstore's own crates, since nothing says what others would put in a log.
    fn enabled(&self, metadata: &Metadata) -> bool {
        let (setup, level) = (Setup::get(), *metadata.level());
        let is_news =
            if setup.daemon.is_some() { setup.shows(level) } else { level <= Level::WARN };
        metadata.is_event() && metadata.target().starts_with("sealstore") && is_news
    }

    fn event(&self, event: &Event) {
        let (mut line, level) = (Line::default(), *event.metadata().level());
        event.record(&mut line);
        // A command has one error, which is the one that it ends with.
        let level = if Setup::get().daemon.is_some() { level } else { Level::WARN };
        line.write(level, event.metadata().target());
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_start_a_line_or_a_field_or_drive_a_terminal() {
        const TEXT: &str = "a\" level=x\n\u{1b}[2J\u{9b}\u{202e}";
        let line = || Line { message: TEXT.into(), fields: vec![("error", TEXT.into())] };
        assert_eq!(
            line().text(Level::WARN),
            r#"warning: a" level=x\n\x1b[2J\u{9b}\u{202e} error="a\" level=x\n\u001b[2J\u009b\u202e""#
        );
        let json = line().json(Level::WARN, "sealstore");
        assert!(json.chars().all(|c| c.is_ascii() && !c.is_control()), "{json}");
        let read: Value = serde_json::from_str(&json).unwrap();
        assert_eq!([&read["message"], &read["error"], &read["level"]], [TEXT, TEXT, "warn"]);
    }
}
