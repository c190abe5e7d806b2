//! Maps object names to paths, and back.

use std::{
    cmp::Reverse,
    io,
    path::{Path, PathBuf},
};

use crate::{ObjectId, ObjectKind, ObjectName, environment::disk::Disk};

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
        Self { folder, prefix, digits, shard_bits }
    }

    /// The subfolders that exist, greatest first. A kind without any has the one shard `None`.
    pub(super) fn shards(&self, disk: &dyn Disk, root: &Path) -> io::Result<Vec<Option<u128>>> {
        if self.shard_bits.is_none() {
            return Ok(vec![None]);
        }
        let (folder, mut shards) = (root.join(self.folder), Vec::new());
        for entry in disk.list(&folder)? {
            let entry = entry?;
            shards.extend(parse_shard(&entry.name).filter(|_| !entry.is_file).map(Some));
        }
        shards.sort_unstable_by_key(|shard| Reverse(*shard));
        Ok(shards)
    }

    pub(super) fn shard_of(&self, id: ObjectId) -> Option<u128> {
        self.shard_bits.map(|bits| id.0 >> bits)
    }

    pub(super) fn shard_path(&self, root: &Path, shard: Option<u128>) -> PathBuf {
        let mut path = root.join(self.folder);
        path.extend(shard.map(|shard| format!("{shard:x}")));
        path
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

fn parse_shard(name: &str) -> Option<u128> {
    u128::from_str_radix(name, 16).ok().filter(|shard| format!("{shard:x}") == name)
}

pub(super) fn folder_of(root: &Path, name: ObjectName) -> PathBuf {
    let layout = Layout::of(name.kind);
    layout.shard_path(root, layout.shard_of(name.id))
}

pub(super) fn path_of(root: &Path, name: ObjectName) -> PathBuf {
    folder_of(root, name).join(Layout::of(name.kind).file_name(name.id))
}
