//! Makes a snapshot of the tree that unpacking a tar archive would give.
//!
//! Content is appended in the archive's order. Entries wait in memory, to be sorted at the end.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::Read;
use std::mem::discriminant;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use rustix::process::{getgid, getuid};

use super::packer::Packer;
use super::small_files;
use super::tree::TreeWriter;
use crate::entry::HardLink;
use crate::extract::ORPHAN;
use crate::patterns::Matcher;
use crate::tarball::{Member, Members, TRUNCATED, UNLISTED_DIRECTORY_MODE, read_failed};
use crate::{Entry, Error, Kind, Problem, ProblemKind, Result, TreePath};

const LINK_TO_EXCLUDED: &str = "it is a hard link to a member that an exclude has left out, \
    and the archive has the content only there: exclude both, or neither";

/// Appends the content and then the manifest, and returns the manifest's length.
pub(crate) fn import(
    reader: impl Read,
    excluder: &Matcher,
    allow_empty: bool,
    packer: &mut Packer,
) -> Result<u64> {
    let mut members = Members::new(reader);
    let mut import = Import {
        packer,
        excluder,
        names: BTreeMap::new(),
        inodes: Vec::new(),
        replaced: Vec::new(),
        group: Vec::new(),
    };
    loop {
        let member = members.next(&mut || import.packer.tick())?;
        import.packer.reporter.add_all(members.take_problems());
        let Some(member) = member else { break };
        import.add(member, members.content())?;
    }
    let has_files = import.inodes.iter().any(|entry| !entry.is_directory());
    // If every member was skipped, the reasons for that make a better error than "no data".
    let is_all_skipped = import.names.is_empty() && !import.packer.reporter.report.is_complete();
    if !has_files && !is_all_skipped {
        if !allow_empty {
            return Err(Error::NoData("the tar archive has no file to save"));
        }
        import.add_root_if_alone();
    }
    import.finish()
}

struct Import<'a> {
    packer: &'a mut Packer,
    excluder: &'a Matcher,
    /// Each path's index in `inodes`. A later member replaces an earlier one.
    names: BTreeMap<TreePath, usize>,
    inodes: Vec<Entry>,
    /// Each path that a later member took over, with the index that it had before.
    replaced: Vec<(TreePath, usize)>,
    /// Small files that wait to share a chunk, each with its index in `inodes`.
    group: Vec<(usize, Vec<u8>)>,
}

impl Import<'_> {
    fn add(&mut self, member: Member, content: &mut impl Read) -> Result<()> {
        let Member { name, entry, hard_link_to, problems } = member;
        let shown = Path::new(OsStr::from_bytes(&name));
        let reporter = &mut self.packer.reporter;
        let Some(path) = kept_path(&name).filter(|path| !path.is_root() || entry.is_directory())
        else {
            reporter.problem(shown, ProblemKind::Skipped, "its name is unsafe or impossible");
            return Ok(());
        };
        if is_excluded(self.excluder, &path, entry.is_directory()) {
            return Ok(());
        }
        // Tar does not remove a directory that holds something either.
        let mut after = self.names.range((Bound::Excluded(&path), Bound::Unbounded));
        if !entry.is_directory() && after.next().is_some_and(|(next, _)| next.starts_with(&path)) {
            let reason = "an earlier member makes it a directory, which is not empty";
            reporter.add(Problem {
                is_leaf: true,
                ..Problem::new(shown, ProblemKind::Skipped, reason)
            });
            return Ok(());
        }
        if matches!(&entry.kind, Kind::Symlink(target) if target.is_empty() || target.contains(&0))
        {
            reporter.problem(shown, ProblemKind::Skipped, "no link can have its target");
            return Ok(());
        }
        reporter.add_all(problems);
        if let Some(target) = hard_link_to {
            let target = kept_path(&target);
            let inode = target.as_ref().and_then(|target| self.names.get(target).copied());
            match inode.filter(|&inode| !self.inodes[inode].is_directory() && !path.is_root()) {
                Some(inode) => self.name(path, inode),
                None if target.is_some_and(|it| is_excluded(self.excluder, &it, false)) => {
                    reporter.problem(shown, ProblemKind::Skipped, LINK_TO_EXCLUDED);
                }
                None => reporter.problem(shown, ProblemKind::Skipped, "it links to no saved file"),
            }
            return Ok(());
        }
        let inode = self.inodes.len();
        if small_files::is_small(entry.size) && entry.content.holes.is_empty() {
            let mut bytes = vec![0; entry.size as usize];
            content.read_exact(&mut bytes).map_err(read_failed)?;
            self.inodes.push(entry);
            self.group.push((inode, bytes));
            if small_files::ends_group(path.name(), self.group.len()) {
                self.flush_group()?;
            }
        } else {
            self.flush_group()?;
            let mut appended = self.packer.append(content.take(entry.stored_len()))?;
            if appended.len != entry.stored_len() {
                return Err(appended.failure.take().map_or(TRUNCATED, read_failed));
            }
            self.inodes.push(appended.place(entry));
        }
        self.name(path, inode);
        Ok(())
    }

    fn name(&mut self, path: TreePath, inode: usize) {
        if let Some(earlier) = self.names.insert(path.clone(), inode) {
            self.replaced.push((path, earlier));
        }
    }

    /// Gives a notice of each member whose content is in the snapshot under no name.
    fn report_replaced(&mut self, name_counts: &[u32]) {
        for (path, inode) in self.replaced.iter().filter(|(_, inode)| name_counts[*inode] == 0) {
            let (old, new) = (&self.inodes[*inode], &self.inodes[self.names[path]]);
            let reason = if discriminant(&old.kind) != discriminant(&new.kind) {
                "a later member of another type replaces it"
            } else if (&old.kind, old.size, &old.content.holes, old.content.digest)
                != (&new.kind, new.size, &new.content.holes, new.content.digest)
            {
                "the archive has it more than once, and only the last is kept"
            } else {
                continue;
            };
            self.packer.reporter.problem(path, ProblemKind::Notice, reason);
        }
    }

    /// Adds a root directory if there is no other entry, because a manifest needs at least one.
    fn add_root_if_alone(&mut self) {
        if self.names.is_empty() {
            self.names.insert(TreePath::default(), self.inodes.len());
            let (uid, gid) = (getuid().as_raw(), getgid().as_raw());
            let root = Entry::new(TreePath::default(), Kind::Directory, 0o755);
            self.inodes.push(Entry { uid, gid, mtime: SystemTime::now().into(), ..root });
        }
    }

    fn flush_group(&mut self) -> Result<()> {
        let group = std::mem::take(&mut self.group);
        let contents: Vec<&[u8]> = group.iter().map(|(_, bytes)| &bytes[..]).collect();
        for (&(inode, _), appended) in group.iter().zip(self.packer.append_together(&contents)?) {
            self.inodes[inode] = appended.place(self.inodes[inode].clone());
        }
        Ok(())
    }

    fn finish(mut self) -> Result<u64> {
        self.flush_group()?;
        let mut name_counts = vec![0u32; self.inodes.len()];
        self.names
            .values()
            .for_each(|&inode| name_counts[inode] = name_counts[inode].saturating_add(1));
        self.report_replaced(&name_counts);
        let mut first_names = HashMap::new();
        let mut tree = TreeWriter::new(self.packer);
        let mut previous = Entry::new(TreePath::default(), Kind::Directory, 0);
        for (path, inode) in self.names {
            tree.packer.tick()?;
            if !previous.is_directory() && path.starts_with(&previous.path) {
                tree.packer.reporter.problem(&path, ProblemKind::Skipped, ORPHAN);
                continue;
            }
            let mut entry = Entry { path, ..self.inodes[inode].clone() };
            // An archive need not list the directories above a member. They belong to root, as when
            // root unpacks it. An export knows them by that mode and by their lack of owners' names.
            let parents = std::iter::successors(entry.path.parent(), TreePath::parent);
            let missing: Vec<_> = parents.take_while(|up| !previous.path.starts_with(up)).collect();
            for path in missing.into_iter().rev() {
                let parent = Entry::new(path, Kind::Directory, UNLISTED_DIRECTORY_MODE);
                tree.add(&Entry { mtime: entry.mtime, implied: true, ..parent })?;
            }
            if name_counts[inode] > 1 {
                let first = first_names.entry(inode).or_insert_with(|| entry.path.clone()).clone();
                entry.link = Some(HardLink { first, names: name_counts[inode] });
            }
            tree.add(&entry)?;
            previous = entry;
        }
        tree.finish()
    }
}

fn is_excluded(excluder: &Matcher, path: &TreePath, is_directory: bool) -> bool {
    let mut parents = std::iter::successors(path.parent(), TreePath::parent);
    excluder.verdict(path, is_directory) == Some(true)
        || parents.any(|parent| excluder.verdict(&parent, true) == Some(true))
}

/// A member's name without any leading `/` and `..`, or `None` if a `..` comes after a real name.
fn kept_path(name: &[u8]) -> Option<TreePath> {
    let names = name.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    TreePath::parse(names.skip_while(|name| *name == b"..").collect::<Vec<_>>().join(&b'/'))
}
