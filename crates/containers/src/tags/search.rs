//! Finds a tag in a run, usually with one small read.

use std::{
    cmp::Ordering,
    collections::HashMap,
    io::{self, ErrorKind},
    ops::Range,
    sync::Arc,
};

use super::{
    format::{Entry, PAGE_ENTRIES},
    run::Run,
};
use crate::{ObjectId, Tag};

/// What a look-up does about pages that are not in the kernel's cache.
#[derive(Clone, Copy, PartialEq)]
enum Uncached {
    /// It asks the disk for them, and fails with `WouldBlock`.
    Defer,
    /// It waits for the disk.
    Wait,
}

/// Serves one batch of look-ups in one run.
pub(super) struct Searcher<'a> {
    run: &'a Run,
    resident: Option<Arc<Vec<u8>>>,
    buffer: Vec<u8>,
    /// The ids that have been read so far. The hits of one batch mostly lie in a few containers.
    containers: HashMap<u32, Option<ObjectId>>,
}

impl<'a> Searcher<'a> {
    pub(super) fn new(run: &'a Run, resident: Option<Arc<Vec<u8>>>) -> Self {
        Self { run, resident, buffer: Vec::new(), containers: HashMap::new() }
    }

    /// Answers for each of `tags`, in any order.
    ///
    /// What the page cache lacks is asked for all at once, since a disk serves many reads almost
    /// as fast as one.
    pub(super) fn find_all<K>(
        &mut self,
        tags: impl Iterator<Item = (K, Tag)>,
        mut answer: impl FnMut(K, io::Result<Option<ObjectId>>),
    ) {
        let mut later = Vec::new();
        for (key, tag) in tags {
            match self.find(tag, Uncached::Defer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => later.push((key, tag)),
                found => answer(key, found),
            }
        }
        later.into_iter().for_each(|(key, tag)| answer(key, self.find(tag, Uncached::Wait)));
    }

    fn find(&mut self, tag: Tag, uncached: Uncached) -> io::Result<Option<ObjectId>> {
        let Some(entry) = self.find_entry(tag, uncached)? else { return Ok(None) };
        if let Some(known) = self.containers.get(&entry.container) {
            return Ok(*known);
        }
        let position = self.run.check_container(entry.container)?;
        let container = self.run.read_containers(position..position + 1)?.pop();
        self.containers.insert(position, container);
        Ok(container)
    }

    fn find_entry(&mut self, tag: Tag, uncached: Uncached) -> io::Result<Option<Entry>> {
        let mut candidates = self.run.bucket(tag);
        // Tags are uniform, so the bits below the bucket's say how far into it the tag is. The
        // guess has a standard deviation of at most half the root of the bucket's size.
        let fraction = tag.bits() << (u64::BITS - Tag::BITS + self.run.shape.directory_bits) >> 32;
        let mut guess = candidates.start + ((fraction * candidates.len() as u64) >> 32) as usize;
        let margin = candidates.len().isqrt().min(PAGE_ENTRIES) + 1;
        let mut step = margin;

        while !candidates.is_empty() {
            let start = guess.saturating_sub(margin).max(candidates.start);
            let window = start..(guess + margin).min(candidates.end);
            let stop = match self.search(window.clone(), tag, uncached)? {
                Ok(entry) => return Ok(Some(entry)),
                Err(stop) => stop,
            };
            // Strides double, up to a bisection, so skewed tags cost only a logarithm.
            if stop == window.start {
                candidates.end = window.start;
                guess = candidates.end - step.min(candidates.len() / 2);
            } else if stop == window.end {
                candidates.start = window.end;
                guess = candidates.start + step.min(candidates.len() / 2);
            } else {
                break;
            }
            step = step.saturating_mul(2);
        }
        Ok(None)
    }

    /// Bisects `window`, and gives the entry or else where it would be.
    fn search(
        &mut self,
        mut window: Range<usize>,
        tag: Tag,
        uncached: Uncached,
    ) -> io::Result<Result<Entry, usize>> {
        let (pages, first_entry) = match &self.resident {
            Some(pages) => (&pages[..], 0),
            None => {
                let pages = window.start / PAGE_ENTRIES..window.end.div_ceil(PAGE_ENTRIES);
                if uncached == Uncached::Wait {
                    self.run.read_pages(pages.clone(), &mut self.buffer)?;
                } else if !self.run.read_pages_if_cached(pages.clone(), &mut self.buffer)? {
                    return Err(ErrorKind::WouldBlock.into());
                }
                (&self.buffer[..], pages.start * PAGE_ENTRIES)
            }
        };
        while !window.is_empty() {
            let middle = window.start.midpoint(window.end);
            let entry = Entry::in_pages(pages, middle - first_entry);
            match entry.tag.cmp(&tag) {
                Ordering::Less => window.start = middle + 1,
                Ordering::Equal => return Ok(Ok(entry)),
                Ordering::Greater => window.end = middle,
            }
        }
        Ok(Err(window.start))
    }
}
