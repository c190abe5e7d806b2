//! Saves what a walk finds.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::FileType;

use super::extent_reader::ExtentReader;
use super::failures;
use super::packer::Packer;
use super::reading::{FileIdentity, OpenFile, WaitBudget, WalkEntry};
use super::small_files;
use super::tree::TreeWriter;
use super::versions::Versions;
use super::whole_file::{CutFile, WholeFile};
use crate::cache::CacheKey;
use crate::disk::accounts::Accounts;
use crate::disk::xattrs::XattrTarget;
use crate::disk::{FileStatus, Inode, NameAt, find_holes, holes_read_as_zeros};
use crate::entry::{HardLink, extents};
use crate::event::Reporter;
use crate::{Action, Entry, Kind, ProblemKind, Result};

/// How often a file is read before it counts as one that keeps changing.
const MAX_READS: u32 = 3;
/// From this size on, a file is read on a thread of its own while it is cut and hashed.
pub(super) const LONG_FILE_BYTES: u64 = 4 << 20;
/// This much of each hole is read to confirm it, on a file system that should know its holes.
const HOLE_SAMPLE_BYTES: u64 = 4 << 10;
const CHANGED: &str = "it kept changing while it was read, so the saved copy may be inconsistent";

/// Reads the files that a walk finds, and adds their content and entries to the snapshot.
pub(super) struct FileSaver<'a> {
    pub tree: TreeWriter<'a>,
    /// Hard-linked inodes that have been saved, and have more names that the walk has not reached.
    linked: HashMap<Inode, Box<SavedInode>>,
    wait_budget: WaitBudget,
    accounts: Accounts,
    /// The job has had no backup, so all files are new, whatever other jobs have left in the cache.
    is_first_backup: bool,
    only_counts: bool,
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
    pub(super) fn new(packer: &'a mut Packer, is_first_backup: bool, only_counts: bool) -> Self {
        packer.is_compared = is_first_backup || packer.parents.has_own_versions;
        Self {
            tree: TreeWriter::new(packer),
            linked: HashMap::new(),
            wait_budget: WaitBudget::default(),
            accounts: Accounts::default(),
            is_first_backup,
            only_counts,
        }
    }

    /// Saves a directory. `has_content` says that it alone would be worth a snapshot.
    pub(super) fn add_directory(&mut self, mut entry: Entry, has_content: bool) -> Result<()> {
        self.accounts.add_names(&mut entry);
        if has_content { self.tree.add(&entry) } else { self.tree.add_without_content(&entry) }
    }

    /// The identity of `files`, if the cache has them and may stand in for them.
    pub(super) fn known(&mut self, files: &[WalkEntry]) -> Option<CacheKey> {
        let is_cacheable = files.iter().all(|found| found.is_cacheable);
        is_cacheable.then(|| self.tree.packer.known(FileIdentity::of(files)))?
    }

    /// Saves anything but a directory, step by step.
    pub(super) fn add(&mut self, place: NameAt<'_>, found: &WalkEntry) -> Result<()> {
        let status = found.status;
        let is_regular = status.file_type == FileType::RegularFile;
        if let Some(entry) = self.another_name(found) {
            return self.add_entry(entry, &status);
        }
        let is_volume = found.is_source && status.file_type == FileType::BlockDevice;
        let saved = if is_regular || is_volume {
            self.regular(place, found)?
        } else {
            self.special(place, found)
        };
        let (mut entry, status) = match saved {
            Ok(Some(saved)) => saved,
            Ok(None) => return Ok(()),
            Err(cause) => {
                self.reporter().add(failures::not_read(found, &cause));
                return Ok(());
            }
        };
        if status.names > 1 && !is_volume {
            entry.link = Some(HardLink { first: entry.path.clone(), names: status.names });
            let linked = SavedInode { entry: entry.clone(), status, names_left: status.names - 1 };
            self.linked.insert(status.inode, Box::new(linked));
        }
        self.add_entry(entry, &status)
    }

    /// Saves a file that has been read and cut.
    pub(super) fn add_short(&mut self, found: &WalkEntry, cut: CutFile) -> Result<()> {
        let CutFile { file, chunks } = cut;
        let packer = &mut *self.tree.packer;
        let mark = packer.mark();
        let appended = packer.append_chunks(&file.content, &chunks)?;
        if file.is_settled {
            packer.remember(FileIdentity::of([found]), mark);
        }
        self.add_entry(appended.place(file.entry), &found.status)
    }

    /// Saves the `files` that have been read of a `group` of small ones, as one chunk.
    pub(super) fn add_group(&mut self, group: &[WalkEntry], files: Vec<WholeFile>) -> Result<()> {
        let packer = &mut *self.tree.packer;
        let mark = packer.mark();
        let contents: Vec<&[u8]> = files.iter().map(|file| &file.content[..]).collect();
        let contents = packer.append_together(&contents)?;
        if files.iter().all(|file| file.is_settled) {
            packer.remember(FileIdentity::of(group), mark);
        }
        let entries = files.into_iter().zip(contents).map(|(file, at)| at.place(file.entry));
        entries.zip(group).try_for_each(|(entry, found)| self.add_entry(entry, &found.status))
    }

    /// Saves a short file or a group of small ones in `dir`, whose `identity` the cache knows.
    pub(super) fn add_known(
        &mut self,
        dir: BorrowedFd<'_>,
        files: &[WalkEntry],
        identity: CacheKey,
    ) -> Result<()> {
        let named: Vec<_> = files.iter().map(|found| (found.path.name(), found)).collect();
        let reused = self.reuse(dir, &named, identity)?;
        if reused.len() == files.len() {
            return reused
                .into_iter()
                .try_for_each(|(entry, it)| self.add_compared(entry, Some(it)));
        }
        let is_group = files.iter().all(|found| small_files::is_small(found.status.size));
        match files.iter().map(|found| is_group.then(|| WholeFile::read(dir, found))?).collect() {
            Some(read) => self.add_group(files, read),
            None => self.add_singly(dir, files),
        }
    }

    /// Saves each file of a group on its own, since one of them cannot be read as a [`WholeFile`].
    pub(super) fn add_singly(&mut self, dir: BorrowedFd<'_>, group: &[WalkEntry]) -> Result<()> {
        group.iter().try_for_each(|found| self.add(NameAt { dir, name: found.path.name() }, found))
    }

    /// Adds the entry of anything but a directory, which was made from `status`.
    fn add_entry(&mut self, entry: Entry, status: &FileStatus) -> Result<()> {
        let is_compared = entry.kind == Kind::File && !self.tree.packer.dry_run;
        let versions = is_compared.then(|| Versions::of(&entry, status, self.tree.packer));
        self.add_compared(entry, versions)
    }

    fn add_compared(&mut self, mut entry: Entry, versions: Option<Versions>) -> Result<()> {
        self.accounts.add_names(&mut entry);
        if let Some(versions) = versions {
            let packer = &mut *self.tree.packer;
            let action = versions.record(entry.flags, packer);
            let action = if self.is_first_backup { Action::New } else { action };
            // A name with a date in it has no cache file of its own, but may use its job's last one.
            packer.is_compared |= action != Action::New;
            packer.reporter.action(action, &entry.path, true);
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
            self.reporter().problem(&found.on_disk, ProblemKind::Notice, advice);
        }
        let mut entry = found.status.entry(found.path.clone(), kind);
        entry.xattrs = failures::xattrs(
            &XattrTarget::Path(place.short_path()),
            &found.on_disk,
            self.reporter(),
        );
        Ok(Some((entry, found.status)))
    }

    fn regular(&mut self, place: NameAt<'_>, found: &WalkEntry) -> Result<SaveOutcome> {
        let is_dense =
            found.status.file_type == FileType::RegularFile && !found.status.may_have_holes;
        if is_dense && self.only_counts {
            self.reporter().report.totals.bytes += found.status.size;
            return Ok(Ok(Some((
                found.status.entry(found.path.clone(), Kind::File),
                found.status,
            ))));
        }
        if is_dense
            && let Some(identity) = self.known(std::slice::from_ref(found))
            && let Some((entry, _)) = self.reuse(place.dir, &[(place.name, found)], identity)?.pop()
        {
            return Ok(Ok(Some((entry, found.status))));
        }
        let (mut reads, bytes_before) = (0, self.reporter().report.totals.bytes);
        loop {
            reads += 1;
            let mut opened = match OpenFile::new(place, found) {
                Ok(opened) => opened,
                Err(cause) => return Ok(Err(cause)),
            };
            let can_start_over = reads < MAX_READS;
            let mut entry = match self.content(&mut opened, found, can_start_over)? {
                ReadOutcome::Whole(entry) => entry,
                ReadOutcome::Unreadable(cause) => return Ok(Err(cause)),
                ReadOutcome::Changed(_) if can_start_over => {
                    // What was appended stays in the snapshot, unused.
                    self.reporter().report.totals.bytes = bytes_before;
                    self.wait_budget.until_quiet(&opened.file);
                    self.tree.packer.tick()?;
                    continue;
                }
                ReadOutcome::Changed(entry) => {
                    self.reporter().problem(&found.on_disk, ProblemKind::Changed, CHANGED);
                    entry
                }
            };
            entry.xattrs = failures::xattrs(
                &XattrTarget::Open(opened.file.as_fd()),
                &found.on_disk,
                self.reporter(),
            );
            entry.flags = failures::flags(&opened.file, found, self.reporter());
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
        let is_cacheable = found.is_cacheable
            && status.file_type == FileType::RegularFile
            && status.is_same_version(&found.status);
        let reused = if is_cacheable { packer.reuse(identity.key())? } else { None };
        if let Some([appended]) = reused.as_deref() {
            return Ok(ReadOutcome::Whole(appended.place(entry)));
        }
        let checked = if found.file_system.may_misreport() { u64::MAX } else { HOLE_SAMPLE_BYTES };
        let has_true_holes =
            holes_read_as_zeros(&opened.file, &entry.content.holes, checked, || packer.tick())?;
        if !has_true_holes {
            entry.content.holes.clear();
        }
        let mark = packer.mark();
        let extents = extents(&entry.content.holes, status.size);
        let mut reader =
            ExtentReader::new(opened, extents, found.file_system.kind(), can_start_over);
        let appended = match entry.stored_len() {
            ..LONG_FILE_BYTES => packer.append(&mut reader)?,
            _ => packer.append_long(&mut reader)?,
        };
        let end = reader.end();
        drop(reader);
        if let Some(cause) = appended.failure {
            return Ok(ReadOutcome::Unreadable(cause));
        }
        entry.size = end;
        entry.content.holes.retain(|hole| hole.end <= end);
        if opened.has_changed() {
            return Ok(ReadOutcome::Changed(appended.place(entry)));
        }
        if is_cacheable && opened.is_settled && has_true_holes && end == status.size {
            packer.remember(identity.key(), mark);
        }
        Ok(ReadOutcome::Whole(appended.place(entry)))
    }

    /// Copies files without holes from an earlier snapshot, without opening them, and returns their
    /// entries. It returns none if that fails.
    fn reuse(
        &mut self,
        dir: BorrowedFd<'_>,
        files: &[(&[u8], &WalkEntry)],
        identity: CacheKey,
    ) -> Result<Vec<(Entry, Versions)>> {
        let entry = |&(name, found): &(&[u8], &WalkEntry)| {
            let xattrs = XattrTarget::Path(NameAt { dir, name }.short_path()).read().ok()?;
            let entry = found.status.entry(found.path.clone(), Kind::File);
            Some(Entry { xattrs, size: found.status.size, ..entry })
        };
        let Some(entries) = files.iter().map(entry).collect::<Option<Vec<_>>>() else {
            return Ok(Vec::new());
        };
        let contents = self.tree.packer.reuse(identity)?.unwrap_or_default();
        let placed = entries.into_iter().zip(&contents).map(|(entry, at)| at.place(entry));
        let with_flags = placed.zip(files).map(|(entry, &(name, found))| {
            let read = || found.flags(OpenFile::new(NameAt { dir, name }, found).ok()?.file).ok();
            let versions = Versions::of(&entry, &found.status, self.tree.packer);
            Some((Entry { flags: versions.known_flags().or_else(read)?, ..entry }, versions))
        });
        Ok(with_flags.collect::<Option<_>>().unwrap_or_default())
    }

    fn reporter(&mut self) -> &mut Reporter {
        &mut self.tree.packer.reporter
    }
}

/// The entry and the status that it was made from, or `None` for something that is not to be saved.
type SaveOutcome = io::Result<Option<(Entry, FileStatus)>>;
