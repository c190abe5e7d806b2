//! Keeps what a walk has found until its turn comes, while other threads read the short files in it.
//!
//! Opening, reading, cutting and hashing are most of a tree's cost, and need no order. Only the
//! appending does, so a snapshot is the same however many threads there are.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::FileType;
use sealstore_chunking::Chunker;

use super::blocks::BLOCK_BYTES;
use super::files::{FileSaver, LONG_FILE_BYTES};
use super::reading::WalkEntry;
use super::small_files;
use super::whole_file::{CutFile, WholeFile};
use crate::disk::NameAt;
use crate::pool::OrderedPool;
use crate::{Entry, Problem, Result};

/// What each file of a group weighs in the queue, besides its content.
const FILE_BYTES: u64 = 4 << 10;

/// What waits for its turn. Each `read` is filled in once the reading has succeeded.
enum Waiting {
    /// `has_content` says that the directory alone would be worth a snapshot.
    Directory {
        entry: Entry,
        has_content: bool,
    },
    /// Small files that share a chunk.
    Group {
        dir: Arc<OwnedFd>,
        group: Vec<WalkEntry>,
        read: Option<Vec<WholeFile>>,
    },
    /// A file that is read whole, and cut.
    Short {
        dir: Arc<OwnedFd>,
        found: WalkEntry,
        read: Option<Box<CutFile>>,
    },
    /// Anything that is not read before its turn.
    Other {
        dir: Arc<OwnedFd>,
        found: WalkEntry,
    },
    Problem(Problem),
}

impl Waiting {
    fn read(&mut self, chunker: &Chunker) {
        match self {
            Self::Group { dir, group, read } => {
                *read = group.iter().map(|found| WholeFile::read(dir.as_fd(), found)).collect();
            }
            Self::Short { dir, found, read } => {
                *read = WholeFile::read(dir.as_fd(), found)
                    .map(|file| CutFile::new(file, chunker).into());
            }
            Self::Directory { .. } | Self::Other { .. } | Self::Problem(_) => {}
        }
    }
}

/// Takes entries in the order of their paths, and has them saved in that order.
pub(super) struct SaveQueue<'a> {
    pub saver: FileSaver<'a>,
    /// Small files of one directory that wait for more to share a chunk with.
    group: Option<(Arc<OwnedFd>, Vec<WalkEntry>)>,
    waiting: OrderedPool<Waiting>,
}

impl<'a> SaveQueue<'a> {
    pub(super) fn new(saver: FileSaver<'a>) -> Self {
        let chunker = saver.tree.packer.chunker.clone();
        let waiting = OrderedPool::new(move |item: &mut Waiting| item.read(&chunker));
        Self { saver, group: None, waiting }
    }

    /// Adds a directory. `has_content` says that it alone would be worth a snapshot.
    pub(super) fn add_directory(&mut self, entry: Entry, has_content: bool) -> Result<()> {
        self.end_group()?;
        let bytes = entry.memory_bytes() as u64;
        self.add_unread(Waiting::Directory { entry, has_content }, None, bytes)
    }

    /// Adds something that the user has named, and that is not a directory.
    pub(super) fn add_source(&mut self, place: NameAt<'_>, found: WalkEntry) -> Result<()> {
        self.drain()?;
        self.saver.add(place, &found)
    }

    /// Adds something in `dir` that is not a directory.
    pub(super) fn add(&mut self, dir: &Arc<OwnedFd>, found: WalkEntry) -> Result<()> {
        let (status, size) = (found.status, found.status.size);
        let is_read = status.file_type == FileType::RegularFile && !self.saver.tree.packer.dry_run;
        // Whether a hard link has to be read is known only when its turn comes.
        let is_short = is_read && status.names <= 1 && (1..=BLOCK_BYTES as u64).contains(&size);
        if is_short && small_files::is_small(size) {
            let (_, group) = self.group.get_or_insert_with(|| (dir.clone(), Vec::new()));
            let ends = small_files::ends_group(found.path.name(), group.len() + 1);
            group.push(found);
            return if ends { self.end_group() } else { Ok(()) };
        }
        self.end_group()?;
        if is_short {
            if self.save_if_known(dir, std::slice::from_ref(&found))? {
                return Ok(());
            }
            return self.push(
                Waiting::Short { dir: dir.clone(), found, read: None },
                Some(dir),
                size,
            );
        }
        // A long file takes long, so the status of the next one would be old by its turn.
        if size >= LONG_FILE_BYTES {
            self.drain()?;
        }
        self.add_unread(Waiting::Other { dir: dir.clone(), found }, Some(dir), size)
    }

    /// Reports a problem of the walk, after those of the files before it.
    pub(super) fn add_problem(&mut self, problem: Problem) -> Result<()> {
        self.add_unread(Waiting::Problem(problem), None, 0)
    }

    /// Lets no more files join the group. Call this before leaving or entering a directory.
    pub(super) fn end_group(&mut self) -> Result<()> {
        let Some((dir, group)) = self.group.take() else { return Ok(()) };
        if self.save_if_known(&dir, &group)? {
            return Ok(());
        }
        let bytes = group.iter().map(|found| found.status.size + FILE_BYTES).sum();
        self.push(Waiting::Group { dir: dir.clone(), group, read: None }, Some(&dir), bytes)
    }

    /// Saves all that waits.
    pub(super) fn drain(&mut self) -> Result<()> {
        self.end_group()?;
        while !self.waiting.is_empty() {
            self.waiting.pop()?.into_iter().try_for_each(|item| self.save(item))?;
        }
        Ok(())
    }

    /// Saves `files` at once if the cache has them, and says whether it did. They do not wait, because
    /// a large cache finds only what is near the last thing that it found.
    fn save_if_known(&mut self, dir: &OwnedFd, files: &[WalkEntry]) -> Result<bool> {
        let Some(identity) = self.saver.known(files) else {
            return Ok(false);
        };
        self.drain()?;
        self.saver.add_known(dir.as_fd(), files, identity).map(|()| true)
    }

    /// Adds what needs no reading ahead, and so waits only if something else does.
    fn add_unread(&mut self, item: Waiting, dir: Option<&Arc<OwnedFd>>, bytes: u64) -> Result<()> {
        if self.waiting.is_empty() { self.save(item) } else { self.push(item, dir, bytes) }
    }

    fn push(&mut self, item: Waiting, dir: Option<&Arc<OwnedFd>>, bytes: u64) -> Result<()> {
        self.waiting.push(item, dir, bytes)?.into_iter().try_for_each(|item| self.save(item))
    }

    fn save(&mut self, item: Waiting) -> Result<()> {
        match item {
            Waiting::Directory { entry, has_content } => {
                self.saver.add_directory(entry, has_content)
            }
            Waiting::Group { group, read: Some(files), .. } => self.saver.add_group(&group, files),
            Waiting::Group { dir, group, .. } => self.saver.add_singly(dir.as_fd(), &group),
            Waiting::Short { found, read: Some(file), .. } => self.saver.add_short(&found, *file),
            Waiting::Short { dir, found, .. } | Waiting::Other { dir, found } => {
                self.saver.add(NameAt { dir: dir.as_fd(), name: found.path.name() }, &found)
            }
            Waiting::Problem(problem) => {
                self.saver.tree.packer.reporter.add(problem);
                Ok(())
            }
        }
    }
}
