//! Reports what a backup could not read.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::FileType;

use super::reading::WalkEntry;
use crate::disk::xattrs::XattrTarget;
use crate::event::Reporter;
use crate::{Problem, ProblemKind, Xattr};

/// The problem of a path whose status could not be read.
pub(super) fn unreadable(on_disk: &Path, is_source: bool, cause: &io::Error) -> Problem {
    if cause.kind() == io::ErrorKind::NotFound && !is_source {
        Problem::new(on_disk, ProblemKind::Vanished, "it vanished during the backup")
    } else {
        Problem::new(on_disk, ProblemKind::Skipped, cause)
    }
}

/// The problem of something that was found, and then could not be read.
pub(super) fn not_read(found: &WalkEntry, cause: &io::Error) -> Problem {
    let is_leaf = found.status.file_type != FileType::Directory;
    Problem { is_leaf, ..unreadable(&found.on_disk, found.is_source, cause) }
}

/// The extended attributes of `target`. If they cannot be read, it reports that and gives none.
pub(super) fn xattrs(target: &XattrTarget<'_>, on_disk: &Path, to: &mut Reporter) -> Vec<Xattr> {
    target.read().unwrap_or_else(|cause| {
        // The file is gone, or there is no /proc through which to reach a link or a device.
        if cause.kind() != io::ErrorKind::NotFound {
            let reason = format!("saved without its extended attributes: {cause}");
            to.problem(on_disk, ProblemKind::Metadata, reason);
        }
        Vec::new()
    })
}

/// The flags of the open `file`. If they cannot be read, it reports that and gives none.
pub(super) fn flags(file: impl AsFd, found: &WalkEntry, to: &mut Reporter) -> u32 {
    found.flags(file).unwrap_or_else(|cause| {
        let reason = format!("saved without its chattr flags: {cause}");
        to.problem(&found.on_disk, ProblemKind::Metadata, reason);
        0
    })
}
