//! Writes a snapshot into a directory, and nowhere else.
//!
//! Every call names one component inside a directory that this restore opened without following
//! links. Nothing that exists is ever written to: it is replaced by a new inode.

mod content;
mod create;
mod metadata;
mod restorer;
mod salvage;
mod sync;
#[cfg(test)]
mod tests;

use std::path::Path;

use crate::{Archive, Extract, Report, Result};

impl Archive {
    /// Restores under `target`, which is made if it is missing.
    ///
    /// What is already there is replaced if the snapshot has its path, and otherwise left alone.
    /// An entry that cannot be restored is named in the report, and the rest go on. So is what
    /// the backup failed to save of the selected part. All is on disk when this returns `Ok`.
    ///
    /// A file that the store has partly lost never gets its own name. What can be read of it is
    /// kept as `NAME.damaged-ID`, where ID starts the snapshot's id.
    pub async fn restore(&mut self, target: impl AsRef<Path>, extract: &Extract) -> Result<Report> {
        let (target, reporter) =
            (target.as_ref().to_owned(), self.reporter_for(&extract.include).await?);
        let snapshot = self.snapshot().id;
        let restore = move |items| restorer::restore(&target, snapshot, items, reporter);
        self.extract(extract, restore).await
    }
}
