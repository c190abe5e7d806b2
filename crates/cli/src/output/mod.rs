//! Results go to standard output; progress, notes, warnings and errors to standard error.

pub(crate) mod json;
mod log_format;
pub(crate) mod logging;
pub(crate) mod progress;
pub(crate) mod spool;
mod stderr;
pub(crate) mod stdout;

use std::{
    fmt::Display,
    io::{BufWriter, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
    time::SystemTime,
};

use anyhow::{Result, anyhow};
use jiff::{Timestamp, tz::TimeZone};
use serde_json::Value;

use self::stdout::Stdout;

/// Prints a result in the form that the user chose.
#[derive(Clone, Copy)]
pub(crate) struct Printer {
    pub is_json: bool,
}

impl Printer {
    /// Prints `json` or `text`. An empty text is no line at all.
    pub(crate) fn result(self, json: Value, text: impl Display) -> Result<()> {
        let text = if self.is_json { json::encode(&json) } else { text.to_string() };
        if text.is_empty() { Ok(()) } else { print(format!("{text}\n").as_bytes()) }
    }

    pub(crate) fn listing(self) -> ListPrinter {
        ListPrinter { is_json: self.is_json, is_empty: true, out: BufWriter::new(Stdout) }
    }
}

/// A result of any length: lines, or one JSON array.
pub(crate) struct ListPrinter {
    is_json: bool,
    is_empty: bool,
    out: BufWriter<Stdout>,
}

impl ListPrinter {
    pub(crate) fn item(
        &mut self,
        json: impl FnOnce() -> Value,
        text: impl FnOnce() -> String,
    ) -> Result<()> {
        let lead = if std::mem::take(&mut self.is_empty) { '[' } else { ',' };
        match self.is_json {
            true => write!(self.out, "{lead}\n{}", json::encode(&json())),
            false => writeln!(self.out, "{}", text()),
        }
        .map_err(cannot_print)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.is_empty
    }

    /// Prints the items so far, which is worth doing if the next may take long.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.out.flush().map_err(cannot_print)
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        if self.is_json {
            let end = if self.is_empty { "[]" } else { "\n]" };
            writeln!(self.out, "{end}").map_err(cannot_print)?;
        }
        self.out.flush().map_err(cannot_print)
    }
}

pub(crate) fn print(bytes: &[u8]) -> Result<()> {
    Stdout.write_all(bytes).map_err(cannot_print)
}

pub(crate) fn cannot_print(error: std::io::Error) -> anyhow::Error {
    anyhow!("cannot write the output: {error}")
}

/// Lines of aligned columns, from cells that are already escaped. An empty column takes no room.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).filter(|(_, width)| *width > 0);
        let cells = cells.map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A table under headings, or nothing if it has no rows.
pub(crate) fn headed_table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows = rows.into_iter().peekable();
    let headings = rows.peek().map(|_| headings.map(String::from));
    table(headings.into_iter().chain(rows))
}

pub(crate) fn shown(path: &Path) -> impl Display + '_ {
    sealstore_agent::escape(path.as_os_str().as_bytes())
}

pub(crate) fn shown_store(store: &sealstore_server::Location) -> String {
    store.folder().map_or_else(|| store.to_string(), |folder| shown(folder).to_string())
}

pub(crate) fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

/// Such as `1 file` and `2 files`.
pub(crate) fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(crate) fn joined(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

/// Local time, in a form that `--before` takes.
pub(crate) fn local_time(time: SystemTime) -> String {
    match Timestamp::try_from(time) {
        Ok(time) => TimeZone::system().to_datetime(time).strftime("%Y-%m-%d %H:%M:%S").to_string(),
        Err(_) => format!("@{}", sealstore_agent::Timestamp::from(time).seconds),
    }
}
