//! Keeps a second copy of a sealstore store up to date, in a folder or a bucket.
//!
//! A copy shows one [`RestorePoint`] of its source: a key header, a log, and the containers that
//! this log names. An update follows the source's log, copies what it names, and ends by replacing
//! the copy's [commit marker](sealstore_containers::commit_marker). So it may be cut short at any
//! moment.
//!
//! This crate needs no key, writes nothing to the source but [a note](Copied::note_in) if asked,
//! and never lets a listing of the source decide what is deleted. It finds accidents but not
//! forgeries, which only the trusted core can find.
//!
//! Start with [`Replica`]. `docs/internals/replication.md` argues why the order of its steps is safe.
//!
//! ```no_run
//! use sealstore_containers::Location;
//! use sealstore_replication::Replica;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let source = Location::from("/srv/sealstore").open_storage()?;
//! let replica = Replica::open(&Location::from("/mnt/offsite/sealstore"))?;
//! let copied = replica.update(source, &|_bytes| {})?;
//! println!("copied {} objects, up to log entry {}", copied.objects, copied.point.log_entry());
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

mod copied;
mod error;
mod history;
mod lock;
mod progress;
mod prune;
mod replica;
mod share;
mod side;
mod transfer;
mod update;
mod verify;

pub use sealstore_containers::{Location, OpenError, Storage, commit_marker::RestorePoint};

pub use self::{copied::Copied, error::ReplicaError, replica::Replica};
