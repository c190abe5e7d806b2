//! The two indexes of an open store. Both are caches, which the trusted core can rebuild.

use std::{io, path::Path};

use crate::{Catalog, Error, StoreOptions, TagIndex};

const CATALOG_FOLDER: &str = "catalog";

const NO_INDEXES: Error = Error::BadRequest("the store was opened without its caches");

/// The default has neither index, for an opening that only reaches objects.
#[derive(Default)]
pub(crate) struct Indexes(Option<(Catalog, TagIndex)>);

impl Indexes {
    /// Opens the indexes in `folder`, which the caller has locked.
    pub(crate) fn open(folder: &Path, options: &StoreOptions) -> io::Result<Self> {
        let catalog = Catalog::open(&folder.join(CATALOG_FOLDER), options)?;
        Ok(Self(Some((catalog, TagIndex::open(folder, options)))))
    }

    /// Opens a private copy of the catalog in `folder`, and an empty tag index.
    pub(crate) fn open_read_only(folder: &Path, options: &StoreOptions) -> Self {
        let catalog = Catalog::open_copy(&folder.join(CATALOG_FOLDER), options);
        Self(Some((catalog, TagIndex::unsaved(options))))
    }

    pub(crate) fn catalog(&self) -> Result<&Catalog, Error> {
        self.0.as_ref().map(|(catalog, _)| catalog).ok_or(NO_INDEXES)
    }

    pub(crate) fn tags(&self) -> Result<&TagIndex, Error> {
        self.0.as_ref().map(|(_, tags)| tags).ok_or(NO_INDEXES)
    }

    /// Reads all of both, and says whether they are sound. With `gives_up`, a damaged one has an
    /// empty cursor from then on, so that the trusted core rebuilds it.
    pub(crate) fn verify(&self, gives_up: bool) -> Result<bool, Error> {
        Ok(self.catalog()?.verify() & self.tags()?.verify(gives_up))
    }

    pub(crate) fn close(&self) -> Result<(), Error> {
        self.0.as_ref().map_or(Ok(()), |(catalog, tags)| catalog.close().and(tags.close()))
    }
}
