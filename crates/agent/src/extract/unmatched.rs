//! Finds the includes that match nothing.

use std::ffi::OsString;

use super::Filter;
use crate::event::Reporter;
use crate::patterns::Matcher;
use crate::reader::unsaved::Unsaved;
use crate::{Patterns, ProblemKind, Result, TreePath};

/// A path is tried on each pattern of a group only if the group as a whole matches it. That keeps a
/// list of thousands of patterns quick.
const GROUP_PATTERNS: usize = 64;

/// The includes that have matched no entry so far.
#[derive(Default)]
pub(crate) struct Unmatched {
    groups: Vec<(Matcher, Vec<(String, Matcher)>)>,
    /// Those that are neither a path of the snapshot nor a pattern.
    hopeless: Vec<OsString>,
}

impl Unmatched {
    pub(crate) fn new(patterns: &Patterns, hopeless: Vec<OsString>) -> Result<Self> {
        let texts: Vec<_> = patterns.texts().filter(|text| !text.starts_with('!')).collect();
        let single = |text: &&str| Ok((text.to_string(), Patterns::new([text])?.selector()?));
        let group = |texts: &[&str]| {
            Ok((
                Patterns::new(texts)?.selector()?,
                texts.iter().map(single).collect::<Result<_>>()?,
            ))
        };
        Ok(Self {
            groups: texts.chunks(GROUP_PATTERNS).map(group).collect::<Result<_>>()?,
            hopeless,
        })
    }

    /// Forgets the patterns that match `path`.
    pub(crate) fn see(&mut self, path: &TreePath, is_directory: bool) {
        self.groups.retain_mut(|(group, singles)| {
            if group.verdict(path, is_directory).is_some() {
                singles.retain(|(_, single)| single.verdict(path, is_directory).is_none());
            }
            !singles.is_empty()
        });
    }

    /// The patterns that have matched nothing.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().flat_map(|(_, singles)| singles).map(|(text, _)| &text[..])
    }

    /// Names the includes, except one whose path is named already as something that is `unsaved`.
    /// Also gives notice of the excludes that have been of no use.
    pub(crate) fn report(self, filter: &Filter, unsaved: &Unsaved, reporter: &mut Reporter) {
        let patterns = self.groups.into_iter().flat_map(|(_, singles)| singles);
        for text in patterns.map(|(text, _)| text.into()).chain(self.hopeless) {
            let path = filter.base.join_path(&TreePath::new(&text));
            if unsaved.is_vague() || !unsaved.may_hide(&path) {
                reporter.problem(text, ProblemKind::Unmatched, "this include matches nothing");
            }
        }
        reporter.add_all(filter.unused_excludes());
    }
}
