//! Finds the files that a rewrite keeps although they may be what a path in its patterns meant.
//!
//! One file has different paths in a backup of `/home/ann` and in a backup of `.` from there. To
//! remove both on a guess could lose data, and to keep one in silence could leave a secret.

use std::collections::HashMap;

use crate::patterns::home_of;
use crate::reader::manifest::ManifestReader;
use crate::{Result, TreePath};

/// The paths that were asked for and that one snapshot lacks, by their last name.
pub(super) struct Lookalikes(HashMap<Vec<u8>, Vec<TreePath>>);

impl Lookalikes {
    pub(super) async fn new(
        manifest: &mut ManifestReader<'_>,
        patterns: impl Iterator<Item = &str>,
    ) -> Result<Self> {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        for text in patterns.filter(|text| text.trim_end_matches('/').contains('/')) {
            let in_home = text
                .strip_prefix("~/")
                .and_then(|rest| Some(home_of("")?.join(format!("./{rest}"))));
            let path = TreePath::new(in_home.unwrap_or_else(|| text.into()));
            if manifest.lookup(&path).await?.is_none() {
                by_name.entry(path.name().to_vec()).or_default().push(path);
            }
        }
        Ok(Self(by_name))
    }

    /// The path that was asked for and that `kept` is the end of, or that is the end of `kept`.
    pub(super) fn of(&self, kept: &TreePath) -> Option<&TreePath> {
        let is_alike =
            |asked: &&TreePath| asked.as_path().ends_with(kept) || kept.as_path().ends_with(asked);
        self.0.get(kept.name())?.iter().find(is_alike).filter(|_| !kept.is_root())
    }
}
