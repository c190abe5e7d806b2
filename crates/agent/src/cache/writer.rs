//! Writes the cache file of the backup under way.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use sealstore_client::SnapshotId;

use super::record::{CacheHeader, HEADER_BYTES, Record};

const BUFFER_BYTES: usize = 64 << 10;

pub(crate) struct CacheWriter {
    file: Arc<UnfinishedFile>,
    buffer: Vec<u8>,
    hasher: blake3::Hasher,
    records: u64,
    /// The first failure. After it nothing more is written, and no header is handed out.
    failure: Option<io::Error>,
}

/// A cache file that is deleted when it is dropped, unless it has been given a header.
struct UnfinishedFile {
    file: File,
    path: PathBuf,
    has_header: AtomicBool,
}

impl Drop for UnfinishedFile {
    fn drop(&mut self) {
        if !*self.has_header.get_mut() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// The header for the records so far. It can be written only once the daemon has stored their bytes
/// and returned the snapshot's id.
pub(crate) struct PendingHeader {
    file: Arc<UnfinishedFile>,
    hasher: blake3::Hasher,
    records: u64,
}

impl CacheWriter {
    pub(super) fn new(mut file: File, path: PathBuf) -> Self {
        let failure = file.write_all(&[0; HEADER_BYTES]).err();
        Self {
            file: Arc::new(UnfinishedFile { file, path, has_header: AtomicBool::new(false) }),
            buffer: Vec::new(),
            hasher: blake3::Hasher::new(),
            records: 0,
            failure,
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    pub(crate) fn push(&mut self, record: &Record) {
        self.buffer.extend_from_slice(&record.encode());
        self.records += 1;
        if self.buffer.len() >= BUFFER_BYTES {
            self.flush();
        }
    }

    pub(crate) fn pending_header(&mut self) -> Result<PendingHeader, &io::Error> {
        self.flush();
        let (file, hasher) = (self.file.clone(), self.hasher.clone());
        self.failure.as_ref().map_or(Ok(PendingHeader { file, hasher, records: self.records }), Err)
    }

    fn flush(&mut self) {
        if self.failure.is_none() {
            self.hasher.update(&self.buffer);
            self.failure = (&self.file.file).write_all(&self.buffer).err();
        }
        self.buffer.clear();
    }
}

impl PendingHeader {
    pub(crate) fn path(&self) -> &Path {
        &self.file.path
    }

    /// Writes the header, which makes the file usable. There is no need to sync, because a torn
    /// file fails its checksum.
    pub(crate) fn write(&self, snapshot: SnapshotId, complete: bool) -> io::Result<()> {
        let mut header =
            CacheHeader { snapshot, records: self.records, complete, checksum: [0; 32] };
        header.checksum = header.expected_checksum(self.hasher.clone());
        self.file.file.write_all_at(&header.encode(), 0)?;
        self.file.has_header.store(true, Ordering::Relaxed);
        Ok(())
    }
}
