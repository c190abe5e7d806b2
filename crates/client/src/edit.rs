//! A change to the tags of snapshots, which keep their ids.

use sealstore_authority::tags;
use sealstore_proto::{limits::are_tags, v1};

use crate::{Error, Result};

/// A change to the tags of snapshots; see [`Client::edit_tags`](crate::Client::edit_tags). The default changes nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct TagEdit(pub(crate) v1::EditTags);

impl TagEdit {
    /// Puts `tags` in the place of all that a snapshot has.
    pub fn set(tags: Vec<String>) -> Self {
        Self(v1::EditTags { clears: true, add: tags, ..Default::default() })
    }

    /// Also adds `tags`, unless a snapshot has them.
    pub fn adding(mut self, tags: Vec<String>) -> Self {
        self.0.add.extend(tags);
        self
    }

    /// Also removes `tags`, after any have been added. Removing `a` from the tag `a,b` leaves `b`.
    pub fn removing(mut self, tags: Vec<String>) -> Self {
        self.0.remove.extend(tags);
        self
    }

    /// Checks the limits of the edit itself.
    pub fn check(&self) -> Result<()> {
        let is_valid = are_tags(&self.0.add) && are_tags(&self.0.remove);
        is_valid.then_some(()).ok_or_else(|| {
            Error::invalid(
                "at most 64 tags can be added or removed at once, of 1 to 255 bytes each",
            )
        })
    }

    /// What it would make of `tags`.
    pub fn applied_to(&self, tags: &[String]) -> Result<Vec<String>> {
        Some(tags::edited(tags, &self.0)).filter(|tags| are_tags(tags)).ok_or(Error::TooManyTags)
    }
}
