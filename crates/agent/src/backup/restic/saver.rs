//! Appends the files of a snapshot, cut and grouped as a backup of the same files would have them.
//!
//! The cache knows a file by the ids of its pieces, which are hashes. So a file is not read if an
//! earlier import had the same content, under whatever path and from whatever repository.

use std::collections::HashMap;
use std::io::{self, Read};
use std::sync::LazyLock;

use bytes::{Buf, Bytes};
use rustic_core::Id;
use rustic_core::repofile::BlobType;

use super::reader::{Reader, id_of};
use super::snapshot::Snapshot;
use super::storage::Failure;
use super::walk::{File, Found, Walk, lost};
use crate::backup::files::LONG_FILE_BYTES;
use crate::backup::packer::Packer;
use crate::backup::small_files;
use crate::backup::tree::TreeWriter;
use crate::cache::{CacheKey, key_of};
use crate::entry::HardLink;
use crate::manifest::MAX_HOLES;
use crate::{Entry, Error, Problem, Result};

/// restic cuts a long run of zeros into pieces of 512 KiB, so this id finds them without reading.
static ZEROS: LazyLock<Id> = LazyLock::new(|| id_of(&vec![0; 512 << 10]));

/// What to do when the snapshot turns out to be incomplete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnLoss {
    GoOn,
    Stop,
}

/// Appends the content and then the manifest, and returns the manifest's length.
pub(super) fn save(
    reader: &Reader,
    snapshot: &Snapshot,
    on_loss: OnLoss,
    packer: &mut Packer,
) -> Result<u64> {
    // A later run knows the import by this. It is no file's content, so the totals leave it out.
    let totals = packer.reporter.report.totals;
    packer.append(&snapshot.tree_mark()[..])?;
    packer.reporter.report.totals = totals;
    let (tree, group, linked) = (TreeWriter::new(packer), Vec::new(), HashMap::new());
    let mut saver = Saver { reader, on_loss, tree, group, linked };
    let mut walk = Walk::new(reader, snapshot)?;
    while let Some(found) = walk.next()? {
        saver.tree.packer.tick()?;
        saver.add(found)?;
    }
    saver.end_group()?;
    saver.tree.finish()
}

struct Saver<'a> {
    reader: &'a Reader,
    on_loss: OnLoss,
    tree: TreeWriter<'a>,
    /// Small files of one directory that wait for more to share a chunk with.
    group: Vec<File>,
    /// The saved inodes that have more names to come, each with its entry and the count of those.
    /// The key has the content too, since an inode's number may be used again during a backup.
    linked: HashMap<((u64, u64), CacheKey), (Entry, u32)>,
}

impl Saver<'_> {
    fn add(&mut self, found: Found) -> Result<()> {
        let is_small = |file: &File| file.names <= 1 && small_files::is_small(file.entry.size);
        let joins_group = matches!(&found, Found::File(file) if is_small(file)
            && self.group.last().is_some_and(|it| it.entry.path.parent() == file.entry.path.parent()));
        if !joins_group {
            self.end_group()?;
        }
        match found {
            Found::File(file) if is_small(&file) => {
                let ends = small_files::ends_group(file.entry.path.name(), self.group.len() + 1);
                self.group.push(file);
                if ends { self.end_group() } else { Ok(()) }
            }
            Found::File(file) => self.add_file(file),
            Found::Other(entry) => self.tree.add(&entry),
            Found::Unlisted(entry) => self.tree.add_without_content(&entry),
            Found::Problem(problem) => self.report(problem),
        }
    }

    fn add_file(&mut self, file: File) -> Result<()> {
        let (key, names) = ((file.inode, identity(b"file", [&file])), file.names);
        if names > 1
            && let Some((first, names_left)) = self.linked.remove(&key)
        {
            self.tree.add(&Entry { path: file.entry.path, ..first.clone() })?;
            self.linked.extend((names_left > 1).then(|| (key, (first, names_left - 1))));
            return Ok(());
        }
        let Some(mut entry) = self.content(file, key.1)? else { return Ok(()) };
        if names > 1 {
            entry.link = Some(HardLink { first: entry.path.clone(), names });
            self.linked.insert(key, (entry.clone(), names - 1));
        }
        self.tree.add(&entry)
    }

    /// Appends a file's content and returns its entry, or reports that it is lost.
    fn content(&mut self, file: File, identity: CacheKey) -> Result<Option<Entry>> {
        let File { mut entry, blobs, .. } = file;
        let stored = take_holes(&mut entry, &blobs);
        if entry.size == 0 {
            return Ok(Some(entry));
        }
        let packer = &mut *self.tree.packer;
        if let Some([appended]) = packer.reuse(identity)?.as_deref() {
            return Ok(Some(appended.place(entry)));
        }
        let (mark, bytes_before) = (packer.mark(), packer.reporter.report.totals.bytes);
        let mut content = Content::new(self.reader, &stored);
        let appended = match entry.stored_len() {
            ..LONG_FILE_BYTES => packer.append(&mut content)?,
            _ => packer.append_long(&mut content)?,
        };
        if let Some(failure) = content.failure {
            // What was appended stays in the snapshot, unused.
            packer.reporter.report.totals.bytes = bytes_before;
            return self.leave_out(&entry, failure).map(|()| None);
        }
        packer.remember(identity, mark);
        Ok(Some(appended.place(entry)))
    }

    fn end_group(&mut self) -> Result<()> {
        let mut group = std::mem::take(&mut self.group);
        if group.is_empty() {
            return Ok(());
        }
        let reused = self.tree.packer.reuse(identity(b"group", &group))?;
        let appended = match reused.filter(|reused| reused.len() == group.len()) {
            Some(reused) => reused,
            None => {
                let mut contents = Vec::new();
                for file in std::mem::take(&mut group) {
                    let read = |(id, _): &(Id, u64)| self.reader.blob(id, BlobType::Data);
                    match file.blobs.iter().map(read).collect::<Result<Vec<_>, _>>() {
                        Ok(pieces) => {
                            contents.push(pieces.concat());
                            group.push(file);
                        }
                        Err(failure) => self.leave_out(&file.entry, failure)?,
                    }
                }
                let (packer, contents) =
                    (&mut *self.tree.packer, contents.iter().map(Vec::as_slice));
                let mark = packer.mark();
                let appended = packer.append_together(&contents.collect::<Vec<_>>())?;
                packer.remember(identity(b"group", &group), mark);
                appended
            }
        };
        group
            .into_iter()
            .zip(appended)
            .try_for_each(|(file, at)| self.tree.add(&at.place(file.entry)))
    }

    fn leave_out(&mut self, file: &Entry, failure: Failure) -> Result<()> {
        match failure {
            Failure::Lost(_) => self.report(lost(file, &failure)),
            Failure::Unreachable(_) => Err(failure.into()),
        }
    }

    fn report(&mut self, problem: Problem) -> Result<()> {
        if self.on_loss == OnLoss::Stop && problem.kind.is_failure() {
            return Err(Error::NothingSaved(Some(problem)));
        }
        self.tree.packer.reporter.add(problem);
        Ok(())
    }
}

/// The key under which the cache has the content of these files, when it is appended in this `form`.
fn identity<'a>(form: &[u8], files: impl IntoIterator<Item = &'a File>) -> CacheKey {
    let mut hasher = blake3::Hasher::new_derive_key("sealstore restic content");
    hasher.update(form);
    for File { blobs, .. } in files {
        hasher.update(&(blobs.len() as u64).to_le_bytes());
        for (id, _) in blobs {
            hasher.update(id.to_hex().as_bytes());
        }
    }
    key_of(hasher.finalize())
}

/// Records the pieces that are all zeros as holes of `entry`, and returns the others.
fn take_holes(entry: &mut Entry, blobs: &[(Id, u64)]) -> Vec<Id> {
    let (holes, mut stored, mut start) = (&mut entry.content.holes, Vec::new(), 0);
    for &(id, len) in blobs {
        let has_room = holes.len() < MAX_HOLES;
        match holes.last_mut() {
            Some(last) if id == *ZEROS && last.end == start => last.end += len,
            _ if id == *ZEROS && has_room => holes.push(start..start + len),
            _ => stored.push(id),
        }
        start += len;
    }
    stored
}

/// Reads the pieces of a file, one after the other.
struct Content<'a> {
    reader: &'a Reader,
    ids: &'a [Id],
    unread: Bytes,
    failure: Option<Failure>,
}

impl<'a> Content<'a> {
    fn new(reader: &'a Reader, ids: &'a [Id]) -> Self {
        Self { reader, ids, unread: Bytes::new(), failure: None }
    }
}

impl Read for Content<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty()
            && let Some(id) = self.ids.split_off_first()
        {
            self.unread = self.reader.blob(id, BlobType::Data).map_err(|failure| {
                self.failure = Some(failure.clone());
                io::Error::other(failure)
            })?;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
