//! The folders and files of a simulated disk, and what of them a power cut would leave.
//!
//! It promises only what POSIX does: a sync saves the bytes of one file, or the names in one
//! folder. Anything else may be kept or lost, each thing by itself.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    ops::Range,
    path::{Path, PathBuf},
};

use rand::Rng;
use sealstore_containers::environment::disk::{Entry, Space};

use super::file::File;

const BLOCK_BYTES: u64 = 4096;
const DISK_BYTES: u64 = 1 << 40;
const DISK_INODES: u64 = 1 << 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Node {
    File(u64),
    Folder,
}

#[derive(Clone, Default)]
struct Folder {
    visible: BTreeMap<String, Node>,
    durable: BTreeMap<String, Node>,
    /// The changes since the last sync, in order.
    dirty: Vec<(String, Option<Node>)>,
    failed_syncs: u64,
}

/// An amount of a disk's room.
#[derive(Clone, Copy, Default)]
struct Room {
    bytes: u64,
    inodes: u64,
}

/// How a file goes bad.
#[derive(Clone, Debug)]
pub(crate) enum Harm {
    Rot(Range<usize>),
    Unreadable(Range<usize>),
    Loss,
}

#[derive(Clone)]
pub(crate) struct Image {
    /// By absolute path.
    folders: BTreeMap<String, Folder>,
    files: BTreeMap<u64, File>,
    numbers: u64,
    used: Room,
    /// What other programs take.
    foreign: Room,
}

impl Default for Image {
    fn default() -> Self {
        let names = BTreeMap::from([("tmp".into(), Node::Folder)]);
        let root = Folder { visible: names.clone(), durable: names, ..Folder::default() };
        let folders = [("/".into(), root), ("/tmp".into(), Folder::default())].into();
        let room = Room::default();
        Self { folders, files: BTreeMap::new(), numbers: 0, used: room, foreign: room }
    }
}

impl Image {
    /// What is left after a power cut, in which each unsynced name and sector has the given chance.
    pub(super) fn after_power_cut(&self, rng: &mut impl Rng, chance: f64) -> Self {
        let mut left = Self { numbers: self.numbers, foreign: self.foreign, ..Self::default() };
        let (mut paths, removed) = (vec![PathBuf::from("/")], Folder::default());
        while let Some(path) = paths.pop() {
            let folder = self.folders.get(text(&path)).unwrap_or(&removed);
            let mut names = folder.durable.clone();
            for (name, node) in folder.dirty.iter().filter(|_| rng.random_bool(chance)) {
                assign(&mut names, name, *node);
            }
            for (name, node) in &mut names {
                left.used.inodes += 1;
                let Node::File(number) = node else {
                    paths.push(path.join(name));
                    left.used.bytes += BLOCK_BYTES;
                    continue;
                };
                let mut file = self.files[number].after_power_cut(rng, chance);
                file.has_name = true;
                left.used.bytes += blocks(file.len());
                // Half a rename leaves one file under two names.
                *number = left.new_number();
                left.files.insert(*number, file);
            }
            let folder = Folder { visible: names.clone(), durable: names, ..Folder::default() };
            left.folders.insert(text(&path).into(), folder);
        }
        left
    }

    pub(crate) fn space(&self) -> Space {
        let free = DISK_BYTES.saturating_sub(self.used.bytes + self.foreign.bytes);
        Space { free, size: DISK_BYTES }
    }

    pub(crate) fn inodes(&self) -> Space {
        let free = DISK_INODES.saturating_sub(self.used.inodes + self.foreign.inodes);
        Space { free, size: DISK_INODES }
    }

    /// Has another program take or give up room, until so much is free.
    pub(crate) fn leave_free(&mut self, bytes: u64, inodes: u64) {
        self.foreign = Room {
            bytes: (DISK_BYTES - self.used.bytes).saturating_sub(bytes),
            inodes: (DISK_INODES - self.used.inodes).saturating_sub(inodes),
        };
    }

    /// The paths of all files under a folder, at any depth.
    pub(crate) fn files_under(&self, top: &Path) -> Vec<PathBuf> {
        let below = |entry: Entry| match entry.is_file {
            true => vec![top.join(entry.name)],
            false => self.files_under(&top.join(entry.name)),
        };
        self.list(top).into_iter().flat_map(below).collect()
    }

    /// Whether any power cut would leave this file as it is.
    pub(crate) fn is_durable(&self, path: &Path) -> bool {
        let (folder, name) = split(path);
        let saved = self.folders.get(folder).and_then(|folder| folder.durable.get(name));
        self.file_at(path).is_ok_and(|number| {
            saved == Some(&Node::File(number)) && self.files[&number].is_synced()
        })
    }

    pub(crate) fn length(&self, path: &Path) -> io::Result<usize> {
        Ok(self.file(self.file_at(path)?).len())
    }

    /// Damages a file for good, whether or not the power then fails.
    pub(crate) fn harm(&mut self, path: &Path, harm: Harm) -> io::Result<()> {
        let number = self.file_at(path)?;
        match harm {
            Harm::Rot(range) => self.file_mut(number).rot(range),
            Harm::Unreadable(range) => self.file_mut(number).make_unreadable(range),
            Harm::Loss => {
                self.remove_file(path)?;
                let (folder, name) = split(path);
                let Folder { durable, dirty, .. } = self.folder(folder)?;
                dirty.retain(|(changed, _)| changed != name);
                durable.remove(name);
            }
        }
        Ok(())
    }

    pub(super) fn list(&self, folder: &Path) -> Vec<Entry> {
        let names = self.folders.get(text(folder)).into_iter().flat_map(|it| &it.visible);
        let entry = |(name, node): (&String, &Node)| Entry {
            name: name.clone(),
            is_file: *node != Node::Folder,
        };
        names.map(entry).collect()
    }

    pub(super) fn node(&self, path: &Path) -> io::Result<Node> {
        let found = match split(path) {
            ("/", "") => Some(&Node::Folder),
            (folder, name) => self.folders.get(folder).and_then(|it| it.visible.get(name)),
        };
        found.copied().ok_or(ErrorKind::NotFound.into())
    }

    pub(super) fn file_at(&self, path: &Path) -> io::Result<u64> {
        match self.node(path)? {
            Node::File(number) => Ok(number),
            Node::Folder => Err(ErrorKind::IsADirectory.into()),
        }
    }

    pub(super) fn file(&self, number: u64) -> &File {
        &self.files[&number]
    }

    pub(super) fn file_mut(&mut self, number: u64) -> &mut File {
        self.files.entry(number).or_default()
    }

    pub(super) fn new_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub(super) fn create_folder(&mut self, path: &Path) -> io::Result<()> {
        self.add(path, Node::Folder, BLOCK_BYTES)?;
        self.folders.insert(text(path).into(), Folder::default());
        Ok(())
    }

    pub(super) fn remove_folder(&mut self, path: &Path) -> io::Result<()> {
        if !self.folder(text(path))?.visible.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.folders.remove(text(path));
        self.take_away(path, BLOCK_BYTES)
    }

    pub(super) fn create_file(&mut self, path: &Path) -> io::Result<u64> {
        let number = self.new_number();
        self.add(path, Node::File(number), 0)?;
        self.file_mut(number).has_name = true;
        Ok(number)
    }

    pub(super) fn remove_file(&mut self, path: &Path) -> io::Result<()> {
        let number = self.file_at(path)?;
        self.file_mut(number).has_name = false;
        self.take_away(path, blocks(self.file(number).len()))
    }

    /// Writes as much as there is room for, and fails if that is not all.
    pub(super) fn write(&mut self, number: u64, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let before = blocks(self.file(number).len());
        let end = before + self.space().free / BLOCK_BYTES * BLOCK_BYTES;
        let fitting = &bytes[..bytes.len().min((end as usize).saturating_sub(offset))];
        let file = self.file_mut(number);
        if !fitting.is_empty() {
            file.write(offset, fitting);
        }
        let growth = if file.has_name { blocks(file.len()) - before } else { 0 };
        self.used.bytes += growth;
        if fitting.len() == bytes.len() { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    pub(super) fn truncate(&mut self, number: u64) {
        let file = self.file_mut(number);
        let freed = if file.has_name { blocks(file.len()) } else { 0 };
        file.truncate();
        self.used.bytes -= freed;
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let (number, replaced) = (self.file_at(from)?, self.file_at(to));
        self.name(to, Some(Node::File(number)))?;
        if let Ok(replaced) = replaced {
            self.file_mut(replaced).has_name = false;
            self.used.bytes -= blocks(self.file(replaced).len());
            self.used.inodes -= 1;
        }
        self.name(from, None)
    }

    pub(super) fn failed_syncs(&mut self, folder: &Path) -> io::Result<u64> {
        Ok(self.folder(text(folder))?.failed_syncs)
    }

    pub(super) fn sync_folder(&mut self, path: &Path) -> io::Result<()> {
        let Folder { durable, dirty, .. } = self.folder(text(path))?;
        dirty.drain(..).for_each(|(name, node)| assign(durable, &name, node));
        Ok(())
    }

    /// What a failed sync does: the changes stay visible, and no later sync saves them.
    pub(super) fn drop_unsynced_names(&mut self, path: &Path) {
        if let Ok(folder) = self.folder(text(path)) {
            folder.dirty.clear();
            folder.failed_syncs += 1;
        }
    }

    fn add(&mut self, path: &Path, node: Node, bytes: u64) -> io::Result<()> {
        self.folder(split(path).0)?;
        if self.node(path).is_ok() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        if self.space().free < bytes || self.inodes().free == 0 {
            return Err(ErrorKind::StorageFull.into());
        }
        self.used = Room { bytes: self.used.bytes + bytes, inodes: self.used.inodes + 1 };
        self.name(path, Some(node))
    }

    fn take_away(&mut self, path: &Path, bytes: u64) -> io::Result<()> {
        self.used = Room { bytes: self.used.bytes - bytes, inodes: self.used.inodes - 1 };
        self.name(path, None)
    }

    fn folder(&mut self, path: &str) -> io::Result<&mut Folder> {
        self.folders.get_mut(path).ok_or(ErrorKind::NotFound.into())
    }

    fn name(&mut self, path: &Path, node: Option<Node>) -> io::Result<()> {
        let (folder, name) = split(path);
        let folder = self.folder(folder)?;
        assign(&mut folder.visible, name, node);
        folder.dirty.push((name.into(), node));
        Ok(())
    }
}

/// Comparing paths by their components would be much of a run's time.
fn text(path: &Path) -> &str {
    path.to_str().unwrap_or_default()
}

/// The folder and the name.
fn split(path: &Path) -> (&str, &str) {
    match text(path).rsplit_once('/').unwrap_or_default() {
        ("", name) => ("/", name),
        parts => parts,
    }
}

fn assign(names: &mut BTreeMap<String, Node>, name: &str, node: Option<Node>) {
    match node {
        Some(node) => names.insert(name.into(), node),
        None => names.remove(name),
    };
}

fn blocks(length: usize) -> u64 {
    (length as u64).next_multiple_of(BLOCK_BYTES)
}
