//! Notices a source, or a disk mounted below one, that held data and now holds none.
//!
//! An unmounted disk looks like an empty directory. So each commit carries hashes of the sources
//! and mount points that held data, and the store gives them to the job's next backup.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use sealstore_client::{Baseline, Client, SnapshotId};

use super::files::Found;
use crate::disk::FileSystem;
use crate::event::Reporter;
use crate::{Archive, Error, Kind, ProblemKind, Result, TreePath};

/// A file system has this directory from the start, so it shows nothing about the user's data.
pub(super) const LOST_AND_FOUND: &[u8] = b"lost+found";

const EMPTIED: &str = "it is empty, but held data at an earlier backup: \
    check that its disk is mounted, or pass --allow-empty once if it is meant to be empty";
const MAYBE_EMPTIED: &str = "it is empty, and may have held data at the last complete backup: \
    check that its disk is mounted, or pass --allow-empty once if it is meant to be empty";
const TOO_MANY: &str = "there are too many sources and mounts to notice each that becomes empty";

/// What a directory is to the walk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// It was not listed, so nothing is known of what it holds.
    #[default]
    Unlisted,
    Plain,
    Source,
    Mount(FileSystem),
}

/// Where the job's earlier backup found data.
#[derive(Debug, Default)]
pub(super) struct Before {
    hashes: HashSet<u64>,
    /// It found some, but there is no telling in which of its sources.
    is_vague: bool,
}

impl Before {
    /// Reads the earlier snapshot's list of files if that has no hashes and `client` may.
    pub(super) async fn new(
        baseline: Baseline,
        client: &Client,
        paths: &[PathBuf],
    ) -> Result<Self> {
        let hashes = match baseline {
            Baseline::Sources(hashes) => Some(hashes),
            Baseline::Undescribed(None) => None,
            Baseline::Undescribed(Some(id)) => {
                match hashes_from_manifest(client, id, paths).await {
                    Err(error) if error.is_transient() => return Err(error),
                    read => read.ok(),
                }
            }
        };
        Ok(Self { is_vague: hashes.is_none(), hashes: hashes.into_iter().flatten().collect() })
    }
}

async fn hashes_from_manifest(
    client: &Client,
    snapshot: SnapshotId,
    paths: &[PathBuf],
) -> Result<Vec<u64>> {
    // This matches no path. It says that there was data, even if under other paths than these.
    let mut hashes = vec![hash(Path::new(""))];
    let mut archive = Archive::open(client, snapshot).await?;
    for path in paths {
        let source = TreePath::new(path);
        let mut entries = match archive.list(&source).await {
            Err(Error::NotFound(_)) => continue,
            entries => entries?,
        };
        while let Some(entry) = entries.next().await? {
            let mut below = entry.path.names().skip(source.names().count());
            let is_data = match entry.path == source {
                true => entry.size > 0,
                false => entry.kind != Kind::Directory && !below.any(|it| it == LOST_AND_FOUND),
            };
            if is_data {
                hashes.push(kept_hash(&source));
                break;
            }
        }
    }
    Ok(hashes)
}

/// Compares what a walk finds with what was found [`Before`].
pub(super) struct Watch {
    before: Before,
    working_directory: PathBuf,
    /// The hashes of the source directories and mounts that hold files.
    directories: Vec<u64>,
    /// Those of the sources that are files with content.
    files: Vec<u64>,
    empty_sources: Vec<EmptySource>,
}

struct EmptySource {
    on_disk: PathBuf,
    is_directory: bool,
    held_data: bool,
}

impl Watch {
    pub(super) fn new(before: Before) -> Self {
        Self {
            before,
            working_directory: std::env::current_dir().unwrap_or_default(),
            directories: Vec::new(),
            files: Vec::new(),
            empty_sources: Vec::new(),
        }
    }

    /// Takes note of a source that is not a directory.
    pub(super) fn file(&mut self, Found { path, on_disk, status, .. }: &Found) {
        let has_content = match status.file_type {
            FileType::RegularFile => status.size > 0,
            other => other == FileType::BlockDevice,
        };
        if has_content {
            self.files.extend(self.hashes(path, on_disk));
        } else {
            self.empty_source(path, on_disk, false);
        }
    }

    /// Takes note of a directory that has been walked.
    pub(super) fn directory(
        &mut self,
        (path, on_disk): (&TreePath, &Path),
        role: Role,
        has_files: bool,
        reporter: &mut Reporter,
    ) {
        match (role, has_files) {
            // These come and go, or are emptied, in the normal run of a machine.
            (Role::Mount(FileSystem::Kernel | FileSystem::Image), _)
            | (Role::Mount(FileSystem::Memory), false)
            | (Role::Unlisted, _)
            | (Role::Plain, true) => {}
            (Role::Source | Role::Mount(_), true) => {
                self.directories.extend(self.hashes(path, on_disk));
            }
            (Role::Source, false) => self.empty_source(path, on_disk, true),
            (Role::Plain | Role::Mount(_), false) => {
                if self.held_data(path, on_disk) {
                    reporter.problem(on_disk, ProblemKind::Emptied, EMPTIED);
                }
            }
        }
    }

    /// Reports the sources that have become empty, and returns the hashes for the commit.
    pub(super) fn finish(self, reporter: &mut Reporter) -> Vec<u64> {
        let Self { before, directories: mut hashes, files, empty_sources, .. } = self;
        // This holds even for a job whose paths differ from run to run.
        let lost_all = hashes.is_empty() && files.is_empty() && !before.hashes.is_empty();
        for source in empty_sources {
            if source.held_data || lost_all {
                reporter.problem(source.on_disk, ProblemKind::Emptied, EMPTIED);
            } else if before.is_vague && source.is_directory {
                reporter.problem(source.on_disk, ProblemKind::Emptied, MAYBE_EMPTIED);
            }
        }
        if hashes.len() > Baseline::MAX_SOURCES {
            reporter.problem(".", ProblemKind::Notice, TOO_MANY);
        }
        hashes.extend(files);
        // A job that has never been complete is compared with its latest snapshot, which must
        // therefore go on naming what is gone.
        if !reporter.report.is_complete() {
            hashes.extend(before.hashes);
        }
        let mut seen = HashSet::new();
        hashes.into_iter().filter(|&hash| seen.insert(hash)).take(Baseline::MAX_SOURCES).collect()
    }

    fn empty_source(&mut self, path: &TreePath, on_disk: &Path, is_directory: bool) {
        let held_data = self.held_data(path, on_disk);
        self.empty_sources.push(EmptySource { on_disk: on_disk.into(), is_directory, held_data });
    }

    fn held_data(&self, path: &TreePath, on_disk: &Path) -> bool {
        self.hashes(path, on_disk).any(|hash| self.before.hashes.contains(&hash))
    }

    /// A place goes by its path in the snapshot and by its absolute one, since a job may keep
    /// either and change the other.
    fn hashes(&self, path: &TreePath, on_disk: &Path) -> impl Iterator<Item = u64> + use<> {
        let (kept, absolute) = (kept_hash(path), hash(&self.working_directory.join(on_disk)));
        std::iter::once(kept).chain((absolute != kept).then_some(absolute))
    }
}

fn kept_hash(path: &TreePath) -> u64 {
    hash(&Path::new("/").join(path))
}

fn hash(path: &Path) -> u64 {
    let plain: PathBuf = path.components().collect();
    let hash = blake3::hash(plain.as_os_str().as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
