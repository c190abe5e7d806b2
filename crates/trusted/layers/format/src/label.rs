//! Labels, which decide whether two equal chunks may share one stored copy.

use sealstore_counting::CopyId;

use crate::ids::{Fingerprint, RealmId};

/// Among which chunks the tags of a frame find duplicates. It stays with them for good, so they
/// keep the rules that they were stored under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TagDomain {
    /// All that were stored under the exact scheme.
    Store,
    /// Those of one tenant, or of one epoch.
    Apart(RealmId),
    /// Those of one epoch that are the same copy.
    Counted(RealmId),
    /// None: they have no tags.
    Untagged,
}

impl TagDomain {
    /// Whether its chunks may have duplicates within it that the host must not find. Each is then
    /// whole, has no sketch, and is compressed by itself.
    pub fn hides_duplicates(self) -> bool {
        matches!(self, Self::Counted(_) | Self::Untagged)
    }
}

/// Two chunks share a stored copy only if all of this is equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Label {
    /// The hash of the content.
    pub fingerprint: Fingerprint,
    /// Among which chunks it is deduplicated.
    pub tags: TagDomain,
    /// 0 unless the tags are counted.
    pub copy: CopyId,
}
