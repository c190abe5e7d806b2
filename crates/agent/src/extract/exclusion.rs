//! The excludes of a restore or an export.
//!
//! An exclude that misses would let a restore overwrite or delete what the user meant to protect. So
//! every ordinary spelling of a path counts, and one that leaves nothing out is named.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::pasted;
use crate::patterns::{Excludes, Matcher};
use crate::reader::manifest::ManifestReader;
use crate::{Error, Patterns, Problem, Result, TreePath};

pub(super) struct Exclusion {
    paths: HashSet<TreePath>,
    /// The patterns as includes would match.
    selector: Matcher,
    /// The same as a backup understands them, with `~`, variables and doubled slashes.
    excludes: Excludes,
    excluder: Matcher,
}

impl Exclusion {
    /// `exact` has the path of the snapshot that each of `texts` is, if it is one. `targets` are
    /// spellings of the restore's target, with which a pattern may start.
    pub(super) fn new(
        texts: &[OsString],
        exact: Vec<Option<TreePath>>,
        targets: &[PathBuf],
    ) -> Result<Self> {
        let mut patterns = Patterns::default();
        for (text, exact) in texts.iter().zip(&exact) {
            // Whoever excludes `target` or `*.o` means all of them, even if the top has one.
            if exact.is_none() || text.to_str().is_some_and(is_bare_name) {
                let text = text.to_str().ok_or_else(|| Error::Pattern {
                    pattern: text.to_string_lossy().into(),
                    reason: "it is neither UTF-8 nor a path of the snapshot".into(),
                })?;
                patterns.add(in_target(text, targets).as_deref().unwrap_or(text))?;
            }
        }
        let excludes = Excludes::of_archive([&patterns, &Patterns::default()])?;
        let (selector, excluder) = (patterns.selector()?, excludes.matcher(&[])?);
        Ok(Self { paths: exact.into_iter().flatten().collect(), selector, excludes, excluder })
    }

    /// Whether `path`, which is relative to `base`, is itself excluded.
    pub(super) fn has(&self, base: &TreePath, path: &TreePath, is_directory: bool) -> bool {
        let is_below_base = !base.is_root() && !path.is_root();
        let whole =
            || is_below_base.then(|| self.excluder.verdict(&base.join_path(path), is_directory))?;
        // This is asked first, since it notes which patterns have been of use.
        let spelled = self.excluder.verdict(path, is_directory).or_else(whole);
        self.paths.contains(path)
            || self.selector.verdict(path, is_directory).or(spelled) == Some(true)
    }

    /// A notice for each pattern that is meant as one place, and has left nothing out.
    pub(super) fn unused(&self) -> Vec<Problem> {
        let mut unused = self.excludes.unused(&self.excluder);
        unused.retain(|it| {
            matches!(
                it.path.as_os_str().as_encoded_bytes(),
                [b'/' | b'~' | b'$', ..] | [b'.', b'/', ..]
            )
        });
        unused
    }
}

/// The ways to spell `target` that cannot be mistaken for a path of the snapshot.
pub(super) async fn spellings(
    manifest: &mut ManifestReader<'_>,
    base: &TreePath,
    target: &Path,
) -> Result<Vec<PathBuf>> {
    let mut spellings = Vec::new();
    let forms =
        [std::path::absolute(target), target.canonicalize(), Ok(target.components().collect())];
    for form in forms.into_iter().flatten() {
        if pasted::find(manifest, base, form.as_os_str().as_encoded_bytes()).await?.is_none() {
            spellings.push(form);
        }
    }
    Ok(spellings)
}

/// For a pattern that starts with the target's path, the same pattern from the top of the target.
fn in_target(text: &str, targets: &[PathBuf]) -> Option<String> {
    let (sign, glob) = text.strip_prefix('!').map_or(("", text), |glob| ("!", glob));
    let rest =
        targets.iter().find_map(|target| Path::new(glob).strip_prefix(target).ok())?.to_str()?;
    (!rest.is_empty())
        .then(|| format!("{sign}/{rest}{}", if glob.ends_with('/') { "/" } else { "" }))
}

fn is_bare_name(text: &str) -> bool {
    !text.trim_end_matches('/').contains(['/', '[', '{', '\\', '?'])
        && !text.starts_with('!')
        && !text.ends_with(' ')
}
