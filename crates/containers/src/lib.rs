//! The host's side of a sealstore store: immutable objects, and the caches that find things in them.
//!
//! - [`Objects`] keeps write-once objects on any [`Storage`], each in an envelope with checksums and
//!   parity. Keys and log entries have a spare file, and containers may be in stripes.
//! - [`Catalog`] caches each tenant's records, and where the chunks of each segment are.
//! - [`TagIndex`] caches which container last recorded a keyed tag.
//! - [`Store`] puts the three in one folder, or the objects in a bucket with one writer, and
//!   answers the trusted core with [`Store::serve`].
//! - [`Replica`] keeps a second copy of a store.
//!
//! This crate never sees a key or plaintext, overwrites an object only to mend it, and deletes
//! none of the caller's unless asked. Its checksums find accidents; finding forgeries is the trusted
//! core's job. Every call blocks, and may be made from many threads at once.
//!
//! ```
//! use sealstore_containers::{
//!     NewObject, ObjectId, ObjectKind, ObjectName, Span, Store, StoreOptions,
//! };
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let folder = tempfile::tempdir()?;
//! let store = Store::create(folder.path(), &StoreOptions::default())?;
//!
//! let name = ObjectName { kind: ObjectKind::Container, id: ObjectId(0x5eed) };
//! let payload: [&[u8]; 2] = [b"sealed frames", b"table"];
//! let object = NewObject { name, key_generation: 1, salt: [7; 32], payload: &payload, tail: 5 };
//! store.objects().create(&object)?;
//!
//! assert_eq!(store.objects().read(name, Span::Tail)?.payload, "table");
//! let frames = store.objects().read(name, Span::Range { offset: 7, length: 6 })?;
//! assert_eq!(frames.payload, "frames");
//! store.close()?;
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod catalog;
mod census;
mod counts;
mod encoding;
mod envelope;
pub mod environment;
mod erasure;
mod error;
mod fence;
mod files;
mod folder;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod health;
mod ids;
mod location;
mod objects;
mod options;
mod outline;
mod replica;
mod scratch;
mod scrub;
mod serve;
mod spelling;
pub mod storage;
mod store;
mod stripes;
mod suspects;
mod tags;

pub use catalog::{Catalog, CatalogRecord, CatalogUpdate, SegmentRecord};
pub use envelope::NewObject;
pub use error::{Error, OpenError};
pub use health::{Health, Inspection};
pub use ids::{ObjectId, ObjectKind, ObjectName, SegmentId, ShelfId, Tag};
pub use location::{Bucket, Location, LocationError};
pub use objects::{Objects, Part, Span};
pub use options::{BucketOptions, StoreOptions, Takeover};
pub use replica::{Copied, Replica, ReplicaError, RestorePoint};
pub use scrub::{ScrubCounts, ScrubStep};
pub use storage::Storage;
pub use store::{BucketAccess, Store, Usage};
pub use stripes::Striping;
pub use suspects::Wanted;
pub use tags::{ContainerTags, TagIndex};
