//! What is on a simulated disk, and what of that a power cut would leave.
//!
//! It promises only what POSIX does: a sync saves the bytes of one file, or the names in one
//! folder. Anything else may be kept or lost, each thing by itself.

use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use rand::Rng;
use sealstore_containers::environment::disk::{Entry, Space};

const SECTOR_BYTES: usize = 512;
const BLOCK_BYTES: u64 = 4096;

/// Cheap to clone.
#[derive(Clone)]
pub struct Image {
    /// By path from the root.
    folders: BTreeMap<PathBuf, Arc<Folder>>,
    files: BTreeMap<u64, File>,
    numbers: u64,
    size: u64,
    /// The blocks of the files and folders that have names.
    used: u64,
    /// What other programs take.
    foreign: u64,
}

#[derive(Clone, Copy)]
enum Node {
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

/// Files only grow, so the bytes past those that are durable are the dirty ones.
#[derive(Clone, Default)]
struct File {
    visible: Arc<Vec<u8>>,
    durable: Arc<Vec<u8>>,
}

impl Default for Image {
    fn default() -> Self {
        Self::of_size(1 << 40)
    }
}

impl Image {
    /// An empty disk.
    pub fn of_size(size: u64) -> Self {
        let folders = [(PathBuf::new(), Arc::default())].into();
        Self { folders, files: BTreeMap::new(), numbers: 0, size, used: 0, foreign: 0 }
    }

    /// What is left after a power cut, in which each unsynced name and sector has the given chance.
    pub fn after_power_cut(&self, rng: &mut impl Rng, chance: f64) -> Self {
        let mut left =
            Self { numbers: self.numbers, foreign: self.foreign, ..Self::of_size(self.size) };
        let mut paths = vec![PathBuf::new()];
        while let Some(path) = paths.pop() {
            let folder = self.folders.get(&path).cloned().unwrap_or_default();
            let mut names = folder.durable.clone();
            for (name, node) in folder.dirty.iter().filter(|_| rng.random_bool(chance)) {
                assign(&mut names, name, *node);
            }
            for (name, node) in &mut names {
                match node {
                    Node::Folder => {
                        paths.push(path.join(name));
                        left.used += BLOCK_BYTES;
                    }
                    Node::File(number) => {
                        let bytes = self.files[number].torn(rng, chance);
                        left.used += blocks(bytes.len());
                        // Half a rename leaves one file under two names.
                        *number = left.new_number();
                        left.files.insert(*number, File { visible: bytes.clone(), durable: bytes });
                    }
                }
            }
            let folder = Folder { visible: names.clone(), durable: names, ..Folder::default() };
            left.folders.insert(path, Arc::new(folder));
        }
        left
    }

    pub fn space(&self) -> Space {
        Space { free: self.size.saturating_sub(self.used + self.foreign), size: self.size }
    }

    /// The bytes that the store takes.
    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn list(&self, folder: &Path) -> Vec<Entry> {
        let names = self.folders.get(folder).into_iter().flat_map(|folder| &folder.visible);
        let entry = |(name, node): (&String, &Node)| Entry {
            name: name.clone(),
            is_file: matches!(node, Node::File(_)),
        };
        names.map(entry).collect()
    }

    pub(super) fn leave_free(&mut self, bytes: u64) {
        self.foreign = self.size.saturating_sub(self.used).saturating_sub(bytes);
    }

    pub(super) fn new_number(&mut self) -> u64 {
        self.numbers += 1;
        self.numbers
    }

    pub(super) fn content(&self, path: &Path) -> io::Result<&[u8]> {
        Ok(&self.files[&self.file_at(path)?].visible)
    }

    pub(super) fn failed_syncs(&self, folder: &Path) -> io::Result<u64> {
        Ok(self.folders.get(folder).ok_or(ErrorKind::NotFound)?.failed_syncs)
    }

    pub(super) fn create_folder(&mut self, path: &Path) -> io::Result<()> {
        if self.node(path).is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        if self.space().free < BLOCK_BYTES {
            return Err(ErrorKind::StorageFull.into());
        }
        self.name(path, Some(Node::Folder))?;
        self.used += BLOCK_BYTES;
        self.folders.insert(path.into(), Arc::default());
        Ok(())
    }

    pub(super) fn remove_folder(&mut self, path: &Path) -> io::Result<()> {
        if !self.folders.get(path).ok_or(ErrorKind::NotFound)?.visible.is_empty() {
            return Err(ErrorKind::DirectoryNotEmpty.into());
        }
        self.folders.remove(path);
        self.used -= BLOCK_BYTES;
        self.name(path, None)
    }

    pub(super) fn create_file(&mut self, path: &Path) -> io::Result<()> {
        let number = self.new_number();
        self.files.insert(number, File::default());
        self.name(path, Some(Node::File(number)))
    }

    /// Writes as much as there is room for.
    pub(super) fn append(&mut self, path: &Path, bytes: &[u8]) -> io::Result<usize> {
        let (free, length) = (self.space().free, self.content(path)?.len());
        let room = free / BLOCK_BYTES * BLOCK_BYTES + blocks(length) - length as u64;
        let written = bytes.len().min(room as usize);
        if written == 0 && !bytes.is_empty() {
            return Err(ErrorKind::StorageFull.into());
        }
        self.used += blocks(length + written) - blocks(length);
        Arc::make_mut(&mut self.file(path)?.visible).extend(&bytes[..written]);
        Ok(written)
    }

    pub(super) fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let (number, replaced) = (self.file_at(from)?, self.content(to).map_or(0, <[u8]>::len));
        self.name(to, Some(Node::File(number)))?;
        self.used -= blocks(replaced);
        self.name(from, None)
    }

    /// Each name counts as if it had blocks of its own, until it is removed.
    pub(super) fn link(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let number = self.file_at(from)?;
        if self.node(to).is_some() {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.name(to, Some(Node::File(number)))?;
        self.used += blocks(self.content(to)?.len());
        Ok(())
    }

    pub(super) fn remove_file(&mut self, path: &Path) -> io::Result<()> {
        self.used -= blocks(self.content(path)?.len());
        self.name(path, None)
    }

    pub(super) fn sync_file(&mut self, path: &Path) -> io::Result<()> {
        let File { visible, durable } = self.file(path)?;
        match durable.len() {
            0 => *durable = visible.clone(),
            saved => Arc::make_mut(durable).extend(&visible[saved..]),
        }
        Ok(())
    }

    pub(super) fn drop_dirty_bytes(&mut self, path: &Path) {
        let File { visible, durable } = self.file(path).unwrap();
        Arc::make_mut(durable).resize(visible.len(), 0);
    }

    pub(super) fn sync_folder(&mut self, path: &Path) -> io::Result<()> {
        let Folder { durable, dirty, .. } = self.folder(path)?;
        dirty.drain(..).for_each(|(name, node)| assign(durable, &name, node));
        Ok(())
    }

    pub(super) fn drop_dirty_names(&mut self, path: &Path) {
        if let Ok(folder) = self.folder(path) {
            folder.dirty.clear();
            folder.failed_syncs += 1;
        }
    }

    fn node(&self, path: &Path) -> Option<Node> {
        self.folders.get(path.parent()?)?.visible.get(path.file_name()?.to_str()?).copied()
    }

    fn file_at(&self, path: &Path) -> io::Result<u64> {
        match self.node(path) {
            Some(Node::File(number)) => Ok(number),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn file(&mut self, path: &Path) -> io::Result<&mut File> {
        let number = self.file_at(path)?;
        Ok(self.files.get_mut(&number).unwrap())
    }

    fn folder(&mut self, path: &Path) -> io::Result<&mut Folder> {
        Ok(Arc::make_mut(self.folders.get_mut(path).ok_or(ErrorKind::NotFound)?))
    }

    fn name(&mut self, path: &Path, node: Option<Node>) -> io::Result<()> {
        let name = path.file_name().unwrap().to_str().unwrap();
        let folder = self.folder(path.parent().unwrap())?;
        assign(&mut folder.visible, name, node);
        folder.dirty.push((name.into(), node));
        Ok(())
    }
}

impl File {
    /// Its length may have been saved and its sectors not, or the reverse.
    fn torn(&self, rng: &mut impl Rng, chance: f64) -> Arc<Vec<u8>> {
        let mut bytes = self.durable.clone();
        let dirty = self.visible[bytes.len()..].chunks(SECTOR_BYTES);
        let length = dirty.len();
        let kept = if rng.random_bool(chance) { length } else { rng.random_range(0..=length) };
        for sector in dirty.take(kept) {
            let is_saved = rng.random_bool(chance);
            Arc::make_mut(&mut bytes)
                .extend(sector.iter().map(|&it| if is_saved { it } else { 0 }));
        }
        bytes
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
