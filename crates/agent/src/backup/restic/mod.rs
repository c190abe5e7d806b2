//! Imports the snapshots of a restic repository, which is only read.
//!
//! ```no_run
//! use sealstore_agent::restic::{Location, Repository};
//!
//! # async fn example(client: sealstore_client::Client) -> Result<(), sealstore_agent::Error> {
//! let repository = Repository::open(Location::parse("/srv/restic")?, "password").await?;
//! let imported = repository.find_imported(&client).await?;
//! for (snapshot, imported) in repository.snapshots().iter().zip(imported) {
//!     if imported.is_none() {
//!         let backup = snapshot.backup().cache_dir("/var/cache/sealstore");
//!         repository.import(&client, snapshot, &backup).await?;
//!     }
//! }
//! # Ok(())
//! # }
//! ```
//!
//! In the source, data moves from `storage`, which fetches the repository's files, to `reader`, where
//! `rustic_core` decrypts them. Then `walk` turns a snapshot's trees into entries, and `saver` appends
//! those and their content as a backup of the same files would.

mod backend;
mod imported;
mod node;
mod reader;
mod saver;
mod snapshot;
mod sources;
mod storage;
mod walk;

use std::sync::Arc;

use sealstore_client::Client;

use super::attempt::SourceReads;
use super::packer::Packer;
use super::{ATTEMPTS_AFTER_DAMAGE, Backup, Saved};
use crate::retry::Backoff;
use crate::worker::spawn;
use crate::{Error, Result};
pub use reader::DamagedFile;
use reader::Reader;
use saver::OnLoss;
pub use snapshot::Snapshot;
pub use storage::Location;

/// An open restic repository, of version 1 or 2. Its index is in memory, as it is in restic.
pub struct Repository {
    reader: Arc<Reader>,
}

impl Repository {
    /// Unlocks the repository, and reads its index and its list of snapshots.
    pub async fn open(location: Location, password: &str) -> Result<Self> {
        let password = password.to_owned();
        let reader = spawn(move || Reader::open(&location, password)).await?;
        Ok(Self { reader: Arc::new(reader) })
    }

    /// The snapshots, oldest first.
    pub fn snapshots(&self) -> &[Snapshot] {
        &self.reader.snapshots
    }

    /// The files of snapshots, keys and the index that cannot be read, and were passed over.
    pub fn damaged_files(&self) -> &[DamagedFile] {
        &self.reader.damaged_files
    }

    /// For each of [`Self::snapshots`], the tenant's snapshot that an earlier import made of it.
    ///
    /// That is an imported snapshot with the same name, time and tree. It is found even after a change
    /// of tags or a rewrite on either side.
    pub async fn find_imported(
        &self,
        client: &Client,
    ) -> Result<Vec<Option<sealstore_client::Snapshot>>> {
        imported::find(&self.reader, client).await
    }

    /// Saves `snapshot` with the settings of `backup`, which should come from [`Snapshot::backup`].
    /// Only the owner may.
    ///
    /// Files that the repository has lost are reported and left out, which makes the result incomplete.
    /// If all is lost, the error is [`Error::NothingSaved`]. With a cache, files that the last import
    /// of this name had too are not read again.
    pub async fn import(
        &self,
        client: &Client,
        snapshot: &Snapshot,
        backup: &Backup,
    ) -> Result<Saved> {
        self.save(client, snapshot, backup, OnLoss::GoOn).await
    }

    /// Like [`Self::import`], but the first loss ends it with [`Error::NothingSaved`]. This is for a
    /// snapshot of which the tenant has an incomplete import already.
    pub async fn import_if_whole(
        &self,
        client: &Client,
        snapshot: &Snapshot,
        backup: &Backup,
    ) -> Result<Saved> {
        self.save(client, snapshot, backup, OnLoss::Stop).await
    }

    async fn save(
        &self,
        client: &Client,
        snapshot: &Snapshot,
        backup: &Backup,
        on_loss: OnLoss,
    ) -> Result<Saved> {
        backup.labels().check()?;
        let backoff = &mut Backoff::new(backup.retry, backup.observer.clone());
        let mut restarts = 0;
        loop {
            let (reader, snapshot) = (self.reader.clone(), snapshot.clone());
            let produce =
                move |packer: &mut Packer| saver::save(&reader, &snapshot, on_loss, packer);
            let attempt = backup.open(client, SourceReads::Repeatable, backoff).await?;
            match attempt.save(produce, async { Ok(()) }, backoff).await {
                // The store has found damage meanwhile, which the next attempt will avoid.
                Err(Error::SourceLost | Error::Client(sealstore_client::Error::Conflict))
                    if restarts < ATTEMPTS_AFTER_DAMAGE =>
                {
                    restarts += 1
                }
                Err(error) => backoff.wait(error).await?,
                saved => return saved,
            }
        }
    }
}
