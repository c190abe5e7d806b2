//! Builds a manifest from entries in order, holding one open node for each level.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use tempfile::SpooledTempFile;

use super::index::Summary;
use super::leaf::LeafWriter;
use super::{MAX_NODE_ITEMS, MAX_NODE_PATH_BYTES};
use crate::{Entry, TreePath};

/// Finished nodes wait for the end of the content: in memory up to this size, then in a file.
const SPOOL_BYTES: usize = 32 << 20;
const MIN_NODE_BYTES: usize = 2 << 10;
const FULL_NODE_BYTES: usize = 48 << 10;

pub(crate) struct ManifestWriter {
    spool: BufWriter<SpooledTempFile>,
    leaf: LeafWriter,
    /// The open node of each level, from the leaves up.
    levels: Vec<OpenNode>,
    /// Whether all entries so far are directories that only lead to the first source.
    is_before_first_source: bool,
}

#[derive(Default)]
struct OpenNode {
    summary: Summary,
    /// The coded children, for an index node.
    body: Vec<u8>,
    last: TreePath,
    items: usize,
    path_bytes: usize,
}

impl OpenNode {
    fn note(&mut self, path: &TreePath) {
        if self.items == 0 {
            self.summary.first = path.clone();
        }
        self.items += 1;
        self.path_bytes += path.as_bytes().len();
    }

    /// Whether the node ends after `path`. Mostly the path decides, so that two versions of a
    /// tree are cut alike, even under another top directory.
    fn ends_after(&self, path: &TreePath, bytes: usize, level: usize) -> bool {
        let ends_by_name = || {
            let mut hasher = blake3::Hasher::new();
            for name in path.as_bytes().rsplit(|&byte| byte == b'/').take(2) {
                hasher.update(name);
            }
            hasher.finalize().as_bytes()[level % 32] == 0
        };
        // A node needs at least two items, or the levels would never narrow to one root.
        self.items >= 2
            && (self.items == MAX_NODE_ITEMS
                || bytes >= FULL_NODE_BYTES
                || self.path_bytes >= MAX_NODE_PATH_BYTES / 2
                || (bytes >= MIN_NODE_BYTES && ends_by_name()))
    }
}

impl ManifestWriter {
    pub(crate) fn new() -> Self {
        Self {
            spool: BufWriter::new(SpooledTempFile::new(SPOOL_BYTES)),
            leaf: LeafWriter::default(),
            levels: vec![OpenNode::default()],
            is_before_first_source: true,
        }
    }

    /// Adds an entry, whose path must be greater than the last one's.
    pub(crate) fn push(&mut self, entry: &Entry) -> io::Result<()> {
        // Directories such as /tmp change when the source does not, so they get their own leaf.
        if !entry.implied
            && std::mem::take(&mut self.is_before_first_source)
            && self.levels[0].items > 0
        {
            self.close(0)?;
        }
        let cursor = self.leaf.cursor();
        self.leaf.push(entry);
        let open = &mut self.levels[0];
        open.note(&entry.path);
        open.path_bytes += entry.link.as_ref().map_or(0, |link| link.first.as_bytes().len());
        open.summary.entries += 1;
        open.summary.advance =
            open.summary.advance.wrapping_add(self.leaf.cursor().wrapping_sub(cursor));
        let huge = self.leaf.len() >= 16 * FULL_NODE_BYTES;
        if huge || open.ends_after(&entry.path, self.leaf.len(), 0) {
            self.close(0)?;
        }
        Ok(())
    }

    /// Ends the manifest, which must have an entry, and returns its nodes and footer in order.
    pub(crate) fn finish(mut self) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        let mut level = 0;
        while level + 1 < self.levels.len() {
            if self.levels[level].items > 0 {
                self.close(level)?;
            }
            level += 1;
        }
        let footer = self.write_node(level)?.footer(level as u8);
        self.spool_piece(&footer)?;
        let mut spool = self.spool.into_inner()?;
        spool.rewind()?;
        let mut spool = BufReader::new(spool);
        let mut done = false;
        Ok(std::iter::from_fn(move || {
            let piece = (!done).then(|| read_piece(&mut spool))?;
            done = piece.as_ref().map_or(true, |piece| *piece == footer);
            Some(piece)
        }))
    }

    fn close(&mut self, level: usize) -> io::Result<()> {
        let child = self.write_node(level)?;
        if level + 1 == self.levels.len() {
            self.levels.push(OpenNode::default());
        }
        let parent = &mut self.levels[level + 1];
        child.put(&mut parent.body, &parent.last);
        parent.note(&child.first);
        parent.summary.entries += child.entries;
        parent.summary.bytes_below += child.bytes_below + child.node_bytes;
        parent.summary.advance = parent.summary.advance.wrapping_add(child.advance);
        parent.last = child.first;
        if parent.ends_after(&parent.last, parent.body.len(), level + 1) {
            self.close(level + 1)?;
        }
        Ok(())
    }

    fn write_node(&mut self, level: usize) -> io::Result<Summary> {
        let open = std::mem::take(&mut self.levels[level]);
        let node = match level {
            0 => self.leaf.finish(),
            _ => [&[level as u8][..], &open.body].concat(),
        };
        self.spool_piece(&node)?;
        Ok(Summary { node_bytes: node.len() as u64, ..open.summary })
    }

    fn spool_piece(&mut self, piece: &[u8]) -> io::Result<()> {
        self.spool.write_all(&piece.len().to_ne_bytes())?;
        self.spool.write_all(piece)
    }
}

fn read_piece(spool: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; size_of::<usize>()];
    spool.read_exact(&mut len)?;
    let mut piece = vec![0; usize::from_ne_bytes(len)];
    spool.read_exact(&mut piece)?;
    Ok(piece)
}
