//! Makes the target's names share inodes exactly as the snapshot's do.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::create::{self, NewInode};
use super::file::{FileMaker, Flaws, Missing};
use super::flags::{LOCKS, Unlocked};
use super::plan::{Likeness, Plan, Work};
use super::salvage;
use crate::disk::{Inode, NameAt};
use crate::{Kind, Problem, ProblemKind, Result, TreePath};

/// The survey's part: it corrects plans that were each made without regard to the others.
#[derive(Default)]
pub(super) struct LinkPlanner {
    /// By the first selected name of each hard-linked entry: the name that later ones are linked
    /// to, and its inode if the target has that already.
    sources: HashMap<TreePath, (TreePath, Option<Inode>)>,
    /// The target's inodes with several names that stay in use for an entry.
    claimed: HashSet<Inode>,
}

impl LinkPlanner {
    /// Takes plans in their order.
    pub(super) fn settle(&mut self, plan: &mut Plan) {
        let mut group = plan.entry.link.as_ref().map(|_| plan.entry.path.clone());
        if let Some(first) = plan.first.take() {
            if let Some((source, inode)) = self.sources.get(&first) {
                let is_linked = inode.is_some() && plan.old.map(|old| old.inode) == *inode;
                if is_linked && matches!(plan.work, Work::Make) {
                    plan.work = Work::Nothing;
                }
                plan.first = Some(source.clone());
                return;
            }
            // No earlier name has the right content, so this one gets it.
            group = Some(first);
        }
        let is_right = plan.likeness != Likeness::None;
        let mut stays = match plan.work {
            Work::Nothing | Work::Mend => plan.old,
            Work::Keep if is_right => plan.old,
            Work::Copy | Work::Make => None,
            Work::Keep | Work::Skip(_) => return,
        };
        if stays.is_some_and(|old| old.names > 1 && !self.claimed.insert(old.inode)) {
            plan.work = match plan.work {
                Work::Keep => return,
                _ if plan.entry.kind == Kind::File && plan.likeness == Likeness::Proven => {
                    Work::Copy
                }
                _ => Work::Make,
            };
            stays = None;
        }
        if let Some(group) = group {
            self.sources.insert(group, (plan.entry.path.clone(), stays.map(|old| old.inode)));
        }
    }
}

/// The restorer's part. Links are made only to what this restore has made or checked.
#[derive(Default)]
pub(super) struct Linker {
    /// By the path of each such entry: where it is in the target, and its lost ranges.
    sources: HashMap<TreePath, (TreePath, Missing)>,
}

impl Linker {
    /// Notes that the entry of `plan` is now in the directory at `location`.
    pub(super) fn remember(&mut self, plan: &Plan, location: &TreePath, missing: &Missing) {
        if plan.entry.link.is_some() && plan.first.is_none() {
            let source = (location.join(plan.name()), missing.clone());
            self.sources.insert(plan.entry.path.clone(), source);
        }
    }

    /// Makes a later name of `first`, or a copy if the target cannot hold the link. The outer error
    /// ends the restore.
    pub(super) fn link(
        &self,
        root: BorrowedFd<'_>,
        maker: &FileMaker,
        plan: &mut Plan,
        first: &TreePath,
    ) -> Result<io::Result<Flaws>> {
        let Some((source, missing)) = self.sources.get(first) else {
            return Ok(Err(io::Error::other(format!(
                "it is a hard link to {first}, which was skipped"
            ))));
        };
        let dir = match create::descend(root, source.parent().unwrap_or_default().names()) {
            Ok(dir) => dir,
            Err(cause) => return Ok(Err(cause)),
        };
        let from = NameAt { dir: dir.as_fd(), name: source.name() };
        if !missing.is_empty() {
            let flaws = Flaws { missing: missing.clone(), ..Flaws::default() };
            return Ok(link_damaged(from, maker, plan, missing).map(|()| flaws));
        }
        let cause = match link_whole(from, maker, plan) {
            Ok(()) => return Ok(Ok(Flaws::default())),
            Err(cause) => cause,
        };
        let refusals = [Errno::PERM, Errno::XDEV, Errno::MLINK, Errno::NOTSUP, Errno::NOSYS];
        if !Errno::from_io_error(&cause).is_some_and(|errno| refusals.contains(&errno)) {
            return Ok(Err(cause));
        }
        let copied = if plan.entry.kind == Kind::File {
            maker.copy(from, plan)?
        } else {
            maker.special(plan)
        };
        Ok(copied.map(|mut flaws| {
            let reason = format!("restored as a copy of {first}, and not as a hard link: {cause}");
            flaws.problems.push(Problem::new(&plan.entry.path, ProblemKind::Metadata, reason));
            flaws
        }))
    }
}

fn new_link<'a>(from: NameAt<'_>, maker: &'a FileMaker) -> io::Result<NewInode<'a>> {
    let link =
        |to: NameAt<'_>| rustix::fs::linkat(from.dir, from.name, to.dir, to.name, AtFlags::empty());
    Ok(NewInode::make(maker.dir.as_fd(), link)?.0)
}

fn link_whole(from: NameAt<'_>, maker: &FileMaker, plan: &mut Plan) -> io::Result<()> {
    let flags = plan.entry.flags;
    let _unlocked = if flags & LOCKS == 0 { None } else { Unlocked::at(from, flags)? };
    new_link(from, maker)?.keep(plan)
}

/// Links what was kept of a damaged file, if anything was.
fn link_damaged(
    from: NameAt<'_>,
    maker: &FileMaker,
    plan: &Plan,
    missing: &Missing,
) -> io::Result<()> {
    let kept = |name| salvage::kept_name(&plan.entry, name, missing, maker.job.snapshot);
    let (Some(source), Some(name)) = (kept(from.name), kept(plan.name())) else { return Ok(()) };
    new_link(NameAt { name: &source, ..from }, maker)?.replace(&name, 0)
}
