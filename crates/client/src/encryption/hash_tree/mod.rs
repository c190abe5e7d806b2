//! The hash tree that lets a writer sign every byte of a snapshot, and its position.
//!
//! Its leaves list the snapshot's chunks and holes in order, and the writer signs the link to its
//! root. The daemon stores the pages and hands them out. A page is trusted only if its parent has
//! its digest.

pub(crate) mod builder;

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::Digest;
use sealstore_proto::{
    limits::MAX_PAGE_BYTES,
    v1::{HashPage, PageEntry, PageLink},
};

/// The most entries or children of a page.
const MAX_ITEMS: usize = 128;

fn digest_of(page: &[u8]) -> Digest {
    Digest::of(&[b"sealstore hash page v1", page])
}

/// Pages that a daemon has sent. They are found by their digests, so false ones are never used.
#[derive(Default)]
pub(crate) struct Pages(HashMap<Digest, Arc<HashPage>>);

/// A link to a page, with the offsets at which its bytes start in the snapshot and its pages start
/// in the stored tree.
#[derive(Clone)]
pub(crate) struct Subtree {
    pub(crate) link: PageLink,
    pub(crate) start: u64,
    pub(crate) stored_start: u64,
}

impl Subtree {
    pub(crate) fn root(link: PageLink) -> Self {
        Self { link, start: 0, stored_start: 0 }
    }

    pub(crate) fn end(&self) -> u64 {
        self.start.saturating_add(self.link.length)
    }

    /// The child that covers `offset`. `page` must be the page that this links to.
    pub(crate) fn child(&self, page: &HashPage, offset: u64) -> Option<Self> {
        let (mut start, mut stored_start) = (self.start, self.stored_start);
        for link in page.children.iter().filter(|link| link.level < self.link.level) {
            if offset < start.checked_add(link.length)? {
                return Some(Self { link: link.clone(), start, stored_start });
            }
            start += link.length;
            stored_start = stored_start.checked_add(link.stored_bytes)?;
        }
        None
    }

    /// The entries from `offset` on, with the first cut to start there. `page` must be the page
    /// that this links to.
    pub(crate) fn entries(&self, page: &HashPage, offset: u64) -> impl Iterator<Item = PageEntry> {
        let mut skipped = offset.saturating_sub(self.start);
        page.entries.iter().filter_map(move |entry| {
            let cut = skipped.min(entry.length);
            skipped -= cut;
            let offset = if entry.tag.is_empty() { 0 } else { entry.offset.saturating_add(cut) };
            (cut < entry.length).then(|| PageEntry {
                offset,
                length: entry.length - cut,
                ..entry.clone()
            })
        })
    }
}

impl Pages {
    pub(crate) fn add(&mut self, pages: Vec<Bytes>) {
        let decode = |page: Bytes| {
            // The page is copied, because a slice would keep the whole reply in memory.
            let page = Bytes::copy_from_slice(Some(&page).filter(|it| it.len() <= MAX_PAGE_BYTES)?);
            let (digest, page) = (digest_of(&page), HashPage::decode(page).ok()?);
            (page.entries.len() + page.children.len() <= MAX_ITEMS).then(|| (digest, page.into()))
        };
        self.0.extend(pages.into_iter().filter_map(decode));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn get(&self, link: &PageLink) -> Option<&Arc<HashPage>> {
        self.0.get(&Digest::try_from(&link.digest[..]).ok()?)
    }

    /// The entry at `offset` beneath `root`, cut to start there, or `None` if a page is missing.
    pub(crate) fn entry_at(&self, root: &PageLink, offset: u64) -> Option<PageEntry> {
        let mut at = Subtree::root(root.clone());
        while at.link.level > 0 {
            at = at.child(self.get(&at.link)?, offset)?;
        }
        at.entries(self.get(&at.link)?, offset).next()
    }
}

/// Whether an entry stands for zeros.
pub(crate) fn is_hole(entry: &PageEntry) -> bool {
    entry.tag.is_empty() && !entry.is_unsigned
}
