//! How a store learns of damage, and remembers it until the trusted core has repaired it.
//!
//! Reads and the scrubber find bad bytes. An [`Inventory`] finds files that are missing. Whatever
//! redundancy cannot mend becomes one of the [`Suspects`], which the core asks for.

mod comparison;
mod expected;
mod inventory;
mod share;
mod suspects;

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

pub use self::suspects::Wanted;
use self::{
    inventory::{Inventory, Occasion, Schedule},
    suspects::{Suspect, Suspects},
};
use crate::{
    Error, Health, ObjectKind, ObjectName, Objects, Storage, access::Access,
    storage::SUSPECTS_FOLDER,
};

/// A backup waits no longer than this for an inventory that something else has begun.
const INVENTORY_TIMEOUT: Duration = Duration::from_secs(1);
/// Listing a bucket's notes is a request that a backup waits for, so it is done only this often.
const BUCKET_NOTES_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct DamageTracker {
    access: Arc<Access>,
    objects: Arc<Objects>,
    suspects: Suspects,
    /// It stays locked while an inventory is taken.
    schedule: Mutex<Schedule>,
    /// The last log entry that this process has written, or that its core has applied.
    last_known_entry: AtomicU64,
    notes_read: Mutex<Option<Instant>>,
    /// See [`StoreOptions::large_above`](crate::StoreOptions::large_above).
    large_above: u64,
}

impl DamageTracker {
    /// Notes of damage go straight to `notes`, even if the store was opened for reading. Those that
    /// cannot be written there go under `fallback`, where the next writer finds them.
    pub(crate) fn new(
        access: Arc<Access>,
        objects: Arc<Objects>,
        notes: Arc<dyn Storage>,
        fallback: Option<&Path>,
        large_above: u64,
    ) -> Self {
        let mut suspects = Suspects::new(notes);
        if let Some(fallback) = fallback {
            // Stores can share the folder, since each has a subfolder named after its own path.
            let path = access.files.canonical(&access.dir).unwrap_or_else(|_| access.dir.clone());
            let own =
                fallback.join(format!("{:08x}", crc32fast::hash(path.as_os_str().as_bytes())));
            suspects.use_fallback(access.files.clone(), own, access.is_writer);
        }
        let (schedule, last_known_entry, notes_read) = Default::default();
        Self { access, objects, suspects, schedule, last_known_entry, notes_read, large_above }
    }

    /// Mends what reads had to heal in memory, and takes an inventory if one is due.
    pub(crate) fn watch(&self) -> Result<Wanted, Error> {
        self.access.check_writer()?;
        self.access.check_folder()?;
        for name in self.objects.take_mendable() {
            match self.objects.examine(name, true)?.health {
                Health::Mended => tracing::warn!(object = %name, "mended a damaged object"),
                Health::Damaged => self.note_damaged(name),
                Health::Sound | Health::Mendable | Health::Missing => {}
            }
        }
        // Each listing of a bucket costs money, so its notes are read only along with an inventory.
        if self.take_inventory(Occasion::Watch) || !self.access.is_bucket {
            self.suspects.reload()?;
        }
        Ok(self.wanted())
    }

    pub(crate) fn wanted(&self) -> Wanted {
        self.suspects.wanted()
    }

    pub(crate) fn suspects_only_lost_end(&self) -> bool {
        self.suspects.has_only(Suspect::LostEnd)
    }

    pub(crate) fn find_suspects(&self, call: wire::FindSuspects) -> Result<wire::Suspects, Error> {
        self.access.check_folder()?;
        // Other processes may have left notes. After a failure they are found at the next call.
        if self.are_notes_due()
            && let Err(error) = self.suspects.reload()
        {
            tracing::warn!(%error, "cannot read the store's notes of damage");
        }
        if self.access.is_writer {
            self.last_known_entry.fetch_max(call.head, SeqCst);
        }
        // A reader saves nothing between inventories, so in a bucket each would fetch the whole
        // log.
        if call.takes_inventory && (self.access.is_writer || !self.access.is_bucket) {
            self.take_inventory(if call.is_for_deleting {
                Occasion::Deleting
            } else {
                Occasion::Use
            });
        }
        Ok(self.suspects.to_wire())
    }

    /// Like [`find_suspects`](Self::find_suspects), with an inventory that opens few files.
    pub(crate) fn glance(&self) -> Result<(), Error> {
        self.find_suspects(wire::FindSuspects::default())?;
        // No inventory opens a bucket's files, so this one can stand in for a backup's.
        self.take_inventory(if self.access.is_bucket { Occasion::Use } else { Occasion::Glance });
        Ok(())
    }

    /// Notes an object that is beyond mending, unless it is of a kind that nothing depends on.
    pub(crate) fn note_damaged(&self, name: ObjectName) {
        if self.access.check_folder().is_err() {
            return;
        }
        self.suspects.note(match name.kind {
            ObjectKind::Container => Suspect::Container(name.id),
            ObjectKind::Stripe => return,
            _ => Suspect::LogOrKeys,
        });
    }

    pub(crate) fn note_suspects(&self, all: &wire::Suspects) -> Result<(), Error> {
        self.access.check_folder()?;
        for suspect in Suspect::from_wire(all) {
            if let Suspect::Container(id) = suspect {
                // Whoever reads it next must see what the storage has, and not what is cached.
                self.objects.reader().forget(ObjectName::container(id));
            }
            self.suspects.note(suspect);
        }
        Ok(())
    }

    pub(crate) fn dismiss_suspects(&self, all: &wire::Suspects) -> Result<(), Error> {
        self.access.check_writer()?;
        Suspect::from_wire(all).for_each(|suspect| self.suspects.dismiss(suspect));
        // The next inventory must see what the repair has brought back, or it would not report
        // that container if it were lost again.
        if all.everything || !all.containers.is_empty() {
            self.schedule.lock().make_due();
        }
        Ok(())
    }

    /// Remembers how far the log reaches, so that an inventory can notice that its end is gone.
    pub(crate) fn note_written(&self, name: ObjectName) {
        if name.kind == ObjectKind::LogEntry {
            self.last_known_entry.fetch_max(name.id.0 as u64, SeqCst);
        }
    }

    fn are_notes_due(&self) -> bool {
        let (environment, mut last) = (&self.access.environment, self.notes_read.lock());
        let is_due = !self.access.is_bucket
            || last.is_none_or(|last| environment.since(last) >= BUCKET_NOTES_INTERVAL);
        if is_due {
            *last = Some(environment.now());
        }
        is_due
    }

    /// Takes an inventory if one is due, and says whether it did.
    fn take_inventory(&self, occasion: Occasion) -> bool {
        let Some(mut schedule) = self.schedule.try_lock_for(INVENTORY_TIMEOUT) else {
            return false;
        };
        let inventory = Inventory {
            access: &self.access,
            objects: &self.objects,
            suspects: &self.suspects,
            occasion,
            last_known_entry: self.last_known_entry.load(SeqCst),
            large_above: self.large_above,
        };
        let is_taken = schedule.take_if_due(&inventory);
        if is_taken && self.access.is_writer && !self.access.is_bucket {
            // If a `check` that runs as root created this folder, the writer could not remove notes
            // from it. So the writer creates it early.
            self.access.files.create_folder(&self.access.dir.join(SUSPECTS_FOLDER)).ok();
        }
        is_taken
    }
}
