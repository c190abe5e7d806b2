//! Builds a hash tree from left to right, with one unfinished page for each level.
//!
//! A page is emitted after all its descendants. So the pages of any subtree are contiguous, and a
//! later snapshot can share them with one copy request.

use std::{mem, ops::Range};

use bytes::Bytes;
use prost::Message;
use sealstore_proto::{
    limits::PAGE_PREFIX,
    v1::{HashPage, PageEntry, PageLink},
};

use super::{MAX_ITEMS, Subtree, digest_of};
use crate::SnapshotId;

// Once a page has the minimum number of items, it ends after an item whose hash is a multiple of
// the step. Pages of a fixed size would always be full, so each insertion would split one on every
// level.
const MIN_ENTRIES: usize = 16;
const ENTRY_STEP: u8 = 32;
const MIN_CHILDREN: usize = 4;
const CHILD_STEP: u8 = 16;

/// What the daemon is to append to the stored tree.
#[derive(Clone)]
pub(crate) enum TreeOutput {
    Page(Bytes),
    /// A range of an earlier snapshot's stored tree.
    Shared(SnapshotId, Range<u64>),
}

#[derive(Clone, Default)]
pub(crate) struct TreeBuilder {
    entries: Vec<PageEntry>,
    /// The links to finished pages of each level that have no parent yet.
    levels: Vec<Vec<PageLink>>,
    output: Vec<TreeOutput>,
}

impl TreeBuilder {
    pub(crate) fn push(&mut self, entry: PageEntry) {
        let is_boundary = is_boundary(&entry.tag, ENTRY_STEP);
        match self.entries.last_mut() {
            _ if entry.length == 0 => return,
            Some(last)
                if last.tag.is_empty()
                    && entry.tag.is_empty()
                    && last.is_unsigned == entry.is_unsigned =>
            {
                last.length += entry.length
            }
            _ => self.entries.push(entry),
        }
        if self.entries.len() == MAX_ITEMS || (self.entries.len() >= MIN_ENTRIES && is_boundary) {
            self.close_leaf();
        }
    }

    /// Whether a whole subtree of this level can come next, without leaving a page below it too short.
    /// That keeps the tree's height logarithmic, however often it is edited.
    pub(crate) fn can_share(&self, level: u32) -> bool {
        let mut is_open = !self.entries.is_empty();
        let is_leaf_long = !is_open || self.entries.len() >= MIN_ENTRIES;
        let mut below = (0..level as usize).map(|level| self.levels.get(level).map_or(0, Vec::len));
        is_leaf_long
            && below.all(|links| {
                let links = links + usize::from(is_open);
                is_open = links > 0;
                !is_open || links >= MIN_CHILDREN
            })
    }

    /// Appends a subtree of the snapshot `source`.
    pub(crate) fn share(&mut self, source: SnapshotId, subtree: Subtree) {
        self.close_leaf();
        (0..subtree.link.level).for_each(|level| self.close_level(level));
        let end = subtree.stored_start.saturating_add(subtree.link.stored_bytes);
        match self.output.last_mut() {
            Some(TreeOutput::Shared(id, last))
                if *id == source && last.end == subtree.stored_start =>
            {
                last.end = end
            }
            _ => self.output.push(TreeOutput::Shared(source, subtree.stored_start..end)),
        }
        self.push_link(subtree.link);
    }

    pub(crate) fn take_output(&mut self) -> Vec<TreeOutput> {
        mem::take(&mut self.output)
    }

    /// Returns the root of all that was added so far, and the pages that would complete the tree.
    /// The builder is unchanged, so an upload can go on after a checkpoint.
    pub(crate) fn end(&self) -> (Option<PageLink>, Vec<Bytes>) {
        let mut ended = Self { output: Vec::new(), ..self.clone() };
        ended.close_leaf();
        let mut level = 0;
        while level + 1 < ended.levels.len()
            || ended.levels.get(level).is_some_and(|it| it.len() > 1)
        {
            ended.close_level(level as u32);
            level += 1;
        }
        let page = |output| if let TreeOutput::Page(page) = output { Some(page) } else { None };
        let root = ended.levels.pop().and_then(|mut top| top.pop());
        (root, ended.output.into_iter().filter_map(page).collect())
    }

    fn close_leaf(&mut self) {
        let mut link = PageLink::default();
        for entry in &self.entries {
            link.length += entry.length;
            link.unsigned_length += if entry.is_unsigned { entry.length } else { 0 };
        }
        let entries = mem::take(&mut self.entries);
        self.emit(link, HashPage { entries, children: Vec::new() });
    }

    fn close_level(&mut self, level: u32) {
        let children = self.levels.get_mut(level as usize).map(mem::take).unwrap_or_default();
        let sum =
            |field: fn(&PageLink) -> u64| children.iter().map(field).fold(0, u64::saturating_add);
        let link = PageLink {
            length: sum(|child| child.length),
            unsigned_length: sum(|child| child.unsigned_length),
            stored_bytes: sum(|child| child.stored_bytes),
            level: level + 1,
            digest: Bytes::new(),
        };
        self.emit(link, HashPage { entries: Vec::new(), children });
    }

    /// Outputs `page` and links to it from the level above, unless it is empty. `link` must already
    /// have the totals of all beneath the page.
    fn emit(&mut self, mut link: PageLink, page: HashPage) {
        if link.length == 0 {
            return;
        }
        let page = page.encode_to_vec();
        link.digest = digest_of(&page).as_bytes().to_vec().into();
        link.stored_bytes =
            link.stored_bytes.saturating_add((PAGE_PREFIX.len() + page.len()) as u64);
        self.output.push(TreeOutput::Page(page.into()));
        self.push_link(link);
    }

    fn push_link(&mut self, link: PageLink) {
        let (level, is_boundary) = (link.level, is_boundary(&link.digest, CHILD_STEP));
        self.levels.resize_with(self.levels.len().max(level as usize + 1), Vec::new);
        let links = &mut self.levels[level as usize];
        links.push(link);
        if links.len() == MAX_ITEMS || (links.len() >= MIN_CHILDREN && is_boundary) {
            self.close_level(level);
        }
    }
}

fn is_boundary(hash: &[u8], step: u8) -> bool {
    hash.last().is_some_and(|byte| byte % step == 0)
}
