//! The host's side of a sealstore store: immutable objects, and the caches that find things in
//! them.
//!
//! This crate never sees a key or plaintext. It overwrites an object only to mend it, and deletes
//! none of the caller's objects unless asked. Its checksums find accidents; finding forgeries is
//! the trusted core's job. Every call blocks, and may be made from many threads at once.
//!
//! Start with [`Store`], which a daemon holds. `docs/internals/storage.md` describes what is on disk, and
//! `docs/internals/buckets.md` what differs in a bucket. The crate `sealstore-replication` copies a store.
//!
//! Each module uses only those in its own row and the rows below it, and none form a circle:
//!
//! | modules | job |
//! |---|---|
//! | `store` | opens a folder or a bucket, and joins the parts below into a [`Store`] |
//! | `ocall` | decodes the trusted core's calls, and hands each to one of those parts |
//! | `damage`, `scrub`, `redundancy`, `spreading`, `free_space`, `pins`, `bucket_writer` | each does one job for an open store |
//! | `access`, `indexes`, `cache_slot`, `locked_storage` | what an opening has locked and may do |
//! | `catalog`, `tags` | the [`Catalog`] of encrypted records, and the [`TagIndex`] for deduplication |
//! | `objects` | write-once [`Objects`], healed by parity, spares and stripes |
//! | `location`, `folder`, `lease`, [`commit_marker`] | where a store is, who may write to it, and how much of a copy shows |
//! | [`storage`], `envelope`, `log_summary`, `sorted` | bytes by name in a folder or a bucket, their formats, and the files of large caches |
//! | [`environment`] | clocks, random numbers, threads and files, which a simulator can replace |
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
//! let payload: [&[u8]; 2] = [b"cipher frames", b"table"];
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

mod access;
mod bucket_writer;
mod cache_slot;
mod catalog;
pub mod commit_marker;
pub mod copies;
mod copy_notes;
mod damage;
mod encoding;
mod envelope;
pub mod environment;
mod erasure;
mod error;
mod folder;
mod folder_name;
mod free_space;
#[cfg(any(fuzzing, clippy))]
#[doc(hidden)]
pub mod fuzzing;
mod ids;
mod indexes;
mod io_errors;
mod lease;
mod location;
mod locked_storage;
mod log_summary;
mod objects;
mod ocall;
mod options;
mod pins;
mod redundancy;
mod scrub;
mod sorted;
mod spreading;
pub mod storage;
mod store;
mod striping;
mod tags;

pub use catalog::{Catalog, CatalogRecord, CatalogUpdate, SegmentRecord};
pub use damage::Wanted;
pub use envelope::{MAX_FILE_BYTES, NewObject, Part, Restored, Span};
pub use error::{Error, LocationError, OpenError};
pub use ids::{ObjectId, ObjectKind, ObjectName, SegmentId, SnapshotListId, Tag};
pub use location::{Bucket, Location};
pub use locked_storage::LockedStorage;
pub use log_summary::LogSummary;
pub use objects::{Examined, Health, Inspection, Objects, SizeEstimate};
pub use options::{BucketOptions, StoreOptions, Takeover};
pub use scrub::{ScrubCounts, ScrubStep};
pub use storage::Storage;
pub use store::{BucketAccess, Store, Usage};
pub use striping::Striping;
pub use tags::{ContainerTags, TagIndex};
