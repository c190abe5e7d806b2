//! The directories and links that lead to the snapshots of a mount.
//!
//! ```text
//! TIME_ID_NAME/              a snapshot
//! latest                     a link to the newest
//! names/NAME/latest          a link to the newest of that name
//! names/NAME/TIME_ID_NAME    a link to each of that name
//! tags/TAG/...               the same for a tag
//! ```

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use sealstore_client::{Snapshot, SnapshotId};

use super::inodes::{FIRST_GROUP, FIRST_LINK, MAX_SNAPSHOTS, TOP, root_inode};
use crate::reader::stream::file_name;
use crate::{Entry, Kind, TreePath};

const NAMES: u64 = FIRST_GROUP;
const TAGS: u64 = FIRST_GROUP + 1;
const LATEST: &str = "latest";

#[derive(Default)]
pub(super) struct Catalog {
    /// Every snapshot that was ever shown. Inodes hold an index into this, so it only grows.
    seen: Vec<Snapshot>,
    indexes: HashMap<SnapshotId, usize>,
    /// The inode of every group that was ever shown, by its parent and its name or tag.
    groups: HashMap<(u64, String), u64>,
    /// What each directory holds now.
    folders: HashMap<u64, Folder>,
}

/// A child keeps its position in a listing for good, so a reader who is halfway through one while
/// snapshots come and go gets each of the others exactly once.
#[derive(Default)]
struct Folder {
    by_position: BTreeMap<u64, (Arc<str>, u64)>,
    by_name: HashMap<Arc<str>, u64>,
    /// The index of the newest snapshot in it.
    newest: Option<usize>,
}

impl Folder {
    /// The positions before this one are for `latest`, `names` and `tags`.
    const FIRST_SNAPSHOT: u64 = 3;

    fn add(&mut self, position: u64, name: impl Into<Arc<str>>, inode: u64) {
        let name = name.into();
        self.by_name.insert(name.clone(), inode);
        self.by_position.insert(position, (name, inode));
    }

    /// Adds a snapshot that is newer than those before it.
    fn add_snapshot(&mut self, index: usize, label: &Arc<str>, inode: u64) {
        self.add(Self::FIRST_SNAPSHOT + index as u64, label.clone(), inode);
        self.newest = Some(index);
    }
}

impl Catalog {
    /// Shows exactly `snapshots`, which are oldest first, and no links.
    pub(super) fn show(&mut self, snapshots: &[Snapshot]) {
        let mut top = Folder::default();
        for snapshot in snapshots {
            if let Some(index) = self.index_of(snapshot) {
                top.add_snapshot(index, &label(snapshot).into(), root_inode(index));
            }
        }
        self.folders = HashMap::from([(TOP, top)]);
    }

    /// Like [`Self::show`], with the links.
    pub(super) fn show_with_links(&mut self, snapshots: &[Snapshot]) {
        self.show(snapshots);
        self.add_groups(NAMES, snapshots, |snapshot| std::slice::from_ref(&snapshot.name));
        self.add_groups(TAGS, snapshots, |snapshot| &snapshot.tags);
        let top = self.folders.entry(TOP).or_default();
        if let Some(newest) = top.newest {
            top.add(0, LATEST, link_inode(newest, false));
        }
        top.add(1, "names", NAMES);
        top.add(2, "tags", TAGS);
    }

    pub(super) fn snapshot(&self, index: usize) -> Option<&Snapshot> {
        self.seen.get(index)
    }

    /// The entry of one of the catalog's own directories or links.
    pub(super) fn entry(&self, inode: u64) -> Entry {
        let link = inode.checked_sub(FIRST_LINK).and_then(|number| {
            let snapshot = self.snapshot((number / 2) as usize)?;
            let target =
                format!("{}{}", if number % 2 == 1 { "../../" } else { "" }, label(snapshot));
            Some(Entry {
                kind: Kind::Symlink(target.into()),
                mode: 0o777,
                ..folder(Some(snapshot))
            })
        });
        let newest = || self.snapshot(self.folders.get(&inode)?.newest?);
        link.unwrap_or_else(|| folder(newest()))
    }

    pub(super) fn lookup(&self, directory: u64, name: &[u8]) -> Option<u64> {
        self.folders.get(&directory)?.by_name.get(str::from_utf8(name).ok()?).copied()
    }

    /// Takes the next child's name and inode off `positions`.
    pub(super) fn take_child(
        &self,
        directory: u64,
        positions: &mut Range<u64>,
    ) -> Option<(Arc<str>, u64)> {
        let mut rest = self.folders.get(&directory)?.by_position.range(positions.start..);
        let (position, child) = rest.next()?;
        positions.start = position + 1;
        Some(child.clone())
    }

    fn index_of(&mut self, snapshot: &Snapshot) -> Option<usize> {
        if !self.indexes.contains_key(&snapshot.id) && self.seen.len() < MAX_SNAPSHOTS {
            self.indexes.insert(snapshot.id, self.seen.len());
            self.seen.push(snapshot.clone());
        }
        self.indexes.get(&snapshot.id).copied()
    }

    /// Fills the directory `parent` with a group for each of the snapshots' `keys`.
    fn add_groups(
        &mut self,
        parent: u64,
        snapshots: &[Snapshot],
        keys: fn(&Snapshot) -> &[String],
    ) {
        let (mut groups, mut list) = (BTreeMap::<&str, Folder>::new(), Folder::default());
        for snapshot in snapshots {
            let Some(&index) = self.indexes.get(&snapshot.id) else { continue };
            let (label, link) = (label(snapshot).into(), link_inode(index, true));
            for key in keys(snapshot) {
                let group = groups.entry(key).or_default();
                group.add_snapshot(index, &label, link);
                group.add(0, LATEST, link);
                list.newest = Some(index);
            }
        }
        let mut uses = HashMap::<String, usize>::new();
        groups.keys().for_each(|key| *uses.entry(file_name(key)).or_default() += 1);
        for (key, group) in groups {
            let unused = TAGS + 1 + self.groups.len() as u64;
            let inode = *self.groups.entry((parent, key.to_owned())).or_insert(unused);
            // `a/b` and `a_b` have the same file name, and must not share a `latest`.
            let mut name = file_name(key);
            if name != key && uses[&name] > 1 {
                name = format!("{name}~{:.16}", blake3::hash(key.as_bytes()).to_hex().as_str());
            }
            list.add(inode - FIRST_GROUP, name, inode);
            self.folders.insert(inode, group);
        }
        self.folders.insert(parent, list);
    }
}

/// When `latest` moves, it becomes another inode. So no link ever changes its target.
fn link_inode(index: usize, is_in_group: bool) -> u64 {
    FIRST_LINK + 2 * index as u64 + u64::from(is_in_group)
}

/// The entry of a directory that is in no snapshot. It takes its time from `snapshot`.
pub(super) fn folder(snapshot: Option<&Snapshot>) -> Entry {
    Entry {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        mtime: snapshot.map(|snapshot| snapshot.time.into()).unwrap_or_default(),
        ..Entry::new(TreePath::default(), Kind::Directory, 0o500)
    }
}

fn label(snapshot: &Snapshot) -> String {
    let time = jiff::Timestamp::try_from(snapshot.time).unwrap_or_default();
    let id = snapshot.id.to_string();
    format!("{}_{id:.12}_{}", time.strftime("%Y-%m-%dT%H%M%SZ"), file_name(&snapshot.name))
}
