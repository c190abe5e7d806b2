//! Lists the files of one kind in a folder.

use std::{cmp::Reverse, collections::BinaryHeap, io, ops::RangeInclusive, path::Path};

use super::layout::Layout;
use crate::{
    ObjectId, ObjectKind,
    environment::{FileSystem, disk::Disk},
    io_errors::if_present,
};

/// Up to `limit` ids that are less than `below`, greatest first. `shards` come greatest first too.
pub(super) fn greatest_ids(
    disk: &dyn Disk,
    root: &Path,
    layout: &Layout,
    shards: impl IntoIterator<Item = Option<u128>>,
    below: Option<ObjectId>,
    limit: usize,
) -> io::Result<Vec<ObjectId>> {
    let mut greatest = BinaryHeap::new();
    let Some(highest) = below.map_or(Some(u128::MAX), |id| id.0.checked_sub(1)).map(ObjectId)
    else {
        return Ok(Vec::new());
    };
    for shard in shards.into_iter().filter(|&shard| shard <= layout.shard_of(highest)) {
        if greatest.len() >= limit {
            break;
        }
        let folder = layout.shard_path(root, shard);
        for entry in disk.list(&folder)? {
            let id = layout.parse_file(&entry?.name).filter(|id| layout.shard_of(*id) == shard);
            greatest.extend(id.filter(|id| *id <= highest).map(Reverse));
            if greatest.len() > limit {
                greatest.pop();
            }
        }
    }
    Ok(greatest.into_sorted_vec().into_iter().map(|Reverse(id)| id).collect())
}

/// Whether any of a kind's files may be in the folders of a large store.
pub(super) fn is_fanned_out(disk: &dyn Disk, root: &Path, kind: ObjectKind) -> io::Result<bool> {
    let Some(layout) = Layout::fanned_out(kind) else { return Ok(false) };
    let folder = root.join(layout.folder);
    let mut shards = disk.list(&folder)?.map(|entry| Ok(layout.parse_shard(&entry?)));
    shards.find_map(Result::transpose).transpose().map(|shard| shard.is_some())
}

/// Whether the store in `root` needs a program that knows the folders of a large store.
pub(crate) fn has_fanned_out(disk: &dyn Disk, root: &Path) -> bool {
    let kinds = [ObjectKind::Container, ObjectKind::Stripe];
    kinds.into_iter().any(|kind| is_fanned_out(disk, root, kind).unwrap_or(false))
}

/// Whether listing a few containers reads only a few names, as it does once all have moved.
pub(crate) fn has_small_folders(files: &dyn FileSystem, root: &Path) -> bool {
    let flat = Layout::of(ObjectKind::Container);
    let has_few = |shard| {
        let folder = flat.shard_path(root, shard);
        files.list(&folder).is_ok_and(|mut entries| entries.nth(64).is_none())
    };
    flat.possible_shards().all(has_few)
}

/// The ids that belong in each of some folders.
type Folders = Vec<RangeInclusive<u128>>;

/// Among the folders for some of `ids`: those that are missing, and those whose names have changed
/// since the second `since`. The one that changed last comes first.
pub(crate) fn changed_folders(
    files: &dyn FileSystem,
    root: &Path,
    kind: ObjectKind,
    ids: RangeInclusive<u128>,
    since: i64,
) -> io::Result<(Folders, Folders)> {
    let layout = Layout::fanned_out(kind).unwrap_or(Layout::of(kind));
    let shard_of = |id: &u128| layout.shard_of(ObjectId(*id)).unwrap_or_default();
    let (mut missing, mut changed) = (Vec::new(), Vec::new());
    for shard in shard_of(ids.start())..=shard_of(ids.end()) {
        match if_present(files.metadata(&layout.shard_path(root, Some(shard))))? {
            Some(it) => {
                changed.extend((it.modified >= since).then_some((Reverse(it.modified), shard)))
            }
            None => missing.push(layout.ids_of(shard)),
        }
    }
    changed.sort_unstable();
    let changed = changed.into_iter().map(|(_, shard)| layout.ids_of(shard)).collect();
    Ok((missing, changed))
}
