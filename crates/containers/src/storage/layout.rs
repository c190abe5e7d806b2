//! Maps object names to paths, and back.

use std::{
    cmp::Reverse,
    io,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};

use crate::{
    ObjectId, ObjectKind,
    environment::disk::{Disk, Entry},
};

/// The folder of a store that holds its caches.
pub(crate) const INDEX_FOLDER: &str = "index";
pub(crate) const SUSPECTS_FOLDER: &str = "suspects";

/// The folders of a store that hold objects.
pub(crate) const KIND_FOLDERS: [&str; 8] =
    ["keys", "log", "checkpoints", "containers", "stripes", "spares", "replica", SUSPECTS_FOLDER];

/// Where the objects of one kind go.
pub(super) struct Layout {
    pub(super) folder: &'static str,
    prefix: &'static str,
    digits: usize,
    /// Ids that differ only in this many low bits share a subfolder. Subfolders therefore sort as
    /// their ids do, and the greatest ids are found without listing the others.
    shard_bits: Option<u32>,
    /// The length of a subfolder's name, if all have the same.
    shard_digits: Option<usize>,
}

impl Layout {
    pub(super) fn of(kind: ObjectKind) -> Self {
        let [keys, log, checkpoints, containers, stripes, spares, replica, suspects] = KIND_FOLDERS;
        let (folder, prefix, digits, shard_bits) = match kind {
            ObjectKind::KeyHeader => (keys, "header-", 8, None),
            ObjectKind::SealedKeys => (keys, "sealed-", 32, None),
            ObjectKind::LogEntry => (log, "", 8, Some(12)),
            ObjectKind::Checkpoint => (checkpoints, "", 8, None),
            ObjectKind::Container => (containers, "", 32, Some(124)),
            ObjectKind::Stripe => (stripes, "", 32, Some(124)),
            ObjectKind::Replica => (replica, "", 8, None),
            ObjectKind::SpareKeyHeader => (spares, "header-", 8, None),
            ObjectKind::SpareSealedKeys => (spares, "sealed-", 32, None),
            ObjectKind::SpareLogEntry => (spares, "", 8, Some(12)),
            ObjectKind::Suspect => (suspects, "", 32, None),
            ObjectKind::Lease => ("claims", "", 8, None),
            ObjectKind::CopyNote => ("copies", "", 32, None),
            ObjectKind::CatalogCopy => ("catalog", "", 32, None),
        };
        let shard_digits = (shard_bits == Some(124)).then_some(1);
        Self { folder, prefix, digits, shard_bits, shard_digits }
    }

    /// Where a kind with random ids goes in a large store: in 4,096 subfolders instead of 16.
    pub(super) fn fanned_out(kind: ObjectKind) -> Option<Self> {
        let flat = Some(Self::of(kind)).filter(|layout| layout.shard_digits.is_some())?;
        Some(Self { shard_bits: Some(116), shard_digits: Some(3), ..flat })
    }

    /// Every subfolder that a kind with random ids can have, greatest first.
    pub(super) fn possible_shards(&self) -> impl Iterator<Item = Option<u128>> + use<> {
        (0..self.shard_digits.map_or(0, |digits| 1 << (4 * digits))).rev().map(Some)
    }

    /// The subfolders that exist, greatest first. A kind without any has the one shard `None`.
    pub(super) fn shards(&self, disk: &dyn Disk, root: &Path) -> io::Result<Vec<Option<u128>>> {
        if self.shard_bits.is_none() {
            return Ok(vec![None]);
        }
        let (folder, mut shards) = (root.join(self.folder), Vec::new());
        for entry in disk.list(&folder)? {
            shards.extend(self.parse_shard(&entry?).map(Some));
        }
        shards.sort_unstable_by_key(|shard| Reverse(*shard));
        Ok(shards)
    }

    pub(super) fn shard_of(&self, id: ObjectId) -> Option<u128> {
        self.shard_bits.map(|bits| id.0 >> bits)
    }

    /// The ids that belong in a subfolder.
    pub(super) fn ids_of(&self, shard: u128) -> RangeInclusive<u128> {
        self.shard_bits
            .map_or(0..=u128::MAX, |bits| shard << bits..=shard << bits | ((1 << bits) - 1))
    }

    pub(super) fn shard_path(&self, root: &Path, shard: Option<u128>) -> PathBuf {
        let mut path = root.join(self.folder);
        path.extend(shard.map(|shard| self.shard_name(shard)));
        path
    }

    pub(super) fn folder_of(&self, root: &Path, id: ObjectId) -> PathBuf {
        self.shard_path(root, self.shard_of(id))
    }

    pub(super) fn path_of(&self, root: &Path, id: ObjectId) -> PathBuf {
        self.folder_of(root, id).join(self.file_name(id))
    }

    pub(super) fn parse_shard(&self, entry: &Entry) -> Option<u128> {
        let Entry { name, is_file } = entry;
        let fits = !is_file && self.shard_digits.is_none_or(|digits| name.len() == digits);
        u128::from_str_radix(name, 16).ok().filter(|&shard| fits && self.shard_name(shard) == *name)
    }

    fn shard_name(&self, shard: u128) -> String {
        format!("{shard:00$x}", self.shard_digits.unwrap_or(0))
    }

    fn file_name(&self, id: ObjectId) -> String {
        format!("{}{:02$x}", self.prefix, id.0, self.digits)
    }

    /// Accepts only the exact name that `file_name` gives, so that what is listed can be read.
    pub(super) fn parse_file(&self, name: &str) -> Option<ObjectId> {
        let id = ObjectId(u128::from_str_radix(name.strip_prefix(self.prefix)?, 16).ok()?);
        (self.file_name(id) == name).then_some(id)
    }
}
