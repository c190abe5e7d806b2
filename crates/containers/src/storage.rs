//! Where the bytes of objects live.

pub mod conformance;
#[doc(hidden)]
pub mod disk;
mod layout;
mod local;
mod reserve;

pub(crate) use layout::KIND_FOLDERS;
pub use local::LocalStorage;
pub(crate) use reserve::Reserve;

use crate::{Error, ObjectId, ObjectKind, ObjectName};

/// Write-once byte strings, by name. A back end knows nothing of what is in them.
///
/// Every back end passes [`conformance::check`].
pub trait Storage: Send + Sync {
    /// Stores `pieces`, joined, and returns once they would survive a power cut.
    ///
    /// Readers see all of the object or none. If the name is taken, the result is
    /// [`Error::AlreadyExists`] and nothing changes. After any other error the object may exist.
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Stores `pieces`, joined, whether or not the name is taken, and returns once they would
    /// survive a power cut. It is only for mending an object with the bytes it was created with.
    ///
    /// Each read sees what was there before or all of the new bytes, after an error too.
    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error>;

    /// Reads `length` bytes from `offset`; fewer only where the object ends first.
    ///
    /// A missing object is [`Error::NotFound`].
    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error>;

    /// The object's length, or [`Error::NotFound`].
    fn size(&self, name: ObjectName) -> Result<u64, Error>;

    /// Up to `limit` ids of a kind, greatest first. Pass the last as `below` for the next page.
    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error>;

    /// Removes an object. One that is already gone is no failure.
    ///
    /// Keys and their spares must stay gone. Any other may be back after a power cut, and is removed again.
    fn remove(&self, name: ObjectName) -> Result<(), Error>;
}
