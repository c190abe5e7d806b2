//! When the writer of a store attends to its spares and stripes.

use std::{io, path::Path};

use super::Store;
use crate::{Error, Objects, Striping, storage::Reserve};

/// Under `index/` while a closed store's stripes lack nothing, which spares the next writer a survey.
const STRIPED_FILE: &str = "striped";

/// Makes up for what a crash left out, and applies a new setting.
pub(super) fn resume(
    objects: &Objects,
    index: &Path,
    striping: Option<Striping>,
) -> io::Result<()> {
    complete_spares(objects);
    if objects.environment.files().remove_if_present(&index.join(STRIPED_FILE)).unwrap_or(false) {
        objects.stripes.assume_complete();
    }
    apply_striping(objects, striping)
}

pub(super) fn complete_spares(objects: &Objects) {
    if let Err(error) = objects.complete_newest() {
        tracing::warn!(%error, "cannot give the newest keys and log entry their spares");
    }
}

pub(super) fn apply_striping(objects: &Objects, striping: Option<Striping>) -> io::Result<()> {
    match striping.map(|striping| objects.set_striping(striping)) {
        // Restores and garbage collection must still work.
        Some(Err(error @ Error::DiskFull(_))) => {
            tracing::warn!(%error, "the setting of the stripes stays as it was");
        }
        Some(Err(error)) => return Err(error.into()),
        Some(Ok(())) | None => {}
    }
    Ok(())
}

impl Store {
    /// Does what is due on the stripes, and the removals that were put off. Call it every few
    /// seconds while the store is served.
    pub fn tend_stripes(&self) -> Result<(), Error> {
        self.check_writer()?;
        self.remove_postponed()?;
        self.objects.tend_stripes(&|| self.check_reserve())
    }

    /// Ends any long work on the stripes, so that closing is quick. The next writer takes it up.
    pub fn hurry(&self) {
        self.objects.stripes.hurry();
    }

    /// A bucket's server keeps redundancy of its own, so only a folder gets stripes unasked.
    pub(crate) fn stripe_by_default(&self) {
        if self.reserve.is_some()
            && let Err(error) = self.objects.stripe_by_default_above(self.striped_above)
        {
            tracing::warn!(%error, "cannot tell whether the store should have stripes");
        }
    }

    pub(crate) fn survey_stripes(&self) {
        if self.check_writer().is_ok()
            && let Err(error) = self.objects.survey_stripes(&|| self.check_reserve())
        {
            tracing::warn!(%error, "cannot bring the stripes up to date");
        }
    }

    /// Waits for what runs in the background, which must not outlast the lock.
    pub(super) fn finish_redundancy(&self) {
        let index = self.index_folder();
        self.scrubber.lock().save(&*self.files(), &index);
        match self.objects.finish_stripes(&|| self.check_reserve()) {
            Ok(true) => drop(self.files().write(&index.join(STRIPED_FILE), &[])),
            Ok(false) => {}
            Err(error) => tracing::warn!(%error, "cannot bring the stripes up to date"),
        }
    }

    /// Fails while the disk is down to its reserve. What was removed does not wait for the stripes
    /// then.
    pub(crate) fn check_reserve(&self) -> io::Result<()> {
        let admit = || self.reserve.as_ref().map_or(Ok(()), Reserve::admit);
        admit().or_else(|_| {
            if let Err(error) = self.objects.force_removals() {
                tracing::warn!(%error, "cannot delete the containers that were removed");
            }
            admit()
        })
    }

    pub(crate) fn check_writer(&self) -> Result<(), Error> {
        match (self.is_writer(), self.is_closed()) {
            (true, false) => Ok(()),
            (true, true) => Err(Error::closed()),
            (false, _) => Err(Error::BadRequest("the store was opened without its lock")),
        }
    }
}
