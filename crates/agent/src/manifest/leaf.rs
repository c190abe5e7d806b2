//! Leaves: entries in three columns, so that new times leave the other two unchanged.

use std::sync::Arc;

use super::encoding::{Decoder, Encode, require};
use super::{MAX_HOLES, MAX_NODE_ITEMS, MAX_OWNER_NAME_BYTES, MAX_XATTR_BYTES};
use crate::entry::{HardLink, NANOS_PER_SECOND};
use crate::{Device, Entry, Error, Kind, Result, Timestamp, TreePath, Xattr};

const KIND_BITS: u64 = 0b111;
const NEW_MODE: u64 = 1 << 3;
const NEW_OWNER: u64 = 1 << 4;
const XATTRS: u64 = 1 << 5;
const LINKED: u64 = 1 << 6;
const HOLES: u64 = 1 << 7;
const MOVED: u64 = 1 << 8;
const IMPLIED: u64 = 1 << 9;
const NEW_NAMES: u64 = 1 << 10;
const INODE_FLAGS: u64 = 1 << 11;
const VIA_LINK: u64 = 1 << 12;
const INVENTED: u64 = 1 << 13;
const KNOWN_BITS: u64 = (1 << 14) - 1;

/// What the next entry of a leaf is coded against.
#[derive(Default)]
struct Previous {
    path: TreePath,
    mode: u32,
    owner: (u32, u32),
    user: Option<Arc<str>>,
    group: Option<Arc<str>>,
    mtime: Timestamp,
    /// Where the next file's content is expected.
    cursor: u64,
}

impl Previous {
    fn advance(&mut self, entry: &Entry) {
        self.path.clone_from(&entry.path);
        self.mode = entry.mode;
        self.owner = (entry.uid, entry.gid);
        self.user.clone_from(&entry.user);
        self.group.clone_from(&entry.group);
        self.mtime = entry.mtime;
        if entry.size > 0 && entry.hard_link_to().is_none() {
            self.cursor = entry.stored().end;
        }
    }
}

#[derive(Default)]
pub(super) struct LeafWriter {
    paths: Vec<u8>,
    attributes: Vec<u8>,
    times: Vec<u8>,
    previous: Previous,
}

impl LeafWriter {
    pub(super) fn len(&self) -> usize {
        self.paths.len() + self.attributes.len() + self.times.len()
    }

    pub(super) fn cursor(&self) -> u64 {
        self.previous.cursor
    }

    pub(super) fn push(&mut self, entry: &Entry) {
        self.paths.path(&self.previous.path, &entry.path);
        put_attributes(&mut self.attributes, &self.previous, entry);
        self.times.step(self.previous.mtime.seconds as u64, entry.mtime.seconds as u64);
        self.times.step(self.previous.mtime.nanos.into(), entry.mtime.nanos.into());
        self.previous.advance(entry);
    }

    /// Returns the node and starts the next.
    pub(super) fn finish(&mut self) -> Vec<u8> {
        let mut node = vec![0];
        for column in [&mut self.paths, &mut self.attributes, &mut self.times] {
            node.bytes(column);
            column.clear();
        }
        self.previous = Previous { cursor: self.previous.cursor, ..Previous::default() };
        node
    }
}

fn put_attributes(out: &mut Vec<u8>, previous: &Previous, entry: &Entry) {
    let content = &entry.content;
    let kind = match entry.kind {
        Kind::File => 0,
        Kind::Directory => 1,
        Kind::Symlink(_) => 2,
        Kind::Fifo => 3,
        Kind::CharDevice(_) => 4,
        Kind::BlockDevice(_) => 5,
    };
    let flags = [
        (NEW_MODE, entry.mode != previous.mode),
        (NEW_OWNER, (entry.uid, entry.gid) != previous.owner),
        (XATTRS, !entry.xattrs.is_empty()),
        (LINKED, entry.link.is_some()),
        (HOLES, !content.holes.is_empty()),
        (MOVED, entry.size > 0 && content.offset != previous.cursor),
        (IMPLIED, entry.implied),
        (NEW_NAMES, (&entry.user, &entry.group) != (&previous.user, &previous.group)),
        (INVENTED, entry.invented),
        (VIA_LINK, entry.via_link),
        (INODE_FLAGS, entry.flags != 0),
    ];
    let flags = flags.iter().filter(|(_, set)| *set).fold(kind, |all, (flag, _)| all | flag);
    out.number(flags);
    if flags & NEW_MODE != 0 {
        out.number(entry.mode.into());
    }
    if flags & NEW_OWNER != 0 {
        out.number(entry.uid.into());
        out.number(entry.gid.into());
    }
    if flags & NEW_NAMES != 0 {
        for name in [&entry.user, &entry.group] {
            let name = name.as_deref().filter(|name| name.len() <= MAX_OWNER_NAME_BYTES);
            out.bytes(name.unwrap_or_default().as_bytes());
        }
    }
    if flags & INODE_FLAGS != 0 {
        out.number(entry.flags.into());
    }
    if flags & XATTRS != 0 {
        out.number(entry.xattrs.len() as u64);
        for xattr in &entry.xattrs {
            out.bytes(&xattr.name);
            out.bytes(&xattr.value);
        }
    }
    if let Some(link) = &entry.link {
        out.number(link.names.into());
        out.path(&entry.path, &link.first);
    }
    match &entry.kind {
        Kind::File => out.number(entry.size),
        Kind::Symlink(target) => out.bytes(target),
        Kind::CharDevice(device) | Kind::BlockDevice(device) => {
            out.number(device.major.into());
            out.number(device.minor.into());
        }
        Kind::Directory | Kind::Fifo => {}
    }
    if entry.size > 0 {
        out.extend_from_slice(&content.digest);
    }
    if flags & MOVED != 0 {
        out.step(previous.cursor, content.offset);
    }
    if flags & HOLES != 0 {
        out.number(content.holes.len() as u64);
        let mut position = 0;
        for hole in &content.holes {
            out.number(hole.start - position);
            out.number(hole.end - hole.start);
            position = hole.end;
        }
    }
}

/// Decodes a leaf whose content starts at `cursor`, in a snapshot with `content_len` bytes of it.
pub(super) fn decode(mut node: Decoder<'_>, cursor: u64, content_len: u64) -> Result<Vec<Entry>> {
    let mut column = || node.bytes().map(Decoder::new);
    let (mut paths, mut attributes, mut times) = (column()?, column()?, column()?);
    let mut previous = Previous { cursor, ..Previous::default() };
    let mut entries = Vec::new();
    while !paths.is_empty() {
        let path = paths.path(&previous.path)?;
        require(entries.len() < MAX_NODE_ITEMS && (entries.is_empty() || path > previous.path))?;
        let mut entry = take_attributes(&mut attributes, &previous, path)?;
        entry.mtime.seconds = times.step(previous.mtime.seconds as u64)? as i64;
        let nanos = times.step(previous.mtime.nanos.into())?;
        require(nanos < NANOS_PER_SECOND.into() && entry.stored().end <= content_len)?;
        entry.mtime.nanos = nanos as u32;
        previous.advance(&entry);
        entries.push(entry);
    }
    require(attributes.is_empty() && times.is_empty() && node.is_empty())?;
    Ok(entries)
}

fn take_attributes(from: &mut Decoder<'_>, previous: &Previous, path: TreePath) -> Result<Entry> {
    let flags: u64 = from.number()?;
    require(flags & !KNOWN_BITS == 0)?;
    let mode = if flags & NEW_MODE != 0 { from.number()? } else { previous.mode };
    let mut entry = Entry::new(path, Kind::File, mode);
    entry.implied = flags & IMPLIED != 0;
    entry.invented = flags & INVENTED != 0;
    entry.via_link = flags & VIA_LINK != 0;
    (entry.uid, entry.gid) =
        if flags & NEW_OWNER != 0 { (from.number()?, from.number()?) } else { previous.owner };
    (entry.user, entry.group) = match flags & NEW_NAMES {
        0 => (previous.user.clone(), previous.group.clone()),
        _ => (take_name(from)?, take_name(from)?),
    };
    if flags & INODE_FLAGS != 0 {
        entry.flags = from.number()?;
    }
    if flags & XATTRS != 0 {
        let count: usize = from.number()?;
        require(count <= MAX_XATTR_BYTES / 64)?;
        for _ in 0..count {
            entry.xattrs.push(Xattr { name: from.bytes()?.into(), value: from.bytes()?.into() });
        }
    }
    if flags & LINKED != 0 {
        entry.link = Some(HardLink { names: from.number()?, first: from.path(&entry.path)? });
    }
    match flags & KIND_BITS {
        0 => entry.size = from.number::<i64>()? as u64,
        1 => entry.kind = Kind::Directory,
        2 => entry.kind = Kind::Symlink(from.bytes()?.into()),
        3 => entry.kind = Kind::Fifo,
        4 => entry.kind = Kind::CharDevice(take_device(from)?),
        5 => entry.kind = Kind::BlockDevice(take_device(from)?),
        _ => return Err(Error::Malformed),
    }
    require(if entry.is_directory() { entry.link.is_none() } else { !entry.path.is_root() })?;
    if entry.size > 0 {
        entry.content.digest = from.array()?;
        entry.content.offset = previous.cursor;
    }
    if flags & MOVED != 0 {
        entry.content.offset = from.step(previous.cursor)?;
    }
    if flags & HOLES != 0 {
        let count: usize = from.number()?;
        require(count <= MAX_HOLES)?;
        let mut position = 0u64;
        for _ in 0..count {
            let start = position.saturating_add(from.number()?);
            position = start.saturating_add(from.number()?);
            require(position <= entry.size)?;
            entry.content.holes.push(start..position);
        }
    }
    Ok(entry)
}

fn take_name(from: &mut Decoder<'_>) -> Result<Option<Arc<str>>> {
    let name = str::from_utf8(from.bytes()?).map_err(|_| Error::Malformed)?;
    require(name.len() <= MAX_OWNER_NAME_BYTES)?;
    Ok((!name.is_empty()).then(|| name.into()))
}

fn take_device(from: &mut Decoder<'_>) -> Result<Device> {
    Ok(Device { major: from.number()?, minor: from.number()? })
}
