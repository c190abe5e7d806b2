//! Saves neighbouring small files as one chunk.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::FileType;

use super::files::{FileSaver, WalkEntry};
use super::reading::{FileIdentity, OpenFile};
use super::small_files;
use crate::disk::NameAt;
use crate::disk::xattrs::XattrTarget;
use crate::{Entry, Kind, Result};

impl FileSaver<'_> {
    pub(super) fn has_group(&self) -> bool {
        !self.group.is_empty()
    }

    /// Saves the small files that are waiting, which are in `dir`.
    pub(super) fn flush_group(&mut self, dir: io::Result<BorrowedFd<'_>>) -> Result<()> {
        let group = std::mem::take(&mut self.group);
        let entries = match dir {
            _ if group.is_empty() => return Ok(()),
            Ok(dir) => {
                let named: Vec<_> = group.iter().map(|found| (found.path.name(), found)).collect();
                let reused = self.reuse(dir, &named)?;
                if reused.len() == group.len() { reused } else { self.read_group(dir, &group)? }
            }
            Err(cause) => {
                group.iter().for_each(|found| self.not_read(found, &cause));
                return Ok(());
            }
        };
        entries.iter().try_for_each(|entry| self.tree.add(entry))
    }

    fn read_group(&mut self, dir: BorrowedFd<'_>, group: &[WalkEntry]) -> Result<Vec<Entry>> {
        let (mut identity, mut is_reusable) = (FileIdentity::default(), true);
        let mut files = Vec::with_capacity(group.len());
        for found in group {
            let place = NameAt { dir, name: found.path.name() };
            let read = OpenFile::new(place, FileType::RegularFile).and_then(|mut opened| {
                opened.settle();
                let mut bytes = Vec::with_capacity(small_files::MAX_BYTES as usize + 1);
                (&opened.file)
                    .take(opened.status.size.min(small_files::MAX_BYTES))
                    .read_to_end(&mut bytes)?;
                Ok((opened, bytes))
            });
            match read {
                Ok((opened, bytes))
                    if small_files::is_small(opened.status.size)
                        && !bytes.is_empty()
                        && !opened.has_changed() =>
                {
                    let is_whole = bytes.len() as u64 == opened.status.size;
                    is_reusable &= opened.is_settled && is_whole;
                    identity.add(&found.path, &opened.status, &[]);
                    let mut entry = opened.status.entry(found.path.clone(), Kind::File);
                    entry.size = bytes.len() as u64;
                    entry.xattrs =
                        self.xattrs(&XattrTarget::Open(opened.file.as_fd()), &found.on_disk);
                    files.push((entry, bytes));
                }
                // One file is unreadable, has changed or is no longer small, so save each on its
                // own.
                _ => return self.read_singly(dir, group),
            }
        }
        let packer = &mut *self.tree.packer;
        let mark = packer.mark();
        let contents: Vec<&[u8]> = files.iter().map(|(_, bytes)| &bytes[..]).collect();
        let contents = packer.append_together(&contents)?;
        if is_reusable {
            packer.remember(identity.key(), mark);
        }
        Ok(files.into_iter().zip(&contents).map(|((entry, _), at)| at.place(entry)).collect())
    }

    fn read_singly(&mut self, dir: BorrowedFd<'_>, group: &[WalkEntry]) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for found in group {
            match self.regular(NameAt { dir, name: found.path.name() }, found)? {
                Ok(saved) => entries.extend(saved.map(|(entry, _)| entry)),
                Err(cause) => self.not_read(found, &cause),
            }
        }
        Ok(entries)
    }
}
