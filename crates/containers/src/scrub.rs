//! Verifies and mends a store's objects one at a time, in rounds.
//!
//! Every round takes them in the same order, so the next is always the one that was verified least
//! recently. A new object has its turn within one round.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;

use crate::{
    Error, Health, ObjectId, ObjectKind, ObjectName, Objects,
    access::Access,
    damage::DamageTracker,
    encoding::{Fields, append_checksum, strip_checksum},
    environment::FileSystem,
};

const PROGRESS_FILE: &str = "scrub";
/// The kinds that all others depend on come first.
const KINDS: [ObjectKind; 6] = [
    ObjectKind::KeyHeader,
    ObjectKind::SealedKeys,
    ObjectKind::LogEntry,
    ObjectKind::Checkpoint,
    ObjectKind::Container,
    ObjectKind::Stripe,
];
const LISTED_AT_ONCE: usize = 4096;
/// Progress is saved once for this many objects, so a crash repeats no more than that.
const SAVED_EVERY: u64 = 64;
/// A round begins no more often than this, so that a small store is not read over and over.
const SHORTEST_ROUND: Duration = Duration::from_secs(24 * 3600);

/// What a step of scrubbing did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScrubStep {
    /// It verified an object.
    Verified {
        /// What that took from the disk.
        bytes_read: u64,
    },
    /// The round is complete. Rounds begin at most once a day.
    Resting {
        /// The time until the next.
        rest: Duration,
    },
}

/// What scrubbing has found since the store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScrubCounts {
    /// The objects verified.
    pub objects: u64,
    /// The bytes read for that.
    pub bytes: u64,
    /// The objects that were damaged and have been put right.
    pub mended: u64,
    /// The objects that are still damaged, or could not be read.
    pub damaged: u64,
}

pub(crate) struct Scrubber {
    access: Arc<Access>,
    objects: Arc<Objects>,
    damage: Arc<DamageTracker>,
    /// It stays locked throughout a step.
    round: Mutex<Round>,
    /// These have a lock of their own, so that reading them never waits for the disk.
    counts: Mutex<ScrubCounts>,
}

#[derive(Default)]
struct Round {
    /// It is read from its file when it is first needed.
    progress: Option<Progress>,
    /// The next ids to verify, the greatest last.
    page: Vec<ObjectId>,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    /// When the round began, in seconds since 1970.
    began: u64,
    /// How many of `KINDS` are done.
    kinds_done: u8,
    /// The last one verified of the next kind.
    last: Option<ObjectId>,
}

impl Progress {
    fn read(files: &dyn FileSystem, dir: &Path) -> Option<Self> {
        let bytes = files.read(&dir.join(PROGRESS_FILE), 0, 64).ok()?;
        let mut fields = Fields(strip_checksum(0, &bytes)?);
        let (began, [kinds_done]) = (fields.u64()?, fields.array()?);
        Some(Self {
            began,
            kinds_done,
            last: fields.array().map(u128::from_be_bytes).map(ObjectId),
        })
    }

    /// This is not synced, since losing it only starts the round again.
    fn write(self, files: &dyn FileSystem, dir: &Path) {
        let mut bytes = [&self.began.to_le_bytes()[..], &[self.kinds_done]].concat();
        bytes.extend(self.last.iter().flat_map(|id| id.0.to_be_bytes()));
        append_checksum(0, &mut bytes);
        if let Err(error) = files.write(&dir.join(PROGRESS_FILE), &bytes) {
            tracing::debug!(%error, "cannot save the scrubber's progress");
        }
    }
}

impl Scrubber {
    pub(crate) fn new(
        access: Arc<Access>,
        objects: Arc<Objects>,
        damage: Arc<DamageTracker>,
    ) -> Self {
        Self { access, objects, damage, round: Mutex::default(), counts: Mutex::default() }
    }

    /// Waits for any step that is under way, and saves how far the round has got.
    pub(crate) fn close(&self) {
        if let Some(progress) = self.round.lock().progress.take() {
            progress.write(&*self.access.files, &self.access.index_folder());
        }
    }

    /// Verifies the next object, and mends it if need be.
    pub(crate) fn step(&self, now: SystemTime) -> Result<ScrubStep, Error> {
        let mut round = self.round.lock();
        self.access.check_writer()?;
        let (Round { progress, page }, dir) = (&mut *round, self.access.index_folder());
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let first = Progress { began: now, ..Progress::default() };
        let progress = progress
            .get_or_insert_with(|| Progress::read(&*self.access.files, &dir).unwrap_or(first));
        // A clock that was set back must not put the next round off.
        progress.began = progress.began.min(now);
        let rest = SHORTEST_ROUND.saturating_sub(Duration::from_secs(now - progress.began));
        if usize::from(progress.kinds_done) >= KINDS.len() && rest.is_zero() {
            *progress = first;
        }
        while let Some(&kind) = KINDS.get(usize::from(progress.kinds_done)) {
            if page.is_empty() {
                *page = self.objects.list(kind, progress.last, LISTED_AT_ONCE)?;
                page.reverse();
            }
            progress.last = page.pop();
            if let Some(id) = progress.last {
                let bytes_read = self.scrub_object(ObjectName { kind, id });
                if self.counts().objects.is_multiple_of(SAVED_EVERY) {
                    progress.write(&*self.access.files, &dir);
                }
                return Ok(ScrubStep::Verified { bytes_read });
            }
            progress.kinds_done += 1;
            if usize::from(progress.kinds_done) == KINDS.len() {
                progress.write(&*self.access.files, &dir);
                // A lost container is in no listing. A scan rebuilds it from its stripe.
                self.objects.stripes().backlog().request_scan();
            }
        }
        Ok(ScrubStep::Resting { rest })
    }

    pub(crate) fn counts(&self) -> ScrubCounts {
        *self.counts.lock()
    }

    fn scrub_object(&self, name: ObjectName) -> u64 {
        // A container that is gone was removed after it was listed. Looking for it in the stripes
        // would be slow.
        if name.kind == ObjectKind::Container && matches!(self.objects.file_size(name), Ok(None)) {
            return 0;
        }
        let examined = self.objects.examine(name, true);
        let bytes_read = examined.as_ref().map_or(0, |found| found.bytes_read);
        let mut counts = self.counts.lock();
        counts.objects += 1;
        counts.bytes += bytes_read;
        match examined.map(|found| (found.health, found.lacked_one_file)) {
            // What is missing was removed after it was listed.
            Ok((Health::Sound | Health::Missing, _)) => {}
            Ok((Health::Mended, true)) => {
                tracing::info!(object = %name, "gave an object its second file again");
            }
            // The failure to write its second file has been logged already.
            Ok((Health::Mendable, true)) => {}
            Ok((Health::Mended, false)) => {
                counts.mended += 1;
                tracing::warn!(object = %name, "mended a damaged object; check the disk's health");
            }
            Ok((health @ (Health::Mendable | Health::Damaged), _)) => {
                counts.damaged += 1;
                tracing::error!(object = %name, "cannot mend a damaged object; check the disk");
                if health == Health::Damaged {
                    self.damage.note_damaged(name);
                }
            }
            Err(error) => {
                counts.damaged += 1;
                tracing::error!(object = %name, %error, "cannot verify an object; check the disk");
                self.damage.note_damaged(name);
            }
        }
        bytes_read
    }
}
