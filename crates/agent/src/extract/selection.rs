//! Picks the entries to extract, and makes sure that they form a tree.

use std::collections::HashMap;

use super::{Filter, Item, Unmatched};
use crate::{Entry, Gap, TreePath};

/// Takes all entries in order, and keeps those that the filter takes, with their parents. The
/// paths that it keeps are relative to the filter's base.
pub(super) struct Selection<'a> {
    filter: &'a Filter,
    unmatched: &'a mut Unmatched,
    /// The directories above the last entry, from the top.
    parents: Vec<Parent>,
    /// Maps the first name of each hard-linked inode to the first of its names that was selected.
    /// Later names become links to that one.
    linked: HashMap<TreePath, TreePath>,
    /// A gap that no entry has followed yet.
    gap: Option<Box<Gap>>,
    pub selected: Vec<Item>,
    pub memory_bytes: usize,
    pub has_selected: bool,
}

struct Parent {
    path: TreePath,
    is_included: bool,
    is_excluded: bool,
    /// The directory's entry, which is held back until something under it is selected.
    waiting: Option<Offer>,
}

#[derive(Clone)]
enum Offer {
    Entry(Box<Entry>),
    Placeholder(TreePath),
}

impl<'a> Selection<'a> {
    pub(super) fn new(filter: &'a Filter, unmatched: &'a mut Unmatched) -> Self {
        Self {
            filter,
            unmatched,
            parents: Vec::new(),
            linked: HashMap::new(),
            gap: None,
            selected: Vec::new(),
            memory_bytes: 0,
            has_selected: false,
        }
    }

    /// Takes entries in the order of their paths.
    pub(super) fn offer(&mut self, mut entry: Entry) {
        // The directories above the first entry after a gap may have been lost in it, so they get
        // placeholders. Later entries need no others.
        if let Some(gap) = self.gap.take() {
            let known = self.parents.last().map(|parent| parent.path.clone()).unwrap_or_default();
            let known = self.filter.base.join_path(&known);
            let parents = std::iter::successors(entry.path.parent(), TreePath::parent);
            let lost = parents.take_while(|path| gap.covers(path) && !known.starts_with(path));
            lost.collect::<Vec<_>>()
                .into_iter()
                .rev()
                .for_each(|path| self.offer_placeholder(path));
        }
        if !self.filter.base.is_root() {
            let Some(path) = entry.path.relative_to(&self.filter.base) else { return };
            entry.path = path;
        }
        self.consider(Offer::Entry(Box::new(entry)));
    }

    /// Takes a directory whose entry is lost.
    pub(super) fn offer_placeholder(&mut self, path: TreePath) {
        if let Some(path) = path.relative_to(&self.filter.base).filter(|path| !path.is_root()) {
            self.consider(Offer::Placeholder(path));
        }
    }

    /// Takes a gap. It may hold anything, so it is selected whatever the patterns say.
    pub(super) fn offer_gap(&mut self, gap: Box<Gap>) {
        self.gap = Some(gap.clone());
        self.push(2 * gap.first().as_bytes().len(), Item::Gap(gap));
    }

    fn consider(&mut self, offer: Offer) {
        let (path, is_directory) = match &offer {
            Offer::Entry(entry) => (&entry.path, entry.is_directory()),
            Offer::Placeholder(path) => (path, true),
        };
        while self.parents.pop_if(|parent| !path.starts_with(&parent.path)).is_some() {}
        let top = TreePath::default();
        let parent = self.parents.last();
        let verdict = self.filter.include_verdict(path, is_directory);
        if verdict.is_some() {
            self.unmatched.see(path, is_directory);
        }
        let is_shut_out = parent.is_some_and(|parent| parent.is_excluded);
        let is_excluded = is_shut_out || self.filter.exclude_verdict(path, is_directory);
        // A snapshot need not have an entry for its root, which may be included all the same.
        let is_inside = || match parent {
            Some(parent) => parent.is_included,
            None => self.filter.include_verdict(&top, true) == Some(true),
        };
        let is_included = !is_excluded && verdict.unwrap_or_else(is_inside);
        if !is_included
            && !is_shut_out
            && self.filter.include_verdict(path, !is_directory).unwrap_or_else(is_inside)
            && !self.filter.exclude_verdict(path, !is_directory)
        {
            self.filter.left_out_by_type().insert(path.clone());
        }
        if !path.is_root() && !path.is_child_of(parent.map_or(&top, |parent| &parent.path)) {
            if is_included {
                self.push(path.as_bytes().len(), Item::Orphan(path.clone()));
            }
            return;
        }
        if is_included {
            let waiting = self.parents.iter_mut().rev().map_while(|parent| parent.waiting.take());
            for parent in waiting.collect::<Vec<_>>().into_iter().rev() {
                self.select(parent);
            }
        }
        if is_directory {
            let waiting = (!is_included).then(|| offer.clone());
            self.parents.push(Parent { path: path.clone(), is_included, is_excluded, waiting });
        }
        if is_included {
            self.select(offer);
        }
    }

    pub(super) fn take(&mut self) -> Vec<Item> {
        self.memory_bytes = 0;
        std::mem::take(&mut self.selected)
    }

    fn select(&mut self, offer: Offer) {
        let entry = match offer {
            Offer::Entry(entry) => entry,
            Offer::Placeholder(path) => {
                return self.push(path.as_bytes().len(), Item::Placeholder(path));
            }
        };
        let memory_bytes = entry.memory_bytes();
        let earlier = entry.link.as_ref().and_then(|link| {
            let first = self.linked.entry(link.first.clone()).or_insert_with(|| entry.path.clone());
            (*first != entry.path).then(|| first.clone())
        });
        let item = match earlier {
            Some(earlier) => Item::Link(entry, earlier),
            None => Item::Entry(entry),
        };
        self.push(memory_bytes, item);
    }

    fn push(&mut self, memory_bytes: usize, item: Item) {
        self.has_selected = true;
        self.memory_bytes += memory_bytes;
        self.selected.push(item);
    }
}
