//! The list of runs, kept in step with the manifest.

use std::{
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    format::FILE_PREFIX,
    manifest::{self, Manifest},
    run::Run,
    writer::RunWriter,
};
use crate::environment::{Environment, FileSystem};

pub(super) struct Runs {
    pub(super) environment: Arc<dyn Environment>,
    files: Arc<dyn FileSystem>,
    dir: PathBuf,
    /// The oldest comes first. It is locked only to copy or swap it, so look-ups never wait for the
    /// disk here.
    current: Mutex<Vec<Arc<Run>>>,
    /// The manifest's cursor. It stays locked while the manifest is replaced.
    saved_cursor: Mutex<Bytes>,
    next_number: AtomicU64,
}

impl Runs {
    /// Opens the runs that the manifest names, or none if any is unsound, and deletes all others.
    pub(super) fn open(environment: Arc<dyn Environment>, dir: &Path) -> (Self, Bytes) {
        let files = environment.files();
        let opened = Manifest::read(&*files, dir).and_then(|manifest| {
            let runs =
                manifest.runs.iter().map(|shape| Run::open(&*files, dir, *shape).map(Arc::new));
            Ok((runs.collect::<io::Result<Vec<_>>>()?, manifest.cursor))
        });
        let sound = opened.is_ok();
        let (runs, cursor) = opened.unwrap_or_else(|error| {
            tracing::warn!(%error, "the tag index will be rebuilt");
            Default::default()
        });
        let wanted = |name: &str| {
            (sound && name == manifest::FILE_NAME)
                || runs.iter().any(|run| run.shape.file_name() == name)
        };
        let unwanted = |name: &str| name.starts_with(FILE_PREFIX) && !wanted(name);
        if let Err(error) = files.remove_matching(dir, unwanted) {
            tracing::warn!(%error, "cannot remove the tag index's stale files");
        }
        let last = runs.iter().map(|run| run.shape.number).max().unwrap_or(0);
        let runs = Self {
            environment,
            files,
            dir: dir.to_owned(),
            current: Mutex::new(runs),
            saved_cursor: Mutex::new(cursor.clone()),
            next_number: AtomicU64::new(last.wrapping_add(1)),
        };
        (runs, cursor)
    }

    /// An empty list that must never be changed.
    pub(super) fn without_folder(environment: Arc<dyn Environment>) -> Self {
        let (dir, current, saved_cursor, next_number) = Default::default();
        Self { files: environment.files(), environment, dir, current, saved_cursor, next_number }
    }

    pub(super) fn has_folder(&self) -> bool {
        !self.dir.as_os_str().is_empty()
    }

    pub(super) fn dir(&self) -> &Path {
        &self.dir
    }

    pub(super) fn current(&self) -> Vec<Arc<Run>> {
        self.current.lock().clone()
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.current.lock().iter().any(|run| run.is_damaged())
    }

    /// Starts a run of at most `entries` entries.
    pub(super) fn writer(&self, entries: u32) -> io::Result<RunWriter> {
        RunWriter::create(
            self.files.clone(),
            &self.dir,
            self.next_number.fetch_add(1, Ordering::Relaxed),
            entries,
        )
    }

    /// Adds the newest run, if any, and moves the saved cursor.
    pub(super) fn push(&self, run: Option<Run>, cursor: Bytes) -> io::Result<()> {
        let mut saved_cursor = self.saved_cursor.lock();
        let mut runs = self.current();
        runs.extend(run.map(Arc::new));
        self.publish(runs, &cursor)?;
        *saved_cursor = cursor;
        Ok(())
    }

    /// Puts a run in place of those that it was merged from, and deletes them.
    pub(super) fn replace(&self, positions: Range<usize>, merged: Run) -> io::Result<()> {
        let saved_cursor = self.saved_cursor.lock();
        let mut runs = self.current();
        let replaced: Vec<_> = runs.splice(positions, [Arc::new(merged)]).collect();
        self.publish(runs, &saved_cursor)?;
        replaced.iter().try_for_each(|run| self.files.remove_if_present(&run.path).map(drop))
    }

    /// Deletes all runs. No merge may be under way.
    pub(super) fn clear(&self) -> io::Result<()> {
        let mut saved_cursor = self.saved_cursor.lock();
        *saved_cursor = Bytes::new();
        self.current.lock().clear();
        Manifest::remove(&*self.files, &self.dir)?;
        self.files.remove_matching(&self.dir, |name| name.starts_with(FILE_PREFIX))
    }

    /// Makes sure that a damaged index is not taken for complete after a restart.
    pub(super) fn record_damage(&self) {
        let _replacing = self.saved_cursor.lock();
        if self.is_damaged()
            && let Err(error) = Manifest::remove(&*self.files, &self.dir)
        {
            tracing::warn!(%error, "cannot discard the damaged tag index");
        }
    }

    /// Whether the manifest and the files that it names are there. The runs are open, so a
    /// manifest that is not sound can be written again.
    pub(super) fn verify_manifest(&self, mends: bool) -> bool {
        let saved_cursor = self.saved_cursor.lock();
        let runs = self.current();
        let is_sound =
            Manifest::read(&*self.files, &self.dir).is_ok_and(|it| it.cursor == *saved_cursor);
        let lost = runs.iter().find(|run| !run.has_its_file(&*self.files)).cloned();
        if mends && (!is_sound || lost.is_some()) {
            lost.iter().for_each(|run| run.mark_damaged(&io::ErrorKind::NotFound.into()));
            if let Err(error) = self.publish(runs, &saved_cursor) {
                tracing::warn!(%error, "cannot write the tag index's manifest");
            }
        }
        is_sound && lost.is_none()
    }

    fn publish(&self, runs: Vec<Arc<Run>>, cursor: &Bytes) -> io::Result<()> {
        if runs.iter().any(|run| run.is_damaged()) {
            Manifest::remove(&*self.files, &self.dir)?;
        } else {
            let shapes = runs.iter().map(|run| run.shape).collect();
            Manifest { runs: shapes, cursor: cursor.clone() }.write(&*self.files, &self.dir)?;
        }
        *self.current.lock() = runs;
        Ok(())
    }
}
