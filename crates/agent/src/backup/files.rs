//! Saves everything but directories.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::packer::Packer;
use super::reading::{ExtentReader, FileIdentity, OpenFile, WaitBudget};
use super::small_files;
use super::tree::TreeWriter;
use crate::disk::xattrs::XattrTarget;
use crate::disk::{FileStatus, Inode, NameAt, find_holes};
use crate::entry::{HardLink, extents};
use crate::{Entry, Kind, Problem, ProblemKind, Result, TreePath, Xattr};

/// How often a file is read before it counts as one that keeps changing.
const MAX_READS: u32 = 3;
const CHANGED: &str = "it kept changing while it was read, so the saved copy may be inconsistent";

/// A file or directory that the walk has found.
pub(super) struct WalkEntry {
    pub path: TreePath,
    pub on_disk: PathBuf,
    pub status: FileStatus,
    /// Whether the user named it as a source.
    pub is_source: bool,
}

/// Reads the files that a walk finds, and adds their content and entries to the snapshot.
pub(super) struct FileSaver<'a> {
    pub tree: TreeWriter<'a>,
    /// Small files of the current directory that wait to share a chunk.
    pub group: Vec<WalkEntry>,
    /// Hard-linked inodes that have been saved, and have more names that the walk has not reached.
    linked: HashMap<Inode, Box<SavedInode>>,
    wait_budget: WaitBudget,
}

/// How one read of a file went.
enum ReadOutcome {
    Whole(Entry),
    Changed(Entry),
    Unreadable(io::Error),
}

struct SavedInode {
    entry: Entry,
    /// This distinguishes the inode from a later one that reuses its number.
    status: FileStatus,
    names_left: u32,
}

impl<'a> FileSaver<'a> {
    pub(super) fn new(packer: &'a mut Packer) -> Self {
        Self {
            tree: TreeWriter::new(packer),
            group: Vec::new(),
            linked: HashMap::new(),
            wait_budget: WaitBudget::default(),
        }
    }

    pub(super) fn add(&mut self, place: NameAt<'_>, found: WalkEntry) -> Result<()> {
        let status = found.status;
        let is_regular = status.file_type == FileType::RegularFile;
        let is_alone = found.is_source || status.names > 1 || self.tree.packer.dry_run;
        if is_regular && small_files::is_small(status.size) && !is_alone {
            self.group.push(found);
            let ends = small_files::ends_group(place.name, self.group.len());
            return if ends { self.flush_group(Ok(place.dir)) } else { Ok(()) };
        }
        self.flush_group(Ok(place.dir))?;
        if let Some(entry) = self.another_name(&found) {
            return self.tree.add(&entry);
        }
        let is_volume = found.is_source && status.file_type == FileType::BlockDevice;
        let saved = if is_regular || is_volume {
            self.regular(place, &found)?
        } else {
            self.special(place, &found)
        };
        let (mut entry, status) = match saved {
            Ok(Some(saved)) => saved,
            Ok(None) => return Ok(()),
            Err(cause) => {
                self.not_read(&found, &cause);
                return Ok(());
            }
        };
        if status.names > 1 && !is_volume {
            entry.link = Some(HardLink { first: entry.path.clone(), names: status.names });
            let linked = SavedInode { entry: entry.clone(), status, names_left: status.names - 1 };
            self.linked.insert(status.inode, Box::new(linked));
        }
        self.tree.add(&entry)
    }

    fn another_name(&mut self, found: &WalkEntry) -> Option<Entry> {
        let inode = found.status.inode;
        let linked = self.linked.get_mut(&inode)?;
        if !linked.status.is_same_version(&found.status) {
            return None;
        }
        let entry = Entry { path: found.path.clone(), ..linked.entry.clone() };
        linked.names_left -= 1;
        if linked.names_left == 0 {
            self.linked.remove(&inode);
        }
        Some(entry)
    }

    fn special(&mut self, place: NameAt<'_>, found: &WalkEntry) -> SaveOutcome {
        let kind = match found.status.file_type {
            FileType::Symlink => {
                Kind::Symlink(rustix::fs::readlinkat(place.dir, place.name, [])?.into_bytes())
            }
            FileType::Fifo => Kind::Fifo,
            FileType::CharacterDevice => Kind::CharDevice(found.status.device),
            FileType::BlockDevice => Kind::BlockDevice(found.status.device),
            // A socket means nothing without the process that listens on it.
            _ if found.is_source => return Err(io::Error::other("a socket cannot be saved")),
            _ => return Ok(None),
        };
        if found.is_source && matches!(kind, Kind::Fifo | Kind::CharDevice(_)) {
            let advice = "only the node is saved: pipe it in to save what it gives";
            self.problem(&found.on_disk, ProblemKind::Notice, advice);
        }
        let mut entry = found.status.entry(found.path.clone(), kind);
        entry.xattrs = self.xattrs(&XattrTarget::Path(place.short_path()), &found.on_disk);
        Ok(Some((entry, found.status)))
    }

    pub(super) fn regular(&mut self, place: NameAt<'_>, found: &WalkEntry) -> Result<SaveOutcome> {
        let is_plain = found.status.file_type == FileType::RegularFile;
        if is_plain
            && !found.status.may_have_holes
            && let Some(entry) = self.reuse(place.dir, &[(place.name, found)])?.pop()
        {
            return Ok(Ok(Some((entry, found.status))));
        }
        let (mut reads, bytes_before) = (0, self.tree.packer.reporter.report.totals.bytes);
        loop {
            reads += 1;
            let mut opened = match OpenFile::new(place, found.status.file_type) {
                Ok(opened) => opened,
                Err(cause) => return Ok(Err(cause)),
            };
            let can_start_over = reads < MAX_READS;
            let mut entry = match self.content(&mut opened, found, can_start_over)? {
                ReadOutcome::Whole(entry) => entry,
                ReadOutcome::Unreadable(cause) => return Ok(Err(cause)),
                ReadOutcome::Changed(_) if can_start_over => {
                    // What was appended stays in the snapshot, unused.
                    self.tree.packer.reporter.report.totals.bytes = bytes_before;
                    self.wait_budget.until_quiet(&opened.file);
                    self.tree.packer.tick()?;
                    continue;
                }
                ReadOutcome::Changed(entry) => {
                    self.problem(&found.on_disk, ProblemKind::Changed, CHANGED);
                    entry
                }
            };
            entry.xattrs = self.xattrs(&XattrTarget::Open(opened.file.as_fd()), &found.on_disk);
            return Ok(Ok(Some((entry, opened.status))));
        }
    }

    /// Appends the file's content once. Only a whole read is noted in the cache as that file's.
    fn content(
        &mut self,
        opened: &mut OpenFile,
        found: &WalkEntry,
        can_start_over: bool,
    ) -> Result<ReadOutcome> {
        let (packer, status) = (&mut *self.tree.packer, opened.status);
        if !packer.dry_run {
            opened.settle();
        }
        let mut entry = Entry { size: status.size, ..status.entry(found.path.clone(), Kind::File) };
        if status.may_have_holes {
            entry.content.holes = find_holes(&opened.file, status.size);
        }
        if packer.dry_run {
            packer.reporter.report.totals.bytes += entry.stored_len();
            return Ok(ReadOutcome::Whole(entry));
        }
        let mut identity = FileIdentity::default();
        identity.add(&entry.path, &status, &entry.content.holes);
        let is_plain = status.file_type == FileType::RegularFile;
        let reused = if is_plain { packer.reuse(identity.key())? } else { None };
        if let Some([appended]) = reused.as_deref() {
            return Ok(ReadOutcome::Whole(appended.place(entry)));
        }
        let mark = packer.mark();
        let extents = extents(&entry.content.holes, status.size);
        let mut reader = ExtentReader::new(opened, extents, can_start_over);
        let appended = packer.append(&mut reader)?;
        let early_end = reader.early_end();
        drop(reader);
        if let Some(cause) = appended.failure {
            return Ok(ReadOutcome::Unreadable(cause));
        }
        if let Some(end) = early_end {
            entry.size = end;
            entry.content.holes.retain(|hole| hole.end <= end);
        }
        if opened.has_changed() {
            return Ok(ReadOutcome::Changed(appended.place(entry)));
        }
        if opened.is_settled && early_end.is_none() {
            packer.remember(identity.key(), mark);
        }
        Ok(ReadOutcome::Whole(appended.place(entry)))
    }

    /// Copies files without holes from an earlier snapshot, without opening them, and returns their
    /// entries. It returns none if the cache does not know them unchanged.
    pub(super) fn reuse(
        &mut self,
        dir: BorrowedFd<'_>,
        files: &[(&[u8], &WalkEntry)],
    ) -> Result<Vec<Entry>> {
        let mut identity = FileIdentity::default();
        files.iter().for_each(|(_, found)| identity.add(&found.path, &found.status, &[]));
        if !self.tree.packer.knows(identity.key()) {
            return Ok(Vec::new());
        }
        let entry = |&(name, found): &(&[u8], &WalkEntry)| {
            let xattrs = XattrTarget::Path(NameAt { dir, name }.short_path()).read().ok()?;
            let entry = found.status.entry(found.path.clone(), Kind::File);
            Some(Entry { xattrs, size: found.status.size, ..entry })
        };
        let Some(entries) = files.iter().map(entry).collect::<Option<Vec<_>>>() else {
            return Ok(Vec::new());
        };
        let contents = self.tree.packer.reuse(identity.key())?.unwrap_or_default();
        Ok(entries.into_iter().zip(&contents).map(|(entry, at)| at.place(entry)).collect())
    }

    pub(super) fn xattrs(&mut self, xattr_target: &XattrTarget<'_>, on_disk: &Path) -> Vec<Xattr> {
        xattr_target.read().unwrap_or_else(|cause| {
            // The file is gone, or there is no /proc through which to reach a link or a device.
            if cause.kind() != io::ErrorKind::NotFound {
                let reason = format!("saved without its extended attributes: {cause}");
                self.problem(on_disk, ProblemKind::Metadata, reason);
            }
            Vec::new()
        })
    }

    /// Reports a path whose status could not be read.
    pub(super) fn unreadable(&mut self, on_disk: &Path, is_source: bool, cause: &io::Error) {
        self.tree.packer.reporter.add(failed_read(on_disk, is_source, cause));
    }

    /// Reports something that was found, and then could not be read.
    pub(super) fn not_read(&mut self, found: &WalkEntry, cause: &io::Error) {
        let is_leaf = found.status.file_type != FileType::Directory;
        let problem = Problem { is_leaf, ..failed_read(&found.on_disk, found.is_source, cause) };
        self.tree.packer.reporter.add(problem);
    }

    pub(super) fn problem(&mut self, on_disk: &Path, kind: ProblemKind, reason: impl Display) {
        self.tree.packer.reporter.problem(on_disk, kind, reason);
    }
}

fn failed_read(on_disk: &Path, is_source: bool, cause: &io::Error) -> Problem {
    if cause.kind() == io::ErrorKind::NotFound && !is_source {
        Problem::new(on_disk, ProblemKind::Vanished, "it vanished during the backup")
    } else {
        Problem::new(on_disk, ProblemKind::Skipped, cause)
    }
}

/// The entry and the status that it was made from, or `None` for something that is not to be saved.
type SaveOutcome = io::Result<Option<(Entry, FileStatus)>>;
