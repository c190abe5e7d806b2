//! Write-once objects with checksums and redundancy, on any storage.
//!
//! [`Objects`] joins four parts. Each uses only those above it in this list:
//!
//! - [`Reader`] reads the sectors asked for, through the caches, and fails on any damage.
//! - [`ObjectFiles`] creates and removes the files of objects, and keeps their spares.
//! - [`Mender`] makes up for damage, in memory or by writing a file again.
//! - [`Stripes`] keeps parity across containers, and rebuilds a container that is lost.

mod direct;
mod estimate;
mod files;
mod locks;
mod mender;
mod reader;
mod remote;
mod stripes;

use std::{collections::BTreeSet, sync::Arc};

pub use self::{
    estimate::SizeEstimate,
    mender::{Examined, Health, Inspection},
};
use self::{files::ObjectFiles, mender::Mender, reader::Reader};
pub(crate) use self::{remote::FrameCache, stripes::Stripes};
use crate::{
    Error, NewObject, ObjectId, ObjectKind, ObjectName, Part, Span, Storage, StoreOptions, Striping,
};

/// Write-once objects. Every byte that a read returns has passed a checksum, and a read does not
/// fail on damage that parity, a spare or a stripe can make up for.
pub struct Objects {
    storage: Arc<dyn Storage>,
    reader: Arc<Reader>,
    files: Arc<ObjectFiles>,
    mender: Arc<Mender>,
    stripes: Stripes,
}

impl Objects {
    /// Keeps objects on `storage`.
    pub fn new(storage: impl Storage + 'static, options: &StoreOptions) -> Self {
        Self::with_cache(Arc::new(storage), None, options)
    }

    /// With `frames`, the storage counts as remote: reads look ahead, and keep what they fetch.
    pub(crate) fn with_cache(
        storage: Arc<dyn Storage>,
        frames: Option<FrameCache>,
        options: &StoreOptions,
    ) -> Self {
        let environment = &options.environment;
        let reader =
            Reader::new(environment.clone(), storage.clone(), frames, options.envelope_memory);
        let reader = Arc::new(reader);
        let files = ObjectFiles::new(
            environment.clone(),
            storage.clone(),
            reader.clone(),
            options.parity_percent,
        );
        let files = Arc::new(files);
        let mender = Arc::new(Mender::new(reader.clone(), files.clone()));
        let stripes = Stripes::new(environment.clone(), files.clone(), mender.clone());
        Self { storage, reader, files, mender, stripes }
    }

    /// Stores an object durably, with its spare if its kind has one, or fails with
    /// [`Error::AlreadyExists`]. After any other error the object may exist.
    pub fn create(&self, object: &NewObject) -> Result<(), Error> {
        self.files.create_announced(object, || {
            if object.name.kind == ObjectKind::Container {
                self.stripes.backlog().push(object.name.id);
            }
        })
    }

    /// Reads part of a payload. Damage to sectors outside the span does not fail it, and damage
    /// that redundancy covers is healed in memory, with a warning. Nothing is written.
    pub fn read(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        self.mender.read(name, span, &|id| self.stripes.rebuild(id))
    }

    /// Up to `limit` ids of a kind, greatest first. Pass the last as `below` for the next page.
    /// An object counts even if only its spare is left.
    pub fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.reader.list(kind, below, limit)
    }

    /// Removes an object, as [`remove_all`](Self::remove_all) does. It is no failure if the object
    /// is already gone.
    pub fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.remove_all(&[name])
    }

    /// Removes objects. If the store has stripes, the file of a container stays until its stripe
    /// has been replaced, because the other containers of that stripe may need it.
    pub fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        self.stripes.remove_all(names)
    }

    /// Deletes an object's file and its spare at once, without regard to stripes.
    pub fn remove_files(&self, name: ObjectName) -> Result<(), Error> {
        self.files.remove(name)
    }

    /// The length of one file, or nothing if it is missing. A spare has a name of its own.
    pub fn file_size(&self, file: ObjectName) -> Result<Option<u64>, Error> {
        self.files.size(file)
    }

    /// Reads every byte of an object and of its spare, past every cache. If it `mends`, files that
    /// redundancy can put right are written again as they were created.
    ///
    /// A sector that the disk cannot read counts as lost. Other errors of the storage fail the
    /// call.
    pub fn inspect(&self, name: ObjectName, mends: bool) -> Result<Inspection, Error> {
        self.examine(name, mends).map(Inspection::from)
    }

    /// Like [`inspect`](Self::inspect), but returns the object in a form that can be stored again.
    pub fn examine(&self, name: ObjectName, mends: bool) -> Result<Examined, Error> {
        let examined = self.mender.examine(name, mends, &|id| self.stripes.rebuild(id))?;
        if examined.was_discarded {
            self.stripes.backlog().request_scan();
        }
        Ok(examined)
    }

    /// How the containers are striped.
    pub fn striping(&self) -> Result<Striping, Error> {
        self.stripes.striping()
    }

    /// About how much the containers come to. In a bucket, each that is measured is a request.
    pub(crate) fn estimate_size(&self) -> Result<SizeEstimate, Error> {
        estimate::estimate(&self.files, if self.width() > 1 { 64 } else { usize::MAX })
    }

    pub(crate) fn stripes(&self) -> &Stripes {
        &self.stripes
    }

    /// The caches and the read-ahead.
    pub(crate) fn reader(&self) -> &Reader {
        &self.reader
    }

    /// How many calls are worth making at once.
    pub(crate) fn width(&self) -> usize {
        self.storage.width()
    }

    /// Whether a file is shorter than its header says, or has no header that can be read.
    /// `length` is set to what the header says.
    pub(crate) fn is_truncated(&self, name: ObjectName, length: &mut Option<u32>) -> bool {
        self.files.is_truncated(name, length)
    }

    /// Gives a spare to each object that a crash can have left without one.
    pub(crate) fn complete_spares(&self) -> Result<(), Error> {
        self.files.complete_newest()
    }

    /// The objects that were found mendable since the last call, and were left as they are.
    pub(crate) fn take_mendable(&self) -> BTreeSet<ObjectName> {
        self.mender.take_mendable()
    }
}
