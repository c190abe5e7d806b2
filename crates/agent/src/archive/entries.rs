//! Listings.

use std::ops::Range;

use super::{Archive, Found};
use crate::patterns::Matcher;
use crate::{Entry, Result, TreePath};

/// Entries in the order of their paths, fetched as they are asked for.
pub struct Entries<'a> {
    archive: &'a mut Archive,
    ordinals: Range<u64>,
    filter: Filter,
}

pub(super) enum Filter {
    All,
    ChildrenOf(TreePath),
    Matching(Matcher),
}

impl<'a> Entries<'a> {
    pub(super) fn new(archive: &'a mut Archive, ordinals: Range<u64>, filter: Filter) -> Self {
        Self { archive, ordinals, filter }
    }

    /// The next entry, or none at the end.
    ///
    /// After [`Error::ListingLost`](crate::Error::ListingLost), the next call goes on behind the gap.
    pub async fn next(&mut self) -> Result<Option<Entry>> {
        let Self { archive, ordinals, filter } = self;
        match filter {
            Filter::All => archive.take(ordinals).await,
            Filter::ChildrenOf(directory) => {
                while let Some(found) = archive.take_child(directory, ordinals).await? {
                    if let Found::Entry(_, entry) = found {
                        return Ok(Some(*entry));
                    }
                }
                Ok(None)
            }
            Filter::Matching(matcher) => {
                while let Some(entry) = archive.take(ordinals).await? {
                    if matcher.verdict(&entry.path, entry.is_directory()) == Some(true) {
                        return Ok(Some(entry));
                    }
                }
                Ok(None)
            }
        }
    }
}
