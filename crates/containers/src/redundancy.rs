//! When the writer of a store brings its spares and stripes up to date.

use std::{io, sync::Arc};

use crate::{Error, Objects, Striping, access::Access, free_space::FreeSpace, sorted::SortedMap};

/// This file is in `index/` while a closed store's stripes lack nothing. It saves the next writer
/// a scan. Unless the store is tiny, it holds the mark of the stripes' members.
pub(crate) const STRIPED_FILE: &str = "striped";
const MEMBERS_FOLDER: &str = "members";

pub(crate) struct Redundancy {
    pub(crate) access: Arc<Access>,
    pub(crate) objects: Arc<Objects>,
    pub(crate) free_space: Arc<FreeSpace>,
    /// See [`StoreOptions::striped_above`](crate::StoreOptions::striped_above).
    pub(crate) striped_above: u64,
    /// See [`StoreOptions::large_above`](crate::StoreOptions::large_above).
    pub(crate) large_above: u64,
}

impl Redundancy {
    /// Makes up for what a crash may have left out, and applies a new setting, if there is one.
    pub(crate) fn resume(
        &self,
        may_lack_spares: bool,
        striping: Option<Striping>,
    ) -> io::Result<()> {
        let stripes = self.objects.stripes();
        if may_lack_spares && let Err(error) = self.objects.complete_spares() {
            tracing::warn!(%error, "cannot give the newest keys and log entry their spares");
        }
        // In a bucket the file proves nothing, since another machine may have written meanwhile.
        if !self.access.is_bucket {
            let (files, index) = (&self.access.files, self.access.index_folder());
            let mark = files.read(&index.join(STRIPED_FILE), 0, 64).unwrap_or_default();
            if files.remove_if_present(&index.join(STRIPED_FILE)).unwrap_or(false) {
                stripes.backlog().set_scanned(true);
            }
            let map = SortedMap::open(self.access.environment.clone(), &index.join(MEMBERS_FOLDER));
            stripes.members().open(map, &mark, self.large_above);
        }
        match striping.map(|striping| stripes.set_striping(striping)) {
            // A store on a full disk must still open, for restores and garbage collection.
            Some(Err(error @ Error::DiskFull(_))) => {
                tracing::warn!(%error, "the setting of the stripes stays as it was");
            }
            Some(Err(error)) => {
                // The new setting may have been stored, so the stripes must not be marked complete.
                stripes.backlog().set_scanned(false);
                return Err(error.into());
            }
            Some(Ok(())) | None => {}
        }
        Ok(())
    }

    pub(crate) fn tend_stripes(&self) -> Result<(), Error> {
        self.objects.stripes().update(&|| self.free_space.admit())
    }

    /// A bucket's server keeps redundancy of its own, so only a folder gets stripes by default.
    pub(crate) fn stripe_by_default(&self) {
        if self.access.is_writer
            && !self.access.is_bucket
            && let Err(error) = self.objects.stripes().stripe_by_default_above(self.striped_above)
        {
            tracing::warn!(%error, "cannot tell whether the store should have stripes");
        }
    }

    pub(crate) fn scan_stripes(&self) {
        self.renew_stripes(|| self.objects.stripes().scan(&|| self.free_space.admit()));
    }

    /// Like a scan, but it looks only at what has changed, if that is known.
    pub(crate) fn catch_stripes_up(&self) {
        self.renew_stripes(|| self.objects.stripes().catch_up(&|| self.free_space.admit()));
    }

    fn renew_stripes(&self, renew: impl FnOnce() -> Result<(), Error>) {
        if self.access.check_writer().is_ok()
            && let Err(error) = renew()
        {
            tracing::warn!(%error, "cannot bring the stripes up to date");
        }
    }

    /// Covers the new containers before the store is closed. It waits for any work on the stripes
    /// that is under way, which must not outlast the store's lock.
    pub(crate) fn finish(&self) {
        match self.objects.stripes().finish(&|| self.free_space.admit()) {
            Ok(true) => {
                let mark = self.objects.stripes().members().close(self.access.environment.random());
                drop(self.access.files.write(&self.access.index_folder().join(STRIPED_FILE), &mark))
            }
            Ok(false) => {}
            Err(error) => tracing::warn!(%error, "cannot bring the stripes up to date"),
        }
    }
}
