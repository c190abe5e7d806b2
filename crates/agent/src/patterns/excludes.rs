//! Prepares patterns for leaving paths out, and finds those that will leave nothing out.

use std::path::Path;

use super::forms::{Anchor, Form, Surroundings, forms};
use super::glob_set::Globs;
use super::matcher::{CompiledList, Usage};
use super::{Matcher, Pattern, Patterns, SourcePlace};
use crate::{Problem, ProblemKind, Result, TreePath};

const UNREACHABLE: &str = "this pattern can match nothing under the sources: check its spelling";
const NOT_AT_SOURCE: &str = "this pattern can match nothing directly under a source: \
    check its spelling, or start it with **/ to match at any depth";
const NOT_DEEPER: &str = "this pattern matches only from a source, so deeper paths like it are saved: \
    start it with **/ to leave those out too, or give it as a full path";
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
    /// It has been named as unable to match.
    is_unreachable: bool,
}

impl Exclude {
    fn starts_at_source(&self) -> bool {
        self.forms.iter().any(|form| form.anchor == Anchor::Source)
    }

    /// Why it cannot match under any of `sources`, if it cannot.
    fn obstacle(&self, sources: &[SourcePlace], ignores_case: bool) -> Option<&'static str> {
        let can_match = |form: &Form| sources.iter().any(|it| it.has(form, ignores_case));
        let links = self.forms.iter().filter(|form| !form.is_directory);
        if links.flat_map(Form::link_targets).any(|form| can_match(&form)) {
            Some(ONLY_LINK)
        } else if self.forms.iter().any(can_match) {
            None
        } else {
            Some(if self.starts_at_source() { NOT_AT_SOURCE } else { UNREACHABLE })
        }
    }
}

impl Excludes {
    /// For the paths of a snapshot or an archive.
    pub(crate) fn of_archive(lists: [&Patterns; 2]) -> Result<Self> {
        let here = std::env::current_dir().ok();
        let working_directory = here.as_deref();
        Self::new(lists, Surroundings { working_directory, is_on_disk: false, is_at_top: false })
    }

    /// For a walk whose relative paths start from `directory`, which is empty for the working one.
    pub(crate) fn on_disk(lists: [&Patterns; 2], directory: &Path) -> Result<Self> {
        let here = directory.join(".").canonicalize().ok();
        let (working_directory, is_at_top) = (here.as_deref(), !directory.as_os_str().is_empty());
        Self::new(lists, Surroundings { working_directory, is_on_disk: true, is_at_top })
    }

    fn new(lists: [&Patterns; 2], around: Surroundings<'_>) -> Result<Self> {
        let exclude = |pattern: &Pattern| {
            let forms =
                forms(pattern.without_negation(), around).map_err(|it| pattern.refused(it))?;
            let (text, negated) = (pattern.text.clone(), pattern.negated);
            Ok(Exclude { text, negated, forms, is_unreachable: false })
        };
        let [exact, ignoring_case] =
            lists.map(|list| list.0.iter().map(exclude).collect::<Result<Vec<_>>>());
        Ok(Self { lists: [exact?, ignoring_case?], is_on_disk: around.is_on_disk })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    /// `sources` pairs the kept path of each source directory with each of its absolute paths.
    pub(crate) fn matcher(&self, sources: &[(TreePath, TreePath)]) -> Result<Matcher> {
        let lists = self.lists.iter().zip([false, true]).filter(|(list, _)| !list.is_empty());
        let lists = lists.map(|(list, ignores_case)| self.compile(list, ignores_case));
        Ok(Matcher::new(lists.collect::<Result<_>>()?, sources))
    }

    /// Fits the patterns to `sources`, and returns a notice for each that looks like a path and
    /// cannot match under any of them.
    pub(crate) fn fit_to(&mut self, sources: &[SourcePlace]) -> Vec<Problem> {
        let mut notices = Vec::new();
        for (list, ignores_case) in self.lists.iter_mut().zip([false, true]) {
            for exclude in list {
                // `data/**` must not empty a source just because the backup runs above some `data`.
                if exclude.starts_at_source() && !exclude.negated {
                    let empties =
                        |form: &Form| sources.iter().any(|it| it.is_emptied_by(form, ignores_case));
                    exclude.forms.retain(|form| form.anchor != Anchor::Disk || !empties(form));
                }
                if let Some(reason) = exclude.obstacle(sources, ignores_case) {
                    exclude.is_unreachable = true;
                    notices.push(Problem::new(&exclude.text, ProblemKind::Notice, reason));
                }
            }
        }
        notices
    }

    /// A notice for each pattern that its `matcher` would have had more use for at any depth.
    pub(crate) fn too_shallow(&self, matcher: &Matcher) -> Vec<Problem> {
        let all = self.all().zip(matcher.would_match_deeper());
        let shallow =
            all.filter(|(it, would_match)| *would_match && !it.negated && !it.is_unreachable);
        shallow.map(|(it, _)| Problem::new(&it.text, ProblemKind::Notice, NOT_DEEPER)).collect()
    }

    /// A notice for each pattern that looks like a path, and that its `matcher` has had no use for.
    pub(crate) fn unused(&self, matcher: &Matcher) -> Vec<Problem> {
        let is_path = |it: &Exclude| it.forms.iter().all(|form| form.anchor != Anchor::Anywhere);
        let unused = self.all().zip(matcher.used()).filter(|(it, used)| !used && is_path(it));
        unused.map(|(it, _)| Problem::new(&it.text, ProblemKind::Notice, UNUSED)).collect()
    }

    fn all(&self) -> impl Iterator<Item = &Exclude> {
        self.lists.iter().flatten()
    }

    fn compile(&self, list: &[Exclude], ignores_case: bool) -> Result<CompiledList> {
        let globs = |start: &str, is_wanted: &dyn Fn(Anchor) -> bool| {
            Globs::new(list.iter().enumerate().flat_map(|(position, exclude)| {
                let globs = exclude.forms.iter().filter(|it| is_wanted(it.anchor));
                let globs = globs.map(|form| format!("{start}{}", form.glob()));
                let globs = globs.map(|glob| if ignores_case { glob.to_lowercase() } else { glob });
                globs.map(move |glob| (position, exclude.negated, glob))
            }))
        };
        let on_disk = self.is_on_disk;
        let is_from_source = |anchor| on_disk && anchor == Anchor::Source;
        Ok(CompiledList {
            kept: globs("", &|anchor| anchor != Anchor::Disk || !on_disk)?,
            absolute: globs("", &|it| on_disk && matches!(it, Anchor::Root | Anchor::Disk))?,
            from_source: globs("", &is_from_source)?,
            deeper: globs("**", &is_from_source)?,
            ignores_case,
            usage: list.iter().map(|_| Usage::default()).collect(),
        })
    }
}
