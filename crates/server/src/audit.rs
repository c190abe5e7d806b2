//! The audit log: what the core reports having done, and for whom.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use sealstore_proto::internal::AuditEvent;
use serde::Serialize;

use crate::{DaemonError, core};

/// Keeps a record within what log collectors take as one line.
const SNAPSHOTS_IN_RECORD: usize = 256;

pub(crate) struct AuditLog {
    /// It is opened for each write, so it can be rotated at any time.
    file: Option<Mutex<PathBuf>>,
    pub(crate) failures: AtomicU64,
}

#[derive(Serialize)]
struct Record<'a> {
    time: &'a str,
    action: String,
    role: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    actor: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    snapshots: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    identity: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rights: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<u64>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    details: &'a [String],
}

impl AuditLog {
    pub(crate) fn open(path: Option<&Path>) -> Result<Self, DaemonError> {
        if let Some(path) = path {
            open(path).map_err(|error| DaemonError::AuditLog { path: path.into(), error })?;
        }
        Ok(Self { file: path.map(|path| Mutex::new(path.into())), failures: AtomicU64::new(0) })
    }

    /// Blocks until the events are durable. What is done cannot be refused any more, so a failure
    /// is only logged and counted.
    pub(crate) fn write(&self, events: &[AuditEvent]) {
        if events.is_empty() {
            return;
        }
        let time = jiff::Timestamp::from_second(core::now()).unwrap_or_default().to_string();
        let records: Vec<_> = events.iter().flat_map(|event| records(event, &time)).collect();
        records.iter().for_each(Record::trace);
        let Some(path) = &self.file else { return };
        let path = path.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = append(&path, &records) {
            self.failures.fetch_add(records.len() as u64, Ordering::Relaxed);
            tracing::error!(file = %path.display(), %error, "cannot write to the audit log");
        }
    }
}

fn records<'a>(event: &'a AuditEvent, time: &'a str) -> impl Iterator<Item = Record<'a>> {
    let id = |bytes: &[u8]| (!bytes.is_empty()).then(|| hex::encode(bytes));
    let batches = event.snapshots.chunks(SNAPSHOTS_IN_RECORD);
    batches.chain(event.snapshots.is_empty().then_some(&[][..])).map(move |snapshots| Record {
        time,
        action: word(event.action().as_str_name(), "ACTION_"),
        role: match (event.actor.is_empty(), event.by_owner) {
            (true, _) => "schedule",
            (false, true) => "owner",
            (false, false) => "identity",
        },
        actor: id(&event.actor),
        tenant: Some(&*event.tenant).filter(|tenant| !tenant.is_empty()),
        snapshots: snapshots.iter().map(hex::encode).collect(),
        identity: id(&event.identity),
        rights: event.rights().map(|right| word(right.as_str_name(), "RIGHT_")).collect(),
        version: Some(event.version).filter(|&version| version > 0),
        details: &event.details,
    })
}

/// A value of a protobuf enum, as people write it.
pub(crate) fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_ascii_lowercase()
}

impl Record<'_> {
    fn trace(&self) {
        let list = |items: &[String]| (!items.is_empty()).then(|| items.join(","));
        tracing::info!(
            action = self.action,
            role = self.role,
            actor = self.actor,
            tenant = self.tenant,
            snapshots = list(&self.snapshots),
            identity = self.identity,
            rights = list(&self.rights),
            version = self.version,
            details = list(self.details),
            "audit"
        );
    }
}

fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).mode(0o600).open(path)
}

fn append(path: &Path, records: &[Record<'_>]) -> io::Result<()> {
    let (mut file, mut lines) = (open(path)?, Vec::new());
    let (metadata, mut last) = (file.metadata()?, [b'\n']);
    // A full disk or a crash may have left half a line, which must not swallow the next.
    if let Some(end) = metadata.len().checked_sub(1) {
        file.read_at(&mut last, end)?;
    }
    lines.extend((last != [b'\n']).then_some(b'\n'));
    for record in records {
        serde_json::to_writer(&mut lines, record)?;
        lines.push(b'\n');
    }
    file.write_all(&lines)?;
    if metadata.is_file() { file.sync_data() } else { Ok(()) }
}
