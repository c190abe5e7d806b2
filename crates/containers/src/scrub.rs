//! Verifies and mends a store's objects one at a time, in rounds.
//!
//! Every round takes them in the same order, so the next is always the one that was verified least
//! recently. A new object has its turn within one round.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use crate::{
    Error, Health, ObjectId, ObjectKind, ObjectName, Store,
    encoding::{Fields, append_checksum, strip_checksum},
    environment::FileSystem,
};

const PLACE_FILE: &str = "scrub";
/// What all else depends on comes first.
const KINDS: [ObjectKind; 6] = [
    ObjectKind::KeyHeader,
    ObjectKind::SealedKeys,
    ObjectKind::LogEntry,
    ObjectKind::Checkpoint,
    ObjectKind::Container,
    ObjectKind::Stripe,
];
const LISTED_AT_ONCE: usize = 4096;
/// How many objects a crash may have verified twice.
const SAVED_EVERY: u64 = 64;
/// A small store is not read over and over.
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

#[derive(Default)]
pub(crate) struct Scrubber {
    /// Read when it is first needed.
    place: Option<Place>,
    /// The next ids of the place's kind, the greatest last.
    page: Vec<ObjectId>,
}

#[derive(Clone, Copy, Default)]
struct Place {
    /// When the round began, in seconds since 1970.
    began: u64,
    /// How many of `KINDS` are done.
    kinds_done: u8,
    /// The last one verified of the next kind.
    last: Option<ObjectId>,
}

impl Place {
    fn read(files: &dyn FileSystem, dir: &Path) -> Option<Self> {
        let bytes = files.read(&dir.join(PLACE_FILE), 0, 64).ok()?;
        let mut fields = Fields(strip_checksum(0, &bytes)?);
        let (began, [kinds_done]) = (fields.u64()?, fields.array()?);
        Some(Self {
            began,
            kinds_done,
            last: fields.array().map(u128::from_be_bytes).map(ObjectId),
        })
    }

    /// Nothing is synced: a lost place only starts the round again.
    fn write(self, files: &dyn FileSystem, dir: &Path) {
        let mut bytes = [&self.began.to_le_bytes()[..], &[self.kinds_done]].concat();
        bytes.extend(self.last.iter().flat_map(|id| id.0.to_be_bytes()));
        append_checksum(0, &mut bytes);
        if let Err(error) = files.write(&dir.join(PLACE_FILE), &bytes) {
            tracing::debug!(%error, "cannot save the scrubber's place");
        }
    }
}

impl Scrubber {
    pub(crate) fn save(&mut self, files: &dyn FileSystem, dir: &Path) {
        if let Some(place) = self.place.take() {
            place.write(files, dir);
        }
    }
}

impl Store {
    /// Verifies the object that has waited longest, and mends it if need be. What it finds goes
    /// to `tracing` and [`scrub_counts`](Self::scrub_counts), and what it cannot mend is a suspect.
    /// The caller sets the pace.
    pub fn scrub(&self, now: SystemTime) -> Result<ScrubStep, Error> {
        let mut scrubber = self.scrubber.lock();
        self.check_writer()?;
        let (Scrubber { place, page }, dir) = (&mut *scrubber, self.index_folder());
        let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let first = Place { began: now, ..Place::default() };
        let place = place.get_or_insert_with(|| Place::read(&*self.files(), &dir).unwrap_or(first));
        // A clock that was set back must not put the next round off.
        place.began = place.began.min(now);
        let rest = SHORTEST_ROUND.saturating_sub(Duration::from_secs(now - place.began));
        if usize::from(place.kinds_done) >= KINDS.len() && rest.is_zero() {
            *place = first;
        }
        while let Some(&kind) = KINDS.get(usize::from(place.kinds_done)) {
            if page.is_empty() {
                *page = self.objects().list(kind, place.last, LISTED_AT_ONCE)?;
                page.reverse();
            }
            place.last = page.pop();
            if let Some(id) = place.last {
                let bytes_read = self.scrub_object(ObjectName { kind, id });
                if self.scrub_counts().objects.is_multiple_of(SAVED_EVERY) {
                    place.write(&*self.files(), &dir);
                }
                return Ok(ScrubStep::Verified { bytes_read });
            }
            place.kinds_done += 1;
            if usize::from(place.kinds_done) == KINDS.len() {
                place.write(&*self.files(), &dir);
                // A lost container is in no listing. A survey rebuilds it from its stripe.
                self.objects().stripes.want_survey();
            }
        }
        Ok(ScrubStep::Resting { rest })
    }

    /// What scrubbing has found since the store was opened.
    pub fn scrub_counts(&self) -> ScrubCounts {
        *self.scrub_counts.lock()
    }

    fn scrub_object(&self, name: ObjectName) -> u64 {
        // It was removed after it was listed, and looking for it in the stripes would be dear.
        if name.kind == ObjectKind::Container && matches!(self.objects().file_size(name), Ok(None))
        {
            return 0;
        }
        let examined = self.objects().examine(name, true);
        let bytes_read = examined.as_ref().map_or(0, |found| found.bytes_read);
        let mut counts = self.scrub_counts.lock();
        counts.objects += 1;
        counts.bytes += bytes_read;
        match examined.map(|found| (found.health, found.was_single)) {
            // What is missing was removed after it was listed.
            Ok((Health::Sound | Health::Missing, _)) => {}
            Ok((Health::Mended, true)) => {
                tracing::info!(object = %name, "gave an object its second file again");
            }
            // That its second file could not be written is logged already.
            Ok((Health::Mendable, true)) => {}
            Ok((Health::Mended, false)) => {
                counts.mended += 1;
                tracing::warn!(object = %name, "mended a damaged object; check the disk's health");
            }
            Ok((health @ (Health::Mendable | Health::Damaged), _)) => {
                counts.damaged += 1;
                tracing::error!(object = %name, "cannot mend a damaged object; check the disk");
                if health == Health::Damaged {
                    self.suspect(name);
                }
            }
            Err(error) => {
                counts.damaged += 1;
                tracing::error!(object = %name, %error, "cannot verify an object; check the disk");
                self.suspect(name);
            }
        }
        bytes_read
    }
}
