//! Picks the entries to extract, and makes sure that they form a tree.

use std::collections::HashMap;

use super::Item;
use crate::patterns::Matcher;
use crate::{Entry, Patterns, Result, TreePath};

pub(super) struct Chooser {
    matcher: Option<Matcher>,
    /// The directories above the last entry, from the top.
    parents: Vec<Parent>,
    /// The path under which each inode with several names was first chosen, by its first name.
    linked: HashMap<TreePath, TreePath>,
    pub chosen: Vec<Item>,
    pub weight: usize,
    pub has_chosen: bool,
}

struct Parent {
    path: TreePath,
    is_included: bool,
    /// Held back until something under it is chosen.
    waiting: Option<Entry>,
}

impl Chooser {
    pub(super) fn new(include: &Patterns) -> Result<Self> {
        Ok(Self {
            matcher: (!include.is_empty()).then(|| include.selector()).transpose()?,
            parents: Vec::new(),
            linked: HashMap::new(),
            chosen: Vec::new(),
            weight: 0,
            has_chosen: false,
        })
    }

    /// Takes entries in the order of their paths.
    pub(super) fn offer(&mut self, entry: Entry) {
        while self.parents.pop_if(|parent| !entry.path.starts_with(&parent.path)).is_some() {}
        let top = TreePath::default();
        let parent = self.parents.last();
        let is_included = self.matcher.as_ref().is_none_or(|matcher| {
            let verdict = matcher.verdict(&entry.path, entry.is_directory());
            verdict.unwrap_or(parent.is_some_and(|parent| parent.is_included))
        });
        if !entry.path.is_root() && !entry.path.is_child_of(parent.map_or(&top, |p| &p.path)) {
            if is_included {
                self.push(entry.weight(), Item::Orphan(entry.path));
            }
            return;
        }
        if is_included {
            let waiting = self.parents.iter_mut().rev().map_while(|parent| parent.waiting.take());
            for parent in waiting.collect::<Vec<_>>().into_iter().rev() {
                self.choose(parent);
            }
        }
        if entry.is_directory() {
            let waiting = (!is_included).then(|| entry.clone());
            self.parents.push(Parent { path: entry.path.clone(), is_included, waiting });
        }
        if is_included {
            self.choose(entry);
        }
    }

    pub(super) fn take(&mut self) -> Vec<Item> {
        self.weight = 0;
        std::mem::take(&mut self.chosen)
    }

    fn choose(&mut self, entry: Entry) {
        let weight = entry.weight();
        let earlier = entry.link.as_ref().and_then(|link| {
            let first = self.linked.entry(link.first.clone()).or_insert_with(|| entry.path.clone());
            (*first != entry.path).then(|| first.clone())
        });
        let item = match earlier {
            Some(earlier) => Item::Link(Box::new(entry), earlier),
            None => Item::Entry(Box::new(entry)),
        };
        self.push(weight, item);
    }

    fn push(&mut self, weight: usize, item: Item) {
        self.has_chosen = true;
        self.weight += weight;
        self.chosen.push(item);
    }
}
