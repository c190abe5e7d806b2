//! Prepares patterns for leaving paths out, and finds those that will leave nothing out.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::forms::{Anchor, Form, Surroundings, forms};
use super::globs::{NameGlob, lowercase, plain_name};
use super::matcher::{CompiledList, Globs};
use super::{Matcher, Pattern, Patterns};
use crate::{Problem, ProblemKind, Result, TreePath};

const UNREACHABLE: &str = "this pattern can match nothing under the sources: check its spelling";
const ONLY_LINK: &str =
    "this pattern matches only a symbolic link: add a / to it to match what that leads to";
const UNUSED: &str = "this pattern has left nothing out: check its spelling";

/// Two lists of excludes, of which the second ignores case. Either can leave a path out.
pub(crate) struct Excludes {
    lists: [Vec<Exclude>; 2],
    is_on_disk: bool,
}

struct Exclude {
    text: String,
    negated: bool,
    forms: Vec<Form>,
}

/// A place that a backup saves with all that is under it.
pub(crate) struct SourcePlace {
    /// A path by which it can be opened.
    pub location: PathBuf,
    pub kept: TreePath,
    pub absolute: Vec<TreePath>,
    /// It is left out itself if a pattern matches a directory above it.
    pub can_be_excluded: bool,
}

impl Excludes {
    /// For the paths of a snapshot or an archive.
    pub(crate) fn of_archive(lists: [&Patterns; 2]) -> Result<Self> {
        let here = std::env::current_dir().ok();
        Self::new(lists, Surroundings { working_directory: here.as_deref(), is_on_disk: false })
    }

    /// For a walk whose relative paths start from `directory`.
    pub(crate) fn on_disk(lists: [&Patterns; 2], directory: &Path) -> Result<Self> {
        let here = directory.join(".").canonicalize().ok();
        Self::new(lists, Surroundings { working_directory: here.as_deref(), is_on_disk: true })
    }

    fn new(lists: [&Patterns; 2], around: Surroundings<'_>) -> Result<Self> {
        let exclude = |pattern: &Pattern| {
            let forms =
                forms(pattern.without_negation(), around).map_err(|it| pattern.refused(it))?;
            Ok(Exclude { text: pattern.text.clone(), negated: pattern.negated, forms })
        };
        let [exact, ignoring_case] =
            lists.map(|list| list.0.iter().map(exclude).collect::<Result<Vec<_>>>());
        Ok(Self { lists: [exact?, ignoring_case?], is_on_disk: around.is_on_disk })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    /// `roots` pairs the kept path of each source, and of each directory on the way to one, with each
    /// of its absolute paths.
    pub(crate) fn matcher(&self, roots: &[(TreePath, TreePath)]) -> Result<Matcher> {
        let lists = self.lists.iter().zip([false, true]).filter(|(list, _)| !list.is_empty());
        let lists = lists.map(|(list, ignores_case)| self.compile(list, ignores_case));
        Ok(Matcher::new(lists.collect::<Result<_>>()?, roots))
    }

    /// A notice for each pattern that looks like a path, and cannot match under any of `sources`.
    pub(crate) fn unreachable(&self, sources: &[SourcePlace]) -> Vec<Problem> {
        let notice = |(exclude, ignores_case): (&Exclude, bool)| {
            let can_match = |form: &Form| sources.iter().any(|it| it.has(form, ignores_case));
            let links = exclude.forms.iter().filter(|form| !form.is_directory);
            let reason = if links.filter_map(Form::link_target).any(|form| can_match(&form)) {
                ONLY_LINK
            } else if exclude.forms.iter().any(can_match) {
                return None;
            } else {
                UNREACHABLE
            };
            Some(Problem::new(&exclude.text, ProblemKind::Notice, reason))
        };
        self.all().filter_map(notice).collect()
    }

    /// A notice for each pattern that looks like a path, and that its `matcher` has had no use for.
    pub(crate) fn unused(&self, matcher: &Matcher) -> Vec<Problem> {
        let is_path = |it: &Exclude| it.forms.iter().all(|form| form.anchor != Anchor::Anywhere);
        let unused = self.all().zip(matcher.used()).filter(|((it, _), used)| !used && is_path(it));
        unused.map(|((it, _), _)| Problem::new(&it.text, ProblemKind::Notice, UNUSED)).collect()
    }

    /// Each pattern, and whether it ignores case.
    fn all(&self) -> impl Iterator<Item = (&Exclude, bool)> {
        let [exact, ignoring_case] = &self.lists;
        exact.iter().map(|it| (it, false)).chain(ignoring_case.iter().map(|it| (it, true)))
    }

    fn compile(&self, list: &[Exclude], ignores_case: bool) -> Result<CompiledList> {
        let globs = |is_wanted: &dyn Fn(Anchor) -> bool| {
            Globs::new(list.iter().enumerate().flat_map(|(position, exclude)| {
                let globs = exclude.forms.iter().filter(|it| is_wanted(it.anchor)).map(Form::glob);
                let globs = globs.map(|glob| if ignores_case { glob.to_lowercase() } else { glob });
                globs.map(move |glob| (position, exclude.negated, glob))
            }))
        };
        let on_disk = self.is_on_disk;
        Ok(CompiledList {
            kept: globs(&|anchor| anchor != Anchor::Disk || !on_disk)?,
            absolute: globs(&|anchor| on_disk && matches!(anchor, Anchor::Root | Anchor::Disk))?,
            from_source: globs(&|anchor| on_disk && anchor == Anchor::Source)?,
            ignores_case,
            is_used: list.iter().map(|_| AtomicBool::new(false)).collect(),
        })
    }
}

impl SourcePlace {
    /// Whether `form` can match this place or something under it.
    fn has(&self, form: &Form, ignores_case: bool) -> bool {
        let leads_in = |path: &TreePath, skipped| {
            self.has_below(path.names().skip(skipped).collect(), form, ignores_case)
        };
        let by_absolute = || self.absolute.iter().any(|path| leads_in(path, 0));
        match form.anchor {
            Anchor::Anywhere => true,
            Anchor::Root => leads_in(&self.kept, 0) || by_absolute(),
            Anchor::Disk => by_absolute(),
            Anchor::Source => (0..=self.kept.names().count()).any(|it| leads_in(&self.kept, it)),
        }
    }

    /// Like [`SourcePlace::has`], where `route` is the names from the form's anchor to this place.
    fn has_below(&self, route: Vec<&[u8]>, form: &Form, ignores_case: bool) -> bool {
        let mut globs = form.names.iter();
        for name in route {
            let Some(glob) = globs.next() else { return self.can_be_excluded };
            let is_match = match ignores_case {
                _ if glob == "**" => return true,
                true => matches(&glob.to_lowercase(), &lowercase(name)),
                false => matches(glob, name),
            };
            if !is_match {
                return false;
            }
        }
        if globs.len() == 0 || ignores_case {
            return globs.len() > 0 || !self.kept.is_root();
        }
        let plain: Vec<_> = globs.clone().map_while(|glob| plain_name(glob)).collect();
        let is_directory = form.is_directory || plain.len() < globs.len();
        match self.location.join(plain.join("/")).symlink_metadata() {
            Ok(found) => found.is_dir() || !is_directory,
            Err(error) => !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        }
    }
}

fn matches(glob: &str, name: &[u8]) -> bool {
    match plain_name(glob) {
        Some(plain) => plain.as_bytes() == name,
        // A glob that is malformed on its own is part of a pair of braces that spans names.
        None => glob == "*" || NameGlob::new(glob).is_none_or(|glob| glob.matches(name)),
    }
}
