//! Brings the excludes and the roots of a walk together, before it starts.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};

use super::roots::{Origin, Root};
use super::walk_options::WalkOptions;
use crate::disk::FileStatus;
use crate::event::Reporter;
use crate::patterns::{Excludes, Matcher, SourcePlace};
use crate::{Problem, ProblemKind, Result, TreePath};

/// Machines share their files of patterns, so a backup may have no use for very many of them.
const MAX_NAMED_PATTERNS: usize = 20;
/// With more sources than this, a pattern is only checked for naming something that exists.
const MAX_COMPARED_SOURCES: usize = 64;

type Roots = BTreeMap<TreePath, Root>;

/// Makes the matcher for a walk of `roots`, and names the patterns that can match nothing in it.
/// Relative paths start in `directory`.
pub(super) fn matcher(
    roots: &Roots,
    directory: &Path,
    options: &WalkOptions,
    names_all: bool,
    reporter: &mut Reporter,
) -> Result<Matcher> {
    let excludes = Excludes::on_disk(options.patterns(), directory)?;
    if excludes.is_empty() {
        return excludes.matcher(&[]);
    }
    let spellings = Spellings::new();
    let mut notices = excludes.unreachable(&source_places(roots, directory, &spellings));
    if !names_all && notices.len() > MAX_NAMED_PATTERNS {
        let others = notices.len() - MAX_NAMED_PATTERNS;
        notices.truncate(MAX_NAMED_PATTERNS);
        if let Some(Problem { reason, .. }) = notices.last_mut() {
            *reason += &format!("; --dry-run names {others} more such patterns");
        }
    }
    reporter.add_all(notices);
    // A file's absolute paths follow from those of its directory, if that is a root too.
    let needs_own = |(kept, root): &(&TreePath, &Root)| {
        root.is_directory() || kept.parent().is_none_or(|parent| parent.is_root())
    };
    let pairs = roots.iter().filter(needs_own).flat_map(|(kept, root)| {
        spellings.of(&root.location, root.is_directory()).into_iter().map(|it| (kept.clone(), it))
    });
    excludes.matcher(&pairs.collect::<Vec<_>>())
}

/// Removes the listed paths that a walk from above would leave out. A named one stays, with a notice.
pub(super) fn apply(
    roots: &mut Roots,
    matcher: &Matcher,
    options: &WalkOptions,
    reporter: &mut Reporter,
) {
    let markers = options.markers();
    let is_marked = |root: &Root| {
        let has_marker = |dir| markers.iter().any(|marker| marker.is_in(AsFd::as_fd(&dir)));
        root.is_directory() && !markers.is_empty() && root.place().handle().is_ok_and(has_marker)
    };
    let is_under = |path: &TreePath, top: &Option<TreePath>| {
        top.as_ref().is_some_and(|top| path.starts_with(top))
    };
    // The outermost directory whose contents are left out, and the outermost source.
    let (mut closed, mut source) = (None, None);
    let (mut first_left_out, mut left_out) = (None, 0);
    roots.retain(|path, root| {
        let is_excluded = matcher.verdict(path, root.is_directory()) == Some(true)
            || root.status.is_some_and(|status| options.is_too_large(&status));
        let (is_named, is_shut_in) = (root.origin == Origin::Named, is_under(path, &closed));
        if is_named && is_excluded {
            let reason = "saved although an exclude matches it, because it is named as a source";
            reporter.problem(&root.on_disk, ProblemKind::Notice, reason);
        }
        if !is_shut_in && ((is_excluded && !is_named) || is_marked(root)) {
            closed = Some(path.clone());
        }
        let stays = root.origin != Origin::Listed || !(is_excluded || is_shut_in);
        if root.origin != Origin::Implied && !is_under(path, &source) {
            if stays {
                source = Some(path.clone());
            } else {
                first_left_out.get_or_insert_with(|| root.on_disk.clone());
                left_out += 1;
            }
        }
        // What is named below it still needs it as a directory on the way.
        if !stays && root.is_directory() {
            root.origin = Origin::Implied;
        }
        stays || root.is_directory()
    });
    if let Some(first) = first_left_out {
        let others = match left_out - 1 {
            0 => String::new(),
            others => format!(", and so are {others} more listed paths"),
        };
        let reason = format!("it is listed, but is left out because of an exclude{others}");
        reporter.problem(first, ProblemKind::Notice, reason);
    }
    remove_dead_ends(roots);
}

/// Removes the directories that no longer lead to a source.
fn remove_dead_ends(roots: &mut Roots) {
    let (mut next_source, mut dead_ends) = (None::<&TreePath>, Vec::new());
    for (path, root) in roots.iter().rev() {
        if root.origin != Origin::Implied {
            next_source = Some(path);
        } else if !next_source.is_some_and(|source| source.starts_with(path)) {
            dead_ends.push(path.clone());
        }
    }
    dead_ends.iter().for_each(|path| drop(roots.remove(path)));
}

/// The sources, or if they are many, the directories that hold them all.
fn source_places(roots: &Roots, directory: &Path, spellings: &Spellings) -> Vec<SourcePlace> {
    let place = |kept, location: PathBuf, is_directory, can_be_excluded| SourcePlace {
        absolute: spellings.of(&location, is_directory),
        location,
        kept,
        can_be_excluded,
    };
    let mut sources: Vec<_> = roots.iter().filter(|it| it.1.origin != Origin::Implied).collect();
    let is_few = |sources: &Vec<_>| sources.len() <= MAX_COMPARED_SOURCES;
    if !is_few(&sources) {
        sources.dedup_by(|later, earlier| later.0.starts_with(earlier.0));
    }
    if !is_few(&sources) {
        let common = sources.iter().fold(sources[0].0.clone(), |all, it| all.common_part(it.0));
        let Some(root) = roots.get_key_value(&common) else {
            let tops = [directory.join("."), "/".into()];
            return tops.map(|top| place(TreePath::default(), top, true, true)).into();
        };
        sources = vec![root];
    }
    let places = sources.into_iter().map(|(kept, root)| {
        place(
            kept.clone(),
            root.location.clone(),
            root.is_directory(),
            root.origin != Origin::Named,
        )
    });
    places.collect()
}

/// Gives the absolute paths by which a user may know a place.
struct Spellings {
    /// The working directory's real path, and the one by which the shell has got there.
    working_directories: Vec<PathBuf>,
}

impl Spellings {
    fn new() -> Self {
        let inode = |path: &Path| FileStatus::following(path).ok().map(|status| status.inode);
        let of_shell = std::env::var_os("PWD").map(PathBuf::from);
        let of_shell = of_shell.filter(|it| it.is_absolute() && inode(it) == inode(Path::new(".")));
        Self { working_directories: std::env::current_dir().into_iter().chain(of_shell).collect() }
    }

    fn of(&self, location: &Path, is_directory: bool) -> Vec<TreePath> {
        let real = match (location.parent(), location.file_name()) {
            (Some(parent), Some(name)) if !is_directory => {
                parent.join(".").canonicalize().map(|parent| parent.join(name))
            }
            _ => location.canonicalize(),
        };
        let given = self.working_directories.iter().map(|here| here.join(location));
        let given = given.chain(location.is_absolute().then(|| location.into()));
        let plain = given.filter(|path| path.components().all(|it| it != Component::ParentDir));
        let mut all: Vec<_> = plain.chain(real).map(TreePath::new).collect();
        all.sort();
        all.dedup();
        all
    }
}
