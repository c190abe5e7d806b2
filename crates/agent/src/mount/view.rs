//! Presents snapshots as inodes. An inode's number encodes its snapshot and its entry, so no table
//! grows with use, except for the few directories whose entries are lost.

use std::collections::VecDeque;
use std::ops::Range;

use sealstore_client::{Client, Snapshot};

use super::catalog::{Catalog, folder};
use super::follower::{Chooser, Follower};
use super::inodes::{ENTRY_BITS, FIRST_PLACEHOLDER, TOP, root_inode};
use crate::reader::manifest::Child;
use crate::{Archive, Entry, Error, Result, TreePath};

const MAX_OPEN_ARCHIVES: usize = 4;
const MAX_READ_AHEAD: u64 = 8 << 20;

pub(super) struct InodeView {
    /// The snapshots that the top directory lists, or `None` if it is the root of a single
    /// snapshot.
    list: Option<SnapshotList>,
    /// The open snapshots with their indexes, the most recently used first.
    open: VecDeque<(usize, Archive)>,
    /// The snapshot's index and the path of each directory that has no entry.
    placeholders: Vec<(usize, TreePath)>,
    /// The last bytes read, with their inode and offset.
    window: (u64, u64, Vec<u8>),
}

struct SnapshotList {
    client: Client,
    catalog: Catalog,
    /// It is absent if the list is fixed.
    follower: Option<Follower>,
}

/// An entry of a directory.
pub(super) struct DirEntry {
    pub inode: u64,
    pub entry: Entry,
}

impl InodeView {
    pub(super) fn of_one(archive: Archive) -> Self {
        Self {
            list: None,
            open: [(0, archive)].into(),
            placeholders: Vec::new(),
            window: Default::default(),
        }
    }

    pub(super) fn of_many(client: Client, snapshots: &[Snapshot]) -> Self {
        let mut catalog = Catalog::default();
        catalog.show(snapshots);
        Self::of_list(SnapshotList { client, catalog, follower: None })
    }

    pub(super) async fn following(client: Client, choose: Chooser) -> Result<Self> {
        let (follower, snapshots) = Follower::start(&client, choose).await?;
        let mut catalog = Catalog::default();
        catalog.show_with_links(&snapshots);
        Ok(Self::of_list(SnapshotList { client, catalog, follower: Some(follower) }))
    }

    fn of_list(list: SnapshotList) -> Self {
        let list = Some(list);
        Self { list, open: VecDeque::new(), placeholders: Vec::new(), window: Default::default() }
    }

    /// Whether the inode lies outside the snapshots, where names may come and go.
    pub(super) fn is_in_catalog(&self, inode: u64) -> bool {
        self.locate(inode).is_none()
    }

    pub(super) async fn entry(&mut self, inode: u64) -> Result<Entry> {
        if let Some((index, path)) = self.placeholder(inode).cloned() {
            return Ok(Entry { path, ..folder(Some(self.archive(index).await?.snapshot())) });
        }
        match (self.locate(inode), &self.list) {
            (Some((index, Some(ordinal))), _) => {
                self.archive(index).await?.manifest().at(ordinal).await
            }
            (Some((index, None)), Some(list)) => Ok(folder(list.catalog.snapshot(index))),
            (None, Some(list)) => Ok(list.catalog.entry(inode)),
            _ => Ok(folder(self.open.front().map(|(_, archive)| archive.snapshot()))),
        }
    }

    pub(super) async fn lookup(&mut self, parent: u64, name: &[u8]) -> Result<Option<u64>> {
        let Some((index, _)) = self.locate(parent) else {
            return Ok(self.current_catalog().await?.lookup(parent, name));
        };
        let path = self.entry(parent).await?.path.join(name);
        let mut manifest = self.archive(index).await?.manifest();
        match manifest.lookup(&path).await {
            Ok(Some((ordinal, entry))) => self.inode(index, ordinal, &entry).await.map(Some),
            Err(Error::ListingLost(_)) if manifest.has_any_of(&path).await? => {
                Ok(Some(self.placeholder_inode(index, path)))
            }
            other => other.map(|_| None),
        }
    }

    /// The positions over which a directory's listing runs.
    pub(super) async fn listing(&mut self, directory: u64) -> Result<Range<u64>> {
        let Some((index, _)) = self.locate(directory) else {
            return self.current_catalog().await.map(|_| 0..u64::MAX);
        };
        let path = self.entry(directory).await?.path;
        self.archive(index).await?.manifest().subtree(&path).await
    }

    /// Takes the next child off `positions`. Where that fails with a gap, the next call goes on.
    pub(super) async fn take_child(
        &mut self,
        directory: u64,
        positions: &mut Range<u64>,
    ) -> Result<Option<DirEntry>> {
        let Some((index, _)) = self.locate(directory) else {
            let list = self.list.as_ref().ok_or(Error::Malformed)?;
            let Some((name, inode)) = list.catalog.take_child(directory, positions) else {
                return Ok(None);
            };
            let entry = Entry { path: TreePath::new(&*name), ..self.entry(inode).await? };
            return Ok(Some(DirEntry { inode, entry }));
        };
        let path = self.entry(directory).await?.path;
        Ok(match self.archive(index).await?.manifest().take_child(&path, positions).await? {
            Some(Child::Entry(ordinal, entry)) => {
                Some(DirEntry { inode: self.inode(index, ordinal, &entry).await?, entry: *entry })
            }
            Some(Child::Placeholder(path)) => {
                let inode = self.placeholder_inode(index, path);
                Some(DirEntry { inode, entry: self.entry(inode).await? })
            }
            None => None,
        })
    }

    /// Reads part of a file. The kernel asks for little at a time, so sequential reads fetch
    /// further and further ahead.
    pub(super) async fn read(&mut self, inode: u64, offset: u64, len: u64) -> Result<&[u8]> {
        let entry = self.entry(inode).await?;
        let wanted = offset.min(entry.size)..offset.saturating_add(len).min(entry.size);
        let (held_inode, start, bytes) = &self.window;
        let held = *start..start + bytes.len() as u64;
        let follows = *held_inode == inode && (held.start..=held.end).contains(&wanted.start);
        if !follows || wanted.end > held.end {
            let ahead = if follows { (2 * bytes.len() as u64).min(MAX_READ_AHEAD) } else { 0 };
            let (index, _) = self.locate(inode).ok_or(Error::NotAFile(entry.path.clone()))?;
            let archive = self.archive(index).await?;
            let bytes = match archive.read(&entry, wanted.start..wanted.end + ahead).await {
                Err(Error::ContentLost { .. }) => archive.read(&entry, wanted.clone()).await,
                other => other,
            };
            self.window = (inode, wanted.start, bytes?);
        }
        let (_, start, bytes) = &self.window;
        let part = (wanted.start - start) as usize..(wanted.end - start) as usize;
        bytes.get(part).ok_or(Error::Malformed)
    }

    /// The catalog, once it has been brought up to date if that is due.
    async fn current_catalog(&mut self) -> Result<&Catalog> {
        let list = self.list.as_mut().ok_or(Error::Malformed)?;
        if let Some(follower) = &mut list.follower
            && let Some(snapshots) = follower.changed(&list.client).await
        {
            list.catalog.show_with_links(snapshots);
        }
        Ok(&list.catalog)
    }

    #[cfg(test)]
    pub(super) fn list_again_at(&mut self, time: std::time::Instant) {
        self.list.as_mut().unwrap().follower.as_mut().unwrap().next_listing = time;
    }

    /// The inode number of an entry. Hard links share the inode of their first name.
    async fn inode(&mut self, index: usize, mut ordinal: u64, entry: &Entry) -> Result<u64> {
        if let Some(first) = entry.hard_link_to() {
            match self.archive(index).await?.manifest().lookup(first).await {
                Ok(Some((at, first)))
                    if (&first.kind, &first.content) == (&entry.kind, &entry.content) =>
                {
                    ordinal = at;
                }
                Ok(_) | Err(Error::ListingLost(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let inode = root_inode(index) + ordinal + 1;
        if inode < root_inode(index + 1) { Ok(inode) } else { Err(Error::Malformed) }
    }

    fn placeholder_inode(&mut self, index: usize, path: TreePath) -> u64 {
        let (wanted, count) = ((index, path), self.placeholders.len());
        let place = self.placeholders.iter().position(|known| *known == wanted).unwrap_or(count);
        self.placeholders.extend((place == count).then_some(wanted));
        FIRST_PLACEHOLDER + place as u64
    }

    fn placeholder(&self, inode: u64) -> Option<&(usize, TreePath)> {
        self.placeholders.get(usize::try_from(inode.checked_sub(FIRST_PLACEHOLDER)?).ok()?)
    }

    /// Decodes an inode number into the snapshot's index and the entry's ordinal. Returns `None`
    /// for the catalog's own directories and links.
    fn locate(&self, inode: u64) -> Option<(usize, Option<u64>)> {
        if inode == TOP && self.list.is_none() {
            return Some((0, None));
        }
        if let Some((index, _)) = self.placeholder(inode) {
            return Some((*index, None));
        }
        let index = (inode >> ENTRY_BITS).checked_sub(1)? as usize;
        Some((index, (inode - root_inode(index)).checked_sub(1)))
    }

    async fn archive(&mut self, index: usize) -> Result<&mut Archive> {
        if let Some(position) = self.open.iter().position(|(open, _)| *open == index) {
            self.open.make_contiguous()[..=position].rotate_right(1);
        } else {
            let list = self.list.as_ref().ok_or(Error::Malformed)?;
            let snapshot = list.catalog.snapshot(index).ok_or(Error::Malformed)?;
            let archive = Archive::open(&list.client, snapshot.id).await?;
            self.open.truncate(MAX_OPEN_ARCHIVES - 1);
            self.open.push_front((index, archive));
        }
        self.open.front_mut().map(|(_, archive)| archive).ok_or(Error::Malformed)
    }
}
