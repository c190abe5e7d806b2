//! Rots and loses files, and knows how much of that the documented redundancy covers.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use crate::{
    disk::{Harm, Image},
    site::supervisor::{CACHE, STORE, Site},
    world::{dice, faults, tally::Fault},
};

/// The sector of an object's envelope.
const SECTOR_BYTES: usize = 4096;

#[derive(Default)]
pub(crate) struct Damage {
    /// The objects that were harmed since the last repair. Their redundancy may be used up.
    harmed: BTreeSet<PathBuf>,
    /// The containers that the last repair left in whole stripes, and how many of them may go.
    striped: Vec<PathBuf>,
    spare_losses: usize,
}

impl Damage {
    /// Whether anything waits for a repair.
    pub(crate) fn is_unrepaired(&self) -> bool {
        !self.harmed.is_empty()
    }

    /// A repair has ended, so every object has all its redundancy.
    pub(crate) fn note_repair(&mut self, site: &Site) {
        self.harmed.clear();
        self.striped = objects(&site.object_disk().image(), &["containers"]);
        self.spare_losses = site.plan.stripe_parity();
    }

    /// On a full disk, a container that `gc` removes counts as one of its stripe's losses.
    pub(crate) fn note_full_disk(&mut self) {
        self.spare_losses = 0;
    }

    /// Does whatever damage is due.
    pub(crate) fn strike(&mut self, site: &Site) {
        let has_parity = site.plan.options.parity_percent > 0;
        let disk = site.object_disk();
        let image = &mut disk.image();
        for fault in [Fault::RottenFile, Fault::BadSector, Fault::LostFile, Fault::DataLoss] {
            if !faults::is_due(fault) {
                continue;
            }
            let mut targets = match fault {
                Fault::DataLoss => objects(image, &["containers"]),
                Fault::LostFile if self.spare_losses > 0 && dice::chance(0.5) => {
                    self.spare_losses -= 1;
                    self.striped.clone()
                }
                Fault::RottenFile | Fault::BadSector if has_parity && dice::chance(0.6) => {
                    objects(image, &["containers", "checkpoints", "stripes"])
                }
                _ => twins(image),
            };
            targets.retain(|path| !self.harmed.contains(path) && image.is_durable(path));
            // A spare does not cover this loss: the late put would take the name, with other bytes.
            if let (Fault::LostFile, Some(bucket)) = (fault, &site.bucket) {
                targets.retain(|path| !bucket.awaits_entry(path));
            }
            let Some(path) = dice::pick(&targets) else { continue };
            let length = image.length(path).unwrap_or(0);
            let harm = match fault {
                Fault::RottenFile => Harm::Rot(within_a_sector(length)),
                Fault::BadSector => Harm::Unreadable(within_a_sector(length)),
                Fault::DataLoss if dice::chance(0.5) => Harm::Rot(dice::range(0..length)..length),
                _ => Harm::Loss,
            };
            self.harmed.extend([path.clone()].into_iter().chain(twin_of(path)));
            inflict(image, fault, path, harm);
        }
    }
}

/// Spoils a file of a cache. Any amount of that must be harmless.
pub(crate) fn strike_caches(site: &Site) {
    if !faults::is_due(Fault::DamagedCache) {
        return;
    }
    let disk = site.local_disk();
    let image = &mut disk.image();
    let mut files =
        [Path::new(STORE).join("index"), CACHE.into()].map(|it| image.files_under(&it)).concat();
    files.retain(|path| !is_unfinished(path));
    if let Some(path) = dice::pick(&files) {
        let length = image.length(path).unwrap_or(0);
        let harm = if length > 0 && dice::chance(0.7) {
            Harm::Rot(within_a_sector(length))
        } else {
            Harm::Loss
        };
        inflict(image, Fault::DamagedCache, path, harm);
    }
}

fn inflict(image: &mut Image, fault: Fault, path: &Path, harm: Harm) {
    if image.harm(path, harm.clone()).is_ok() {
        faults::inject(fault, format_args!("{harm:?} of {}", path.display()));
    }
}

fn within_a_sector(length: usize) -> std::ops::Range<usize> {
    let start = dice::range(0..length);
    let sector_end = (start + 1).next_multiple_of(SECTOR_BYTES).min(length);
    start..sector_end.min(start + dice::one_of([1, SECTOR_BYTES]))
}

fn objects(image: &Image, folders: &[&str]) -> Vec<PathBuf> {
    let files = folders.iter().flat_map(|folder| image.files_under(&Path::new(STORE).join(folder)));
    files.filter(|path| !is_unfinished(path)).collect()
}

/// The keys, log entries and spares whose other copy is safe.
fn twins(image: &Image) -> Vec<PathBuf> {
    let mut files = objects(image, &["keys", "log", "spares"]);
    files.retain(|path| twin_of(path).is_some_and(|twin| image.is_durable(&twin)));
    files
}

/// The spare of a key or a log entry, or the file that a spare stands for.
pub(crate) fn twin_of(path: &Path) -> Option<PathBuf> {
    let mut parts = path.strip_prefix(STORE).ok()?.iter();
    let folder = match (parts.next()?.to_str()?, parts.clone().count()) {
        ("keys" | "log", _) => "spares",
        ("spares", 1) => "keys",
        ("spares", _) => "log",
        _ => return None,
    };
    Some(Path::new(STORE).join(folder).join(parts.as_path()))
}

fn is_unfinished(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
