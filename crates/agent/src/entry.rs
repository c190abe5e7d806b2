//! What a snapshot records about one file.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{TreePath, chattr};

pub(crate) const NANOS_PER_SECOND: u32 = 1_000_000_000;

/// A digest of a file's content, by which two files can be compared without reading either.
pub(crate) type ContentDigest = [u8; 16];

/// A file, directory, link or device in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Where it is.
    pub path: TreePath,
    /// What it is.
    pub kind: Kind,
    /// The permissions with the setuid, setgid and sticky bits.
    pub mode: u32,
    /// The owner's number.
    pub uid: u32,
    /// The group's number.
    pub gid: u32,
    /// The owner's name, if the machine that was backed up had one for the number.
    pub user: Option<Arc<str>>,
    /// The group's name, likewise.
    pub group: Option<Arc<str>>,
    /// The flags that `chattr` sets, as the bits of `FS_IOC_GETFLAGS`.
    pub flags: u32,
    /// When it was last modified.
    pub mtime: Timestamp,
    /// A regular file's length, holes included; 0 for anything else.
    pub size: u64,
    /// Extended attributes, ACLs among them, sorted by name.
    pub xattrs: Vec<Xattr>,
    pub(crate) link: Option<HardLink>,
    /// A directory that is recorded only because it leads to a source.
    pub(crate) implied: bool,
    /// A directory that the backup reached through a symbolic link of this name.
    pub(crate) via_link: bool,
    /// A source directory whose mode, owner and time an import did not know.
    pub(crate) invented: bool,
    pub(crate) content: ContentLocation,
}

/// The type of an entry.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link, with its target.
    Symlink(Vec<u8>),
    /// A named pipe.
    Fifo,
    /// A character device.
    CharDevice(Device),
    /// A block device's node, without its content.
    BlockDevice(Device),
}

/// A device number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Device {
    /// Names the driver.
    pub major: u32,
    /// Names one of the driver's devices.
    pub minor: u32,
}

/// An extended attribute.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Xattr {
    /// The name, with its namespace.
    pub name: Vec<u8>,
    /// The value.
    pub value: Vec<u8>,
}

/// Any time that a Linux file system can hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp {
    /// Whole seconds since 1970, rounded down.
    pub seconds: i64,
    /// Nanoseconds after that second.
    pub nanos: u32,
}

/// Marks one of the names of an inode that has several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HardLink {
    /// The inode's first name in the snapshot.
    pub first: TreePath,
    pub names: u32,
}

/// Where a regular file's bytes are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ContentLocation {
    /// Where they start in the snapshot. Holes take no room there.
    pub offset: u64,
    /// The holes, in ascending order and within the file's size.
    pub holes: Vec<Range<u64>>,
    pub digest: ContentDigest,
}

impl Entry {
    pub(crate) fn new(path: TreePath, kind: Kind, mode: u32) -> Self {
        Self {
            path,
            kind,
            mode: mode & 0o7777,
            uid: 0,
            gid: 0,
            user: None,
            group: None,
            flags: 0,
            mtime: Timestamp::default(),
            size: 0,
            xattrs: Vec::new(),
            link: None,
            implied: false,
            via_link: false,
            invented: false,
            content: ContentLocation::default(),
        }
    }

    /// The earlier entry that this one is a hard link to, if any.
    pub fn hard_link_to(&self) -> Option<&TreePath> {
        self.link.as_ref().map(|link| &link.first).filter(|first| **first != self.path)
    }

    /// The [`flags`](Self::flags) as the letters that `chattr` takes, such as `ia`.
    pub fn flag_letters(&self) -> String {
        chattr::letters(self.flags)
    }

    pub(crate) fn is_directory(&self) -> bool {
        self.kind == Kind::Directory
    }

    /// Roughly the memory that the entry takes.
    pub(crate) fn memory_bytes(&self) -> usize {
        let xattrs = self.xattrs.iter().map(|xattr| 64 + xattr.name.len() + xattr.value.len());
        let target = if let Kind::Symlink(target) = &self.kind { target.len() } else { 0 };
        let first = self.link.as_ref().map_or(0, |link| link.first.as_bytes().len());
        let paths = self.path.as_bytes().len() + target + first;
        let names: usize = self.user.iter().chain(&self.group).map(|name| name.len()).sum();
        size_of::<Self>() + paths + names + 16 * self.content.holes.len() + xattrs.sum::<usize>()
    }

    /// The parts of the file that are not holes.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        extents(&self.content.holes, self.size)
    }

    pub(crate) fn stored_len(&self) -> u64 {
        self.extents().map(|extent| extent.end - extent.start).sum()
    }

    /// The range of the snapshot that holds the extents, joined.
    pub(crate) fn stored(&self) -> Range<u64> {
        self.content.offset..self.content.offset.saturating_add(self.stored_len())
    }

    /// The ranges of the file that these ranges of the snapshot hold. Both are in order.
    pub(crate) fn ranges_stored_in(&self, stored: &[Range<u64>]) -> Vec<Range<u64>> {
        let (mut ranges, mut offset) = (Vec::<Range<u64>>::new(), self.content.offset);
        for extent in self.extents() {
            let end = offset + (extent.end - extent.start);
            let later = &stored[stored.partition_point(|range| range.end <= offset)..];
            for range in later.iter().take_while(|range| range.start < end) {
                let in_file = |at: u64| extent.start + (at.clamp(offset, end) - offset);
                let range = in_file(range.start)..in_file(range.end);
                match ranges.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => ranges.extend(Some(range).filter(|range| !range.is_empty())),
                }
            }
            offset = end;
        }
        ranges
    }
}

/// The parts of the first `size` bytes that are not in `holes`.
pub(crate) fn extents(holes: &[Range<u64>], size: u64) -> impl Iterator<Item = Range<u64>> + '_ {
    let starts = std::iter::once(0).chain(holes.iter().map(|hole| hole.end));
    let ends = holes.iter().map(|hole| hole.start).chain(std::iter::once(size));
    starts.zip(ends).map(|(start, end)| start..end).filter(|extent| !extent.is_empty())
}

impl Timestamp {
    /// The same time, unless [`SystemTime`] cannot hold it.
    pub fn to_system_time(self) -> Option<SystemTime> {
        let whole = Duration::from_secs(self.seconds.unsigned_abs());
        let second = match self.seconds {
            0.. => UNIX_EPOCH.checked_add(whole),
            _ => UNIX_EPOCH.checked_sub(whole),
        };
        second?.checked_add(Duration::from_nanos(self.nanos.into()))
    }

    pub(crate) fn as_nanos(self) -> i128 {
        i128::from(self.seconds) * i128::from(NANOS_PER_SECOND) + i128::from(self.nanos)
    }

    pub(crate) fn from_nanos(nanos: i128) -> Option<Self> {
        let second = i128::from(NANOS_PER_SECOND);
        let seconds = nanos.div_euclid(second).try_into().ok()?;
        Some(Self { seconds, nanos: nanos.rem_euclid(second) as u32 })
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let nanos = match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self::from_nanos(nanos).unwrap_or_default()
    }
}
