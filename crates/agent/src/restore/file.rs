//! Makes or mends anything but a directory, which any thread can do.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::content::ExtentWriter;
use super::create::{self, NewInode};
use super::directory::Heritage;
use super::flags::{self, LOCKS};
use super::metadata::{self, InodeHandle};
use super::partial::Checkpoints;
use super::plan::Plan;
use super::sync::SyncMode;
use super::{Job, salvage};
use crate::disk::NameAt;
use crate::reader::fetcher::Fetched;
use crate::{Error, Problem, Result};

/// A file of up to this size is gathered in memory, and written by another thread.
pub(super) const SHORT_FILE_BYTES: u64 = 256 << 10;
const COPY_BYTES: u64 = 1 << 20;
const CHANGED: &str = "it was changed during the restore: run that again";

/// The ranges of a file that are lost. It is whole if there are none.
pub(super) type Missing = Vec<Range<u64>>;

/// What is wrong with something that has been restored.
#[derive(Default)]
pub(super) struct Flaws {
    pub missing: Missing,
    /// The metadata that it lacks.
    pub problems: Vec<Problem>,
}

/// Why a file was not made.
enum Failure {
    /// Its content stopped coming, which ends the restore.
    Content(Error),
    Disk(io::Error),
}

impl<E: Into<io::Error>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self::Disk(cause.into())
    }
}

/// Splits a failure into an outer error, which ends the restore, and an inner one, which does not.
fn nested(outcome: Result<Flaws, Failure>) -> Result<io::Result<Flaws>> {
    match outcome {
        Ok(flaws) => Ok(Ok(flaws)),
        Err(Failure::Disk(cause)) => Ok(Err(cause)),
        Err(Failure::Content(error)) => Err(error),
    }
}

/// A directory in which files are made.
pub(super) struct FileMaker {
    pub dir: Arc<OwnedFd>,
    pub heritage: Heritage,
    pub sync_mode: SyncMode,
    pub job: Arc<Job>,
}

impl FileMaker {
    /// Makes a regular file. The outer error is that of `content`, and the inner one the disk's.
    pub(super) fn make(
        &self,
        plan: &mut Plan,
        content: impl Iterator<Item = Result<Fetched>>,
    ) -> Result<io::Result<Flaws>> {
        let is_resumed = plan.partial.is_some();
        nested(self.write(plan, content.map(|piece| piece.map_err(Failure::Content)), is_resumed))
    }

    /// Like [`Self::make`], with the content of the local file at `from`.
    pub(super) fn copy(&self, from: NameAt<'_>, plan: &mut Plan) -> Result<io::Result<Flaws>> {
        let source = match create::open_regular(from) {
            Ok((source, _)) => source,
            Err(cause) => return Ok(Err(cause)),
        };
        let extents: Vec<_> = plan.entry.extents().collect();
        let blocks = extents.into_iter().flat_map(|Range { start, end }| {
            (start..end)
                .step_by(COPY_BYTES as usize)
                .map(move |at| (at, (end - at).min(COPY_BYTES)))
        });
        let content = blocks.map(|(offset, len)| {
            if !self.job.is_wanted() {
                return Err(Failure::Content(Error::WorkerLost));
            }
            let mut block = vec![0; len as usize];
            source.read_exact_at(&mut block, offset)?;
            Ok(Fetched::Content(block.into()))
        });
        plan.partial = None;
        nested(self.write(plan, content, true))
    }

    /// `needs_check` says that some content has not come straight from the store.
    fn write(
        &self,
        plan: &mut Plan,
        content: impl Iterator<Item = Result<Fetched, Failure>>,
        needs_check: bool,
    ) -> Result<Flaws, Failure> {
        let (mut inode, file, start) = self.start(plan)?;
        let entry = &plan.entry;
        let mut writer = ExtentWriter::new(&file, entry.extents());
        writer.pass(start)?;
        let mut checkpoints = Checkpoints::new(self.job.snapshot, entry, start);
        for piece in content {
            match piece {
                Ok(Fetched::Content(bytes)) => {
                    writer.write(&bytes)?;
                    if let Some(checkpoints) =
                        checkpoints.as_mut().filter(|_| writer.missing.is_empty())
                    {
                        checkpoints.wrote(bytes.len() as u64, &file, &mut inode)?;
                    }
                }
                Ok(Fetched::Lost(len)) => writer.skip(len)?,
                Err(failure) => {
                    if let (Failure::Content(_), Some(checkpoints)) = (&failure, checkpoints) {
                        checkpoints.suspend(&file, inode);
                    }
                    return Err(failure);
                }
            }
        }
        let missing = writer.into_missing();
        if !entry.content.holes.is_empty() || !missing.is_empty() {
            file.set_len(entry.size)?;
        }
        // A file's sync reports a failure only once, so the last one must not miss it.
        if let Some(checkpoints) = checkpoints.as_mut().filter(|_| self.sync_mode.is_one_by_one) {
            checkpoints.wait()?;
        }
        if !missing.is_empty() {
            return Ok(self.keep_damaged(plan, inode, &file, missing)?);
        }
        if needs_check && self.job.check.has_content(&file, entry)? == Some(false) {
            return Err(io::Error::other(CHANGED).into());
        }
        let mut problems =
            metadata::apply(InodeHandle::Open(file.as_fd()), entry, self.heritage.has_acl);
        self.sync_mode.file_done(file.as_fd())?;
        inode.keep(plan)?;
        if plan.entry.flags != 0 {
            problems.extend(flags::apply(file.as_fd(), &plan.entry));
        }
        Ok(Flaws { missing, problems })
    }

    /// The file to write to, and how many stored bytes it has already.
    fn start(&self, plan: &mut Plan) -> io::Result<(NewInode<'_>, File, u64)> {
        if let Some(partial) = plan.partial.take() {
            return Ok((
                NewInode::adopt(self.dir.as_fd(), partial.name),
                partial.file,
                partial.len,
            ));
        }
        let (inode, file) = NewInode::make(self.dir.as_fd(), create::file)?;
        if plan.entry.size > SHORT_FILE_BYTES {
            create::try_lock(&file);
        }
        // Some flags take effect only on an empty file. A failure is reported when the rest are set.
        if plan.entry.flags & !LOCKS != 0 || self.heritage.has_flags {
            flags::set(file.as_fd(), plan.entry.flags & !LOCKS);
        }
        Ok((inode, file, 0))
    }

    /// A damaged file must never be visible under its real name, even briefly.
    fn keep_damaged(
        &self,
        plan: &Plan,
        mut inode: NewInode<'_>,
        file: &File,
        missing: Missing,
    ) -> io::Result<Flaws> {
        let mut problems = Vec::new();
        if let Some(name) =
            salvage::kept_name(&plan.entry, plan.name(), &missing, self.job.snapshot)
        {
            let entry = salvage::kept_entry(&plan.entry);
            problems =
                metadata::apply(InodeHandle::Open(file.as_fd()), &entry, self.heritage.has_acl);
            self.sync_mode.file_done(file.as_fd())?;
            inode.replace(&name, 0)?;
        }
        Ok(Flaws { missing, problems })
    }

    /// Gives the regular file that the survey has examined its metadata.
    pub(super) fn mend(&self, plan: &Plan) -> io::Result<Flaws> {
        let (file, status) =
            create::open_regular(NameAt { dir: self.dir.as_fd(), name: plan.name() })?;
        // FUSE may number an inode anew, but no other file has the same change time and size.
        if plan
            .old
            .is_none_or(|old| (old.ctime, old.size, 1) != (status.ctime, status.size, status.names))
        {
            return Err(io::Error::other(CHANGED));
        }
        flags::unlock(file.as_fd(), plan.entry.flags)?;
        let mut problems = metadata::apply(InodeHandle::Open(file.as_fd()), &plan.entry, true);
        problems.extend(flags::apply(file.as_fd(), &plan.entry));
        self.sync_mode.file_done(file.as_fd())?;
        Ok(Flaws { problems, ..Flaws::default() })
    }

    /// Makes a symbolic link, a FIFO or a device.
    pub(super) fn special(&self, plan: &mut Plan) -> io::Result<Flaws> {
        let (inode, ()) =
            NewInode::make(self.dir.as_fd(), |place| create::special(place, &plan.entry))?;
        let problems = metadata::apply(
            InodeHandle::Unopened(inode.place()),
            &plan.entry,
            self.heritage.has_acl,
        );
        inode.keep(plan).map(|()| Flaws { problems, ..Flaws::default() })
    }
}
