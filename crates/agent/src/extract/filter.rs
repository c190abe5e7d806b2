//! Says which paths an [`Extract`] takes.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::{Extract, Unmatched, pasted};
use crate::patterns::Matcher;
use crate::reader::manifest::ManifestReader;
use crate::{Error, Patterns, Result, TreePath};

/// An [`Extract`] whose paths have been looked up. Its methods take paths relative to `base`.
#[derive(Default)]
pub(crate) struct Filter {
    /// The directory of the snapshot that becomes the top.
    pub base: TreePath,
    /// The path of the snapshot outside which nothing is taken. It is `base`, or a file in that.
    pub top: TreePath,
    /// Without these, everything is included.
    include: Option<Rules>,
    exclude: Option<Rules>,
}

/// Exact paths, and patterns for the rest.
struct Rules {
    paths: HashSet<TreePath>,
    patterns: Patterns,
    matcher: Matcher,
}

impl Rules {
    fn new(paths: HashSet<TreePath>, patterns: Patterns) -> Result<Option<Self>> {
        let (is_empty, matcher) = (paths.is_empty() && patterns.is_empty(), patterns.selector()?);
        Ok((!is_empty).then_some(Self { paths, patterns, matcher }))
    }

    fn verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        self.paths
            .contains(path)
            .then_some(true)
            .or_else(|| self.matcher.verdict(path, is_directory))
    }

    /// The verdicts on `path` and on the directories above it, the nearest first.
    fn verdicts(&self, path: &TreePath, is_directory: bool) -> impl Iterator<Item = bool> {
        let parents = std::iter::successors(path.parent(), TreePath::parent);
        let above = parents.filter_map(|parent| self.verdict(&parent, true));
        self.verdict(path, is_directory).into_iter().chain(above)
    }
}

impl Filter {
    /// Also returns the includes that are not known to match anything yet.
    pub(crate) async fn new(
        manifest: &mut ManifestReader<'_>,
        extract: &Extract,
    ) -> Result<(Self, Unmatched)> {
        let text = extract.subfolder.as_os_str().as_bytes();
        let (top, is_directory) = match pasted::find(manifest, &TreePath::default(), text).await? {
            Some(found) => found,
            // Its own entry may be lost while others under it are not.
            None => {
                let top = TreePath::new(&extract.subfolder);
                manifest.existing_subtree(top.clone()).await.map(|_| (top, true))?
            }
        };
        let base = if is_directory { top.clone() } else { top.parent().unwrap_or_default() };
        let mut filter = Self { base, top, ..Self::default() };

        let (mut paths, mut patterns, mut unmatched) = Default::default();
        for text in &extract.include {
            match (filter.exact(manifest, text).await?, text.to_str()) {
                (Some(path), _) => drop(HashSet::insert(&mut paths, path)),
                (None, Some(text)) => Patterns::add(&mut patterns, text)?,
                (None, None) => Vec::push(&mut unmatched, text.clone()),
            }
        }
        let matcher = patterns.selector()?;
        let unmatched = Unmatched::new(&patterns, unmatched)?;
        filter.include =
            (!extract.include.is_empty()).then_some(Rules { paths, patterns, matcher });

        let (mut paths, mut patterns) = (HashSet::new(), Patterns::default());
        for text in &extract.exclude {
            let exact = filter.exact(manifest, text).await?;
            // Whoever excludes `target` or `*.o` means all of them, even if the top has one.
            let is_pattern = exact.is_none() || text.to_str().is_some_and(is_bare_name);
            paths.extend(exact);
            if is_pattern {
                patterns.add(text.to_str().ok_or_else(|| Error::Pattern {
                    pattern: text.to_string_lossy().into(),
                    reason: "it is neither UTF-8 nor a path of the snapshot".into(),
                })?)?;
            }
        }
        filter.exclude = Rules::new(paths, patterns)?;
        Ok((filter, unmatched))
    }

    /// Takes what `patterns` match, or everything if there are none.
    pub(crate) fn of_patterns(patterns: &Patterns) -> Result<Self> {
        Ok(Self { include: Rules::new(HashSet::new(), patterns.clone())?, ..Self::default() })
    }

    /// The path that `text` is exactly. A listing shows it from the snapshot's root, and a leading
    /// `/` starts at `base`; each is tried first where it is the likelier one.
    async fn exact(
        &self,
        manifest: &mut ManifestReader<'_>,
        text: &OsString,
    ) -> Result<Option<TreePath>> {
        let (text, root) = (text.as_bytes(), TreePath::default());
        if text.is_empty() || text.split(|&byte| byte == b'/').any(|name| name == b"..") {
            return Ok(None);
        }
        let mut starts = vec![&root, &self.base];
        starts.dedup();
        if text.starts_with(b"/") {
            starts.reverse();
        }
        for start in starts {
            if let Some((path, is_directory)) = pasted::find(manifest, start, text).await?
                && path.starts_with(&self.top)
                && (is_directory || !text.ends_with(b"/"))
            {
                return Ok(path.relative_to(&self.base));
            }
        }
        Ok(None)
    }

    /// Whether `path` itself is included, or `None` if that is up to the directory above it.
    pub(super) fn include_verdict(&self, path: &TreePath, is_directory: bool) -> Option<bool> {
        self.include.as_ref().map_or(Some(true), |rules| rules.verdict(path, is_directory))
    }

    /// Whether `path` itself is excluded, whatever holds for the directories above it.
    pub(super) fn exclude_verdict(&self, path: &TreePath, is_directory: bool) -> bool {
        self.exclude.as_ref().and_then(|rules| rules.verdict(path, is_directory)) == Some(true)
    }

    pub(crate) fn excludes(&self, path: &TreePath, is_directory: bool) -> bool {
        self.exclude.as_ref().is_some_and(|it| it.verdicts(path, is_directory).any(|is_so| is_so))
    }

    /// Whether `path` is asked for. A directory that only leads to such a path is not.
    pub(crate) fn takes(&self, path: &TreePath, is_directory: bool) -> bool {
        let includes = |rules: &Rules| rules.verdicts(path, is_directory).next() == Some(true);
        self.include.as_ref().is_none_or(includes) && !self.excludes(path, is_directory)
    }

    /// Paths under which lies all that can be included.
    pub(crate) fn scopes(&self) -> Vec<TreePath> {
        match &self.include {
            Some(rules) => rules.paths.iter().cloned().chain(rules.patterns.scopes()).collect(),
            None => vec![TreePath::default()],
        }
    }
}

fn is_bare_name(text: &str) -> bool {
    !text.trim_end_matches('/').contains(['/', '[', '{', '\\', '?'])
        && !text.starts_with('!')
        && !text.ends_with(' ')
}
