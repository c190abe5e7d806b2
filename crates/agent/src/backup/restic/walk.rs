//! Goes through the trees of a snapshot, in the order of paths. It reads no content.

use std::collections::VecDeque;
use std::fmt;
use std::path::Path;

use rustic_core::Id;
use rustic_core::repofile::BlobType;

use super::node::{Node, Nodes, parse_tree};
use super::reader::Reader;
use super::snapshot::Snapshot;
use super::sources::Sources;
use super::storage::Failure;
use crate::disk::xattrs;
use crate::{Entry, Kind, Problem, ProblemKind, Result, TreePath, escape};

pub(super) enum Found {
    File(File),
    /// Anything but a regular file.
    Other(Entry),
    /// A directory whose list of files is lost.
    Unlisted(Entry),
    Problem(Problem),
}

/// A regular file, whose entry points at no content yet.
pub(super) struct File {
    pub entry: Entry,
    /// The pieces of its content, each with its length.
    pub blobs: Vec<(Id, u64)>,
    /// The numbers of its file system and its inode.
    pub inode: (u64, u64),
    /// How many names the inode had.
    pub names: u32,
}

pub(super) struct Walk<'a> {
    reader: &'a Reader,
    sources: Sources,
    levels: Vec<Level>,
    /// One node can give an entry and problems.
    found: VecDeque<Found>,
    has_met_windows: bool,
}

struct Level {
    path: TreePath,
    /// The nodes still to visit.
    nodes: Nodes,
    last_name: Vec<u8>,
    /// Whether the directory is a source, or lies in one.
    is_in_source: bool,
}

impl<'a> Walk<'a> {
    pub(super) fn new(reader: &'a Reader, snapshot: &Snapshot) -> Result<Self> {
        let (sources, levels, found) = Default::default();
        let mut walk = Self { reader, sources, levels, found, has_met_windows: false };
        let root = TreePath::default();
        let Some(nodes) = walk.list(&root, Some(snapshot.tree))? else { return Ok(walk) };
        walk.sources = Sources::new(&snapshot.paths, nodes.iter().map(|(name, _)| &name[..]));
        let is_in_source = walk.sources.has_root(nodes.iter().map(|(name, _)| &name[..]));
        if is_in_source {
            // restic keeps no metadata of the root, and makes the target of a restore with this mode.
            let ((uid, gid), mtime) = (snapshot.owner, snapshot.time.into());
            let entry = Entry::new(root.clone(), Kind::Directory, 0o700);
            walk.found.push_back(Found::Other(Entry { uid, gid, mtime, invented: true, ..entry }));
        }
        walk.levels.push(Level { path: root, nodes, last_name: Vec::new(), is_in_source });
        Ok(walk)
    }

    pub(super) fn next(&mut self) -> Result<Option<Found>> {
        while self.found.is_empty()
            && let Some(level) = self.levels.last_mut()
        {
            let Some((name, node)) = level.nodes.pop() else {
                self.levels.pop();
                continue;
            };
            let is_impossible = matches!(&name[..], b"" | b"." | b"..")
                || name.contains(&b'/')
                || name.contains(&0)
                || name == level.last_name;
            if is_impossible {
                let reason =
                    format!("it lists the impossible or repeated name '{}'", escape(&name));
                let directory = level.path.clone();
                self.report(&directory, ProblemKind::Skipped, reason);
                continue;
            }
            let (path, is_in_source) = (level.path.join(&name), level.is_in_source);
            level.last_name = name;
            self.visit(path, node, is_in_source)?;
        }
        Ok(self.found.pop_front())
    }

    fn visit(&mut self, path: TreePath, node: Node, is_in_source: bool) -> Result<()> {
        let entry = path.check_size().map_err(Into::into).and_then(|()| node.entry(path.clone()));
        let mut entry = match entry {
            Ok(entry) => entry,
            Err(reason) => {
                self.report(&path, ProblemKind::Skipped, reason);
                return Ok(());
            }
        };
        if !xattrs::fit(&entry.xattrs) {
            entry.xattrs.clear();
            self.report(&path, ProblemKind::Metadata, "its attributes exceed 4 MiB");
        }
        if node.generic_attributes.is_some() && !std::mem::replace(&mut self.has_met_windows, true)
        {
            let reason =
                "the attributes that only Windows has are not kept, here or of other files";
            self.report(&path, ProblemKind::Notice, reason);
        }
        match entry.kind {
            Kind::File => self.file(entry, node),
            Kind::Directory => match self.list(&path, node.subtree)? {
                Some(nodes) => {
                    let names = nodes.iter().map(|(name, _)| &name[..]);
                    entry.implied = !is_in_source && self.sources.only_leads_on(&path, names);
                    let is_in_source = !entry.implied;
                    self.levels.push(Level { path, nodes, last_name: Vec::new(), is_in_source });
                    self.found.push_back(Found::Other(entry));
                }
                // Nothing is known of what it held, so a restore must leave an existing one alone.
                None => self.found.push_back(Found::Unlisted(Entry { implied: true, ..entry })),
            },
            _ => self.found.push_back(Found::Other(entry)),
        }
        Ok(())
    }

    fn file(&mut self, mut entry: Entry, node: Node) {
        let with_len = |id: &Id| Ok((*id, self.reader.blob_len(id)?));
        let blobs: Vec<_> = match node.content.iter().flatten().map(with_len).collect() {
            Ok(blobs) => blobs,
            Err(failure) => return self.found.push_back(Found::Problem(lost(&entry, &failure))),
        };
        // Old versions of restic recorded the size that a file had before it was read.
        entry.size = blobs.iter().map(|(_, len)| len).sum();
        if let Some(size) = node.size.filter(|&size| size > entry.size) {
            let reason = format!("restic saved only {} of its {size} bytes", entry.size);
            self.report(&entry.path, ProblemKind::Changed, reason);
        }
        let inode = (node.device_id.unwrap_or_default(), node.inode.unwrap_or_default());
        let names = node.links.unwrap_or_default().try_into().unwrap_or(u32::MAX);
        self.found.push_back(Found::File(File { entry, blobs, inode, names }));
    }

    /// The nodes of a directory, or `None` after a report that they are lost.
    fn list(&mut self, path: &TreePath, tree: Option<Id>) -> Result<Option<Nodes>> {
        let reason = match tree.map(|tree| self.reader.blob(&tree, BlobType::Tree)).transpose() {
            Ok(json) => match json.and_then(|json| parse_tree(&json)) {
                Some(nodes) => return Ok(Some(nodes)),
                None => "restic's record of it is malformed".into(),
            },
            Err(Failure::Lost(reason)) => reason,
            Err(failure) => return Err(failure.into()),
        };
        self.report(path, ProblemKind::Skipped, format!("its list of files is lost: {reason}"));
        Ok(None)
    }

    fn report(&mut self, path: &TreePath, kind: ProblemKind, reason: impl fmt::Display) {
        let path = if path.is_root() { Path::new(".") } else { path.as_path() };
        self.found.push_back(Found::Problem(Problem::new(path, kind, reason)));
    }
}

/// The problem of a file that is left out, because some of its content is lost.
pub(super) fn lost(file: &Entry, failure: &Failure) -> Problem {
    Problem { is_leaf: true, ..Problem::new(&file.path, ProblemKind::Skipped, failure) }
}
