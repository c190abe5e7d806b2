//! Makes one regular file from its content, which any thread can do.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use sealstore_client::SnapshotId;

use super::content::ExtentWriter;
use super::create::{self, NewInode};
use super::metadata::{self, InodeHandle};
use super::salvage;
use super::sync::SyncMode;
use crate::disk::NameAt;
use crate::reader::fetcher::Fetched;
use crate::{Entry, Problem, Result};

/// A file larger than this is written under a temporary name, so that a killed restore does not
/// leave part of it under its real name.
pub(super) const IN_PLACE_BYTES: u64 = 256 << 10;

/// The ranges of a file that are lost. It is whole if there are none.
pub(super) type Missing = Vec<Range<u64>>;

/// What is wrong with something that has been restored.
#[derive(Default)]
pub(super) struct Flaws {
    pub missing: Missing,
    /// The metadata that it lacks.
    pub problems: Vec<Problem>,
}

/// A directory in which files are made.
pub(super) struct FileMaker {
    pub dir: Arc<OwnedFd>,
    pub inherits_acl: bool,
    pub sync_mode: SyncMode,
    /// The names of damaged files say which snapshot they are from.
    pub snapshot: SnapshotId,
}

impl FileMaker {
    /// The outer error is that of `content`, and the inner one the disk's.
    pub(super) fn make(
        &self,
        entry: &Entry,
        content: impl Iterator<Item = Result<Fetched>>,
    ) -> Result<io::Result<Flaws>> {
        let place = NameAt { dir: self.dir.as_fd(), name: entry.path.name() };
        let made = NewInode::make(place, entry.size > IN_PLACE_BYTES, create::file);
        let (mut new_inode, file) = match made {
            Ok(made) => made,
            Err(cause) => return Ok(Err(cause)),
        };
        let mut writer = ExtentWriter::new(&file, entry.extents());
        for piece in content {
            let written = match piece? {
                Fetched::Content(bytes) => writer.write(&bytes),
                // A damaged file must never be visible under its real name, even briefly.
                Fetched::Lost(len) => new_inode.move_aside().and_then(|()| writer.skip(len)),
            };
            if let Err(cause) = written {
                return Ok(Err(cause));
            }
        }
        let missing = writer.missing;
        if (!entry.content.holes.is_empty() || !missing.is_empty())
            && let Err(cause) = file.set_len(entry.size)
        {
            return Ok(Err(cause));
        }
        let inode = InodeHandle::Open(file.as_fd());
        if missing.is_empty() {
            let problems = metadata::apply(inode, entry, self.inherits_acl);
            let kept = self.sync_mode.file_done(file.as_fd()).and_then(|()| new_inode.keep());
            return Ok(kept.map(|()| Flaws { missing, problems }));
        }
        let kept_as = match salvage::kept_path(entry, &entry.path, &missing, self.snapshot) {
            Some(path) => salvage::kept_entry(entry, path),
            None => return Ok(Ok(Flaws { missing, problems: Vec::new() })),
        };
        let problems = metadata::apply(inode, &kept_as, self.inherits_acl);
        let synced = self.sync_mode.file_done(file.as_fd());
        let kept = synced.and_then(|()| new_inode.keep_as(kept_as.path.name()));
        Ok(kept.map(|()| Flaws { missing, problems }))
    }
}
