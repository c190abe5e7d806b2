//! The cache files of one tenant of one store: which to use, and which to delete.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sealstore_client::SnapshotId;

use super::record::{CacheHeader, HEADER_BYTES};
use super::{CacheReader, CacheWriter};

const SUFFIX: &str = ".ranges";
/// The most checkpoints, and the most committed snapshots, that one backup copies from.
const MAX_PARENTS: usize = 2;
const MAX_FILES: usize = 256;
/// Unused files are kept for longer than a month, so that monthly backups stay incremental.
const MAX_AGE: Duration = Duration::from_secs(45 * 86_400);

/// The cache as the backups of one name see it.
#[derive(Clone)]
pub(crate) struct CacheFolder {
    path: PathBuf,
    /// The prefix of the files that belong to this backup's name.
    prefix: String,
}

/// A cache file whose records are not verified yet.
pub(crate) struct CacheCandidate {
    file: File,
    header: CacheHeader,
    /// A backup of the same name has written it.
    pub is_own: bool,
}

struct ListedFile {
    path: PathBuf,
    modified: SystemTime,
    is_own: bool,
}

impl CacheCandidate {
    pub(crate) fn snapshot(&self) -> SnapshotId {
        self.header.snapshot
    }

    pub(crate) fn load(self) -> Option<CacheReader> {
        CacheReader::load(self.file, self.header, CacheReader::MAX_SAMPLES)
    }

    fn open(listed: &ListedFile) -> Option<Self> {
        let mut file = File::open(&listed.path).ok()?;
        // Whoever can write a cache file can choose what the next snapshot holds, so ignore a file
        // that another user could have written.
        let metadata = file.metadata().ok()?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o022 != 0 {
            return None;
        }
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header).ok()?;
        Some(Self { file, header: CacheHeader::decode(&header)?, is_own: listed.is_own })
    }
}

impl CacheFolder {
    pub(crate) fn new(root: &Path, tenant_key: &str, name: &str) -> Self {
        let short = |text: &str| blake3::hash(text.as_bytes()).to_hex()[..32].to_owned();
        Self { path: root.join(short(tenant_key)), prefix: short(name) + "-" }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn start_writer(&self) -> io::Result<CacheWriter> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let mut builder = tempfile::Builder::new();
        let (file, path) =
            builder.prefix(&self.prefix).suffix(SUFFIX).tempfile_in(&self.path)?.keep()?;
        Ok(CacheWriter::new(file, path))
    }

    /// The files to use, which are those of this name's checkpoints and last snapshot. A new name,
    /// such as one with a date in it, uses the tenant's latest instead.
    pub(crate) fn candidates(&self) -> Vec<CacheCandidate> {
        let listed = self.list();
        let pick = |own: bool, complete: bool| {
            let files =
                listed.iter().filter(|file| file.is_own == own).filter_map(CacheCandidate::open);
            files.filter(|file| file.header.complete == complete).take(MAX_PARENTS).collect()
        };
        let own_or_other = |complete| {
            let own: Vec<CacheCandidate> = pick(true, complete);
            if own.is_empty() { pick(false, complete) } else { own }
        };
        let mut candidates = own_or_other(true);
        let has_own = listed.iter().any(|file| file.is_own);
        candidates.extend(if has_own { pick(true, false) } else { pick(false, false) });
        candidates
    }

    /// Deletes what the committed file `newest` replaces, and what has long gone unused.
    pub(crate) fn prune(&self, newest: &Path) {
        for (rank, file) in self.list().iter().enumerate() {
            let is_old = file.modified.elapsed().is_ok_and(|age| age > MAX_AGE);
            if file.path != newest && (file.is_own || is_old || rank >= MAX_FILES) {
                let _ = fs::remove_file(&file.path);
            }
        }
    }

    /// Deletes the files of snapshots that cannot be copied from.
    pub(crate) fn discard(&self, snapshots: &[SnapshotId]) {
        for file in self.list() {
            if CacheCandidate::open(&file).is_some_and(|file| snapshots.contains(&file.snapshot()))
            {
                let _ = fs::remove_file(&file.path);
            }
        }
    }

    /// Lists the cache files, newest first.
    fn list(&self) -> Vec<ListedFile> {
        let describe = |entry: fs::DirEntry| {
            let name =
                entry.file_name().into_string().ok().filter(|name| name.ends_with(SUFFIX))?;
            let modified = entry.metadata().ok().filter(fs::Metadata::is_file)?.modified().ok()?;
            Some(ListedFile {
                path: entry.path(),
                modified,
                is_own: name.starts_with(&self.prefix),
            })
        };
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let mut files: Vec<ListedFile> = entries.filter_map(describe).collect();
        files.sort_by_key(|file| Reverse(file.modified));
        files
    }
}
