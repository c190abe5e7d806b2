//! Adds up what takes the space in a snapshot.

use std::collections::HashSet;
use std::path::Path;

use crate::reader::manifest::ManifestReader;
use crate::{Archive, Entry, Error, Gap, Kind, Result, TreePath};

/// The size of a file, or of all that is under a directory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The file or the directory.
    pub path: TreePath,
    /// Whether it is a directory.
    pub is_directory: bool,
    /// Its content before deduplication, without holes and counting hard links once.
    pub bytes: u64,
    /// Its regular files.
    pub files: u64,
    /// What is directly in it, largest first, unless that lies deeper than was asked for.
    pub children: Vec<Usage>,
}

impl Usage {
    /// The deepest that [`Usage::of`] goes into detail.
    pub const MAX_DEPTH: usize = 64;

    /// Measures `path`, with details for `depth` levels below it. This fetches no content.
    ///
    /// For the empty path, it starts at the first directory that has more in it than one other
    /// directory. `on_gap` is told of each lost part of the manifest, which the sums then lack.
    pub async fn of(
        archive: &mut Archive,
        path: impl AsRef<Path>,
        depth: usize,
        mut on_gap: impl FnMut(&Gap),
    ) -> Result<Self> {
        let (mut manifest, mut top) = (archive.manifest(), TreePath::new(path));
        if top.is_root() {
            top = first_fork(&mut manifest).await?;
        }
        let mut ordinals = manifest.existing_subtree(top.clone()).await?;
        let mut sums = Sums::new(top, depth.min(Self::MAX_DEPTH));
        loop {
            match manifest.take(&mut ordinals).await {
                Ok(Some(entry)) => sums.add(&entry),
                Ok(None) => return Ok(sums.finish()),
                Err(Error::ListingLost(gap)) => on_gap(&gap),
                Err(error) => return Err(error),
            }
        }
    }
}

/// Goes down from the root for as long as a directory holds nothing but one other directory.
async fn first_fork(manifest: &mut ManifestReader<'_>) -> Result<TreePath> {
    let (mut fork, all) = (TreePath::default(), manifest.all());
    for ordinal in all.clone() {
        let entry = match manifest.at(ordinal).await {
            Err(Error::ListingLost(_)) => break,
            entry => entry?,
        };
        if !entry.is_directory() || manifest.subtree(&entry.path).await?.end < all.end {
            break;
        }
        fork = entry.path;
    }
    Ok(fork)
}

struct Sums {
    top: Usage,
    /// The paths from below `top` down to the last entry, as far as `depth` goes.
    open: Vec<Usage>,
    depth: usize,
    /// The first names, outside `top`, of the hard links that have been counted.
    counted: HashSet<TreePath>,
}

impl Sums {
    fn new(path: TreePath, depth: usize) -> Self {
        let top = Usage { path, is_directory: true, ..Usage::default() };
        Self { top, open: Vec::new(), depth, counted: HashSet::new() }
    }

    fn add(&mut self, entry: &Entry) {
        while self.open.last().is_some_and(|last| !entry.path.starts_with(&last.path)) {
            self.close();
        }
        let known = self.top.path.names().count() + self.open.len();
        for name in entry.path.names().skip(known).take(self.depth - self.open.len()) {
            let path = self.last().path.join(name);
            self.open.push(Usage { path, is_directory: true, ..Usage::default() });
        }
        let is_counted = entry.hard_link_to().is_some_and(|first| {
            first.starts_with(&self.top.path) || !self.counted.insert(first.clone())
        });
        let last = self.last();
        last.is_directory &= entry.is_directory() || last.path != entry.path;
        last.files += u64::from(entry.kind == Kind::File);
        last.bytes = last.bytes.saturating_add(if is_counted { 0 } else { entry.stored_len() });
    }

    fn close(&mut self) {
        let Some(mut done) = self.open.pop() else { return };
        sort(&mut done);
        let parent = self.last();
        parent.files += done.files;
        parent.bytes = parent.bytes.saturating_add(done.bytes);
        parent.children.push(done);
    }

    fn last(&mut self) -> &mut Usage {
        self.open.last_mut().unwrap_or(&mut self.top)
    }

    fn finish(mut self) -> Usage {
        while !self.open.is_empty() {
            self.close();
        }
        sort(&mut self.top);
        self.top
    }
}

fn sort(usage: &mut Usage) {
    usage.children.sort_by_key(|child| std::cmp::Reverse(child.bytes));
}
