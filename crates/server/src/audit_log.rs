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

use crate::{clock::unix_time, error::DaemonError, labels::enum_label};

/// Longer lists are split over several records, since log collectors cut long lines.
const SNAPSHOTS_IN_RECORD: usize = 256;

pub(crate) struct AuditLog {
    /// The file is opened anew for each write, so that it can be rotated at any time.
    file: Option<Mutex<PathBuf>>,
    failures: AtomicU64,
}

#[derive(Serialize)]
struct AuditRecord<'a> {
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

    /// How many records could not be written to the file.
    pub(crate) fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    /// Blocks until the events are durable. They have happened already and cannot be refused, so a
    /// failure to write them is only logged and counted.
    pub(crate) fn write(&self, events: &[AuditEvent]) {
        if events.is_empty() {
            return;
        }
        let time = jiff::Timestamp::from_second(unix_time()).unwrap_or_default().to_string();
        let records: Vec<_> = events.iter().flat_map(|event| records(event, &time)).collect();
        records.iter().for_each(AuditRecord::trace);
        let Some(path) = &self.file else { return };
        let path = path.lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = append(&path, &records) {
            self.failures.fetch_add(records.len() as u64, Ordering::Relaxed);
            tracing::error!(file = %path.display(), %error, "cannot write to the audit log");
        }
    }
}

fn records<'a>(event: &'a AuditEvent, time: &'a str) -> impl Iterator<Item = AuditRecord<'a>> {
    let id = |bytes: &[u8]| (!bytes.is_empty()).then(|| hex::encode(bytes));
    let batches = event.snapshots.chunks(SNAPSHOTS_IN_RECORD);
    batches.chain(event.snapshots.is_empty().then_some(&[][..])).map(move |snapshots| AuditRecord {
        time,
        action: enum_label(event.action().as_str_name(), "ACTION_"),
        role: match (event.actor.is_empty(), event.by_owner) {
            (true, _) => "schedule",
            (false, true) => "owner",
            (false, false) => "identity",
        },
        actor: id(&event.actor),
        tenant: Some(&*event.tenant).filter(|tenant| !tenant.is_empty()),
        snapshots: snapshots.iter().map(hex::encode).collect(),
        identity: id(&event.identity),
        rights: event.rights().map(|right| enum_label(right.as_str_name(), "RIGHT_")).collect(),
        version: Some(event.version).filter(|&version| version > 0),
        details: &event.details,
    })
}

impl AuditRecord<'_> {
    fn trace(&self) {
        let list = |items: &[String]| (!items.is_empty()).then(|| items.join(","));
        // Operators filter by the target, so it must not follow the name of this module.
        tracing::info!(
            target: "sealstore_server::audit",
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

fn append(path: &Path, records: &[AuditRecord<'_>]) -> io::Result<()> {
    let (mut file, mut lines) = (open(path)?, Vec::new());
    let (metadata, mut last) = (file.metadata()?, [b'\n']);
    // A full disk or a crash may have left half a line. Ending it keeps the next record readable.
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
