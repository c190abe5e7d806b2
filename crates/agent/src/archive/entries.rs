//! Listings.

use std::ops::Range;

use super::Archive;
use crate::patterns::Matcher;
use crate::{Entry, Result};

/// Entries in the order of their paths, fetched as they are asked for.
pub struct Entries<'a> {
    archive: &'a mut Archive,
    ordinals: Range<u64>,
    descend: bool,
    matcher: Option<Matcher>,
}

impl<'a> Entries<'a> {
    pub(super) fn all(archive: &'a mut Archive, ordinals: Range<u64>) -> Self {
        Self { archive, ordinals, descend: true, matcher: None }
    }

    pub(super) fn children(archive: &'a mut Archive, ordinals: Range<u64>) -> Self {
        Self { descend: false, ..Self::all(archive, ordinals) }
    }

    pub(super) fn matching(archive: &'a mut Archive, ordinals: Range<u64>, by: Matcher) -> Self {
        Self { matcher: Some(by), ..Self::all(archive, ordinals) }
    }

    /// The next entry, or none at the end.
    pub async fn next(&mut self) -> Result<Option<Entry>> {
        while !self.ordinals.is_empty() {
            let entry = self.archive.at(self.ordinals.start).await?;
            self.ordinals.start = match entry.is_directory() && !self.descend {
                true => self.archive.subtree(&entry.path).await?.end,
                false => self.ordinals.start + 1,
            };
            let matches =
                |by: &Matcher| by.verdict(&entry.path, entry.is_directory()) == Some(true);
            if self.matcher.as_ref().is_none_or(matches) {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }
}
