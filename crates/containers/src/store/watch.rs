//! How a store comes to know of damage, and keeps that knowledge.

use std::{
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use sealstore_proto::internal as wire;

use super::Store;
use crate::{
    Error, Health, ObjectKind, ObjectName, Storage, Wanted,
    census::{Census, Occasion, Site},
    storage::SUSPECTS_FOLDER,
    suspects::{Suspect, Suspects},
};

/// A backup does not wait longer for a census that something else has begun.
const CENSUS_PATIENCE: Duration = Duration::from_secs(1);
const BUCKET_NOTES_REST: Duration = Duration::from_secs(1);

pub(super) struct Watch {
    suspects: Suspects,
    census: Mutex<Census>,
    last_known: AtomicU64,
    notes_read: Mutex<Option<Instant>>,
}

impl Watch {
    /// Notes go straight to `storage`, whatever the store was opened for.
    pub(super) fn new(storage: Arc<dyn Storage>) -> Self {
        let (census, last_known, notes_read) = Default::default();
        Self { suspects: Suspects::new(storage), census, last_known, notes_read }
    }
}

impl Store {
    /// Has notes that cannot be left in the store go under `folder`, where a writer finds them.
    pub(super) fn keep_spare_notes(&mut self, folder: Option<&Path>) {
        let Some(folder) = folder else { return };
        let path = self.files().canonical(&self.dir).unwrap_or_else(|_| self.dir.clone());
        let own = folder.join(format!("{:08x}", crc32fast::hash(path.as_os_str().as_bytes())));
        let is_writer = self.is_writer();
        self.watch.suspects.use_spare(self.environment.files(), own, is_writer);
    }

    /// Mends what reads had to heal in memory, takes a census when one is due, and says what is
    /// left for the trusted core. Call it every few seconds while the store is served.
    pub fn watch(&self) -> Result<Wanted, Error> {
        self.check_writer()?;
        self.check_folder()?;
        for name in self.objects.take_worn() {
            match self.objects.examine(name, true)?.health {
                Health::Mended => tracing::warn!(object = %name, "mended a damaged object"),
                Health::Damaged => self.suspect(name),
                Health::Sound | Health::Mendable | Health::Missing => {}
            }
        }
        // Each look at a bucket is a request, so its notes are read only when they matter.
        if self.take_census(Occasion::Watch) || self.bucket.is_none() {
            self.watch.suspects.read()?;
        }
        Ok(self.watch.suspects.wanted())
    }

    /// Says what the trusted core should do before anything relies on the store being whole.
    pub fn look_for_damage(&self) -> Result<Wanted, Error> {
        self.check_writer()?;
        let call = wire::FindSuspects { takes_census: true, ..Default::default() };
        self.find_suspects(call).map(|_| self.wanted())
    }

    /// Learns what other processes and earlier openings have noted. A failure only puts that off
    /// until the next look.
    fn read_notes(&self) {
        if self.are_notes_due()
            && let Err(error) = self.watch.suspects.read()
        {
            tracing::warn!(%error, "cannot read the store's notes of damage");
        }
    }

    /// What is known to be left for the trusted core, without looking.
    pub fn wanted(&self) -> Wanted {
        self.watch.suspects.wanted()
    }

    /// Whether the only sign of damage is that the log was longer once, as after a rollback.
    pub fn suspects_only_lost_end(&self) -> bool {
        self.watch.suspects.has_only(Suspect::LostEnd)
    }

    pub(crate) fn find_suspects(&self, call: wire::FindSuspects) -> Result<wire::Suspects, Error> {
        self.check_folder()?;
        self.read_notes();
        if self.is_writer() {
            self.watch.last_known.fetch_max(call.head, SeqCst);
        }
        // A reader would have to follow all of a bucket's log for one, each time.
        if call.takes_census && (self.is_writer() || self.bucket.is_none()) {
            self.take_census(if call.is_for_deleting { Occasion::Deleting } else { Occasion::Use });
        }
        Ok(self.watch.suspects.to_wire())
    }

    /// Each look at a bucket is a request that a backup waits for.
    fn are_notes_due(&self) -> bool {
        let mut last = self.watch.notes_read.lock();
        let is_due = self.bucket.is_none()
            || last.is_none_or(|it| self.environment.since(it) >= BUCKET_NOTES_REST);
        *last = if is_due { Some(self.environment.now()) } else { *last };
        is_due
    }

    /// Notes an object that is beyond mending, unless it is of a kind that nothing depends on.
    pub(crate) fn suspect(&self, name: ObjectName) {
        if self.check_folder().is_err() {
            return;
        }
        self.watch.suspects.note(match name.kind {
            ObjectKind::Container => Suspect::Container(name.id),
            ObjectKind::Stripe => return,
            _ => Suspect::Records,
        });
    }

    pub(crate) fn note_suspects(&self, all: &wire::Suspects) {
        for suspect in Suspect::from_wire(all) {
            if let Suspect::Container(id) = suspect {
                // Whoever reads it next must see what the storage has, and not a cache.
                self.objects.forget(ObjectName { kind: ObjectKind::Container, id });
            }
            self.watch.suspects.note(suspect);
        }
    }

    pub(crate) fn dismiss_suspects(&self, all: &wire::Suspects) -> Result<(), Error> {
        self.check_writer()?;
        Suspect::from_wire(all).for_each(|suspect| self.watch.suspects.dismiss(suspect));
        // The roster has to learn what the repair has brought back, or it would miss a second loss.
        if all.everything || !all.containers.is_empty() {
            self.watch.census.lock().hasten();
        }
        Ok(())
    }

    pub(crate) fn note_written(&self, name: ObjectName) {
        if name.kind == ObjectKind::LogEntry {
            self.watch.last_known.fetch_max(name.id.0 as u64, SeqCst);
        }
    }

    fn take_census(&self, occasion: Occasion) -> bool {
        let Some(mut census) = self.watch.census.try_lock_for(CENSUS_PATIENCE) else {
            return false;
        };
        let site = Site {
            environment: &*self.environment,
            objects: &self.objects,
            suspects: &self.watch.suspects,
            index: &self.index_folder(),
            is_writer: self.is_writer(),
            is_bucket: self.bucket.is_some(),
            last_known: self.watch.last_known.load(SeqCst),
        };
        let is_taken = census.take_if_due(&site, occasion);
        if is_taken && site.is_writer && !site.is_bucket {
            // If root's `check` were the first to need it, the writer could not remove notes there.
            self.files().create_folder(&self.dir.join(SUSPECTS_FOLDER)).ok();
        }
        is_taken
    }
}
